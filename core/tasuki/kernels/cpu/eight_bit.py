"""Weights and inputs as bytes: half as much to read, and four products in each lane.

A row of weights is words of four bytes, and then its float32 scale. The bytes have 128 added, since
the processors' instruction wants one operand unsigned. A row of inputs is words of four signed
bytes. Then it has float32s: a scale for each block, and what cancels those 128s.
"""

from typing import Any

import torch
from llvmlite import ir
from numba import types
from numpy import float32
from torch import Tensor
from torch.nn.functional import pad

from tasuki.kernels.cpu.fixed_point import TINY
from tasuki.kernels.cpu.native import (
    F32,
    I8,
    I32,
    Array,
    advance,
    at,
    bytes_at,
    call,
    compiled,
    emit_splat,
    emitted,
    floats_at,
)
from tasuki.kernels.cpu.program import Part, share

BLOCK = 32  # inputs have outliers, and twice this doubles the error
BLOCK_WORDS = BLOCK // 4
LARGEST, OFFSET = 127, 128


def weight_words(width: int) -> int:
    return -(-width // BLOCK) * BLOCK_WORDS + 1


def input_words(width: int) -> int:
    return -(-width // BLOCK) * (BLOCK_WORDS + 1) + 1


def fix_weights(weight: Tensor) -> Tensor:
    """[outputs, inputs] to [outputs, weight_words]. A NaN goes to its row's scale."""
    wide = pad(weight.to(torch.float32, copy=True), (0, -weight.shape[1] % BLOCK))
    scales = (wide.abs().amax(1, keepdim=True) / LARGEST).clamp(min=TINY)
    codes = wide.div_(scales).round_().add_(OFFSET).to(torch.uint8)
    return torch.cat((codes.view(torch.int32), scales.view(torch.int32)), dim=1)


@compiled
def fix_inputs(part: Part, x: Array, out: Array) -> None:
    blocks = -(-x.shape[1] // BLOCK)
    for row in share(part, len(x)):
        scales, total = floats_at(at(out, row, blocks * BLOCK_WORDS)), float32(0)
        for block in range(blocks):
            source, codes = at(x, row, block * BLOCK), at(out, row, block * BLOCK_WORDS)
            total += _fix_block(source, x.shape[1] - block * BLOCK, codes, advance(scales, block))
        scales[blocks] = float32(-OFFSET) * total


_FLOATS = types.CPointer(types.float32)


@emitted(types.float32, _FLOATS, types.int32, types.CPointer(types.int32), _FLOATS)
def _fix_block(builder: Any, source: Any, left: Any, codes: Any, scale: Any) -> Any:
    """Returns the sum of what the codes stand for. As a loop, it takes four times as long."""
    floats, words = ir.VectorType(F32, BLOCK), ir.VectorType(I32, BLOCK)
    inside = builder.icmp_signed("<", words(list(range(BLOCK))), emit_splat(builder, left, words))
    x = call(builder, f"llvm.masked.load.v{BLOCK}f32.p0", floats, source, inside, floats(None))
    # Sizes are ordered as their bits, and NaN is above them all, so that it goes through.
    sizes = builder.and_(builder.bitcast(x, words), words(0x7FFF_FFFF))
    greatest = builder.bitcast(
        call(builder, f"llvm.vector.reduce.smax.v{BLOCK}i32", I32, sizes), F32
    )
    step = builder.fadd(builder.fmul(greatest, F32(1 / LARGEST)), F32(TINY))
    scaled = builder.fmul(x, emit_splat(builder, builder.fdiv(F32(1), step), floats))
    whole = call(builder, f"llvm.lrint.v{BLOCK}i32.v{BLOCK}f32", words, scaled)
    narrow = builder.trunc(whole, ir.VectorType(I8, BLOCK))
    builder.store(narrow, builder.bitcast(codes, narrow.type.as_pointer()), align=4)
    builder.store(step, scale)
    total = call(builder, f"llvm.vector.reduce.add.v{BLOCK}i32", I32, whole)
    return builder.fmul(step, builder.sitofp(total, F32))


@compiled
def embed(part: Part, tokens: Array, panels: Array, out: Array) -> None:
    for row in share(part, len(tokens)):
        panel, column = divmod(tokens[row], panels.shape[2])
        scale = floats_at(at(panels, panel, panels.shape[1] - 1, column))[0]
        for k in range(out.shape[1]):
            code = bytes_at(at(panels, panel, k // 4, column))[k % 4] & 0xFF
            at(out, row)[k] = float32(code - OFFSET) * scale
