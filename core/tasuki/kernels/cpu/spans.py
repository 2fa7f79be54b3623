"""How a batch's attention is divided into jobs.

A token attends to each fixed span of positions separately, and the results are folded together in
order. So they are the same however the work is divided, and a stream's spans can go to different
threads, each in one tile with the other streams that have the same pages there.
"""

import math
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


def divide(batch: Batch) -> Division:
    sizes = np.diff(batch.starts)
    streams = np.flatnonzero(sizes == 1)
    rows = batch.starts[streams]
    counts = np.ones(len(batch.tokens), np.int32)
    counts[rows] = batch.positions[rows] // SPAN + 1
    partials = np.concatenate(([0], np.cumsum(counts)))

    jobs, entries = _stream_jobs(batch, streams, counts[rows], partials)
    if len(streams) < len(sizes):
        # Every row is an entry, so that those of prompts need no numbers of their own.
        every = np.stack((np.arange(len(counts)), partials[:-1]), axis=1)
        jobs[:, :SEQUENCE] += len(every)
        jobs = np.concatenate((_prompt_jobs(batch, np.flatnonzero(sizes > 1)), jobs))
        entries = np.concatenate((every, entries))
    return Division(jobs, entries, partials)


def _prompt_jobs(batch: Batch, prompts: Array) -> Array:
    starts, jobs = batch.starts.tolist(), []
    for sequence in prompts.tolist():
        for first in range(starts[sequence], starts[sequence + 1], BLOCK_TOKENS):
            last = min(first + BLOCK_TOKENS, starts[sequence + 1])
            jobs.append((first, last, sequence, 0, int(batch.positions[last - 1]) + 1))
    return np.array(jobs)


def _stream_jobs(
    batch: Batch, streams: Array, spans: Array, partials: Array
) -> tuple[Array, Array]:
    """Two sequences have a page in common only if they are the same up to its end."""
    sequences = np.repeat(streams, spans)
    rows = batch.starts[sequences]
    span = np.arange(len(rows)) - np.repeat(np.cumsum(spans) - spans, spans)
    ends = np.minimum((span + 1) * SPAN, batch.positions[rows] + 1)
    last_pages = batch.page_table[sequences, (ends - 1) // PAGE_SIZE]
    order = np.argsort(last_pages)

    ranked, places = last_pages[order], np.arange(len(order))
    firsts = np.flatnonzero((places - np.searchsorted(ranked, ranked)) % BLOCK_TOKENS == 0)
    leaders, lasts = order[firsts], np.append(firsts, len(order))[1:]
    furthest = np.maximum.reduceat(ends[order], firsts)  # a stream's guesses share its last page
    jobs = firsts, lasts, sequences[leaders], span[leaders] * SPAN, furthest
    return np.array(jobs).T, np.array((rows, partials[rows] + span)).T[order]
