"""Products with weights. With few rows one only reads them, and can begin to before its turn."""

from dataclasses import dataclass, replace

import triton.language as tl
from torch import Tensor

from tasuki.kernels import reference
from tasuki.kernels.cuda.eight_bit import quantize
from tasuki.kernels.cuda.language import (
    SMALLEST_BLOCK,
    Gpu,
    inlined,
    is_hopper_or_later,
    kernel,
    power_of_two,
    take_turn,
)
from tasuki.kernels.interface import Linear

FEW_ROWS = 16  # more are left to cuBLAS
READ_AHEAD = 8 << 20  # bytes of a matrix, into the L2 cache


@dataclass(frozen=True)
class Tile:
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int

    def fitted(self, gpu: Gpu, x: Tensor, layer: Linear) -> "Tile":
        depth = self.rows * x.element_size() + self.outputs * layer.weight.element_size()
        room = power_of_two(gpu.shared_memory // (self.stages * depth) + 1) // 2
        inputs = min(self.inputs, room, power_of_two(layer.inputs))
        return replace(self, inputs=max(inputs, SMALLEST_BLOCK))

    def options(self, layer: Linear) -> dict[str, int]:
        return {
            "OUTPUTS": layer.outputs,
            "INPUTS": layer.inputs,
            "BLOCK_ROWS": self.rows,
            "BLOCK_OUTPUTS": self.outputs,
            "BLOCK_INPUTS": self.inputs,
            "num_warps": self.warps,
            "num_stages": self.stages,
        }


NARROW, WIDE = Tile(FEW_ROWS, 32, 256, 4, 4), Tile(FEW_ROWS, 64, 128, 4, 5)


def linear(gpu: Gpu, x: Tensor, layer: Linear) -> Tensor:
    if len(x) > FEW_ROWS:
        return reference.linear(x, layer, quantize)
    wide = layer.outputs >= 2 * gpu.processors * WIDE.outputs
    tile = (WIDE if wide else NARROW).fitted(gpu, x, layer)
    out, programs = x.new_empty(len(x), layer.outputs), -(-layer.outputs // tile.outputs)
    row_bytes = layer.inputs * layer.weight.element_size()
    ahead = min(READ_AHEAD // (min(programs, 2 * gpu.processors) * tile.outputs), row_bytes)
    _linear[programs,](
        *(x, layer.weight, layer.scales, layer.bias, out, len(x)),
        ROW_STRIDE=x.stride(0),
        AHEAD=0 if row_bytes % 16 else ahead - ahead % 16,
        FIRST_WAVE=2 * gpu.processors,
        **tile.options(layer),
    )
    return out


@kernel("count")
def _linear(
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    ROW_STRIDE: tl.constexpr,
    AHEAD: tl.constexpr,
    FIRST_WAVE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
) -> None:
    rows = tl.arange(0, BLOCK_ROWS)[None, :]
    outputs = tl.program_id(0) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)[:, None]
    own = tl.minimum(outputs, OUTPUTS - 1).to(tl.int64)
    if is_hopper_or_later() and AHEAD > 0:  # noqa: SIM102 - only this is known to the compiler
        if tl.program_id(0) < FIRST_WAVE:
            _read_ahead(weights + own * INPUTS, AHEAD)
    take_turn()
    sums = product(x + rows * ROW_STRIDE, rows < count, weights, scales, own, INPUTS, BLOCK_INPUTS)
    if bias is not None:
        sums += tl.load(bias + own).to(tl.float32)
    tl.store(out + rows * OUTPUTS + outputs, sums, (rows < count) & (outputs < OUTPUTS))


@inlined
def product(
    rows: tl.tensor,
    is_row: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    outputs: tl.tensor,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """[outputs, rows]. Weights are on the left, where tensor cores want the longer side."""
    sums = tl.zeros([outputs.shape[0], rows.shape[1]], tl.float32)
    for start in range(0, INPUTS, BLOCK):
        inner = start + tl.arange(0, BLOCK)
        inside = inner < INPUTS
        left = tl.load(weights + outputs * INPUTS + inner[None, :], inside[None, :], 0.0)
        right = tl.load(rows + inner[:, None], is_row & inside[:, None], 0.0)
        sums = tl.dot(left.to(right.dtype), right, sums, input_precision="ieee")
    if scales is not None:
        sums *= tl.load(scales + outputs)
    return sums


@inlined
def _read_ahead(starts: tl.tensor, BYTES: tl.constexpr) -> None:
    sizes = tl.full(starts.shape, BYTES, tl.int32)
    order: tl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2; // $0"
    tl.inline_asm_elementwise(order, "=r,l,r", [starts.to(tl.int64), sizes], tl.int32, False, 1)
