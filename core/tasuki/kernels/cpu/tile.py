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

from tasuki.kernels.cpu.native import F16, F32, I8, I32, I64, call, emit_prefetch, intrinsic

_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_WIDE = "+avx512f" in _FEATURES

LANES = 16 if _WIDE else 8
PANEL = 2 * LANES  # a tile's columns
TILE_ROWS = 12 if _WIDE else 5  # two sums a row, with registers to spare for the operands

PAGE_SIZE = 16  # rows, or tokens

VECTOR = ir.VectorType(F32, LANES)


@intrinsic
def multiply_tile(_: Any, rows: Any, depth: Any, a: Any, b: Any, out: Any, ahead: Any) -> Any:
    """out[rows, PANEL] = a[rows, depth] @ b[depth, PANEL].

    `a` and `out` are (pointer, bytes a row), in float32. `b` is (left half, right half, bytes a
    row), in float32, float16 (as uint16), or pairs of bfloat16 (as uint32, holding both halves).
    If its rows are in pages, then a page table and the bytes a page follow, and the halves are
    those of page 0. `ahead` is another such `b` to prefetch meanwhile.
    """

    def generate(_context: Any, builder: Any, _: Any, values: Any) -> None:
        tile = _Tile(builder, b[0].dtype, values[1:])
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
    """Writes the loop for one height of tile."""

    def __init__(self, builder: Any, b_type: Any, operands: list[Any]) -> None:
        self._builder = builder
        self._b_type = b_type
        self._depth, *matrices = operands
        self._a, self._b, self._out, self._ahead = (
            cgutils.unpack_tuple(builder, x) for x in matrices
        )
        self._paged = len(self._b) > 3

    def emit(self, height: int) -> None:
        builder = self._builder
        a_rows = [self._row(self._a, I64(row), F32) for row in range(height)]
        out_rows = [self._row(self._out, I64(row), VECTOR) for row in range(height)]
        outs = [builder.gep(row, [I64(half)]) for row in out_rows for half in (0, 1)]
        sums = [cgutils.alloca_once_value(builder, VECTOR(None)) for _ in outs]
        with self._rows_of_b() as (k, b, ahead):
            # A row in a page is one cache line, as is a row of pairs.
            for half in ahead[: 1 if self._paged or self._b_type == types.uint32 else 2]:
                emit_prefetch(builder, half)
            halves = self._widen(*b)
            for row, a_row in enumerate(a_rows):
                factor = self._splat(builder.load(builder.gep(a_row, [k])))
                for half, total in zip(halves, sums[2 * row : 2 * row + 2], strict=True):
                    operands = factor, half, builder.load(total)
                    builder.store(
                        call(builder, f"llvm.fmuladd.v{LANES}f32", VECTOR, *operands), total
                    )
        for total, out in zip(sums, outs, strict=True):
            builder.store(builder.load(total), out, align=4)

    @contextmanager
    def _rows_of_b(self) -> Iterator[tuple[Any, list[Any], list[Any]]]:
        """The loop over the depth: its index, and that row's halves in `b` and `ahead`."""
        builder = self._builder

        def halves(matrix: list[Any], row: Any) -> list[Any]:
            return [self._row([half, matrix[2]], row, I8) for half in matrix[:2]]

        def in_page(matrix: list[Any], index: Any) -> list[Any]:
            *starts, stride, table, page_bytes = matrix
            page = builder.sext(builder.load(builder.gep(table, [index])), I64)
            return [*halves([*starts, page_bytes], page), stride]

        if not self._paged:
            with _rolled_loop(builder, self._depth) as k:
                yield k, halves(self._b, k), halves(self._ahead, k)
            return
        pages = builder.udiv(builder.add(self._depth, I64(PAGE_SIZE - 1)), I64(PAGE_SIZE))
        with _rolled_loop(builder, pages) as index:
            b, ahead = in_page(self._b, index), in_page(self._ahead, index)
            first = builder.mul(index, I64(PAGE_SIZE))
            rows = call(
                builder, "llvm.smin.i64", I64, builder.sub(self._depth, first), I64(PAGE_SIZE)
            )
            with _rolled_loop(builder, rows) as row:
                yield builder.add(first, row), halves(b, row), halves(ahead, row)

    def _widen(self, left: Any, right: Any) -> list[Any]:
        builder = self._builder

        def load(half: Any, element: Any) -> Any:
            vector = ir.VectorType(element, LANES)
            return builder.load(builder.bitcast(half, vector.as_pointer()), align=2)

        if self._b_type == types.uint32:
            # A bfloat16 is the top of a float32, so a shift and a mask widen both exactly.
            pairs = load(left, I32)
            low = builder.shl(pairs, pairs.type([16] * LANES))
            high = builder.and_(pairs, pairs.type([-(1 << 16)] * LANES))
            return [builder.bitcast(half, VECTOR) for half in (low, high)]
        if self._b_type == types.uint16:
            return [builder.fpext(load(half, F16), VECTOR) for half in (left, right)]
        return [load(half, F32) for half in (left, right)]

    def _row(self, matrix: list[Any], row: Any, element: Any) -> Any:
        builder, (pointer, stride) = self._builder, matrix
        start = builder.gep(builder.bitcast(pointer, I8.as_pointer()), [builder.mul(row, stride)])
        return builder.bitcast(start, element.as_pointer())

    def _splat(self, scalar: Any) -> Any:
        first = self._builder.insert_element(VECTOR(ir.Undefined), scalar, I32(0))
        return self._builder.shuffle_vector(first, first, ir.VectorType(I32, LANES)(None))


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
