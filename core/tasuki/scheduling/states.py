"""Recurrent state, which is a fixed number of pages, and the snapshots that are kept of it.

A chunk reads one state and writes another, or the same one. So nothing is ever copied to keep a
snapshot: the chunk after it is given fresh pages, and the old ones are named once it has read them.
"""

from collections.abc import Iterator

from tasuki.scheduling.groups import Groups
from tasuki.scheduling.pool import Name, PagePool
from tasuki.scheduling.sequence import Chunk, Sequence, State


class States:
    def __init__(self, pool: PagePool, groups: Groups) -> None:
        self._pool = pool
        self._pages, self._page_size = groups.state_pages, groups.page_size
        self._period = groups.between_snapshots if self._pages else 0

    @property
    def spare(self) -> bool:
        return self._pool.free >= self._pages

    def allocate(self) -> State:
        return tuple(self._pool.allocate(self._pages))

    def find(self, sequence: Sequence, position: int) -> State | None:
        pages = []
        for name in self._names(sequence, position):
            if (page := self._pool.find(name)) is None:
                return None
            pages.append(page)
        return tuple(pages)

    def next_stop(self, sequence: Sequence) -> int:
        """Where its next chunk must end at the latest, since only there is a state to keep."""
        if not self._pages:
            return sequence.length
        start = sequence.planned
        anchors = (each for each in sequence.anchors if each > start)
        return min(sequence.length, start - start % self._period + self._period, *anchors)

    def keep_if_wanted(self, sequence: Sequence, end: int) -> None:
        """Before its next chunk is planned. An answer may end after any page, and a chunk that
        samples under a grammar may be taken back."""
        at = sequence.planned
        if not self._pages or not at or sequence.borrowed or not self.spare:
            return
        worthy = at in sequence.anchors or not at % self._period or at > sequence.request.asked
        if (worthy and not at % self._page_size) or (sequence.guide and end == sequence.length):
            sequence.borrowed, sequence.state = sequence.state, self.allocate()

    def settle(self, chunk: Chunk, counts: bool) -> None:
        """After its step. A guess that does not count leaves the sequence's state as it was."""
        sequence, source = chunk.sequence, chunk.source
        if chunk.guessed and not counts:
            self._pool.release(chunk.target)
        elif source and source is not chunk.target:
            if chunk.guessed:
                sequence.state = chunk.target
            if not chunk.start % self._page_size:
                self._keep(sequence, chunk.start, source)
            passing = chunk.start < sequence.request.asked and chunk.start not in sequence.anchors
            self._pool.release(source, evicted_first=passing)

    def _keep(self, sequence: Sequence, position: int, state: State) -> None:
        """Of an answer's snapshots only the latest is worth its memory."""
        for page, name in zip(state, self._names(sequence, position), strict=True):
            self._pool.publish(page, name)
        earlier = position - self._page_size
        if earlier > sequence.request.asked and earlier not in sequence.anchors:
            for name in self._names(sequence, earlier):
                self._pool.forget(name)

    def _names(self, sequence: Sequence, position: int) -> Iterator[Name]:
        if self._pages and position:
            name = sequence.name(position // self._page_size - 1, self._page_size)
            yield from ((name, -1 - part) for part in range(self._pages))
