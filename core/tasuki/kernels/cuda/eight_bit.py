"""Making 8-bit numbers, in Triton."""

import torch
import triton.language as tl
from torch import Tensor

from tasuki.kernels.cuda.language import inlined, kernel, power_of_two, warps_for
from tasuki.kernels.tensors import eight_bit

LARGEST_FP8 = tl.constexpr(eight_bit.LARGEST[eight_bit.FP8])
LARGEST_INT8 = tl.constexpr(eight_bit.LARGEST[torch.int8])
SMALLEST_SCALE = tl.constexpr(eight_bit.SMALLEST_SCALE)


def quantize(rows: Tensor) -> tuple[Tensor, Tensor]:
    count, width = rows.shape
    codes = rows.new_empty(rows.shape, dtype=eight_bit.FP8)
    scales, block = rows.new_empty(count, 1, dtype=torch.float32), power_of_two(width)
    _quantize[count,](rows, codes, scales, WIDTH=width, BLOCK=block, num_warps=warps_for(block))
    return codes, scales


@kernel()
def _quantize(
    rows: tl.tensor, codes: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    columns, row = tl.arange(0, BLOCK), tl.program_id(0).to(tl.int64)
    x = tl.load(rows + row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    scale = scale_for(tl.max(tl.abs(x)), codes)
    tl.store(scales + row, scale)
    tl.store(codes + row * WIDTH + columns, encode(x / scale, codes), columns < WIDTH)


@inlined
def scale_for(greatest: tl.tensor, codes: tl.tensor) -> tl.tensor:
    largest: tl.constexpr = LARGEST_INT8 if codes.dtype.element_ty == tl.int8 else LARGEST_FP8
    return greatest / largest + SMALLEST_SCALE


@inlined
def encode(x: tl.tensor, codes: tl.tensor) -> tl.tensor:
    """The nearest number of the type that `codes` points to."""
    if codes.dtype.element_ty == tl.int8:
        x = tl.floor(x + 0.5)
    else:  # to three bits after the point. The cast would, but not in Triton's interpreter.
        x = ((x.to(tl.int32, bitcast=True) + (1 << 19)) & -(1 << 20)).to(tl.float32, bitcast=True)
    return x.to(codes.dtype.element_ty)
