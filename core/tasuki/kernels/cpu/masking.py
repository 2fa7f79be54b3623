"""Ruling out the tokens that a grammar does not allow."""

from collections.abc import Mapping

import numpy as np
from numpy import float32

from tasuki.kernels.cpu.native import Array, Pointer, at, compiled, inlined
from tasuki.kernels.cpu.program import Part, Program, live, share
from tasuki.kernels.cpu.team import Team

BITS = 32


class Masker:
    def __init__(self, logits: Array, team: Team) -> None:
        rows, vocabulary = logits.shape
        self._team = team
        self._rows = live(rows, dtype=np.int64)
        self._words = live(rows, -(-vocabulary // BITS) + 1, dtype=np.int32)
        self._program = Program()
        self._program.add(mask, self._rows, self._words, logits, row_ns=vocabulary / 8)

    def keep_only(self, allowed: Mapping[int, bytes]) -> None:
        self._rows.fill(np.array(list(allowed)))
        self._words.fill(
            np.frombuffer(b"".join(allowed.values()), np.int32).reshape(len(allowed), -1)
        )
        self._team.run(self._program)


@compiled
def mask(part: Part, rows: Array, words: Array, logits: Array) -> None:
    whole, rest = divmod(logits.shape[1], BITS)
    for number in share(part, len(rows)):
        for index in range(whole):
            _mask_word(at(logits, rows[number], index * BITS), words[number, index], BITS)
        _mask_word(at(logits, rows[number], whole * BITS), words[number, whole], rest)


@inlined
def _mask_word(scores: Pointer, word: int, count: int) -> None:
    for bit in range(count):
        scores[bit] = scores[bit] if word & (1 << bit) else float32(-np.inf)
