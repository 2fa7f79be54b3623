"""Paged attention in Triton, for streams and prompts alike.

A program has a block of one sequence's queries for one KV head. The query heads that share that
head are packed into its rows, so each key is read once for all of them. A block with more than a
fair share of the step's keys has them split between programs, and the parts are then merged. The
programs work that out for themselves, so that one graph suits any lengths.
"""

import math
from dataclasses import dataclass

import torch
import triton.language as tl
from torch import Tensor

from tasuki.kernels.cuda.language import SMALLEST_BLOCK, Gpu, inlined, kernel, power_of_two
from tasuki.kernels.tensors.operations import Spans
from tasuki.kernels.tensors.paging import Pages

MOST_SPLITS = tl.constexpr(32)
MERGED_AT_ONCE = 16  # of a block's rows


@dataclass(frozen=True)
class Tiling:
    rows: int
    keys: int
    warps: int
    stages: int
    programs: int  # that a processor has the registers to run at once

    def shared_memory(self, head_bytes: int) -> int:
        """The queries, a tile of keys and of values for each stage, and the weights between."""
        return (self.rows + 2 * self.stages * self.keys) * head_bytes + self.rows * self.keys * 4


# Largest first, by the shortest query that they are for. The first that fits the GPU is taken.
SMALL = Tiling(16, 16, 4, 2, 4), Tiling(16, 16, 4, 1, 4)
MEDIUM = Tiling(64, 64, 4, 2, 2), Tiling(32, 32, 4, 2, 2), *SMALL
TILINGS = {
    512: (Tiling(128, 64, 8, 3, 1), *MEDIUM),
    2: MEDIUM,
    1: (Tiling(16, 64, 4, 3, 3), Tiling(16, 32, 4, 2, 4), *SMALL),
}


def attend(gpu: Gpu, queries: Tensor, pages: Pages, spans: Spans) -> Tensor:
    tokens, heads, head_dim = queries.shape
    _, page_size, kv_heads, _ = pages.keys.shape
    width, group = max(power_of_two(head_dim), SMALLEST_BLOCK), heads // kv_heads
    tiling = _choose_tiling(gpu, spans.longest_query, width * queries.element_size())
    sequences, most_rows = len(spans.lengths), spans.longest_query * group
    blocks = min(
        sequences * -(-most_rows // tiling.rows), tokens * group // tiling.rows + sequences
    )
    shares = max(tiling.programs * gpu.processors // kv_heads, 2)
    out = queries.new_empty(queries.shape)
    parts = queries.new_empty((shares, kv_heads, tiling.rows, head_dim), dtype=torch.float32)
    common = out, parts, parts.new_empty(parts.shape[:3]), spans.starts, spans.lengths, sequences
    sizes = {
        "SHARES": shares,
        "WINDOW": pages.window,
        "KV_HEADS": kv_heads,
        "GROUP": group,
        "DIM": head_dim,
        "BLOCK_SEQUENCES": power_of_two(spans.most_sequences),
        "BLOCK_DIM": width,
        "BLOCK_ROWS": tiling.rows,
        "BLOCK_KEYS": min(tiling.keys, page_size),  # so that a tile lies within one page
    }
    _attention[min(blocks + shares, blocks * MOST_SPLITS.value) * kv_heads,](
        *(queries, pages.keys, pages.values, pages.scales, spans.page_table, *common),
        SCALE=math.log2(math.e) / math.sqrt(head_dim),
        QUERY_STRIDE=queries.stride(0),
        TABLE_STRIDE=spans.page_table.stride(0),
        PAGE_STRIDE=pages.keys.stride(0),
        PAGE_SIZE=page_size,
        **sizes,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    _merge[min(blocks, shares // 2), kv_heads, min(most_rows, MERGED_AT_ONCE)](*common, **sizes)
    return out


def _choose_tiling(gpu: Gpu, longest_query: int, head_bytes: int) -> Tiling:
    tilings = next(each for least, each in TILINGS.items() if longest_query >= least)
    fitting = (each for each in tilings if each.shared_memory(head_bytes) <= gpu.shared_memory)
    return next(fitting, tilings[-1])


@inlined
def _share_out(
    starts: tl.tensor,
    lengths: tl.tensor,
    sequences: tl.tensor,
    SHARES: tl.constexpr,
    WINDOW: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_SEQUENCES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tl.tensor:
    """Each sequence's blocks, the splits of each, and the parts that it leaves to be merged.

    Splits are rounded down, so there are at most SHARES parts.
    """
    every = tl.arange(0, BLOCK_SEQUENCES)
    real = every < sequences
    counts = tl.load(starts + every + 1, real, 0) - tl.load(starts + every, real, 0)
    keys = tl.load(lengths + every, real, 0)
    tiles = tl.cdiv(tl.minimum(keys, WINDOW) if WINDOW else keys, BLOCK_KEYS)
    blocks = tl.cdiv(counts * GROUP, BLOCK_ROWS)
    fair = tl.cdiv(tl.sum(blocks * tiles), SHARES)
    splits = tl.minimum(tl.maximum(tiles // fair, 1), MOST_SPLITS)
    return blocks, splits, tl.where(splits > 1, blocks * splits, 0)


@inlined
def _locate(number: tl.tensor, counts: tl.tensor, splits: tl.tensor, parts: tl.tensor) -> tl.tensor:
    """Given how many things each sequence has: whose the thing of this number is, which of its own
    it is, that sequence's splits, and its first part."""
    every = tl.arange(0, counts.shape[0])
    sequence = tl.sum((tl.cumsum(counts) <= number).to(tl.int32))
    return (
        sequence,
        number - tl.sum(tl.where(every < sequence, counts, 0)),
        tl.sum(tl.where(every == sequence, splits, 0)),
        tl.sum(tl.where(every < sequence, parts, 0)),
    )


@kernel("sequences")
def _attention(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    page_table: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    sequences: tl.tensor,
    SCALE: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    SHARES: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_SEQUENCES: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    blocks, splits, left = _share_out(
        starts, lengths, sequences, SHARES, WINDOW, GROUP, BLOCK_SEQUENCES, BLOCK_ROWS, BLOCK_KEYS
    )
    # From the last, since those are the prompts' ends, which see the most keys.
    number, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    number = tl.sum(blocks * splits) - 1 - number
    if number < 0:
        return
    sequence, own, splits, first_part = _locate(number, blocks * splits, splits, left)
    start = tl.load(starts + sequence)
    count = tl.load(starts + sequence + 1) - start
    earlier = tl.load(lengths + sequence) - count

    top, split = own // splits * BLOCK_ROWS, own % splits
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
            key = tl.load(keys + offset + cells, stored, 0.0).to(query.dtype)
            scores = tl.dot(query, tl.trans(key), input_precision="ieee")
            if scales is not None:
                scale = scales + page * (PAGE_STRIDE // 4) + seen % PAGE_SIZE * KV_HEADS + kv_head
                scores *= tl.load(scale, seen < length, 0.0)[None, :]
            if masked:
                behind = positions[:, None] - seen[None, :]
                visible = (behind >= 0) & (behind < WINDOW) if WINDOW else behind >= 0
                scores = tl.where(visible, scores, float("-inf"))
            better = tl.maximum(best, tl.max(scores, axis=1) * SCALE)
            weights, fade = tl.exp2(scores * SCALE - better[:, None]), tl.exp2(best - better)
            best, total = better, total * fade + tl.sum(weights, axis=1)
            value = tl.load(values + offset + cells, stored, 0.0).to(query.dtype)
            if scales is not None:
                weights *= tl.load(scale + PAGE_SIZE * KV_HEADS, seen < length, 0.0)[None, :]
            mixed = tl.dot(
                weights.to(value.dtype), value, mixed * fade[:, None], input_precision="ieee"
            )

    total = tl.maximum(total, 1e-30)  # a split may have nothing that a row can see
    mixed /= total[:, None]
    if splits == 1:
        tl.store(out + (token * KV_HEADS * GROUP + head)[:, None] * DIM + dims, mixed, inside)
    else:
        place = ((first_part + own) * KV_HEADS + kv_head) * BLOCK_ROWS + rows - top
        tl.store(parts + place[:, None] * DIM + dims, mixed, inside)
        tl.store(log_totals + place, best + tl.log2(total))


@kernel("sequences")
def _merge(
    out: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    sequences: tl.tensor,
    SHARES: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_SEQUENCES: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """A program has some rows of one block that was split."""
    _, splits, left = _share_out(
        starts, lengths, sequences, SHARES, WINDOW, GROUP, BLOCK_SEQUENCES, BLOCK_ROWS, BLOCK_KEYS
    )
    number, kv_head = tl.program_id(0), tl.program_id(1)
    sequence, block, splits, first_part = _locate(number, left // splits, splits, left)
    if sequence >= sequences:
        return
    start = tl.load(starts + sequence)
    count = tl.load(starts + sequence + 1) - start
    split, dims, top = tl.arange(0, MOST_SPLITS), tl.arange(0, BLOCK_DIM), block * BLOCK_ROWS
    firsts = ((first_part + block * splits + split) * KV_HEADS + kv_head) * BLOCK_ROWS
    inside = (split < splits)[:, None] & (dims < DIM)[None, :]
    rows = tl.minimum(count * GROUP - top, BLOCK_ROWS)
    for row in range(tl.program_id(2), rows, tl.num_programs(2)):
        logs = tl.load(log_totals + firsts + row, split < splits, float("-inf"))
        mixed = tl.load(parts + (firsts + row)[:, None] * DIM + dims[None, :], inside, 0.0)
        weights = tl.exp2(logs - tl.max(logs))
        merged = tl.sum(mixed * weights[:, None], axis=0) / tl.sum(weights)
        token, head = (start + (top + row) // GROUP).to(tl.int64), (top + row) % GROUP
        place = (token * KV_HEADS + kv_head) * GROUP + head
        tl.store(out + place * DIM + dims, merged, dims < DIM)
