"""Whether a prefix that another worker has cached is quicker to pull than to compute."""

from dataclasses import dataclass

from tasuki.scheduling.sources import Outlook, Prefix, Source
from tasuki.wire.v1 import worker_pb2 as pb
from tasuki.worker.links import Link
from tasuki.worker.worker import Worker


@dataclass(frozen=True)
class Owned:
    prefix: Prefix
    link: Link

    @staticmethod
    def reachable(worker: Worker, hint: pb.Prefix, prompt_tokens: int) -> "Owned | None":
        link, page_size = worker.links.up.get(hint.worker), worker.identity.page_size
        # Whole pages, and never the last token, which must be computed to give logits.
        tokens = min(hint.tokens, prompt_tokens - 1) // page_size * page_size
        return Owned(Prefix(hint.worker, tokens), link) if link and tokens else None

    def saving_s(self, outlook: Outlook) -> float:
        missing = self.prefix.tokens - outlook.cached
        if missing <= 0:
            return 0
        compute_s = outlook.pace.seconds(outlook.cached, self.prefix.tokens)
        # The pull goes on while the prompts that are ahead of it are computed.
        waiting_s = max(self.link.fetch_s(missing) - outlook.local_queue_s, 0)
        return max(compute_s - waiting_s, 0)

    def pull_if_quicker(self, outlook: Outlook) -> Source | None:
        return Source(self.prefix.worker, self.prefix.tokens) if self.saving_s(outlook) else None
