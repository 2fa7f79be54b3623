"""What is wrong in a snapshot. Workers and links with the same trouble share one sentence."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from tasuki.settings import Role
from tasuki.status.snapshot import Snapshot, Worker

STALLED_S = 10.0  # far longer than a step, and well before the watchdog's default
MOST_NAMED = 3


@dataclass(frozen=True)
class Concern:
    label: str
    text: str


def stalled(worker: Worker) -> bool:
    return bool(worker.running or worker.waiting) and (worker.last_step_s or 0) > STALLED_S


def why_not_serving(snapshot: Snapshot) -> str:
    if any(worker.role == Role.DECODE for worker in snapshot.workers):
        return "every decode worker that answers is draining"
    return "no decode worker " + ("answers" if snapshot.silent_workers else "has joined")


def find_concerns(snapshot: Snapshot) -> list[Concern]:
    alike: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for label, subject, trouble in (*_of_workers(snapshot), *_of_links(snapshot)):
        alike[label, trouble].append(subject)
    return [Concern(label, f"{_some(who)}: {trouble}") for (label, trouble), who in alike.items()]


def _of_workers(snapshot: Snapshot) -> Iterator[tuple[str, str, str]]:
    workers = snapshot.workers
    served = {worker.model for worker in workers if worker.takes_requests}
    for model in sorted({worker.model for worker in workers} - served) if served else ():
        yield "unserved", model, "no decode worker takes requests"
    for id in snapshot.silent_workers:
        yield "silent", id, "connected, but not answering"
    for worker in filter(stalled, workers):
        yield "stalled", worker.id, f"has work, but no step has ended for over {STALLED_S:g} s"
    for id, reason in snapshot.refused_workers.items():
        yield "refused", id, reason
    for worker in workers:
        if worker.draining:
            yield "draining", worker.id, "takes no new work"


def _of_links(snapshot: Snapshot) -> Iterator[tuple[str, str, str]]:
    """A worker pulls pages from its peer, so they travel from the peer."""
    links = [(f"{x.peer} to {worker.id}", x) for worker in snapshot.workers for x in worker.links]
    for name, link in links:
        if not link.transport:
            yield "link down", name, link.reason or "no reason was given"
    for name, link in links:
        if link.fell_back:
            yield "fell back", name, f"using {link.transport}, since {link.reason}"


def _some(names: list[str]) -> str:
    more = len(names) - MOST_NAMED
    return ", ".join(names[:MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")
