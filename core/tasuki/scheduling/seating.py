"""Which sequences have pages: those that are admitted, and those that must give theirs up."""

from tasuki.request import Problem
from tasuki.scheduling.fetches import Fetches
from tasuki.scheduling.following import follows, lead_if_far_behind
from tasuki.scheduling.places import Places
from tasuki.scheduling.sequence import Sequence
from tasuki.scheduling.turns import first_to_yield


class Seating:
    def __init__(self, places: Places, fetches: Fetches, most_sequences: int) -> None:
        self.preemptions = 0
        self._places, self._cache, self._fetches = places, places.cache, fetches
        self._most_sequences = most_sequences

    def arrange(self, now: float, may_preempt: bool) -> bool:
        """False if a sequence must give up its pages, but may not yet."""
        while victim := self._grow_running() or self._admit(now):
            if not may_preempt:
                return False
            self.preempt(victim)
        return True

    def _grow_running(self) -> Sequence | None:
        """Returns who must give way, if they do not all fit."""
        for sequence in self._places.wanting:
            if not self._cache.grow(sequence, sequence.length):
                streams = (s for s in self._places.running if s.held_from is None)
                return first_to_yield(streams) or sequence
        return None

    def _admit(self, now: float) -> Sequence | None:
        """Strictly in turn, so that small requests cannot starve a large one of pages. Returns the
        batch work that must give way to the next."""
        places, size = self._places, self._cache.page_size
        while free := [s for s in places.waiting if not follows(s, places.is_live, size)]:
            others = places.admitted
            sequence = places.turns.next_to_admit(free, others)
            if self._fetches.must_wait(sequence):
                break
            if len(others) >= self._most_sequences or not self._cache.reserve(sequence, others):
                return first_to_yield(s for s in others if s.request.batch > sequence.request.batch)
            places.waiting.remove(sequence)
            if not self._fetches.begin(sequence, now):
                lead_if_far_behind(sequence, size)
                self._cache.grow(sequence, sequence.length)
                places.running.append(sequence)
        return None

    def preempt(self, sequence: Sequence) -> None:
        self.preemptions += 1
        if sequence.fetch:
            self._fetches.doubt(sequence.fetch)
        elif sequence.held_from is not None:  # its pages may have been named, so the hold must end
            self._places.fail(sequence, Problem("its pages were needed"))
        else:
            self._places.requeue(sequence)
