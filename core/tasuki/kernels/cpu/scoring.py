"""Log probabilities: each row's total, and its best tokens, with no sorting."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy import float32
from torch import Tensor

from tasuki.kernels.cpu.native import LOG2_E, Array, Pointer, advance, at, compiled, exp2, larger
from tasuki.kernels.cpu.program import Part, Program, live, share, zeros
from tasuki.kernels.cpu.team import Team
from tasuki.kernels.interface import Scoring, Wanted
from tasuki.request import MOST_RIVALS, Score

BLOCK = 64


class CpuScorer:
    def __init__(self, logits: Array, team: Team) -> None:
        rows, vocabulary = logits.shape
        self._team = team
        self._wanted = live(rows, 2, dtype=np.int64)
        self._kept = zeros(rows, vocabulary)  # since the logits may be changed before they are read
        self._totals, self._best = zeros(rows), zeros(rows, MOST_RIVALS, dtype=np.int64)
        self._program = Program()
        arguments = self._wanted, logits, self._kept, self._totals, self._best
        self._program.add(rank, *arguments, row_ns=vocabulary)

    def begin(self, wanted: Sequence[Wanted]) -> Scoring:
        self._wanted.fill(np.array([(each.row, each.rivals) for each in wanted]))
        self._team.run(self._program)
        return partial(self._finish, wanted)

    def _finish(self, wanted: Sequence[Wanted], sampled: Tensor) -> Callable[[], list[Score]]:
        drawn, scores = sampled.tolist(), []
        for (row, rivals, token), kept, total, best in zip(
            wanted, self._kept, self._totals, self._best, strict=False
        ):
            tokens = [max(drawn[row], 0) if token is None else token, *best[:rivals].tolist()]
            scores.append(Score.floored(tokens, (kept[tokens] - total).tolist()))
        return lambda: scores


@compiled
def rank(part: Part, wanted: Array, logits: Array, kept: Array, totals: Array, best: Array) -> None:
    size = logits.shape[1]
    for number in share(part, len(wanted)):
        scores, copy = at(logits, wanted[number, 0]), at(kept, number)
        top, total = float32(-np.inf), float32(0)
        for i in range(size):
            copy[i] = scores[i]
            top = larger(top, scores[i])
        for i in range(size):
            total += exp2((scores[i] - top) * float32(LOG2_E))
        totals[number] = top + math.log(total)
        if wanted[number, 1]:
            find_best(scores, size, at(best, number), min(wanted[number, 1], size))


@compiled
def find_best(scores: Pointer, size: int, best: Pointer, count: int) -> None:
    """Only the few blocks with a score above the last of the best so far are entered."""
    for token in range(count):
        _insert(scores, best, token, token)
    for start in range(count, size, BLOCK):
        block, top = advance(scores, start), float32(-np.inf)
        for i in range(BLOCK if start + BLOCK <= size else 0):
            top = larger(top, block[i])
        if start + BLOCK > size or top > scores[best[count - 1]]:
            for token in range(start, min(start + BLOCK, size)):
                if scores[token] > scores[best[count - 1]]:
                    _insert(scores, best, count - 1, token)


@compiled
def _insert(scores: Pointer, best: Pointer, place: int, token: int) -> None:
    while place and scores[token] > scores[best[place - 1]]:
        best[place] = best[place - 1]
        place -= 1
    best[place] = token
