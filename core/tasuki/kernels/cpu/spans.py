"""How a batch's attention is divided into jobs.

A token attends to each fixed span of positions separately, and the results are folded together in
order. So they are the same however the work is divided, and a stream's spans can go to different
threads, each in one tile with the other streams that have the same pages there.
"""

import math
from collections import defaultdict
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np

from tasuki.kernels.cpu.native import Array
from tasuki.kernels.cpu.tile import PAGE_SIZE, TILE_ROWS
from tasuki.kernels.interface import Batch

SPAN = 256  # shorter ones cost more to fold, and longer ones are shared less
BLOCK_TOKENS = math.lcm(4, TILE_ROWS)  # one job's: whole tiles

# The columns of a job: its entries, whose pages it reads, and which positions.
FIRST, LAST, SEQUENCE, START, END = range(5)
# The columns of an entry: a row of the batch, and where its result goes.
TOKEN, PARTIAL = range(2)


class Division(NamedTuple):
    jobs: Array
    entries: Array
    partials: Array  # [tokens + 1] each token's first, which its others follow in order


def most_entries(tokens: int, sequences: int, context: int) -> int:
    return tokens + sequences * -(-context // SPAN)


def divide(batch: Batch, page_table: Array, window: int) -> Division:
    """In plain Python, which for the usual batch is quicker than numpy's calls."""

    def first_span(row: int) -> int:
        return int(max(positions[row] + 1 - window, 0) // SPAN * SPAN) if window else 0

    positions, partials = batch.positions.tolist(), [0]
    jobs: list[tuple[int, ...]] = []
    entries: list[tuple[int, int]] = []
    # Two sequences have a page in common only if they are the same up to its end. A stream's
    # guesses have its last page too, and end further into it.
    by_last_page: defaultdict[int, list[tuple[int, ...]]] = defaultdict(list)
    for sequence, (first, last) in enumerate(pairwise(batch.starts.tolist())):
        partial = partials[-1]
        if last - first > 1:
            for top in range(first, last, BLOCK_TOKENS):
                rows, entry = range(top, min(top + BLOCK_TOKENS, last)), len(entries) + top - first
                start, end = first_span(top), positions[rows[-1]] + 1
                jobs.append((entry, entry + len(rows), sequence, start, end))
            entries += zip(range(first, last), count(partial))
            partials += range(partial + 1, partial + 1 + last - first)
            continue
        for start in range(first_span(first), positions[first] + 1, SPAN):
            end = min(start + SPAN, positions[first] + 1)
            page = page_table.item(sequence, (end - 1) // PAGE_SIZE)
            by_last_page[page].append((positions[first], sequence, start, end, first, partial))
            partial += 1
        partials.append(partial)
    for alike in by_last_page.values():
        # The window of the one that is furthest behind has passed the fewest pages.
        (_, sequence, start, *_), end = min(alike), max(alike)[3]
        for top in range(0, len(alike), BLOCK_TOKENS):
            block = [(row, partial) for *_, row, partial in alike[top : top + BLOCK_TOKENS]]
            jobs.append((len(entries), len(entries) + len(block), sequence, start, end))
            entries += block
    return Division(np.array(jobs), np.array(entries), np.array(partials))
