"""Speculation: rows of a step that guess a stream's next token, and sample the one after.

A row counts only if the row before it sampled that very guess. Randomness comes from the seed and
the position, so the text is what it would have been with no guesses.
"""

import heapq
import operator
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate, islice, takewhile
from typing import Protocol

from tasuki.scheduling.cache import KvCache
from tasuki.scheduling.pace import Pace
from tasuki.scheduling.sequence import Chunk, Sequence

LONGEST_GUESS = 23
# A stream pauses for as long as a step takes, so these bound what guesses add, in plain steps.
MOST_ADDED, MOST_DRAFTING = 0.8, 2.0
MOST_ADDED_IN_HANDOFF = 0.1  # the peer may have some of our cores, and then rows cost far more


class Guesser(Protocol):
    """Both methods begin at the token after those that are known."""

    @property
    def guess_s(self) -> float:
        """What making one guess costs."""

    def chances(self, sequence: Sequence) -> Iterator[float]:
        """That each guess would be right, if those before it are."""

    def guess(self, counts: Mapping[Sequence, int]) -> Mapping[Sequence, list[int]]:
        """At most so many for each, whose `chances` have just been asked for."""


@dataclass(frozen=True)
class Guessing:
    guesser: Guesser
    rows: int  # in a step, beside one for each sequence
    context: int
    cache: KvCache
    pace: Pace
    experts_share: float = 0.0  # of a step, which each row adds since it has experts of its own

    def plan(self, streams: list[Chunk], in_handoff: bool) -> list[Chunk]:
        """For a step that has only these."""
        slack = MOST_ADDED_IN_HANDOFF if in_handoff else MOST_ADDED
        if not (counts := self._worth_making([chunk.sequence for chunk in streams], slack)):
            return []
        guesses = self.guesser.guess({s: _unread(s) + count for s, count in counts.items()})
        rows = []
        for sequence, tokens in guesses.items():
            stops, start = sequence.request.stop_tokens, sequence.planned
            run = tuple(takewhile(lambda x: x not in stops, tokens[_unread(sequence) :]))  # noqa: B023
            source = sequence.state
            for number in takewhile(lambda _: self.cache.states.spare, range(len(run))):
                at, target = start + number, self.cache.states.allocate()
                rows.append(
                    Chunk(sequence, at, at + 1, True, None, run[: number + 1], source, target)
                )
                source = target
        return rows

    def _worth_making(self, streams: list[Sequence], slack: float) -> Counter[Sequence]:
        """The likeliest first, while each raises the tokens expected in a second. So the fuller the
        batch, the surer a guess must be."""
        chances = [
            islice(accumulate(self.guesser.chances(s), operator.mul), _unread(s), None)
            for s in streams
        ]
        offers = [(-next(each, 0), number) for number, each in enumerate(chances)]
        heapq.heapify(offers)
        counts, tokens, step_s = Counter[Sequence](), float(len(streams)), self.pace.step_s
        rows_s = drafting_s = 0.0
        while offers and counts.total() < self.rows:
            negated, number = heapq.heappop(offers)
            chance, sequence = -negated, streams[number]
            position = sequence.planned + counts[sequence]
            row_s = self.pace.guess_s(position) + self.experts_share * step_s / len(streams)
            draft_s = self.guesser.guess_s
            pays = chance * (step_s + rows_s + drafting_s) > tokens * (row_s + draft_s)
            fits = rows_s + row_s <= slack * step_s and drafting_s < MOST_DRAFTING * step_s
            if not (pays and fits):
                break
            if counts[sequence] < LONGEST_GUESS and self._has_room(sequence, position):
                counts[sequence] += 1
                tokens, rows_s, drafting_s = tokens + chance, rows_s + row_s, drafting_s + draft_s
                heapq.heappush(offers, (-next(chances[number], 0), number))
        return counts

    def _has_room(self, sequence: Sequence, position: int) -> bool:
        wanted = not sequence.at_limit(position + 1, self.context)
        return wanted and self.cache.grow(sequence, position + 1)


def _unread(sequence: Sequence) -> int:
    """Tokens that the step before this one is still sampling. Guesses for those go unused."""
    return sequence.awaited - 1
