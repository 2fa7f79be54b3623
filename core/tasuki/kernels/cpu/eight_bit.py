"""Weights and inputs as bytes: half as much to read, and four products in each lane.

A row of weights is words of four bytes, and then its float32 scale. The bytes have 128 added, since
the processors' instruction wants one operand unsigned. A row of inputs is words of four signed
bytes. Then for each block it has a scale, and what cancels those 128s.
"""

import torch
from numpy import float32, int32
from torch import Tensor
from torch.nn.functional import pad

from tasuki.kernels.cpu.fixed_point import TINY
from tasuki.kernels.cpu.native import (
    Array,
    Pointer,
    advance,
    at,
    bytes_at,
    compiled,
    floats_at,
    inlined,
    larger,
    to_short,
)
from tasuki.kernels.cpu.program import Part, share

BLOCK = 32  # inputs have outliers, and twice this doubles the error
BLOCK_WORDS = BLOCK // 4
LARGEST, OFFSET = 127, 128


def weight_words(width: int) -> int:
    return -(-width // BLOCK) * BLOCK_WORDS + 1


def input_words(width: int) -> int:
    return -(-width // BLOCK) * (BLOCK_WORDS + 2)


def fix_weights(weight: Tensor) -> Tensor:
    """[outputs, inputs] to [outputs, weight_words]. A NaN goes to its row's scale."""
    wide = pad(weight.to(torch.float32, copy=True), (0, -weight.shape[1] % BLOCK))
    scales = (wide.abs().amax(1, keepdim=True) / LARGEST).clamp(min=TINY)
    codes = wide.div_(scales).round_().add_(OFFSET).to(torch.uint8)
    return torch.cat((codes.view(torch.int32), scales.view(torch.int32)), dim=1)


@compiled
def fix_inputs(part: Part, x: Array, out: Array) -> None:
    whole, rest = divmod(x.shape[1], BLOCK)
    for row in share(part, len(x)):
        source, codes = at(x, row), bytes_at(at(out, row))
        notes = at(out, row, (whole + (rest > 0)) * BLOCK_WORDS)
        for block in range(whole):
            start = block * BLOCK
            _fix_block(advance(source, start), BLOCK, advance(codes, start), notes, block)
        if rest:
            start = whole * BLOCK
            _fix_block(advance(source, start), rest, advance(codes, start), notes, whole)


@inlined
def _fix_block(source: Pointer, count: int, codes: Pointer, notes: Pointer, block: int) -> None:
    greatest, broken, total = float32(TINY), float32(0), int32(0)
    for i in range(count):
        greatest = larger(greatest, abs(source[i]))
        broken += source[i] * float32(0)  # so that NaN goes through
    inverse = float32(LARGEST) / greatest
    for i in range(count):
        codes[i] = code = to_short(source[i] * inverse)
        total = int32(total + code)
    for i in range(count, BLOCK):
        codes[i] = 0
    floats_at(notes)[2 * block] = greatest * float32(1 / LARGEST) + broken
    notes[2 * block + 1] = -OFFSET * total


@compiled
def embed(part: Part, tokens: Array, panels: Array, out: Array) -> None:
    for row in share(part, len(tokens)):
        panel, column = divmod(tokens[row], panels.shape[2])
        scale = floats_at(at(panels, panel, panels.shape[1] - 1, column))[0]
        for k in range(out.shape[1]):
            code = bytes_at(at(panels, panel, k // 4, column))[k % 4] & 0xFF
            at(out, row)[k] = float32(code - OFFSET) * scale
