"""Gated DeltaNet, a token at a time. Each head of each sequence is one job, on its own cell."""

import math

from numpy import float32

from tasuki.kernels.cpu.native import LOG2_E, Array, Pointer, advance, at, compiled, exp2
from tasuki.kernels.cpu.program import Part, share
from tasuki.kernels.cpu.rowwise import rms_norm, sigmoid
from tasuki.kernels.cpu.tile import LANES, PANEL, multiply_tile
from tasuki.kernels.interface import FOLLOWER, HISTORY, NO_FOLLOWER, ORIGIN, STATES, Origin

LEADER, NOTHING = int(Origin.LEADER), int(Origin.NOTHING)
# The rows of a thread's scratch. The two pairs are the operand and the result of one product.
KEY, QUERY, KEYS_RECALL, QUERYS_RECALL, VALUE = range(SCRATCH_ROWS := 5)
# What `sizes` has.
KEY_HEADS, KEY_DIM, ROW, CELL, FIRST_CELL = range(5)
L2_EPSILON = 1e-6


@compiled
def recur(
    part: Part,
    x: Array,
    starts: Array,
    states: Array,
    pool: Array,
    sizes: Array,
    taps: Array,
    decays: Array,
    norm: Array,
    epsilon: float,
    out: Array,
    scratch: Array,
) -> None:
    """`decays` has each head's rate and bias."""
    heads, floats, pages = len(decays), sizes[CELL], (states.shape[1] - STATES) // 2
    for item in share(part, heads * len(states)):
        head, sequence = divmod(item, len(states))  # so that each thread has some of every prompt
        if states[sequence, ORIGIN] == LEADER:
            continue
        page, place = divmod(sizes[FIRST_CELL] + head, pool.shape[1] // floats)
        while sequence != NO_FOLLOWER:
            source, target = (
                states[sequence, STATES + page],
                states[sequence, STATES + pages + page],
            )
            old, cell = at(pool, source, place * floats), at(pool, target, place * floats)
            for i in range(floats if states[sequence, ORIGIN] == NOTHING else 0):
                cell[i] = 0
            for i in range(floats if source != target else 0):
                cell[i] = old[i]
            for row in range(starts[sequence], starts[sequence + 1]):
                result, own = at(out, row, head * len(norm)), scratch[part.thread]
                _convolve(at(x, row), head, sizes, len(norm), heads, taps, cell, own)
                _step(at(x, row, taps.shape[1]), head, sizes, decays, len(norm), cell, own, result)
                rms_norm(result, norm, epsilon, at(own, VALUE))
                normed, gates = at(own, VALUE), at(x, row, taps.shape[1] + head * len(norm))
                for i in range(len(norm)):
                    result[i] = normed[i] * gates[i] * sigmoid(gates[i])
            sequence = states[sequence, FOLLOWER]


@compiled
def _convolve(
    x: Pointer,
    head: int,
    sizes: Array,
    value_dim: int,
    heads: int,
    taps: Array,
    cell: Pointer,
    own: Array,
) -> None:
    """Into the scratch, as the head's query, key and value."""
    dim, keys = sizes[KEY_DIM], sizes[KEY_HEADS] * sizes[KEY_DIM]
    history, first = advance(cell, dim * sizes[ROW]), head // (heads // sizes[KEY_HEADS]) * dim
    for row, channel, count in (
        (QUERY + 0, first, dim),
        (KEY + 0, keys + first, dim),
        (VALUE + 0, 2 * keys + head * value_dim, value_dim),
    ):
        new, sums, weights = advance(x, channel), at(own, row), at(taps, HISTORY, channel)
        for i in range(count):
            sums[i] = new[i] * weights[i]
        for tap in range(HISTORY):
            past, weights = advance(history, tap * count), at(taps, tap, channel)
            later = new if tap == HISTORY - 1 else advance(past, count)
            for i in range(count):
                sums[i] += past[i] * weights[i]
                past[i] = later[i]
        squares = float32(L2_EPSILON)
        for i in range(count):
            sums[i] *= sigmoid(sums[i])
            squares += sums[i] * sums[i]
        scale = float32(1 / math.sqrt(squares * (dim if row == QUERY else 1)))
        for i in range(0 if row == VALUE else count):
            sums[i] *= scale
        history = advance(history, HISTORY * count)


@compiled
def _step(
    gates: Pointer,
    head: int,
    sizes: Array,
    decays: Array,
    value_dim: int,
    cell: Pointer,
    own: Array,
    out: Pointer,
) -> None:
    """The old state is read once, for both the key and the query, and then corrected."""
    dim, width, heads = sizes[KEY_DIM], sizes[ROW], len(decays)
    strength = sigmoid(gates[heads * value_dim + head])
    level = gates[heads * value_dim + heads + head] + decays[head, 1]
    softplus = max(level, 0) + math.log1p(math.exp(-abs(level)))
    decay = exp2(float32(-LOG2_E * decays[head, 0] * softplus))
    for column in range(0, width, PANEL):
        panel = advance(cell, column), advance(cell, column + LANES), 4 * width
        ahead = advance(cell, column + PANEL), advance(cell, column + PANEL + LANES), 4 * width
        recalls = at(own, KEYS_RECALL, column), own.strides[0]
        multiply_tile(2, dim, (at(own, KEY), own.strides[0]), panel, recalls, ahead)
    key, query, change, alike = at(own, KEY), at(own, QUERY), at(own, VALUE), float32(0)
    by_key, by_query = at(own, KEYS_RECALL), at(own, QUERYS_RECALL)
    for i in range(dim):
        alike += key[i] * query[i]
    for j in range(value_dim):
        change[j] = (change[j] - decay * by_key[j]) * strength
        out[j] = decay * by_query[j] + alike * change[j]
    for i in range(dim):
        row, weight = advance(cell, i * width), key[i]
        for j in range(value_dim):
            row[j] = row[j] * decay + weight * change[j]
