"""Sampling on the device, in a few passes over each row and with no sort.

The race of `kernels.noise` is run among more tokens than top-p allows. A winner that top-p keeps
would have won among the kept alone. One that it drops rules out all that are no likelier, and the
race is run again. Top-k's threshold is found first, by a guess and then bisection.
"""

import torch
import triton.language as tl
from torch import Tensor

from tasuki.kernels import interface, noise
from tasuki.kernels.cuda.language import inlined, kernel, power_of_two

LARGEST_BLOCK = 8192

TEMPERATURE, TOP_K, TOP_P, MIN_P, NOT_FINITE = map(
    tl.constexpr,
    (
        interface.TEMPERATURE,
        interface.TOP_K,
        interface.TOP_P,
        interface.MIN_P,
        interface.NOT_FINITE,
    ),
)
STRIDE, UNIFORM_BITS = tl.constexpr(noise.STRIDE), tl.constexpr(noise.UNIFORM_BITS)
(SHIFT_1, FACTOR_1), (SHIFT_2, FACTOR_2) = (map(tl.constexpr, each) for each in noise.ROUNDS)
INFINITY = tl.constexpr(float("inf"))


def sample(logits: Tensor, settings: Tensor, keys: Tensor) -> Tensor:
    rows, size = logits.shape
    tokens = logits.new_empty(rows, dtype=torch.int32)
    block = min(power_of_two(size), LARGEST_BLOCK)
    _sample[rows,](
        *(logits, settings, keys, tokens),
        ROW_STRIDE=logits.stride(0),
        SIZE=size,
        BLOCK=block,
        num_warps=max(block // 512, 1),
    )
    return tokens


@kernel()
def _sample(
    logits: tl.tensor,
    settings: tl.tensor,
    keys: tl.tensor,
    tokens: tl.tensor,
    ROW_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    row, chosen = logits + index.to(tl.int64) * ROW_STRIDE, settings + index * 4
    temperature, top_k = tl.load(chosen + TEMPERATURE), tl.load(chosen + TOP_K)
    maxima, places = _maxima(row, SIZE, BLOCK)
    best, token = _first_greatest(maxima, places, SIZE)
    if tl.abs(best) == INFINITY:
        token = tl.full([], NOT_FINITE, tl.int32)
    elif temperature > 0:
        least = best - 70 * temperature  # below this a token's weight is nothing in float32
        if (top_k > 0) & (top_k < SIZE):
            least = _kth_largest_of(maxima, top_k, least, best)
            least = _kth_largest(row, top_k, least, best, SIZE, BLOCK)
        top_p, min_p = tl.load(chosen + TOP_P), tl.load(chosen + MIN_P)
        curve, key = (best, 1 / temperature), tl.load(keys + index)
        dropped = tl.full([], -INFINITY, tl.float32)
        token, total = _race(row, curve, key, least, dropped, min_p, SIZE, BLOCK)
        settled = top_p >= 1
        while not settled:
            dropped = tl.load(row + token)
            settled = (dropped == best) | (
                _mass_above(row, curve, dropped, SIZE, BLOCK) < top_p * total
            )
            if not settled:
                token, _ = _race(row, curve, key, least, dropped, min_p, SIZE, BLOCK)
    tl.store(tokens + index, token)


@inlined
def _block(row: tl.tensor, start: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    columns = start + tl.arange(0, BLOCK)
    return columns, tl.load(row + columns, columns < SIZE, -INFINITY)


@inlined
def _first_greatest(values: tl.tensor, columns: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    greatest = tl.max(values)
    return greatest, tl.min(tl.where(values == greatest, columns, SIZE - 1))


@inlined
def _maxima(row: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """The greatest logit at each place in a block, and its token. A NaN counts as infinite."""
    best, where = tl.full([BLOCK], -INFINITY, tl.float32), tl.zeros([BLOCK], tl.int32)
    for start in range(0, SIZE, BLOCK):
        columns, scores = _block(row, start, SIZE, BLOCK)
        scores = tl.where(scores == scores, scores, INFINITY)
        best, where = tl.maximum(scores, best), tl.where(scores > best, columns, where)
    return best, where


@inlined
def _kth_largest_of(maxima: tl.tensor, k: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Nearly, from below, with no pass over the row. The best tokens seldom share a place."""
    for _ in range(16):
        middle = low / 2 + high / 2
        enough = tl.sum((maxima >= middle).to(tl.int32)) >= k
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle)
    kept = maxima >= low
    return tl.where(tl.sum(kept.to(tl.int32)) >= k, tl.min(tl.where(kept, maxima, INFINITY)), low)


@inlined
def _kth_largest(
    row: tl.tensor,
    k: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Or `low`, if that is greater. Each bound moves to an actual logit, so ties end it soon."""
    middle = low + tl.abs(low) * 2e-7 + 1e-30  # just above, since `low` is most likely right
    while low < high:
        middle = tl.where((middle > low) & (middle < high), middle, high)
        counts = tl.zeros([BLOCK], tl.int32)
        above, below = (
            tl.full([BLOCK], INFINITY, tl.float32),
            tl.full([BLOCK], -INFINITY, tl.float32),
        )
        for start in range(0, SIZE, BLOCK):
            _, scores = _block(row, start, SIZE, BLOCK)
            counts += (scores >= middle).to(tl.int32)
            above = tl.minimum(above, tl.where(scores >= middle, scores, INFINITY))
            below = tl.maximum(below, tl.where(scores < middle, scores, -INFINITY))
        count = tl.sum(counts)
        low = tl.where(count >= k, tl.min(above), low)
        high = tl.where(count > k, high, tl.max(below))
        middle = low / 2 + high / 2
    return low


@inlined
def _race(
    row: tl.tensor,
    curve: tl.tensor,
    key: tl.tensor,
    least: tl.tensor,
    dropped: tl.tensor,
    min_p: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The winner of those from `least` up and above `dropped`; the weight from `least` up."""
    fastest, where = tl.full([BLOCK], -1.0, tl.float32), tl.zeros([BLOCK], tl.int32)
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, SIZE, BLOCK):
        columns, scores = _block(row, start, SIZE, BLOCK)
        weights = tl.exp((scores - curve[0]) * curve[1])
        total += tl.where(scores >= least, weights, 0.0)
        running = (scores >= least) & (scores > dropped) & (weights >= min_p)
        speeds = tl.where(running, weights / _wait(key, columns), -1.0)
        fastest, where = tl.maximum(speeds, fastest), tl.where(speeds > fastest, columns, where)
    _, winner = _first_greatest(fastest, where, SIZE)
    return winner, tl.sum(total)


@inlined
def _mass_above(
    row: tl.tensor, curve: tl.tensor, score: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    mass = tl.zeros([BLOCK], tl.float32)
    for start in range(0, SIZE, BLOCK):
        _, scores = _block(row, start, SIZE, BLOCK)
        mass += tl.where(scores > score, tl.exp((scores - curve[0]) * curve[1]), 0.0)
    return tl.sum(mass)


@inlined
def _wait(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    word = key + tokens.to(tl.int64) * STRIDE
    word = (word ^ _shifted(word, SHIFT_1)) * FACTOR_1
    word = (word ^ _shifted(word, SHIFT_2)) * FACTOR_2
    bits = _shifted(word, 64 - UNIFORM_BITS).to(tl.int32)
    uniform = (bits.to(tl.float32) + 0.5) / (2.0**UNIFORM_BITS)
    # -log(1 - uniform). Winners have small values, for which only the series is precise.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
    return tl.where(uniform < 0.03, series, -tl.log(1 - uniform))


@inlined
def _shifted(word: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return (word.to(tl.uint64, bitcast=True) >> BITS).to(tl.int64, bitcast=True)
