"""The fused small operations. Each reads its rows once, and computes in float32."""

import torch
import triton.language as tl
from torch import Tensor

from tasuki.kernels.cuda.eight_bit import encode, scale_for
from tasuki.kernels.cuda.language import inlined, kernel, power_of_two, warps_for
from tasuki.kernels.interface import GELU_BEND, GELU_SLOPE, Activation, HeadNorms, Norm
from tasuki.kernels.tensors.paging import Pages

GATE_BLOCK = 1024
HEADS_IN_A_PROGRAM = 8


def add_norm(x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    rows, width = x.shape
    out, total = torch.empty_like(x), x if residual is None else torch.empty_like(x)
    block = power_of_two(width)
    _add_norm[rows,](
        *(x, residual, norm.weight, out, total, norm.epsilon),
        WIDTH=width,
        BLOCK=block,
        num_warps=warps_for(block),
    )
    return out, total


@kernel()
def _add_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    cells = tl.program_id(0).to(tl.int64) * WIDTH + columns
    sums = tl.load(x + cells, inside, 0.0).to(tl.float32)
    if residual is not None:
        sums += tl.load(residual + cells, inside, 0.0).to(tl.float32)
        tl.store(total + cells, sums, inside)
    scale = tl.rsqrt(tl.sum(sums * sums) / WIDTH + epsilon)
    tl.store(out + cells, sums * scale * tl.load(weight + columns, inside).to(tl.float32), inside)


def gate(gates: Tensor, activation: Activation, ups: Tensor) -> Tensor:
    rows, width = ups.shape
    out, bent = ups.new_empty(rows, width), activation is Activation.GELU
    _gate[rows, -(-width // GATE_BLOCK)](
        *(gates, ups, out),
        SLOPE=GELU_SLOPE if bent else 1.0,
        BEND=GELU_BEND * bent,
        TIMES_GATE=activation is not Activation.SIGMOID,
        GATES_STRIDE=gates.stride(0),
        GATES_STEP=gates.stride(1),
        UPS_STRIDE=ups.stride(0),
        WIDTH=width,
        BLOCK=GATE_BLOCK,
    )
    return out


@kernel()
def _gate(
    gates: tl.tensor,
    ups: tl.tensor,
    out: tl.tensor,
    SLOPE: tl.constexpr,
    BEND: tl.constexpr,
    TIMES_GATE: tl.constexpr,
    GATES_STRIDE: tl.constexpr,
    GATES_STEP: tl.constexpr,
    UPS_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    x = tl.load(gates + row * GATES_STRIDE + columns * GATES_STEP, inside, 0.0).to(tl.float32)
    up = tl.load(ups + row * UPS_STRIDE + columns, inside, 0.0).to(tl.float32)
    gated = up * tl.sigmoid(SLOPE * x * (1 + BEND * x * x))
    tl.store(out + row * WIDTH + columns, gated * x if TIMES_GATE else gated, inside)


def rotate_store(
    qkv: Tensor, rotation: Tensor, norms: HeadNorms | None, slots: Tensor | None, pages: Pages
) -> Tensor:
    """Queries are rotated where they lie."""
    _, page_size, kv_heads, head_dim = pages.keys.shape
    every_head = qkv.unflatten(1, (-1, head_dim))
    rows, count, _ = every_head.shape
    query_norm, key_norm = (norms.query.weight, norms.key.weight) if norms else (None, None)
    kv_heads *= slots is not None
    _rotate_store[rows, -(-count // HEADS_IN_A_PROGRAM)](
        *(qkv, rotation, query_norm, key_norm, norms.query.epsilon if norms else 0.0),
        *(slots, pages.keys, pages.values, pages.scales),
        VALUES_NORMED=bool(norms and norms.values),
        PAGE_STRIDE=pages.keys.stride(0),
        PAGE_SIZE=page_size,
        HEADS=count - 2 * kv_heads,
        KV_HEADS=kv_heads,
        HALF=head_dim // 2,
        BLOCK_HEADS=HEADS_IN_A_PROGRAM,
        BLOCK_HALF=power_of_two(head_dim // 2),
    )
    queries: Tensor = every_head[:, : count - 2 * kv_heads]
    return queries


@kernel()
def _rotate_store(
    qkv: tl.tensor,
    rotation: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    epsilon: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    VALUES_NORMED: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    """A row of `qkv` is query heads, key heads and value heads. A program takes a few of them."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    pair = tl.arange(0, BLOCK_HALF)[None, :]
    inside = (head < HEADS + 2 * KV_HEADS) & (pair < HALF)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * 2 * HALF + pair
    low = tl.load(source, inside, 0.0).to(tl.float32)
    high = tl.load(source + HALF, inside, 0.0).to(tl.float32)

    plain_low, plain_high = _finite(low), _finite(high)

    if query_norm is not None:
        squares = tl.sum(low * low + high * high, axis=1)[:, None]
        scale = tl.rsqrt(squares / (2 * HALF) + epsilon)
        if VALUES_NORMED:
            plain_low, plain_high = _finite(low * scale), _finite(high * scale)
        low *= scale * _either(is_query, query_norm + pair, key_norm + pair, pair < HALF)
        high *= scale * _either(
            is_query, query_norm + HALF + pair, key_norm + HALF + pair, pair < HALF
        )
    cos = tl.load(rotation + row * 2 * HALF + pair, pair < HALF, 0.0)
    sin = tl.load(rotation + row * 2 * HALF + HALF + pair, pair < HALF, 0.0)
    low, high = low * cos - high * sin, high * cos + low * sin
    # Every thread has its inputs before any overwrites them, since several may share a cell.
    tl.debug_barrier()
    tl.store(source, low, inside & is_query)
    tl.store(source + HALF, high, inside & is_query)

    if slots is not None:
        # In 64 bits: a large model's pool has more than 2 ** 31 elements.
        slot = tl.load(slots + row + tl.zeros_like(head)).to(tl.int64)
        low, high = tl.where(is_value, plain_low, low), tl.where(is_value, plain_high, high)
        kv_head, stored = (
            (head - HEADS) % KV_HEADS,
            (slot >= 0) & ~is_query & (head < HEADS + 2 * KV_HEADS),
        )
        page, offset = slot // PAGE_SIZE, slot % PAGE_SIZE * KV_HEADS + kv_head
        if scales is not None:
            scale = scale_for(tl.max(tl.maximum(tl.abs(low), tl.abs(high)), axis=1)[:, None], keys)
            kind = is_value.to(tl.int32) * PAGE_SIZE * KV_HEADS
            tl.store(scales + page * (PAGE_STRIDE // 4) + kind + offset, scale, stored)
            low, high = encode(low / scale, keys), encode(high / scale, keys)
        place, stored = page * PAGE_STRIDE + offset * 2 * HALF + pair, stored & inside
        tl.store(keys + place, low, stored & ~is_value)
        tl.store(keys + place + HALF, high, stored & ~is_value)
        tl.store(values + place, low, stored & is_value)
        tl.store(values + place + HALF, high, stored & is_value)


@inlined
def _either(choice: tl.tensor, first: tl.tensor, second: tl.tensor, inside: tl.tensor) -> tl.tensor:
    chosen = tl.load(first, inside, 0.0).to(tl.float32)
    return tl.where(choice, chosen, tl.load(second, inside, 0.0).to(tl.float32))


@inlined
def _finite(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < float("inf"), x, 0.0)
