"""Trial links between two probes: which transport would be taken, and how fast each one is."""

import secrets
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations

from tasuki.doctor.findings import Failure, Finding, Verdict
from tasuki.doctor.messages import Moved, NoLink, Offer, Pool, Pull, Setup
from tasuki.doctor.probe import Probe
from tasuki.settings import TransportChoice
from tasuki.sizes import format_size
from tasuki.terminal import counted
from tasuki.transfer.interface import FIRST_CHOICE, NAMED_CHOICE

TRIAL_BYTES = 64 << 20  # a long prompt's pages, and more than most processors' caches
MOST_PAGES = 256
USUAL_PAGE_BYTES = 1 << 20  # where the model's own is not known
# NIXL is last, since its agent cannot be stopped and would go on polling beside the others.
MEASURED = sorted(
    (name for name in TransportChoice if name is not TransportChoice.AUTO),
    key=lambda name: name is TransportChoice.NIXL,
)
FALLBACK_REMEDY = (
    "Run the workers as one user in one PID namespace, on GPUs that have peer access. "
    "--prefill 0 hands off nothing."
)


@dataclass(frozen=True)
class Links:
    setup: Setup
    source: Probe
    target: Probe
    devices: list[str]  # of each rank of each worker, with a decode worker's first

    def choices(self) -> Iterator[Finding]:
        """For every two devices that have workers, since peer access differs from pair to pair."""
        alike: defaultdict[Finding, list[str]] = defaultdict(list)
        ranks = self.setup.engine.tensor_parallel  # each pulls only from the same rank of another
        same_rank = (self.devices[rank::ranks] for rank in range(ranks))
        pairs = dict.fromkeys(pair for devices in same_rank for pair in combinations(devices, 2))
        for target, source in pairs:
            alike[self._choice(source, target)].append(f"{source} to {target}")
        if not pairs:
            yield Finding("transport", Verdict.ABSENT, "none: a lone worker hands off nothing")
        for finding, names in alike.items():
            where = f"{', '.join(names)}: " if len(alike) > 1 else ""
            yield replace(finding, detail=where + finding.detail)

    def speed(self, name: TransportChoice, page_bytes: int | None) -> list[Finding]:
        """From the last worker's device to the first's."""
        source, target = self.devices[-self.setup.engine.tensor_parallel], self.devices[0]
        size = page_bytes or USUAL_PAGE_BYTES
        pages = min(max(2, TRIAL_BYTES // size), MOST_PAGES)
        outcome = self._try(name, source, target, pages, size)
        if isinstance(outcome, NoLink):
            why = outcome.why.removeprefix(f"{name} cannot be used: ")
            return [Finding(name, Verdict.ABSENT, why)]
        moved = f"{counted(pages, 'page')} of {format_size(size)}, {source} to {target}, verified"
        return [Finding(name, Verdict.OK, f"{format_size(outcome.bytes_a_second)}/s ({moved})")]

    def _choice(self, source: str, target: str) -> Finding:
        try:
            outcome = self._try(self.setup.engine.transport, source, target, 2, USUAL_PAGE_BYTES)
        except Failure as failure:
            return failure.of("transport")
        if isinstance(outcome, NoLink):
            remedy = "Leave out --transport, so that the first one that works is taken."
            return Finding("transport", Verdict.FAILED, outcome.why, remedy)
        if outcome.why in (FIRST_CHOICE, NAMED_CHOICE):
            return Finding("transport", Verdict.OK, f"{outcome.transport} ({outcome.why})")
        detail = f"falls back to {outcome.transport}, since {outcome.why}"
        return Finding("transport", Verdict.WARNING, detail, FALLBACK_REMEDY)

    def _try(
        self, name: TransportChoice, source: str, target: str, pages: int, page_bytes: int
    ) -> Moved | NoLink:
        pool = Pool(source, pages, page_bytes, name, secrets.token_hex(16), self.setup.cluster.tls)
        try:
            offer = self.source.ask("link.offer", pool, Offer | NoLink)
            if isinstance(offer, NoLink):
                return offer
            pull = Pull(replace(pool, device=target), offer)
            outcome: Moved | NoLink = self.target.ask("link.pull", pull, Moved | NoLink)
        except Failure:
            self.source.close()  # either end may be the one that is stuck
            raise
        return outcome
