"""The one matrix product, on a tile of outputs that stays in registers.

Linear layers and both halves of attention are loops around it. Each output is summed in the order
of its inputs whatever the tile's height, so a row's result does not depend on its batch.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features

from tasuki.kernels.cpu.fixed_point import BLOCK
from tasuki.kernels.cpu.native import F16, F32, I8, I16, I32, I64, call, emit_prefetch, intrinsic

_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_WIDE = "+avx512f" in _FEATURES

LANES = 16 if _WIDE else 8
PANEL = 2 * LANES  # a tile's columns
TILE_ROWS = 12 if _WIDE else 5  # two sums a row, with registers to spare for the operands
PAGE_SIZE = 16  # rows, or tokens

FLOATS, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)


@intrinsic
def multiply_tile(_: Any, rows: Any, depth: Any, a: Any, b: Any, out: Any, ahead: Any) -> Any:
    """out[rows, PANEL] = a[rows, depth] @ b[depth, PANEL].

    `a` and `out` are (pointer, bytes a row), in float32. `b` is (left half, right half, bytes a
    row), in float32 or float16 (as uint16). If its rows are in pages, then a page table and the
    bytes a page follow, and the halves are those of page 0. `ahead` is another such `b` to prefetch
    meanwhile.

    If `b` is int32, then it and `a` are in `fixed_point`'s form, and `depth` counts its words.
    """

    def generate(_context: Any, builder: Any, _: Any, values: Any) -> None:
        kind = _FixedTile if b[0].dtype == types.int32 else _Tile
        tile = kind(builder, b[0].dtype.bitwidth, values[1:])
        done = builder.append_basic_block()
        switch = builder.switch(values[0], done)
        for height in range(1, TILE_ROWS + 1):
            case = builder.append_basic_block()
            switch.add_case(I64(height), case)
            builder.position_at_end(case)
            tile.emit(height)
            builder.branch(done)
        builder.position_at_end(done)

    return types.void(types.int64, types.int64, a, b, out, ahead), generate


class _Tile:
    """Writes the loop for one height of tile. Lists of sums have each row's two halves in turn."""

    def __init__(self, builder: Any, bits: int, operands: list[Any]) -> None:
        self._builder = builder
        self._bits = bits
        self._depth, *matrices = operands
        self._a, self._b, self._out, self._ahead = (
            cgutils.unpack_tuple(builder, matrix) for matrix in matrices
        )

    def emit(self, height: int) -> None:
        a_rows = [self._row(self._a, I64(row)) for row in range(height)]
        for index, total in enumerate(self._multiply(a_rows)):
            out_row = self._row(self._out, I64(index // 2))
            self._builder.store(total, self._element(out_row, FLOATS, I64(index % 2)), align=4)

    def _multiply(self, a_rows: list[Any]) -> list[Any]:
        builder, sums = self._builder, self._zeros(FLOATS, a_rows)
        with self._rows_of_b() as (k, b, ahead):
            halves = self._load(b, ahead, ir.VectorType(F16 if self._bits == 16 else F32, LANES))
            widened = [builder.fpext(half, FLOATS) for half in halves]
            for index, total in enumerate(sums):
                factor = self._splat(a_rows[index // 2], FLOATS, k)
                self._add_product(total, factor, widened[index % 2])
        return list(map(builder.load, sums))

    @contextmanager
    def _rows_of_b(self) -> Iterator[tuple[Any, list[Any], list[Any]]]:
        """The loop over the depth: its index, and that row's halves in `b` and `ahead`."""
        if len(self._b) == 3:
            with _rolled_loop(self._builder, self._depth) as k:
                yield k, self._halves(self._b, k), self._halves(self._ahead, k)
            return
        with self._runs(self._depth, PAGE_SIZE) as (index, first, rows):
            b, ahead = self._page(self._b, index), self._page(self._ahead, index)
            with _rolled_loop(self._builder, rows) as row:
                yield self._builder.add(first, row), self._halves(b, row), self._halves(ahead, row)

    @contextmanager
    def _runs(self, count: Any, size: int) -> Iterator[tuple[Any, Any, Any]]:
        """A loop over `count` in runs of `size`: each one's index, start and length."""
        builder = self._builder
        with _rolled_loop(
            builder, builder.udiv(builder.add(count, I64(size - 1)), I64(size))
        ) as index:
            first = builder.mul(index, I64(size))
            yield (
                index,
                first,
                call(builder, "llvm.smin.i64", I64, builder.sub(count, first), I64(size)),
            )

    def _page(self, matrix: list[Any], index: Any) -> list[Any]:
        *starts, stride, table, page_bytes = matrix
        page = self._builder.sext(self._builder.load(self._element(table, I32, index)), I64)
        return [*self._halves([*starts, page_bytes], page), stride]

    def _halves(self, matrix: list[Any], row: Any) -> list[Any]:
        return [self._row([half, matrix[2]], row) for half in matrix[:2]]

    def _load(self, halves: list[Any], ahead: list[Any], vector: Any) -> list[Any]:
        for half in ahead[: 1 if len(self._b) > 3 else 2]:  # a row in a page is one cache line
            emit_prefetch(self._builder, half)
        return [self._builder.load(self._element(half, vector, I64(0)), align=2) for half in halves]

    def _zeros(self, vector: Any, a_rows: list[Any]) -> list[Any]:
        return [cgutils.alloca_once_value(self._builder, vector(None)) for _ in 2 * a_rows]

    def _add_product(self, total: Any, a: Any, b: Any) -> None:
        builder, name = self._builder, f"llvm.fmuladd.v{LANES}f32"
        builder.store(call(builder, name, FLOATS, a, b, builder.load(total)), total)

    def _row(self, matrix: list[Any], row: Any) -> Any:
        pointer, stride = matrix
        return self._element(pointer, I8, self._builder.mul(row, stride))

    def _element(self, pointer: Any, kind: Any, index: Any) -> Any:
        return self._builder.gep(self._builder.bitcast(pointer, kind.as_pointer()), [index])

    def _splat(self, row: Any, vector: Any, index: Any) -> Any:
        scalar = self._builder.load(self._element(row, vector.element, index))
        first = self._builder.insert_element(vector(ir.Undefined), scalar, I32(0))
        return self._builder.shuffle_vector(first, first, WORDS(None))


class _FixedTile(_Tile):
    def _multiply(self, a_rows: list[Any]) -> list[Any]:
        builder, sums = self._builder, self._zeros(FLOATS, a_rows)
        pairs = builder.sub(self._depth, I64(1))
        with self._runs(pairs, BLOCK // 2) as (block, first, count):
            exact = self._zeros(WORDS, a_rows)
            with _rolled_loop(builder, count) as step:
                k = builder.add(first, step)
                halves = self._load(self._halves(self._b, k), self._halves(self._ahead, k), WORDS)
                for index, total in enumerate(exact):
                    products = self._dots(
                        self._splat(a_rows[index // 2], WORDS, k), halves[index % 2]
                    )
                    builder.store(builder.add(builder.load(total), products), total)
            for index, total in enumerate(sums):
                scale = self._splat(a_rows[index // 2], FLOATS, builder.add(pairs, block))
                self._add_product(total, scale, builder.sitofp(builder.load(exact[index]), FLOATS))
        scales = self._load(self._halves(self._b, pairs), [], FLOATS)
        return [builder.fmul(builder.load(x), scales[index % 2]) for index, x in enumerate(sums)]

    def _dots(self, a: Any, b: Any) -> Any:
        """Of each word's pair, in the form that LLVM makes one instruction of."""
        builder, shorts = self._builder, ir.VectorType(I16, 2 * LANES)
        wide = (
            builder.sext(builder.bitcast(x, shorts), ir.VectorType(I32, 2 * LANES)) for x in (a, b)
        )
        products = builder.mul(*wide)
        lanes = (WORDS(list(range(odd, 2 * LANES, 2))) for odd in (0, 1))
        return builder.add(*(builder.shuffle_vector(products, products, each) for each in lanes))


@contextmanager
def _rolled_loop(builder: Any, count: Any) -> Iterator[Any]:
    """A loop that LLVM may not unroll: the tile fills the registers, and a second one spills."""
    with cgutils.for_range(builder, count) as loop:
        yield loop.index
        last_block = builder.block
    module = builder.module
    hints = ir.MDValue(module, [], name=str(len(module.metadata)))
    hints.operands = hints, module.add_metadata(["llvm.loop.unroll.disable"])
    last_block.terminator.set_metadata("llvm.loop", hints)
