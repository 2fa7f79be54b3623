"""Every expert's product in one launch, on rows that are sorted by expert."""

import triton.language as tl
from torch import Tensor

from tasuki.kernels.cuda.language import power_of_two, unspecialised
from tasuki.kernels.interface import Linear

FEW_ROWS, MANY_ROWS = 16, 64  # in a tile
BLOCK_OUTPUTS = BLOCK_INPUTS = 64


def multiply_grouped(x: Tensor, layer: Linear, ends: Tensor) -> Tensor:
    """The grid is the most tiles that any routing could need, so that it can be in a graph."""
    pairs, count = len(x), len(ends)
    rows = MANY_ROWS if pairs > FEW_ROWS * count else FEW_ROWS
    out, tiles = x.new_empty(pairs, layer.outputs), min(pairs, pairs // rows + count)
    _grouped[tiles, -(-layer.outputs // BLOCK_OUTPUTS)](
        *(x, layer.weight, layer.scales, ends, out, count),
        OUTPUTS=layer.outputs,
        INPUTS=layer.inputs,
        BLOCK_EXPERTS=power_of_two(count),
        BLOCK_ROWS=rows,
        BLOCK_OUTPUTS=BLOCK_OUTPUTS,
        BLOCK_INPUTS=BLOCK_INPUTS,
        num_stages=3,
    )
    return out


@unspecialised("count")
def _grouped(
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
) -> None:
    every, tile = tl.arange(0, BLOCK_EXPERTS), tl.program_id(0)
    lasts = tl.load(ends + every, every < count, 0)
    firsts = tl.load(ends + every - 1, (every > 0) & (every < count), 0)
    tiles = tl.cdiv(lasts - firsts, BLOCK_ROWS)
    before = tl.cumsum(tiles) - tiles
    if tile >= tl.sum(tiles):
        return
    own = (before <= tile) & (tile < before + tiles)
    top = tl.sum(tl.where(own, firsts + (tile - before) * BLOCK_ROWS, 0))
    rows = (top + tl.arange(0, BLOCK_ROWS)[:, None]).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)[None, :]
    stacked = tl.sum(tl.where(own, every, 0)).to(tl.int64) * OUTPUTS + columns
    is_row, is_column = rows < tl.sum(tl.where(own, lasts, 0)), columns < OUTPUTS
    sums = tl.zeros([BLOCK_ROWS, BLOCK_OUTPUTS], tl.float32)
    for start in range(0, INPUTS, BLOCK_INPUTS):
        inner = start + tl.arange(0, BLOCK_INPUTS)
        inside = inner < INPUTS
        left = tl.load(x + rows * INPUTS + inner[None, :], is_row & inside[None, :], 0.0)
        right = tl.load(
            weights + stacked * INPUTS + inner[:, None], is_column & inside[:, None], 0.0
        )
        sums = tl.dot(left, right.to(left.dtype), sums, input_precision="ieee")
    if scales is not None:
        sums *= tl.load(scales + stacked, is_column, 0.0)
    tl.store(out + rows * OUTPUTS + columns, sums, is_row & is_column)
