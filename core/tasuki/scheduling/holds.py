"""Sequences whose pages are for a peer: the scheduler's part in giving a handoff."""

from tasuki.request import Request, Score
from tasuki.scheduling.events import FirstToken, Ready
from tasuki.scheduling.places import Places
from tasuki.scheduling.sequence import Sequence


class Holds:
    def __init__(self, places: Places) -> None:
        self._places, self._cache = places, places.cache

    def export(self, id: str, request: Request, now: float, hold_from: int) -> None:
        """Hold as much of the prompt as is cached. It never allocates or queues."""
        sequence = self._places.enter(id, request, now, hold_from)
        pages = self._cache.parcel(sequence, hold_from, self._cache.pin(sequence))
        self._places.events.append(Ready(id, pages, last=True))

    def offer(self, sequence: Sequence) -> None:
        """If it is a hold, name the pages that have become final."""
        if sequence.held_from is not None and (
            pages := self._cache.final_pages(sequence, sequence.held_from + sequence.offered)
        ):
            self._places.events.append(Ready(sequence.id, tuple(pages), last=False))
            sequence.offered += len(pages)

    def complete(self, sequence: Sequence, token: int, score: Score | None) -> None:
        assert sequence.held_from is not None
        self._places.running.remove(sequence)
        parcel = self._cache.parcel(sequence, sequence.held_from, sequence.computed)
        first = FirstToken(token, sequence.report, score)
        self._places.events.append(Ready(sequence.id, parcel[sequence.offered :], True, first))

    def handed_over(self, id: str) -> None:
        """The peer now has a copy of its pages."""
        if sequence := self._places.sequences.get(id):
            sequence.duplicated = not sequence.request.prefill_keeps
