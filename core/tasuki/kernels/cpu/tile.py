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

from tasuki.kernels.cpu import eight_bit
from tasuki.kernels.cpu.fixed_point import BLOCK
from tasuki.kernels.cpu.native import (
    F16,
    F32,
    I8,
    I16,
    I32,
    I64,
    call,
    emit_prefetch,
    emit_scale,
    emit_splat,
    intrinsic,
)
from tasuki.settings import CPU_PAGE_SIZE

_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_WIDE = "+avx512f" in _FEATURES

_BYTE_PRODUCTS = ("+avx512vnni" if _WIDE else "+avxvnni") in _FEATURES.split(",")
LANES = 16 if _WIDE else 8
PANEL = 2 * LANES  # a tile's columns
TILE_ROWS = 12 if _WIDE else 5  # two sums a row, with registers to spare for the operands
PAGE_SIZE = CPU_PAGE_SIZE

FLOATS, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)


@intrinsic
def multiply_tile(_: Any, rows: Any, depth: Any, a: Any, b: Any, out: Any, ahead: Any) -> Any:
    """out[rows, PANEL] = a[rows, depth] @ b[depth, PANEL].

    `a` and `out` are (pointer, bytes a row), and `b` is (left half, right half, bytes a row).
    `ahead` is another such `b` to prefetch meanwhile. `out` is float32. The operands are one of:

    - float32 by float32, or by float16 (as uint16).
    - Words in `fixed_point`'s form. `depth` counts those of `b`, its scale included.
    - Unsigned words in `eight_bit`'s form, likewise.
    - Words, with the rows of `b` in pages and unscaled. A page table and a page's bytes follow its
      halves, which are those of page 0. `depth` counts pairs, and `a` has one scale after those.

    The words of keys and values may be 16 bits wide, and are then widened as they are read.
    """

    def generate(_context: Any, builder: Any, _: Any, values: Any) -> None:
        _align_stack(builder.function)
        kind = _PagedTile if len(b) > 3 else _TILES[b[0].dtype]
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
        stored = ir.VectorType(F16 if self._bits == 16 else F32, LANES)
        with _rolled_loop(builder, self._depth) as k:
            halves = self._load(self._halves(self._b, k), self._halves(self._ahead, k), stored)
            widened = [builder.fpext(half, FLOATS) for half in halves]
            for index, total in enumerate(sums):
                factor = self._splat(a_rows[index // 2], FLOATS, k)
                self._add_product(total, factor, widened[index % 2])
        return list(map(builder.load, sums))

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

    def _halves(self, matrix: list[Any], row: Any) -> list[Any]:
        return [self._row([half, matrix[2]], row) for half in matrix[:2]]

    def _load(self, halves: list[Any], ahead: list[Any], vector: Any) -> list[Any]:
        for half in ahead:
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
        return emit_splat(self._builder, scalar, vector)


class _FixedTile(_Tile):
    def _multiply(self, a_rows: list[Any]) -> list[Any]:
        builder, sums = self._builder, self._zeros(FLOATS, a_rows)
        pairs = builder.sub(self._depth, I64(1))
        with self._runs(pairs, BLOCK // 2) as (block, first, count):
            exact = self._zeros(WORDS, a_rows)
            b, ahead = ([*self._halves(x, first), x[2]] for x in (self._b, self._ahead))
            self._add_run(exact, a_rows, first, count, b, ahead)
            for index, total in enumerate(sums):
                scale = self._splat(a_rows[index // 2], FLOATS, builder.add(pairs, block))
                self._add_product(total, scale, builder.sitofp(builder.load(exact[index]), FLOATS))
        return self._scaled(sums, pairs)

    @property
    def _stored(self) -> Any:
        return ir.VectorType(ir.IntType(self._bits), LANES)

    def _scaled(self, sums: list[Any], last_row: Any) -> list[Any]:
        builder, words = (
            self._builder,
            self._load(self._halves(self._b, last_row), [], self._stored),
        )
        scales = [emit_scale(builder, half, WORDS) for half in words]
        return [builder.fmul(builder.load(x), scales[index % 2]) for index, x in enumerate(sums)]

    def _add_run(
        self,
        exact: list[Any],
        a_rows: list[Any],
        first: Any,
        count: Any,
        b: list[Any],
        ahead: list[Any],
    ) -> None:
        """`b` and `ahead` begin at the run's first row."""
        builder = self._builder
        with _rolled_loop(builder, count) as row:
            halves = self._load(self._halves(b, row), self._halves(ahead, row), self._stored)
            for index, total in enumerate(exact):
                pair = self._splat(a_rows[index // 2], WORDS, builder.add(first, row))
                builder.store(self._add_dots(builder.load(total), pair, halves[index % 2]), total)

    def _add_dots(self, total: Any, a: Any, b: Any) -> Any:
        """Of each word's pair, in the form that LLVM makes one instruction of."""
        builder, wide = self._builder, ir.VectorType(I32, 2 * LANES)
        halves = (ir.VectorType(ir.IntType(x.type.element.width // 2), 2 * LANES) for x in (a, b))
        pairs = (builder.bitcast(x, kind) for x, kind in zip((a, b), halves, strict=True))
        products = builder.mul(*(builder.sext(each, wide) for each in pairs))
        lanes = (WORDS(list(range(odd, 2 * LANES, 2))) for odd in (0, 1))
        dots = builder.add(*(builder.shuffle_vector(products, products, each) for each in lanes))
        return builder.add(total, dots)


class _ByteTile(_FixedTile):
    def _multiply(self, a_rows: list[Any]) -> list[Any]:
        builder, size = self._builder, I64(eight_bit.BLOCK_WORDS)
        words = builder.sub(self._depth, I64(1))
        blocks = builder.udiv(words, size)
        offsets = [self._splat(row, FLOATS, builder.add(words, blocks)) for row in a_rows]
        sums = [cgutils.alloca_once_value(builder, each) for each in offsets for _ in range(2)]
        with _rolled_loop(builder, blocks) as block:
            first, exact = builder.mul(block, size), self._zeros(WORDS, a_rows)
            b, ahead = ([*self._halves(x, first), x[2]] for x in (self._b, self._ahead))
            self._add_run(exact, a_rows, first, size, b, ahead)
            for index, total in enumerate(sums):
                scale = self._splat(a_rows[index // 2], FLOATS, builder.add(words, block))
                self._add_product(total, scale, builder.sitofp(builder.load(exact[index]), FLOATS))
        return self._scaled(sums, words)

    def _add_dots(self, total: Any, a: Any, b: Any) -> Any:
        """Without the instruction for four bytes, the even ones are a pair and so are the odd."""
        builder, shorts = self._builder, ir.VectorType(I16, 2 * LANES)
        if _BYTE_PRODUCTS:
            operands = (builder.bitcast(x, ir.VectorType(I8, 4 * LANES)) for x in (b, a))
            return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", WORDS, total, *operands)
        a, b = builder.bitcast(a, shorts), builder.bitcast(b, shorts)
        for shift in (shorts(8), shorts(0)):
            signed = builder.ashr(builder.shl(a, shift), shorts(8))
            unsigned = builder.lshr(builder.shl(b, shift), shorts(8))
            total = super()._add_dots(
                total, *(builder.bitcast(x, WORDS) for x in (signed, unsigned))
            )
        return total


class _PagedTile(_FixedTile):
    def _multiply(self, a_rows: list[Any]) -> list[Any]:
        builder, exact = self._builder, self._zeros(WORDS, a_rows)
        with self._runs(self._depth, PAGE_SIZE // 2) as (index, first, count):
            b, ahead = self._page(self._b, index), self._page(self._ahead, index)
            self._add_run(exact, a_rows, first, count, b, ahead)
        sums = (builder.sitofp(builder.load(each), FLOATS) for each in exact)
        scales = [self._splat(row, FLOATS, self._depth) for row in a_rows]
        return [builder.fmul(total, scales[index // 2]) for index, total in enumerate(sums)]

    def _page(self, matrix: list[Any], index: Any) -> list[Any]:
        *starts, stride, table, page_bytes = matrix
        page = self._builder.sext(self._builder.load(self._element(table, I32, index)), I64)
        return [*self._halves([*starts, page_bytes], page), stride]


_TILES = {
    types.float32: _Tile,
    types.uint16: _Tile,
    types.int32: _FixedTile,
    types.int16: _FixedTile,
    types.uint32: _ByteTile,
}


def _align_stack(function: Any) -> None:
    """Sums are spilled there, and one that lies across two pages slows the tile by a tenth."""
    function.attributes.alignstack = 4 * LANES
    function.attributes.add("nounwind")  # llvmlite leaves out the alignment if it stands alone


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
