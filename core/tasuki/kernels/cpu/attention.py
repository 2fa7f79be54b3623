"""Paged attention, for prompts and for single tokens alike, in the jobs that `spans` lays out.

A partial result is a row of floats: the best score, the total of the weights relative to it, and
the weighted sum of values.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import float32

from tasuki.kernels.cpu.fixed_point import fix_input, input_words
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
)
from tasuki.kernels.cpu.program import Part, share
from tasuki.kernels.cpu.spans import END, FIRST, LAST, PARTIAL, SEQUENCE, SPAN, START, TOKEN
from tasuki.kernels.cpu.storing import value_width
from tasuki.kernels.cpu.tile import LANES, PAGE_SIZE, PANEL, TILE_ROWS, multiply_tile

WORDS_IN_CACHE_LINE = 16
WHOLE_VECTORS = 64  # floats: a loop over a multiple of these has no slow tail

BEST, TOTAL, SUMS = 0, 1, 16  # of a partial result
# For each row of its tile a thread has scores and a partial result, and as integers, the positions
# that the row can see, the number of its result, and its query.
SCORES, RESULT = 0, SPAN
VISIBLE, PLACE, QUERY = range(3)


def partial_width(head_dim: int) -> int:
    return SUMS + value_width(head_dim)


def scratch_widths(head_dim: int) -> tuple[int, int]:
    """Of floats, and of integers."""
    return RESULT + partial_width(head_dim), QUERY + input_words(head_dim)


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
    jobs: Array,
    entries: Array,
    page_table: Array,
    keys: Array,
    values: Array,
    partials: Array,
    scratch: Array,
    integers: Array,
) -> None:
    """Each job is done for each KV head. A part keeps to few heads, whose pages stay in its cache.

    Pages are scattered, so the processor cannot guess which comes next. While one span is read, the
    one to follow is fetched.
    """
    kv_heads, dim, rows = keys.shape[1], 2 * (keys.shape[2] - 1), integers[part.thread]
    group, items, fetched = partials.shape[1] // kv_heads, share(part, kv_heads * len(jobs)), 0
    for item in items:
        job, head, later = (
            at(jobs, item % len(jobs)),
            item // len(jobs),
            min(item + 1, items.stop - 1),
        )
        following = _span(page_table, at(jobs, later % len(jobs)), later // len(jobs), 0)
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
                for r in range(len(tile)):
                    _soften(at(tile, r), rows[r, VISIBLE] - done, span.length)
                _mix(tile, values, span, ahead)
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
        multiply_tile(len(tile), keys.shape[2], queries, panel, scores, coming)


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
def _soften(row: Pointer, visible: int, length: int) -> None:
    """Turn a span's scores into weights, by sums that depend only on how many are visible."""
    visible = min(max(visible, 0), SPAN)
    count = visible + -visible % WHOLE_VECTORS
    for i in range(visible, count):
        row[SCORES + i] = -np.inf
    best, total = float32(-np.inf), float32(0)
    for i in range(count):
        best = larger(best, row[SCORES + i])
    for i in range(count):
        row[SCORES + i] = exp2(row[SCORES + i] - best)
        total += row[SCORES + i]
    for i in range(count, length):
        row[SCORES + i] = 0
    row[RESULT + BEST], row[RESULT + TOTAL] = best, total


@compiled
def _mix(tile: Array, values: Array, span: Span, ahead: Span) -> None:
    weights = at(tile, 0, SCORES), tile.strides[0]
    for column in range(0, values.shape[3], PANEL):
        panel, coming = _value_panel(values, span, column), _value_panel(values, ahead, column)
        sums = at(tile, 0, RESULT + SUMS + column), tile.strides[0]
        # Stop at the last token: the rest of its page is another request's, and may be NaN.
        multiply_tile(len(tile), span.length, weights, panel, sums, coming)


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
        for offset in range(0, keys.strides[1] // keys.itemsize, WORDS_IN_CACHE_LINE):
            prefetch(advance(block, offset))
