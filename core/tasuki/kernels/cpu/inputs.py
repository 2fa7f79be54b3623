"""A step's inputs and the cache's pages, as the fixed arrays that a recording refers to."""

import numpy as np
from torch import Tensor

from tasuki.kernels.cpu import spans, storing
from tasuki.kernels.cpu.program import Live, live
from tasuki.kernels.cpu.tile import PAGE_SIZE
from tasuki.kernels.interface import STATES, AttentionShape, Batch, CacheShape, Capacity


class GroupInputs:
    def __init__(self, shape: AttentionShape, pages: Tensor, capacity: Capacity) -> None:
        self.shape = shape
        entries = spans.most_entries(capacity.tokens, capacity.sequences, capacity.context)
        self.slots = live(capacity.tokens, dtype=np.int32)
        self.jobs, self.entries = live(entries, 5, dtype=np.int32), live(entries, 2, dtype=np.int32)
        self.first_partials = live(capacity.tokens + 1, dtype=np.int32)
        table_width = (capacity.context + spans.SPAN) // PAGE_SIZE  # a prefetch may read on
        self.page_table = live(capacity.sequences, table_width, dtype=np.int32)
        heads = len(pages), shape.layers, shape.kv_heads
        blocks = pages.numpy()[:, : storing.page_words(shape)].reshape(*heads, -1)
        keys, values = np.split(blocks, [storing.key_words(shape.head_dim)], axis=-1)
        self.keys = keys.reshape(*heads, -1, PAGE_SIZE)
        self.values = values.reshape(*heads, PAGE_SIZE // 2, -1)

    def load(self, batch: Batch, group: int) -> None:
        division = spans.divide(batch, batch.page_table[group], self.shape.window)
        self.slots.fill(batch.slots[group])
        self.jobs.fill(division.jobs)
        self.entries.fill(division.entries)
        self.first_partials.fill(division.partials)
        self.page_table.fill(batch.page_table[group])


class Inputs:
    def __init__(self, shape: CacheShape, pages: Tensor, capacity: Capacity) -> None:
        """`pages` are of the words that `storing` describes."""
        self.tokens, self.positions = (live(capacity.tokens, dtype=np.int32) for _ in range(2))
        self.picks = live(capacity.sequences, dtype=np.int32)
        self.groups = [GroupInputs(group, pages, capacity) for group in shape.groups]
        self.delta, self.floats = shape.delta, pages.numpy().view(np.float32)
        state_pages = self.delta.pages(pages[0].nbytes) if self.delta else 0
        self.starts = live(capacity.sequences + 1, dtype=np.int32)
        self.states = live(capacity.sequences, STATES + 2 * state_pages, dtype=np.int32)
        self._multiples: dict[tuple[int, int], tuple[Live, Live]] = {}

    def multiple(self, rows: Live, times: int) -> Live:
        """Integers, of which each batch has so many for each of those rows."""
        key = rows.count.ctypes.data, times
        if key not in self._multiples:
            counted = Live(self.tokens.array, rows.count)  # which does not keep their buffer
            self._multiples[key] = counted, live(times * len(rows.array), dtype=np.int32)
        return self._multiples[key][1]

    def load(self, batch: Batch) -> None:
        """Make `batch` the input of the next replay."""
        self.tokens.fill(batch.tokens)
        self.positions.fill(batch.positions)
        self.picks.fill(batch.picks)
        for number, group in enumerate(self.groups):
            group.load(batch, number)
        if self.delta:
            self.starts.fill(batch.starts)
            self.states.fill(batch.states)
        for (_, times), (rows, multiple) in self._multiples.items():
            multiple.count[0] = times * rows.count[0]
