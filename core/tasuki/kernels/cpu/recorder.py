"""The decoder's operations, recorded as a program over fixed buffers."""

import weakref
from collections import defaultdict

import numpy as np
from torch import Tensor

from tasuki.kernels.cpu import attention, linear, packing, rowwise, spans, storing
from tasuki.kernels.cpu.native import Array
from tasuki.kernels.cpu.program import Live, Program, live, zeros
from tasuki.kernels.cpu.tile import PAGE_SIZE, PANEL, TILE_ROWS
from tasuki.kernels.interface import AttentionShape, Batch, Capacity, Linear, Norm, Rotary

# Rough speeds of one core, by which calls are divided.
BYTES_PER_NS = 20
PRODUCTS_PER_NS = 200
ELEMENTS_PER_NS = 2
ATTENTION_ROW_NS = 20_000

FLOATS_IN_CACHE_LINE = 16


class Recorder:
    def __init__(
        self, shape: AttentionShape, pages: Tensor, capacity: Capacity, threads: int
    ) -> None:
        """`pages` are of the words that `storing` describes."""
        self.program = Program()
        self._shape = shape
        self._tokens, self._positions, self._slots = (
            live(capacity.tokens, dtype=np.int32) for _ in range(3)
        )
        entries = spans.most_entries(capacity.tokens, capacity.sequences, capacity.context)
        self._jobs, self._entries = (
            live(entries, 5, dtype=np.int32),
            live(entries, 2, dtype=np.int32),
        )
        self._first_partials = live(capacity.tokens + 1, dtype=np.int32)
        self._partials = zeros(entries, shape.heads, attention.partial_width(shape.head_dim))
        self._picks = live(capacity.sequences, dtype=np.int32)
        table_width = (capacity.context + spans.SPAN) // PAGE_SIZE  # a prefetch may read on
        self._page_table = live(capacity.sequences, table_width, dtype=np.int32)
        floats, integers = attention.scratch_widths(shape.head_dim)
        self._scratch = zeros(threads, TILE_ROWS + 1, floats)
        self._integers = zeros(threads, TILE_ROWS, integers, dtype=np.int32)
        self._spare: defaultdict[tuple[int, int], list[Array]] = defaultdict(list)

        heads = len(pages), shape.layers, shape.kv_heads
        blocks = pages.numpy().reshape(*heads, -1)
        keys, values = np.split(blocks, [storing.key_words(shape.head_dim)], axis=-1)
        self._keys = keys.reshape(*heads, -1, PAGE_SIZE)
        self._values = values.reshape(*heads, PAGE_SIZE // 2, -1)
        self._words = self._integers.view(blocks.dtype)

    def load(self, batch: Batch) -> None:
        """Make `batch` the input of the next replay."""
        self._tokens.fill(batch.tokens)
        self._positions.fill(batch.positions)
        self._slots.fill(batch.slots)
        division = spans.divide(batch)
        self._jobs.fill(division.jobs)
        self._entries.fill(division.entries)
        self._first_partials.fill(division.partials)
        self._picks.fill(batch.picks)
        self._page_table.fill(batch.page_table)

    def embed(self, table: Linear) -> Live:
        out = self._rows(self._tokens, table.inputs)
        embed = packing.OF_PACKED[table.weight.dtype].embed
        self.program.add(embed, self._tokens, table.weight.numpy(), out, row_ns=4 * table.inputs)
        return out

    def rotation(self, rotary: Rotary) -> Live:
        width = self._shape.head_dim
        out = self._rows(self._positions, width)
        arguments = self._positions, rotary.frequencies.numpy(), float(rotary.scale), out
        self.program.add(rowwise.rotation, *arguments, row_ns=10 * width)
        return out

    def linear(self, x: Live, layer: Linear) -> Live:
        out = self._rows(x, layer.outputs)
        form = packing.OF_PACKED[layer.weight.dtype]
        if form.fix_inputs:
            fix, words = form.fix_inputs
            held = self._rows(x, words(layer.inputs))
            floats, x = x, Live(held.array.view(np.int32), x.count)
            self.program.add(fix, floats, x, row_ns=layer.inputs / ELEMENTS_PER_NS)
        self.program.add(
            linear.linear,
            *(x, layer.weight.numpy(), _vector(layer.bias), out, form.tile_rows),
            fixed_ns=layer.weight.nbytes / BYTES_PER_NS,
            row_ns=layer.weight.numel() / PRODUCTS_PER_NS,
        )
        return out

    def add_norm(self, x: Live, residual: Live | None, norm: Norm) -> tuple[Live, Live]:
        width = len(norm.weight)
        out, total = self._rows(x, width), self._rows(x, width)
        addend = residual or np.empty((0, width), np.float32)
        arguments = x, addend, _vector(norm.weight), float(norm.epsilon), out, total
        self.program.add(rowwise.add_norm, *arguments, row_ns=width / ELEMENTS_PER_NS)
        return out, total

    def rotate_store(
        self, qkv: Live, rotation: Live, head_norms: tuple[Norm, Norm] | None, layer: int
    ) -> Live:
        query_norm, key_norm = (each.weight for each in head_norms) if head_norms else (None, None)
        epsilon = float(head_norms[0].epsilon if head_norms else 0)
        self.program.add(
            storing.rotate_store,
            *(qkv, rotation, _vector(query_norm), _vector(key_norm), epsilon),
            *(self._slots, self._keys[:, layer], self._values[:, layer], self._words),
            row_ns=qkv.array.shape[1],
        )
        return qkv

    def attend(self, queries: Live, layer: int) -> Live:
        width = self._shape.heads * self._shape.head_dim
        out = self._rows(queries, width)
        self.program.add(
            attention.attend,
            Live(queries.array[:, :width], queries.count),
            *(self._positions, self._jobs, self._entries, self._page_table),
            *(
                self._keys[:, layer],
                self._values[:, layer],
                self._partials,
                self._scratch,
                self._integers,
            ),
            row_ns=ATTENTION_ROW_NS,
        )
        arguments = out, self._first_partials, self._partials, self._shape.head_dim
        self.program.add(attention.finish, *arguments, row_ns=width)
        return out

    def gate(self, gate_up: Live) -> Live:
        width = gate_up.array.shape[1] // 2
        out = self._rows(gate_up, width)
        self.program.add(rowwise.gate, gate_up, out, row_ns=width / ELEMENTS_PER_NS)
        return out

    def pick(self, x: Live) -> Live:
        width = x.array.shape[1]
        out = self._rows(self._picks, width)
        self.program.add(rowwise.pick, self._picks, x, out, row_ns=width / ELEMENTS_PER_NS)
        return out

    def _rows(self, like: Live, width: int) -> Live:
        """A buffer with as many rows as `like`. It is reused once the decoder has dropped it."""
        # Whole panels, and an odd number of cache lines so that rows spread over the cache's sets.
        lines = -(-(width + -width % PANEL) // FLOATS_IN_CACHE_LINE) | 1
        stride = lines * FLOATS_IN_CACHE_LINE
        spare = self._spare[len(like.array), stride]
        buffer = spare.pop() if spare else zeros(len(like.array), stride)
        rows = Live(buffer[:, :width], like.count)
        weakref.finalize(rows, spare.append, buffer)
        return rows


def _vector(vector: Tensor | None) -> Array:
    return np.empty(0, np.float32) if vector is None else vector.numpy()
