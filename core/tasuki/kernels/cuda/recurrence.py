"""Gated DeltaNet in Triton. A program keeps one head's state in registers, for all of a sequence's
tokens in the step, and then for those of its followers.

A stream's token is taken alone. A prompt's are taken in chunks, as products on tensor cores.
"""

import triton.language as tl
from torch import Tensor

from tasuki.kernels import interface
from tasuki.kernels.cuda.language import SMALLEST_BLOCK, Gpu, inlined, kernel, power_of_two
from tasuki.kernels.interface import DeltaRule, Origin
from tasuki.kernels.tensors.operations import Runs
from tasuki.kernels.tensors.paging import Cells

ORIGIN, FOLLOWER, STATES, HISTORY = map(
    tl.constexpr, (interface.ORIGIN, interface.FOLLOWER, interface.STATES, interface.HISTORY)
)
LEADER, SOURCE = tl.constexpr(int(Origin.LEADER)), tl.constexpr(int(Origin.SOURCE))
LONGEST_CHUNK = 32


def recur(gpu: Gpu, x: Tensor, rule: DeltaRule, cells: Cells, runs: Runs) -> Tensor:
    shape = cells.shape
    out = x.new_zeros(len(x), shape.value_heads * shape.value_dim)  # padding is not computed
    keys, values = (max(power_of_two(n), SMALLEST_BLOCK) for n in (shape.key_dim, shape.value_dim))
    roomy = gpu.shared_memory >= 4 * keys * values * x.element_size()
    chunk = LONGEST_CHUNK if roomy else SMALLEST_BLOCK
    _recur[len(runs.states), shape.value_heads](
        *(x, rule.taps, rule.rates, rule.biases, rule.norm.weight, rule.norm.epsilon, out),
        *(cells.pool, cells.first, runs.starts, runs.states),
        STATE_PAGES=(runs.states.shape[1] - interface.STATES) // 2,
        PAGE=cells.pool.shape[1],
        CELL=shape.cell,
        ROW=shape.row,
        KEY_HEADS=shape.key_heads,
        HEADS=shape.value_heads,
        KEY_DIM=shape.key_dim,
        DIM=shape.value_dim,
        BLOCK_KEYS=keys,
        BLOCK_VALUES=values,
        CHUNK=chunk if runs.longest > 1 else 0,
        num_stages=1,
        num_warps=min(max(keys * values // 2048, 1), 8),
    )
    return out


@kernel("first_cell")
def _recur(
    x: tl.tensor,
    taps: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    norm: tl.tensor,
    epsilon: tl.tensor,
    out: tl.tensor,
    pool: tl.tensor,
    first_cell: tl.tensor,
    starts: tl.tensor,
    states: tl.tensor,
    STATE_PAGES: tl.constexpr,
    PAGE: tl.constexpr,
    CELL: tl.constexpr,
    ROW: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * DIM
    WIDTH: tl.constexpr = CHANNELS + HEADS * (DIM + 2)
    sequence, head = tl.program_id(0), tl.program_id(1)
    entry = states + sequence * (STATES + 2 * STATE_PAGES)
    origin = tl.load(entry + ORIGIN)
    if origin == LEADER:
        return
    page, place = (first_cell + head) // (PAGE // CELL), (first_cell + head) % (PAGE // CELL) * CELL
    i, j = tl.arange(0, BLOCK_KEYS), tl.arange(0, BLOCK_VALUES)
    is_key, is_value, known = i < KEY_DIM, j < DIM, origin == SOURCE
    matrix, in_matrix = i[:, None] * ROW + j[None, :], is_key[:, None] & is_value[None, :]
    q_at, k_at, v_at = KEY_DIM * ROW + i, KEY_DIM * (ROW + 3) + i, KEY_DIM * (ROW + 6) + j
    cell = pool + tl.load(entry + STATES + page).to(tl.int64) * PAGE + place
    state = tl.load(cell + matrix, in_matrix & known, 0.0)
    qs, ks = (
        _recall(cell + q_at, KEY_DIM, is_key & known),
        _recall(cell + k_at, KEY_DIM, is_key & known),
    )
    vs = _recall(cell + v_at, DIM, is_value & known)
    q_channel = head // (HEADS // KEY_HEADS) * KEY_DIM + i
    k_channel, v_channel = KEY_HEADS * KEY_DIM + q_channel, 2 * KEY_HEADS * KEY_DIM + head * DIM + j
    gate_at, strength_at = CHANNELS + head * DIM + j, CHANNELS + HEADS * DIM + head
    decay = tl.load(rates + head), tl.load(biases + head)
    weight = tl.load(norm + j, is_value, 0.0)
    tl.debug_barrier()  # every thread has read the cell before any writes it
    while sequence >= 0:
        # In 64 bits: a large step's rows can have more than 2 ** 31 elements.
        start, end = tl.load(starts + sequence).to(tl.int64), tl.load(starts + sequence + 1)
        # A chunk finds all its convolution's inputs in `x`, so the first few tokens go alone.
        middle = tl.minimum(start + HISTORY, end) if CHUNK else end
        for token in range(start, middle):
            row = x + token * WIDTH
            query, qs = _convolve(row + q_channel, taps + q_channel, CHANNELS, is_key, qs)
            key, ks = _convolve(row + k_channel, taps + k_channel, CHANNELS, is_key, ks)
            value, vs = _convolve(row + v_channel, taps + v_channel, CHANNELS, is_value, vs)
            query, key = _unit(query) / KEY_DIM**0.5, _unit(key)
            strength, log_fade = _controls(row + strength_at, HEADS, decay, True)
            state *= tl.exp(log_fade)
            change = (value - tl.sum(state * key[:, None], axis=0)) * strength
            state += key[:, None] * change[None, :]
            result = tl.sum(state * query[:, None], axis=0)
            result = _gated(result, row + gate_at, is_value, weight, epsilon, DIM)
            tl.store(out + (token * HEADS + head) * DIM + j, result, is_value)
        if CHUNK:
            for top in range(middle, end, CHUNK):
                tokens = top + tl.arange(0, CHUNK)
                rows, real = x + tokens[:, None] * WIDTH, (tokens < end)[:, None]
                in_keys, in_values = real & is_key[None, :], real & is_value[None, :]
                queries = _convolve_rows(rows, q_channel, taps, CHANNELS, WIDTH, in_keys, is_key)
                queries = (_unit(queries) / KEY_DIM**0.5).to(x.dtype.element_ty)
                keys = _convolve_rows(rows, k_channel, taps, CHANNELS, WIDTH, in_keys, is_key)
                keys = _unit(keys).to(x.dtype.element_ty)
                values = _convolve_rows(rows, v_channel, taps, CHANNELS, WIDTH, in_values, is_value)
                controls = _controls(x + tokens * WIDTH + strength_at, HEADS, decay, tokens < end)
                results, state = _take_chunk(state, queries, keys, values, controls[0], controls[1])
                gates = rows + gate_at[None, :]
                results = _gated(results, gates, in_values, weight[None, :], epsilon, DIM)
                places = (tokens[:, None] * HEADS + head) * DIM + j[None, :]
                tl.store(out + places, results, in_values)
            if middle < end:
                latest = x + (end - HISTORY).to(tl.int64) * WIDTH
                qs = _recall(latest + q_channel, WIDTH, is_key)
                ks = _recall(latest + k_channel, WIDTH, is_key)
                vs = _recall(latest + v_channel, WIDTH, is_value)
        entry = states + sequence * (STATES + 2 * STATE_PAGES)
        cell = pool + tl.load(entry + STATES + STATE_PAGES + page).to(tl.int64) * PAGE + place
        tl.store(cell + matrix, state, in_matrix)
        for tap in tl.static_range(3):
            tl.store(cell + q_at + tap * KEY_DIM, qs[tap], is_key)
            tl.store(cell + k_at + tap * KEY_DIM, ks[tap], is_key)
            tl.store(cell + v_at + tap * DIM, vs[tap], is_value)
        sequence = tl.load(entry + FOLLOWER)


@inlined
def _take_chunk(
    state: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    strengths: tl.tensor,
    log_fades: tl.tensor,
) -> tl.tensor:
    """The results and the new state. A token's change to the state depends on the changes of those
    before it, which makes a triangular system of equations."""
    order = tl.arange(0, keys.shape[0])
    later, earlier = order[:, None], order[None, :]
    logs = tl.cumsum(log_fades)
    fades = tl.exp(tl.where(later >= earlier, logs[:, None] - logs[None, :], float("-inf")))
    overlaps = _dot(keys, tl.trans(keys)) * fades * strengths[:, None]
    # The inverse, of blocks along the diagonal that double in size.
    inverse = tl.where(later == earlier, 1.0, tl.where(later ^ earlier == 1, -overlaps, 0.0))
    precision: tl.constexpr = "ieee" if keys.dtype == tl.float32 else "tf32"
    for level in tl.static_range(1, 6):
        if 1 << level < keys.shape[0]:
            between = tl.where((later ^ earlier) >> level == 1, overlaps, 0.0)
            between = tl.dot(inverse, between, input_precision=precision)
            inverse -= tl.dot(between, inverse, input_precision=precision)
    before, kept = state.to(keys.dtype), tl.exp(logs)[:, None]
    wanted = (values - kept * _dot(keys, before)) * strengths[:, None]
    changes = _dot(inverse.to(keys.dtype), wanted)
    seen = (_dot(queries, tl.trans(keys)) * fades).to(keys.dtype)
    results = kept * _dot(queries, before) + _dot(seen, changes)
    whole = tl.sum(log_fades)
    lasting = changes * tl.exp(tl.minimum(whole - logs, 0.0))[:, None]
    return results, state * tl.exp(whole) + _dot(tl.trans(keys), lasting)


@inlined
def _dot(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.dot(left, right.to(left.dtype), input_precision="ieee")


@inlined
def _unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, axis=-1, keep_dims=True) + 1e-6)


@inlined
def _controls(at: tl.tensor, HEADS: tl.constexpr, decay: tl.tensor, real: tl.tensor) -> tl.tensor:
    """How strongly a token writes, and the log of what it leaves of the state."""
    strength = 1 / (1 + tl.exp(-tl.load(at, real, 0.0).to(tl.float32)))
    level = tl.load(at + HEADS, real, 0.0).to(tl.float32) + decay[1]
    softplus = tl.maximum(level, 0) + tl.log(1 + tl.exp(-tl.abs(level)))
    return strength, tl.where(real, -decay[0] * softplus, 0.0)


@inlined
def _gated(
    x: tl.tensor,
    gates: tl.tensor,
    inside: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tensor:
    gate = tl.load(gates, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, axis=-1, keep_dims=True) / DIM + epsilon)
    return x * scale * weight * gate * tl.sigmoid(gate)


@inlined
def _recall(history: tl.tensor, STRIDE: tl.constexpr, inside: tl.tensor) -> tl.tensor:
    return (
        tl.load(history, inside, 0.0).to(tl.float32),
        tl.load(history + STRIDE, inside, 0.0).to(tl.float32),
        tl.load(history + 2 * STRIDE, inside, 0.0).to(tl.float32),
    )


@inlined
def _convolve_rows(
    rows: tl.tensor,
    channels: tl.tensor,
    taps: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    inside: tl.tensor,
    is_channel: tl.tensor,
) -> tl.tensor:
    cells, own = rows + channels[None, :], taps + channels[None, :]
    past = _recall(cells - HISTORY * WIDTH, WIDTH, inside)
    return _activated(tl.load(cells, inside, 0.0), past, own, CHANNELS, is_channel[None, :])


@inlined
def _convolve(
    x: tl.tensor, taps: tl.tensor, CHANNELS: tl.constexpr, inside: tl.tensor, past: tl.tensor
) -> tl.tensor:
    """The activated sum, and the three inputs for the next token."""
    new = tl.load(x, inside, 0.0).to(tl.float32)
    return _activated(new, past, taps, CHANNELS, inside), (past[1], past[2], new)


@inlined
def _activated(
    new: tl.tensor, past: tl.tensor, taps: tl.tensor, CHANNELS: tl.constexpr, inside: tl.tensor
) -> tl.tensor:
    sums = new * tl.load(taps + HISTORY * CHANNELS, inside, 0.0)
    for tap in tl.static_range(HISTORY):
        sums += past[tap] * tl.load(taps + tap * CHANNELS, inside, 0.0)
    return sums * tl.sigmoid(sums)
