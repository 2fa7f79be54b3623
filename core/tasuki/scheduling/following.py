"""A request's later choices leave its prompt to a leader, and then find its pages in the cache."""

from collections.abc import Callable
from functools import partial

from tasuki.scheduling.sequence import Sequence
from tasuki.scheduling.sources import Outlook, Source, Sourcing


def follows(sequence: Sequence, is_live: Callable[[Sequence], bool], page_size: int) -> bool:
    """Whether it must wait. The first to ask succeeds a leader that ended with no pages here."""
    while leader := sequence.leader:
        if not leader.heir:
            if leader.furthest >= len(leader.request.prompt):
                return False
            if is_live(leader):
                return leader is not sequence
            leader.heir = sequence
            if leader.fetch and leader.written:
                sequence.sourcing = partial(_pull, leader.fetch.peer, page_size, sequence.sourcing)
        sequence.leader = leader.heir
    return False


def lead_if_far_behind(sequence: Sequence, page_size: int) -> None:
    """As it starts to compute. A handoff leaves no earlier window or state to resume from."""
    behind = len(sequence.request.prompt) - sequence.furthest
    if sequence.leader and sequence.leader is not sequence and behind > 2 * page_size:
        sequence.leader.heir = sequence


def _pull(peer: str, page_size: int, otherwise: Sourcing | None, outlook: Outlook) -> Source | None:
    end = (outlook.length - 1) // page_size * page_size
    return Source(peer, end, otherwise=otherwise) if end > outlook.cached else None
