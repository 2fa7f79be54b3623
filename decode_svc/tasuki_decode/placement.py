"""Where a prompt's pages come from: computed here, pulled from their owner, or from prefill."""

from dataclasses import dataclass, replace

from tasuki.scheduling.sources import Outlook, Prefix, Source
from tasuki.worker.links import Link
from tasuki.worker.prefixes import Owned

# The most that a handoff may add to a first token, when it is only for streams that may yet come.
LONE_USERS_TOLL = 0.03


@dataclass(frozen=True)
class Options:
    own_id: str
    prefill: Link | None
    owned: Owned | None
    always_split: bool

    def choose(self, outlook: Outlook) -> Source | None:
        owned = self.owned if self.owned and self.owned.saving_s(outlook) else None
        prefix = owned.prefix if owned else Prefix(self.own_id, outlook.cached)
        if self.prefill and (self.always_split or _prefers(self.prefill, outlook, prefix.tokens)):
            return Source(self.prefill.status.peer, outlook.length, prefix)
        if not owned:
            return None
        # The directory may be out of date, and knows nothing of windows and states.
        return Source(prefix.worker, prefix.tokens, otherwise=replace(self, owned=None).choose)


def _prefers(prefill: Link, outlook: Outlook, known: int) -> bool:
    """From measured times. Either worker can have the first `known` tokens without computing."""
    compute_s = outlook.pace.seconds(known, outlook.length)
    local_s = outlook.local_queue_s + compute_s
    if local_s <= outlook.pace.step_s:  # it fits in the slack of one step
        return False
    if outlook.alone and prefill.handoff_s > LONE_USERS_TOLL * compute_s:
        return False
    queue_s = outlook.remote_queue_s.get(prefill.status.peer, 0)
    # Here it would get only half of each step, since there are streams now or may be soon.
    return queue_s + compute_s + prefill.fetch_s(outlook.length - known) < 2 * local_s
