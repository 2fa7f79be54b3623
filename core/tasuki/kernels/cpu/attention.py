"""Paged attention, for prompts and for single tokens alike.

Within a page each layer and head has its keys, [head dim, PAGE_SIZE], and then its values,
[PAGE_SIZE, head dim], in float16. Keys are transposed so that both products are `multiply_tile`.
The softmax runs over fixed spans of positions, so a result does not depend on how its prompt was
cut into chunks.
"""

import math

import numpy as np
from numpy import float32

from tasuki.kernels.cpu.native import (
    LOG2_E,
    Array,
    Pointer,
    advance,
    at,
    compiled,
    exp2,
    larger,
    prefetch,
    to_half,
)
from tasuki.kernels.cpu.program import Part, share
from tasuki.kernels.cpu.rowwise import rms_norm
from tasuki.kernels.cpu.tile import LANES, PANEL, TILE_ROWS, multiply_tile

PAGE_SIZE = 16
VALUE_ALIGNMENT = 32  # the widest PANEL, so that pages are the same on every processor
SPAN = 128  # a span's keys, values and scores fit in the first-level cache
BLOCK_TOKENS = 4 * TILE_ROWS // math.gcd(4, TILE_ROWS)  # one thread's queries: whole tiles
HALVES_IN_CACHE_LINE = 32

# A thread's scratch has a row for each row of a tile: scores, two running figures, then the
# scaled query and the weighted sum of values.
SCORES, BEST, TOTAL, QUERY = 0, SPAN, SPAN + 1, SPAN + VALUE_ALIGNMENT


def value_width(head_dim: int) -> int:
    return head_dim + -head_dim % VALUE_ALIGNMENT


def scratch_width(head_dim: int) -> int:
    return QUERY + 2 * value_width(head_dim)


@compiled
def rotate_store(
    part: Part,
    qkv: Array,
    rotation: Array,
    query_norm: Array,
    key_norm: Array,
    epsilon: float,
    slots: Array,
    keys: Array,
    values: Array,
) -> None:
    """Queries are rotated where they lie. The norms may be empty."""
    kv_heads, dim = keys.shape[1], keys.shape[2]
    heads = qkv.shape[1] // dim - 2 * kv_heads
    for row in share(part, len(qkv)):
        for head in range(heads + kv_heads):
            vector = at(qkv, row, head * dim)
            if len(query_norm):
                rms_norm(vector, query_norm if head < heads else key_norm, epsilon, vector)
            _rotate(vector, at(rotation, row), dim // 2)
        page, offset = divmod(slots[row], PAGE_SIZE)
        for head in range(kv_heads):
            key, stored_key = at(qkv, row, (heads + head) * dim), at(keys, page, head, 0, offset)
            value, stored_value = advance(key, kv_heads * dim), at(values, page, head, offset)
            for i in range(dim):
                stored_key[i * PAGE_SIZE] = to_half(key[i])
            for i in range(dim):
                stored_value[i] = to_half(value[i])


@compiled
def _rotate(vector: Pointer, rotation: Pointer, half: int) -> None:
    for i in range(half):
        low, high, cos, sin = vector[i], vector[half + i], rotation[i], rotation[half + i]
        vector[i], vector[half + i] = low * cos - high * sin, high * cos + low * sin


@compiled
def attend(
    part: Part,
    queries: Array,
    positions: Array,
    starts: Array,
    page_table: Array,
    keys: Array,
    values: Array,
    out: Array,
    scratch: Array,
) -> None:
    """Blocks of queries, one for each KV head, are dealt to the parts in turn."""
    kv_heads = keys.shape[1]
    group = queries.shape[1] // (kv_heads * keys.shape[2])
    dealt = 0
    for sequence in range(len(page_table)):
        start, end = starts[sequence], starts[sequence + 1]
        blocks = -((start - end) // BLOCK_TOKENS)
        for item in range((part.number - dealt) % part.of, blocks * kv_heads, part.of):
            head, block = divmod(item, blocks)
            first = (start + block * BLOCK_TOKENS) * group
            last = min(first + BLOCK_TOKENS * group, end * group)
            cache = keys[:, head], values[:, head], at(page_table, sequence)
            for top in range(first, last, TILE_ROWS):
                tile = scratch[part.thread, : min(TILE_ROWS, last - top)]
                _attend_tile(queries, positions, top, head, group, cache, top == first, tile, out)
        dealt += blocks * kv_heads


@compiled
def _attend_tile(
    queries: Array,
    positions: Array,
    top: int,
    head: int,
    group: int,
    cache: tuple[Array, Array, Pointer],
    cold: bool,
    tile: Array,
    out: Array,
) -> None:
    """Row `top + r` is a token and one of the `group` query heads that share this KV head."""
    dim, width = cache[0].shape[1], cache[1].shape[2]
    scale = float32(LOG2_E / math.sqrt(dim))
    for r in range(len(tile)):
        token, member = divmod(top + r, group)
        query, row = at(queries, token, (head * group + member) * dim), at(tile, r)
        row[BEST], row[TOTAL] = -np.inf, 0
        for i in range(dim):
            row[QUERY + i] = query[i] * scale
        for i in range(width):
            row[QUERY + width + i] = 0
    length = positions[(top + len(tile) - 1) // group] + 1
    for start in range(0, length, SPAN):
        _score(tile, cache, start, length, cold)
        for r in range(len(tile)):
            _soften(at(tile, r), positions[(top + r) // group] + 1 - start, width)
        _mix(tile, cache, start, length, cold)
    for r in range(len(tile)):
        token, member = divmod(top + r, group)
        result, row = at(out, token, (head * group + member) * dim), at(tile, r)
        inverse = float32(1) / row[TOTAL]
        for i in range(dim):
            result[i] = row[QUERY + width + i] * inverse


@compiled
def _score(
    tile: Array, cache: tuple[Array, Array, Pointer], start: int, length: int, cold: bool
) -> None:
    keys, values, pages = cache
    queries = at(tile, 0, QUERY), tile.strides[0]
    for position in range(start, min(start + SPAN, length), PANEL):
        for page in range(position, min(position + PANEL, length) if cold else 0, PAGE_SIZE):
            _fetch(values, pages[page // PAGE_SIZE])
        # Past the end there may be no page. Any keys will do there, since they are masked.
        second = position + LANES if position + LANES < length else position
        left = at(keys, pages[position // PAGE_SIZE], 0, position % PAGE_SIZE)
        right = at(keys, pages[second // PAGE_SIZE], 0, second % PAGE_SIZE)
        scores = at(tile, 0, SCORES + position - start), tile.strides[0]
        panel = left, right, keys.strides[1]
        multiply_tile(len(tile), keys.shape[1], queries, panel, scores, False, None)


@compiled
def _soften(row: Pointer, visible: int, width: int) -> None:
    """Turn a span's scores into weights, and rescale what earlier spans have summed."""
    for i in range(max(visible, 0), SPAN):
        row[SCORES + i] = -np.inf
    best = row[BEST]
    for i in range(SPAN):
        best = larger(best, row[SCORES + i])
    total = float32(0)
    for i in range(SPAN):
        row[SCORES + i] = exp2(row[SCORES + i] - best)
        total += row[SCORES + i]
    if best > row[BEST]:
        fade = exp2(row[BEST] - best)
        row[BEST] = best
        row[TOTAL] *= fade
        for i in range(width):
            row[QUERY + width + i] *= fade
    row[TOTAL] += total


@compiled
def _mix(
    tile: Array, cache: tuple[Array, Array, Pointer], start: int, length: int, cold: bool
) -> None:
    keys, values, pages = cache
    width = values.shape[2]
    for position in range(start, min(start + SPAN, length), PAGE_SIZE):
        if cold and position + SPAN < length:
            _fetch(keys, pages[(position + SPAN) // PAGE_SIZE])
        page = pages[position // PAGE_SIZE]
        weights = at(tile, 0, SCORES + position - start), tile.strides[0]
        # Stop at the last token: the rest of its page is another request's, and may be NaN.
        depth = min(PAGE_SIZE, length - position)
        for column in range(0, width, PANEL):
            left = at(values, page, 0, column)
            panel = left, advance(left, LANES), values.strides[1]
            sums = at(tile, 0, QUERY + width + column), tile.strides[0]
            multiply_tile(len(tile), depth, weights, panel, sums, True, None)


@compiled
def _fetch(blocks: Array, page: int) -> None:
    """Pages are scattered, so the processor cannot guess which comes next."""
    block = at(blocks, page)
    for offset in range(0, blocks.shape[1] * blocks.shape[2], HALVES_IN_CACHE_LINE):
        prefetch(advance(block, offset))
