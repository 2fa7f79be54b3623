"""Sampling without sorting: each filter is a threshold, found by bisection."""

import math

import numpy as np
from numpy import float32

from tasuki.kernels import noise
from tasuki.kernels.cpu.native import (
    LOG2_E,
    Array,
    Float,
    Pointer,
    at,
    compiled,
    exp2,
    from_bits,
    larger,
)
from tasuki.kernels.cpu.program import Part, share
from tasuki.kernels.interface import MIN_P, NOT_FINITE, TEMPERATURE, TOP_K, TOP_P

BITS_OF_ONE = int(float32(1).view(np.int32))

_uniform_bits = compiled(noise.uniform_bits)


@compiled
def sample(
    part: Part, logits: Array, settings: Array, keys: Array, out: Array, scratch: Array
) -> None:
    size = logits.shape[1]
    weights = at(scratch, part.thread)
    for row in share(part, len(logits)):
        scores, setting = at(logits, row), at(settings, row)
        best, broken = float32(-np.inf), False
        for i in range(size):
            best = larger(best, scores[i])
            broken |= scores[i] != scores[i]
        if broken or not math.isfinite(best):
            out[row] = NOT_FINITE
        elif setting[TEMPERATURE] == 0:
            out[row] = _find(scores, best)
        else:
            scale = float32(LOG2_E / setting[TEMPERATURE])
            for i in range(size):
                weights[i] = exp2((scores[i] - best) * scale)
            out[row] = _race(weights, size, _threshold(weights, size, setting), keys[row])


@compiled
def _find(scores: Pointer, score: Float) -> int:
    token = 0
    while scores[token] != score:
        token += 1
    return token


@compiled
def _threshold(weights: Pointer, size: int, setting: Pointer) -> Float:
    """The least weight that passes top-k, then top-p, then min-p. The greatest weight is 1."""
    least = float32(0)
    if 0 < setting[TOP_K] < size:
        least = _bisect(weights, size, setting[TOP_K], True)
    if setting[TOP_P] < 1:
        mass = setting[TOP_P] * _sum_from(weights, size, least, False)
        least = max(least, _bisect(weights, size, mass, False))
    return max(least, float32(setting[MIN_P]))


@compiled
def _bisect(weights: Pointer, size: int, wanted: float, counting: bool) -> Float:
    """The greatest threshold that keeps `wanted`. Positive floats are ordered as their bits."""
    low, high = 0, BITS_OF_ONE
    while low < high:
        middle = (low + high + 1) // 2
        if _sum_from(weights, size, from_bits(middle), counting) >= wanted:
            low = middle
        else:
            high = middle - 1
    return from_bits(low)


@compiled
def _sum_from(weights: Pointer, size: int, least: Float, counting: bool) -> Float:
    total = float32(0)
    for i in range(size):
        worth = float32(1) if counting else weights[i]
        total += worth if weights[i] >= least else float32(0)
    return total


@compiled
def _race(weights: Pointer, size: int, least: Float, key: int) -> int:
    winner, best = 0, -1.0
    for token in range(size):
        if weights[token] >= least:
            uniform = (_uniform_bits(key, token) + 0.5) / 2**noise.UNIFORM_BITS
            # The wait is at least `uniform`, which rules out most tokens without a logarithm.
            if weights[token] > best * uniform:
                speed = weights[token] / -math.log1p(-uniform)
                if speed > best:
                    winner, best = token, speed
    return winner
