"""Gated DeltaNet in Triton. A program keeps one head's state in registers, for all of a sequence's
tokens in the step, and then for those of its followers."""

import triton.language as tl
from torch import Tensor

from tasuki.kernels import interface
from tasuki.kernels.cuda.language import kernel, power_of_two, unspecialised
from tasuki.kernels.interface import DeltaRule, Origin
from tasuki.kernels.tensors.operations import Runs
from tasuki.kernels.tensors.paging import Cells

ORIGIN, FOLLOWER, STATES = map(
    tl.constexpr, (interface.ORIGIN, interface.FOLLOWER, interface.STATES)
)
LEADER, SOURCE = tl.constexpr(int(Origin.LEADER)), tl.constexpr(int(Origin.SOURCE))


def recur(x: Tensor, rule: DeltaRule, cells: Cells, runs: Runs) -> Tensor:
    shape = cells.shape
    out = x.new_zeros(len(x), shape.value_heads * shape.value_dim)  # padding is not computed
    keys, values = power_of_two(shape.key_dim), power_of_two(shape.value_dim)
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
        num_warps=min(max(keys * values // 2048, 1), 8),
    )
    return out


@unspecialised("first_cell")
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
) -> None:
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * DIM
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
    rate, bias, weight = (
        tl.load(rates + head),
        tl.load(biases + head),
        tl.load(norm + j, is_value, 0.0),
    )
    tl.debug_barrier()  # every thread has read the cell before any writes it
    while sequence >= 0:
        # In 64 bits: a large step's rows can have more than 2 ** 31 elements.
        start, end = tl.load(starts + sequence).to(tl.int64), tl.load(starts + sequence + 1)
        for token in range(start, end):
            row = x + token * (CHANNELS + HEADS * (DIM + 2))
            query, qs = _convolve(row + q_channel, taps + q_channel, CHANNELS, is_key, qs)
            key, ks = _convolve(row + k_channel, taps + k_channel, CHANNELS, is_key, ks)
            value, vs = _convolve(row + v_channel, taps + v_channel, CHANNELS, is_value, vs)
            query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * KEY_DIM)
            key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
            strength = 1 / (
                1 + tl.exp(-tl.load(row + CHANNELS + HEADS * DIM + head).to(tl.float32))
            )
            level = tl.load(row + CHANNELS + HEADS * (DIM + 1) + head).to(tl.float32) + bias
            state *= tl.exp(-rate * (tl.maximum(level, 0) + tl.log(1 + tl.exp(-tl.abs(level)))))
            state += (
                key[:, None] * ((value - tl.sum(state * key[:, None], axis=0)) * strength)[None, :]
            )
            result = tl.sum(state * query[:, None], axis=0)
            gate = tl.load(row + CHANNELS + head * DIM + j, is_value, 0.0).to(tl.float32)
            result *= tl.rsqrt(tl.sum(result * result) / DIM + epsilon) * weight
            tl.store(
                out + (token * HEADS + head) * DIM + j, result * gate * tl.sigmoid(gate), is_value
            )
        entry = states + sequence * (STATES + 2 * STATE_PAGES)
        cell = pool + tl.load(entry + STATES + STATE_PAGES + page).to(tl.int64) * PAGE + place
        tl.store(cell + matrix, state, in_matrix)
        for tap in tl.static_range(3):
            tl.store(cell + q_at + tap * KEY_DIM, qs[tap], is_key)
            tl.store(cell + k_at + tap * KEY_DIM, ks[tap], is_key)
            tl.store(cell + v_at + tap * DIM, vs[tap], is_value)
        sequence = tl.load(entry + FOLLOWER)


@kernel
def _recall(history: tl.tensor, DIM: tl.constexpr, inside: tl.tensor) -> tl.tensor:
    return (
        tl.load(history, inside, 0.0),
        tl.load(history + DIM, inside, 0.0),
        tl.load(history + 2 * DIM, inside, 0.0),
    )


@kernel
def _convolve(
    x: tl.tensor, taps: tl.tensor, CHANNELS: tl.constexpr, inside: tl.tensor, past: tl.tensor
) -> tl.tensor:
    """The activated sum, and the three inputs for the next token."""
    new = tl.load(x, inside, 0.0).to(tl.float32)
    sums = new * tl.load(taps + 3 * CHANNELS, inside, 0.0)
    for tap in tl.static_range(3):
        sums += past[tap] * tl.load(taps + tap * CHANNELS, inside, 0.0)
    return sums * tl.sigmoid(sums), (past[1], past[2], new)
