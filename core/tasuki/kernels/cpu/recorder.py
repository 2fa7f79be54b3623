"""The decoder's operations, recorded as programs over fixed buffers."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from tasuki.kernels.cpu import attention, experts, linear, packing, recurrence, rowwise, storing
from tasuki.kernels.cpu.inputs import Inputs
from tasuki.kernels.cpu.native import Array
from tasuki.kernels.cpu.program import Live, Program, live, zeros
from tasuki.kernels.cpu.tile import PANEL, TILE_ROWS
from tasuki.kernels.interface import (
    Activation,
    DeltaRule,
    Experts,
    HeadNorms,
    Linear,
    Norm,
    Rotary,
    Store,
)

# Rough speeds of one core, by which calls are divided.
BYTES_PER_NS = 20
PRODUCTS_PER_NS = 200
ELEMENTS_PER_NS = 2
ATTENTION_ROW_NS = 20_000

FLOATS_IN_CACHE_LINE = 16


class Recorder:
    def __init__(self, inputs: Inputs, threads: int) -> None:
        self.inputs = inputs
        self.program = Program()
        # Programs that come before that one, each with rows to sum over the ranks after it.
        self.earlier: list[tuple[Program, Live]] = []
        self._threads = threads
        self._spare: defaultdict[tuple[int, int], list[Array]] = defaultdict(list)
        # For arrays that are used within one operation, and so can serve all that are alike.
        self._scratch: Callable[..., Array] = functools.cache(
            lambda purpose, *shape, dtype=np.float32: zeros(*shape, dtype=dtype)
        )

    def embed(self, table: Linear) -> Live:
        tokens, embed = self.inputs.tokens, packing.OF_PACKED[table.weight.dtype].embed
        out = self._rows(tokens, table.inputs)
        self.program.add(embed, tokens, table.weight.numpy(), out, row_ns=4 * table.inputs)
        return out

    def rotation(self, rotary: Rotary) -> Live:
        out = self._rows(self.inputs.positions, 2 * len(rotary.frequencies))
        arguments = self.inputs.positions, rotary.frequencies.numpy(), rotary.scales.numpy(), out
        self.program.add(rowwise.rotation, *arguments, row_ns=10 * out.width)
        return out

    def linear(self, x: Live, layer: Linear) -> Live:
        out, height = self._rows(x, layer.outputs), packing.OF_PACKED[layer.weight.dtype].tile_rows
        self.program.add(
            linear.linear,
            *(self._operand(x, layer), layer.weight.numpy(), _vector(layer.bias), out, height),
            fixed_ns=layer.weight.nbytes / BYTES_PER_NS,
            row_ns=layer.weight.numel() / PRODUCTS_PER_NS,
        )
        return out

    def add_norm(self, x: Live, residual: Live | None, norm: Norm) -> tuple[Live, Live]:
        out, total = self._rows(x, x.width), self._rows(x, x.width)
        addend = residual or np.empty((0, x.width), np.float32)
        self._by_row(
            rowwise.add_norm, x, addend, _vector(norm.weight), float(norm.epsilon), out, total
        )
        return out, total

    def rotate_store(
        self, qkv: Live, rotation: Live, norms: HeadNorms | None, store: Store
    ) -> Live:
        group = self.inputs.groups[store.group]
        weights = (norms.query.weight, norms.key.weight) if norms else (None, None)
        dim, values_normed = rotation.width, bool(norms and norms.values)
        self.program.add(
            storing.rotate_store,
            *(qkv, rotation, group.shape.heads, _vector(weights[0]), _vector(weights[1])),
            *(np.ones(dim * values_normed, np.float32), float(norms.query.epsilon if norms else 0)),
            *(group.slots, group.keys[:, store.layer], group.values[:, store.layer]),
            self._scratch("words", self._threads, dim + 32, dtype=group.keys.dtype),
            row_ns=qkv.width,
        )
        return self.columns(qkv, 0, group.shape.heads * dim)

    def attend(self, queries: Live, store: Store) -> Live:
        group, out = self.inputs.groups[store.group], self._rows(queries, queries.width)
        shape, (floats, integers) = group.shape, attention.scratch_widths(group.shape.head_dim)
        partials = self._scratch(
            "partials",
            len(group.entries.array),
            shape.heads,
            attention.partial_width(shape.head_dim),
        )
        self.program.add(
            attention.attend,
            *(queries, self.inputs.positions, shape.window, group.jobs, group.entries),
            *(group.page_table, group.keys[:, store.layer], group.values[:, store.layer], partials),
            self._scratch("scores", self._threads, TILE_ROWS + 1, floats),
            self._scratch("weights", self._threads, TILE_ROWS, integers, dtype=np.int32),
            row_ns=ATTENTION_ROW_NS,
        )
        self._by_row(attention.finish, out, group.first_partials, partials, shape.head_dim)
        return out

    def recur(self, x: Live, rule: DeltaRule, store: Store) -> Live:
        inputs, shape = self.inputs, self.inputs.delta
        assert shape
        out, heads = self._rows(x, shape.value_heads * shape.value_dim), shape.value_heads
        sizes = np.array(
            [shape.key_heads, shape.key_dim, shape.row, shape.cell, store.layer * heads]
        )
        width = max(shape.key_dim + -shape.key_dim % FLOATS_IN_CACHE_LINE, shape.row)
        self.program.add(
            recurrence.recur,
            *(x, inputs.starts, inputs.states, inputs.floats, sizes, rule.taps.numpy()),
            np.stack((rule.rates.numpy(), rule.biases.numpy()), axis=1),
            *(rule.norm.weight.numpy(), float(rule.norm.epsilon), out),
            self._scratch("heads", self._threads, recurrence.SCRATCH_ROWS, width),
            row_ns=heads * shape.cell / 10,
        )
        return out

    def gate(self, gates: Live, activation: Activation, ups: Live | None = None) -> Live:
        if not ups:
            half = gates.width // 2
            gates, ups = self.columns(gates, 0, half), self.columns(gates, half, half)
        out = self._rows(ups, ups.width)
        self._by_row(rowwise.gate, out, gates, int(activation), ups)
        return out

    def experts(self, x: Live, scores: Live, mixture: Experts) -> Live:
        count, shape = len(mixture.scales), (len(x.array), mixture.chosen)
        chosen, places = (
            Live(self._scratch(name, *shape, dtype=np.int64), x.count)
            for name in ("chosen", "places")
        )
        weights, tokens = self._scratch("shares", *shape), self.inputs.multiple(x, mixture.chosen)
        runs, scales = live(count, 3, dtype=np.int64), mixture.scales.numpy()
        self._by_row(experts.route, scores, scales, int(mixture.renormalised), chosen, weights)
        sorting = places, tokens, runs.array, runs.count, np.zeros(count, np.int64)
        self.program.add(experts.sort, chosen, *sorting, row_ns=0)
        pairs = self._picked(tokens, self._operand(x, mixture.gate_up))
        inner = self.gate(self._grouped(pairs, mixture.gate_up, runs), mixture.activation)
        results = self._grouped(self._operand(inner, mixture.down), mixture.down, runs)
        out = self._rows(x, x.width)
        self._by_row(experts.gather, out, results, places, weights)
        return out

    def combine(self, x: Live, x_scale: float, y: Live, y_scale: float) -> Live:
        out = self._rows(x, x.width)
        self._by_row(rowwise.combine, x, float(x_scale), y, float(y_scale), out)
        return out

    def cap(self, x: Live, limit: float) -> Live:
        """In place: it is only for logits."""
        self._by_row(rowwise.cap, x, float(limit))
        return x

    def pick(self, x: Live) -> Live:
        return self._picked(self.inputs.picks, x)

    def columns(self, x: Live, start: int, width: int) -> Live:
        return Live(x.array[:, start : start + width], x.count, x)

    def spread(self, x: Live, start: int, width: int) -> Live:
        out = self._rows(x, width)
        self._by_row(rowwise.spread, out, x, start)
        return out

    def reduce(self, x: Live) -> Live:
        """With its padding, so that the rows are one run of memory."""
        shape = len(x.array), x.array.strides[0] // x.array.itemsize
        whole = np.lib.stride_tricks.as_strided(x.array, shape)
        self.earlier.append((self.program, Live(whole, x.count)))
        self.program = Program()
        return x

    def _by_row(self, kernel: Callable[..., None], rows: Live, *arguments: Any) -> None:
        self.program.add(kernel, rows, *arguments, row_ns=rows.width / ELEMENTS_PER_NS)

    def _picked(self, picks: Live, x: Live) -> Live:
        out = self._rows(picks, x.width)
        self._by_row(rowwise.pick, out, picks, Live(x.array.view(np.float32), x.count))
        return Live(out.array.view(x.array.dtype), out.count, out)

    def _operand(self, x: Live, layer: Linear) -> Live:
        """In the form that the layer's weights are multiplied by."""
        if not (fixing := packing.OF_PACKED[layer.weight.dtype].fix_inputs):
            return x
        held = self._rows(x, fixing[1](layer.inputs))
        words = Live(held.array.view(np.int32), x.count, held)
        self._by_row(fixing[0], x, words)
        return words

    def _grouped(self, x: Live, layer: Linear, runs: Live) -> Live:
        out, count = self._rows(x, layer.outputs), len(runs.array)
        arguments = x, layer.weight.numpy(), len(layer.weight) // count, out
        height, row_ns = (
            packing.OF_PACKED[layer.weight.dtype].tile_rows,
            layer.weight.nbytes / count,
        )
        self.program.add(experts.multiply, runs, *arguments, height, row_ns=row_ns / BYTES_PER_NS)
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
