"""Paged attention, for prompts and for single tokens alike, in the jobs that `spans` lays out.

A partial result is a row of floats: the best score, the total of the weights relative to it, and
the weighted sum of values.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import float32

from tasuki.kernels.cpu.fixed_point import LARGEST, TINY, fix_input, input_words
from tasuki.kernels.cpu.native import (
    LOG2_E,
    Array,
    Pointer,
    advance,
    at,
    compiled,
    exp2,
    floats_at,
    halves_at,
    inlined,
    larger,
    load_scale,
    prefetch,
    rough_exp2,
    to_short,
)
from tasuki.kernels.cpu.program import Part, share
from tasuki.kernels.cpu.spans import END, FIRST, LAST, PARTIAL, SEQUENCE, SPAN, START, TOKEN
from tasuki.kernels.cpu.storing import value_width
from tasuki.kernels.cpu.tile import LANES, PAGE_SIZE, PANEL, TILE_ROWS, multiply_tile

CACHE_LINE, WORDS_IN_CACHE_LINE = 64, 16
WHOLE_VECTORS = 64  # floats: a loop over a multiple of these has no slow tail

BEST, TOTAL, SUMS = 0, 1, 16  # of a partial result
# For each row of its tile a thread has scores and a partial result, and one more row has values'
# scales. As integers it has the weights, the positions that the row can see, the number of its
# result, and its query.
SCORES, RESULT = 0, SPAN
WEIGHTS, VISIBLE, PLACE, QUERY = 0, *range(SPAN // 2 + 1, SPAN // 2 + 4)
WEIGHT_TOTAL = LARGEST - SPAN  # so that no sum overflows, however the weights are rounded


def partial_width(head_dim: int) -> int:
    return SUMS + value_width(head_dim)


def scratch_widths(head_dim: int) -> tuple[int, int]:
    """Of floats, and of integers."""
    integers = QUERY + input_words(head_dim)
    return RESULT + partial_width(head_dim), integers + -integers % WORDS_IN_CACHE_LINE


class Span(NamedTuple):
    """Some positions of one KV head."""

    pages: Pointer
    head: int
    length: int


@compiled
def attend(
    part: Part,
    queries: Array,
    positions: Array,
    window: int,
    jobs: Array,
    entries: Array,
    page_table: Array,
    keys: Array,
    values: Array,
    partials: Array,
    scratch: Array,
    integers: Array,
) -> None:
    """Each job is done for each KV head.

    Pages are scattered, so the processor cannot guess which comes next. While one span is read, the
    one to follow is fetched.
    """
    kv_heads, dim, rows = keys.shape[1], 2 * (keys.shape[2] - 2), integers[part.thread]
    group, items, fetched = partials.shape[1] // kv_heads, share(part, kv_heads * len(jobs)), 0
    scales = at(scratch, part.thread, TILE_ROWS)
    for item in items:
        job, head = at(jobs, item // kv_heads), item % kv_heads
        later = min(item + 1, items.stop - 1)
        following = _span(page_table, at(jobs, later // kv_heads), later % kv_heads, 0)
        _fetch(keys, _span(page_table, job, head, 0), fetched)
        # Row `top + r` is an entry and one of the `group` query heads that share this KV head.
        for top in range(job[FIRST] * group, job[LAST] * group, TILE_ROWS):
            tile = scratch[part.thread, : min(TILE_ROWS, job[LAST] * group - top)]
            for r in range(len(tile)):
                entry, own = at(entries, (top + r) // group), head * group + (top + r) % group
                rows[r, VISIBLE] = positions[entry[TOKEN]] + 1 - job[START]
                rows[r, PLACE] = entry[PARTIAL] * partials.shape[1] + own
                query = at(queries, entry[TOKEN], own * dim)
                fix_input(query, dim, float32(LOG2_E / math.sqrt(dim)), at(rows, r, QUERY))
            for done in range(0, job[END] - job[START], SPAN):
                span, ahead = _span(page_table, job, head, done), following
                if job[START] + done + SPAN < job[END]:
                    ahead = _span(page_table, job, head, done + SPAN)
                _score(tile, rows, keys, span, ahead)
                _gather_scales(keys, span, ahead, scales)
                for r in range(len(tile)):
                    end = rows[r, VISIBLE] - done
                    if window:
                        _soften(at(tile, r), scales, end - window, end, span.length, at(rows, r))
                    else:  # a copy whose loops hide nothing
                        _soften(at(tile, r), scales, 0, end, span.length, at(rows, r))
                _mix(tile, rows, values, span, ahead)
                for r in range(len(tile)):
                    whole = at(partials, 0, rows[r, PLACE])
                    _fold(whole, at(tile, r, RESULT), dim, done == 0)
                fetched = span.length


@compiled
def finish(part: Part, out: Array, firsts: Array, partials: Array, dim: int) -> None:
    """Fold each token's partial results into its first, and divide by the total weight."""
    heads = partials.shape[1]
    for item in share(part, len(out) * heads):
        token, head = divmod(item, heads)
        whole, result = at(partials, firsts[token], head), at(out, token, head * dim)
        for partial in range(firsts[token] + 1, firsts[token + 1]):
            _fold(whole, at(partials, partial, head), dim, False)
        inverse = float32(1) / whole[TOTAL]
        for i in range(dim):
            result[i] = whole[SUMS + i] * inverse


@compiled
def _span(page_table: Array, job: Pointer, head: int, done: int) -> Span:
    start = job[START] + done
    pages = at(page_table, job[SEQUENCE], start // PAGE_SIZE)
    return Span(pages, head, min(SPAN, job[END] - start))


@compiled
def _score(tile: Array, rows: Array, keys: Array, span: Span, ahead: Span) -> None:
    queries = at(rows, 0, QUERY), rows.strides[0]
    for position in range(0, span.length, PANEL):
        panel, coming = _key_panel(keys, span, position), _key_panel(keys, ahead, position)
        scores = at(tile, 0, SCORES + position), tile.strides[0]
        multiply_tile(len(tile), keys.shape[2] - 1, queries, panel, scores, coming)


@compiled
def _key_panel(keys: Array, span: Span, position: int) -> tuple[Pointer, Pointer, int]:
    """Past the end there may be no page. Any will do there, for a prefetch or a masked score."""
    last, second = span.length - 1, position + LANES
    left = at(
        keys, span.pages[min(position, last) // PAGE_SIZE], span.head, 0, position % PAGE_SIZE
    )
    right = at(keys, span.pages[min(second, last) // PAGE_SIZE], span.head, 0, second % PAGE_SIZE)
    return left, right, keys.strides[2]


@compiled
def _gather_scales(keys: Array, span: Span, ahead: Span, scales: Pointer) -> None:
    """Those past the last token are another request's, and may be NaN."""
    for start in range(0, span.length, PAGE_SIZE):
        coming = ahead.pages[start // PAGE_SIZE]
        for row in (keys.shape[2] - 2, keys.shape[2] - 1):
            prefetch(at(keys, coming, ahead.head, row))
        stored = at(keys, span.pages[start // PAGE_SIZE], span.head, keys.shape[2] - 1)
        for i in range(PAGE_SIZE):
            scales[start + i] = load_scale(advance(stored, i))
    for i in range(span.length, span.length + -span.length % WHOLE_VECTORS):
        scales[i] = 0


@inlined
def _soften(
    row: Pointer, scales: Pointer, start: int, end: int, length: int, words: Pointer
) -> None:
    """Turn a span's scores into weights, by sums that depend only on which are seen."""
    visible = min(max(end, 0), SPAN) if start < SPAN else 0
    hidden = min(max(start, 0), visible)  # the window has passed them, and their page may be gone
    count = visible + -visible % WHOLE_VECTORS
    for i in range(hidden):
        row[SCORES + i] = -np.inf
    for i in range(visible, count):
        row[SCORES + i] = -np.inf
    best, total, scaled_total = float32(-np.inf), float32(0), float32(TINY)
    for i in range(count):
        best = larger(best, row[SCORES + i])
    for i in range(count):
        weight = rough_exp2(row[SCORES + i] - best)
        row[SCORES + i] = scaled = weight * (scales[i] if i >= hidden else float32(0))
        total, scaled_total = total + weight, scaled_total + scaled
    shorts, inverse = halves_at(words), float32(WEIGHT_TOTAL) / scaled_total
    for i in range(count):
        shorts[i] = to_short(row[SCORES + i] * inverse)
    for i in range(count, length + length % 2):
        shorts[i] = 0
    floats_at(words)[(length + 1) // 2] = scaled_total * float32(1 / WEIGHT_TOTAL)
    row[RESULT + BEST], row[RESULT + TOTAL] = best, total


@compiled
def _mix(tile: Array, rows: Array, values: Array, span: Span, ahead: Span) -> None:
    weights = at(rows, 0, WEIGHTS), rows.strides[0]
    for column in range(0, values.shape[3], PANEL):
        panel, coming = _value_panel(values, span, column), _value_panel(values, ahead, column)
        sums = at(tile, 0, RESULT + SUMS + column), tile.strides[0]
        multiply_tile(len(tile), (span.length + 1) // 2, weights, panel, sums, coming)


@compiled
def _value_panel(values: Array, span: Span, column: int) -> tuple[Pointer, ...]:
    left = at(values, 0, span.head, 0, column)
    return left, advance(left, LANES), values.strides[2], span.pages, values.strides[0]


@compiled
def _fold(whole: Pointer, partial: Pointer, dim: int, first: bool) -> None:
    """Each sum has one product, so that no compiler can round it in two ways."""
    if first:
        whole[BEST], whole[TOTAL] = partial[BEST], partial[TOTAL]
        for i in range(dim):
            whole[SUMS + i] = partial[SUMS + i]
    elif whole[BEST] >= partial[BEST]:
        fade = exp2(partial[BEST] - whole[BEST])
        whole[TOTAL] += partial[TOTAL] * fade
        for i in range(dim):
            whole[SUMS + i] += partial[SUMS + i] * fade
    else:
        fade = exp2(whole[BEST] - partial[BEST])
        whole[BEST], whole[TOTAL] = partial[BEST], partial[TOTAL] + whole[TOTAL] * fade
        for i in range(dim):
            whole[SUMS + i] = partial[SUMS + i] + whole[SUMS + i] * fade


@compiled
def _fetch(keys: Array, span: Span, start: int) -> None:
    """The keys, and the values after them, that were not fetched with the span before."""
    for position in range(start, span.length, PAGE_SIZE):
        block = at(keys, span.pages[position // PAGE_SIZE], span.head)
        for offset in range(0, keys.strides[1] // keys.itemsize, CACHE_LINE // keys.itemsize):
            prefetch(advance(block, offset))
