"""Paged attention in Triton: one kernel, tiled one way for prompts and another for streams.

A program has a block of one sequence's queries for one KV head. The query heads that share that
head are packed into its rows, so each key is read once for all of them. A few streams would leave
most of the GPU idle, so their contexts are split between programs, and the parts then merged.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from tasuki.kernels.cuda.language import kernel, power_of_two, unspecialised
from tasuki.kernels.tensors.operations import Spans
from tasuki.kernels.tensors.paging import Pages

SMALLEST_BLOCK = 16  # of a tensor-core product
MOST_SPLITS = 32
PROGRAMS_A_PROCESSOR = 4  # enough loads in flight to fill the memory bus


@dataclass(frozen=True)
class Gpu:
    processors: int
    shared_memory: int  # bytes that one program may have


def describe_gpu(device: torch.device) -> Gpu:
    if device.type != "cuda":  # Triton's interpreter: small enough that both forms of launch occur
        return Gpu(processors=3, shared_memory=1 << 20)
    properties: Any = torch.cuda.get_device_properties(device)
    return Gpu(properties.multi_processor_count, properties.shared_memory_per_block_optin)


@dataclass(frozen=True)
class Tiling:
    rows: int
    keys: int
    warps: int
    stages: int

    def shared_memory(self, head_bytes: int) -> int:
        """The queries, a tile of keys and of values for each stage, and the weights between."""
        return (self.rows + 2 * self.stages * self.keys) * head_bytes + self.rows * self.keys * 4


# Largest first. Each is taken if it fits the GPU's shared memory.
PROMPT_TILINGS = (
    Tiling(128, 64, 8, 3),
    Tiling(64, 64, 4, 2),
    Tiling(32, 32, 4, 2),
    Tiling(16, 16, 4, 2),
    Tiling(16, 16, 4, 1),
)
STREAM_TILINGS = Tiling(16, 64, 4, 3), Tiling(16, 32, 4, 2), *PROMPT_TILINGS[-2:]


def attend_prompts(gpu: Gpu, queries: Tensor, pages: Pages, spans: Spans) -> Tensor:
    return _attend(gpu, PROMPT_TILINGS, 1, queries, pages, spans)


def attend_streams(gpu: Gpu, queries: Tensor, pages: Pages, spans: Spans) -> Tensor:
    programs = len(queries) * pages.keys.shape[2]
    splits = min(-(-PROGRAMS_A_PROCESSOR * gpu.processors // programs), MOST_SPLITS)
    return _attend(gpu, STREAM_TILINGS, splits, queries, pages, spans)


def _attend(
    gpu: Gpu, tilings: tuple[Tiling, ...], splits: int, queries: Tensor, pages: Pages, spans: Spans
) -> Tensor:
    tokens, heads, head_dim = queries.shape
    _, page_size, kv_heads, _ = pages.keys.shape
    width = max(power_of_two(head_dim), SMALLEST_BLOCK)
    head_bytes = width * queries.element_size()
    tiling = next(
        (t for t in tilings if t.shared_memory(head_bytes) <= gpu.shared_memory), tilings[-1]
    )
    out = target = queries.new_empty(queries.shape)
    log_totals = None
    if splits > 1:
        target = queries.new_empty((tokens, heads, splits, head_dim), dtype=torch.float32)
        log_totals = target.new_empty(tokens, heads, splits)
    blocks = -(-spans.longest_query * (heads // kv_heads) // tiling.rows)
    _attention[blocks, len(spans.lengths), kv_heads * splits](
        *(queries, pages.keys, pages.values, pages.scales, target, log_totals),
        *(spans.starts, spans.lengths, spans.page_table),
        SCALE=math.log2(math.e) / math.sqrt(head_dim),
        WINDOW=pages.window,
        QUERY_STRIDE=queries.stride(0),
        TABLE_STRIDE=spans.page_table.stride(0),
        PAGE_STRIDE=pages.keys.stride(0),
        PAGE_SIZE=page_size,
        KV_HEADS=kv_heads,
        GROUP=heads // kv_heads,
        DIM=head_dim,
        BLOCK_DIM=width,
        BLOCK_ROWS=tiling.rows,
        BLOCK_KEYS=min(tiling.keys, page_size),  # so that a tile lies within one page
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    if splits > 1:
        _merge[tokens * heads,](
            target, log_totals, out, splits, DIM=head_dim, BLOCK_DIM=width, BLOCK_SPLITS=MOST_SPLITS
        )
    return out


@kernel
def _attention(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    page_table: tl.tensor,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    sequence = tl.program_id(1)
    kv_head, split = tl.program_id(2) % KV_HEADS, tl.program_id(2) // KV_HEADS
    splits = tl.num_programs(2) // KV_HEADS
    start = tl.load(starts + sequence)
    count = tl.load(starts + sequence + 1) - start
    earlier = tl.load(lengths + sequence) - count
    # The last blocks see the most keys, so they are started first.
    top = (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK_ROWS
    if top >= count * GROUP:
        return

    rows, dims = top + tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_DIM)[None, :]
    token, head = (start + rows // GROUP).to(tl.int64), kv_head * GROUP + rows % GROUP
    inside = (rows < count * GROUP)[:, None] & (dims < DIM)
    query = tl.load(queries + (token * QUERY_STRIDE + head * DIM)[:, None] + dims, inside, 0.0)
    length = earlier + tl.minimum((top + BLOCK_ROWS - 1) // GROUP + 1, count)
    positions = tl.minimum(earlier + rows // GROUP, length - 1)

    oldest = tl.maximum(earlier + top // GROUP + 1 - WINDOW, 0) if WINDOW else 0
    passed = oldest // BLOCK_KEYS
    tiles = tl.cdiv(length, BLOCK_KEYS) - passed
    first, last = passed + tiles * split // splits, passed + tiles * (split + 1) // splits
    # Tiles that every row sees in full need no mask. In a window they are few.
    whole = 0 if WINDOW else (earlier + top // GROUP + 1) // BLOCK_KEYS
    clear = tl.minimum(tl.maximum(whole, first), last)
    cells = (tl.arange(0, BLOCK_KEYS)[:, None] * KV_HEADS + kv_head) * DIM + dims
    best = tl.full([BLOCK_ROWS], -1e30, tl.float32)  # finite, so that differences are never NaN
    total = tl.zeros([BLOCK_ROWS], tl.float32)
    mixed = tl.zeros([BLOCK_ROWS, BLOCK_DIM], tl.float32)
    for masked in tl.static_range(2):
        for tile in range(clear if masked else first, last if masked else clear):
            at = tile * BLOCK_KEYS
            # In 64 bits: a large model's pool has more than 2 ** 31 elements.
            page = tl.load(page_table + sequence * TABLE_STRIDE + at // PAGE_SIZE).to(tl.int64)
            offset = page * PAGE_STRIDE + at % PAGE_SIZE * KV_HEADS * DIM
            seen = at + tl.arange(0, BLOCK_KEYS)
            # The rest of the last page is another request's.
            stored = (dims < DIM) & (seen < length)[:, None] if masked else dims < DIM
            key = tl.load(keys + offset + cells, stored, 0.0)
            if scales is not None:
                scale = scales + page * (PAGE_STRIDE // 4) + seen % PAGE_SIZE * KV_HEADS + kv_head
                key = _widened(key, scale, seen < length, query)
            scores = tl.dot(query, tl.trans(key), input_precision="ieee") * SCALE
            if masked:
                behind = positions[:, None] - seen[None, :]
                visible = (behind >= 0) & (behind < WINDOW) if WINDOW else behind >= 0
                scores = tl.where(visible, scores, float("-inf"))
            better = tl.maximum(best, tl.max(scores, axis=1))
            weights, fade = tl.exp2(scores - better[:, None]), tl.exp2(best - better)
            value = tl.load(values + offset + cells, stored, 0.0)
            if scales is not None:
                value = _widened(value, scale + PAGE_SIZE * KV_HEADS, seen < length, query)
            mixed = tl.dot(
                weights.to(value.dtype), value, mixed * fade[:, None], input_precision="ieee"
            )
            best, total = better, total * fade + tl.sum(weights, axis=1)

    total = tl.maximum(total, 1e-30)  # a short context leaves some splits with nothing
    place = (token * KV_HEADS * GROUP + head) * splits + split
    tl.store(out + place[:, None] * DIM + dims, mixed / total[:, None], inside)
    if log_totals is not None:
        tl.store(log_totals + place, best + tl.log2(total), rows < count * GROUP)


@kernel
def _widened(codes: tl.tensor, scales: tl.tensor, stored: tl.tensor, like: tl.tensor) -> tl.tensor:
    return (codes.to(tl.float32) * tl.load(scales, stored, 0.0)[:, None]).to(like.dtype)


@unspecialised("splits")
def _merge(
    parts: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
) -> None:
    row, split, dims = tl.program_id(0), tl.arange(0, BLOCK_SPLITS), tl.arange(0, BLOCK_DIM)
    place = row * splits + split
    logs = tl.load(log_totals + place, split < splits, float("-inf"))
    weights = tl.exp2(logs - tl.max(logs))
    inside = (split < splits)[:, None] & (dims < DIM)[None, :]
    mixed = tl.load(parts + place[:, None] * DIM + dims[None, :], inside, 0.0)
    merged = tl.sum(mixed * weights[:, None], axis=0) / tl.sum(weights)
    tl.store(out + row * DIM + dims, merged, dims < DIM)
