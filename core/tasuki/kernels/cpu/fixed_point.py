"""16-bit integers in place of floats, which x86 processors multiply twice as fast.

Both operands are scaled so that a block's products always sum within 32 bits, for which it is
enough to bound their norms. A weight's scale is a power of two, so most bfloat16 values are kept
exactly. The error is about half of what float16 inputs would give.

A row of either operand is 32-bit words: its integers in pairs, and then its float32 scales. Inputs
have a scale for each block, and weights have one.
"""

import math

import torch
from numpy import float32
from torch import Tensor
from torch.nn.functional import pad

from tasuki.kernels.cpu.native import (
    Array,
    Float,
    Pointer,
    advance,
    at,
    compiled,
    floats_at,
    halves_at,
    inlined,
    larger,
    to_short,
)
from tasuki.kernels.cpu.program import Part, share

BLOCK = 96  # a longer one leaves fewer bits for each value, and a shorter one costs time
LARGEST = 32_767
INPUT_NORM, WEIGHT_NORM = 65_000, 32_700  # their product is under 2 ** 31, with room for rounding
TINY = 2.0**-100


def pairs_in(width: int) -> int:
    return -(-width // 2)


def weight_words(width: int) -> int:
    return pairs_in(width) + 1


def input_words(width: int) -> int:
    return pairs_in(width) + -(-width // BLOCK)


def fix_weights(weight: Tensor) -> Tensor:
    """[outputs, inputs] to [outputs, pairs + 1] words. A NaN goes to its row's scale."""
    wide = pad(weight.float(), (0, -weight.shape[1] % BLOCK))
    norms = torch.linalg.vector_norm(wide.unflatten(1, (-1, BLOCK)), dim=2).amax(1, keepdim=True)
    scales = (norms / WEIGHT_NORM).clamp(min=TINY).log2().ceil().exp2()
    shorts = wide.div_(scales).round_().to(torch.int16)
    pairs = shorts.view(torch.int32)[:, : pairs_in(weight.shape[1])]
    return torch.cat((pairs, scales.view(torch.int32)), dim=1)


@compiled
def fix_inputs(part: Part, x: Array, out: Array) -> None:
    for row in share(part, len(x)):
        fix_input(at(x, row), x.shape[1], float32(1), at(out, row))


@compiled
def fix_input(source: Pointer, width: int, factor: Float, words: Pointer) -> None:
    """One row, times `factor`."""
    shorts, scales = halves_at(words), floats_at(advance(words, (width + 1) // 2))
    for block, start in enumerate(range(0, width, BLOCK)):
        values, target = advance(source, start), advance(shorts, start)
        if start + BLOCK <= width:  # a length that is known makes a much quicker loop
            scales[block] = factor * fix_run(values, BLOCK, INPUT_NORM, target)
        else:
            scales[block] = factor * fix_run(values, width - start, INPUT_NORM, target)


@inlined
def fix_run(source: Pointer, count: int, norm: int, shorts: Pointer) -> Float:
    """Returns the scale."""
    scale = scale_for(source, count, norm, LARGEST)
    inverse = float32(1) / scale
    for i in range(count):
        shorts[i] = to_short(source[i] * inverse)
    return scale


@inlined
def scale_for(source: Pointer, count: int, norm: int, largest: int) -> Float:
    """The least that keeps their norm, and each of them, within those bounds."""
    squares, greatest = float32(0), float32(0)
    for i in range(count):
        squares += source[i] * source[i]
        greatest = larger(greatest, abs(source[i]))
    # Added and not compared, so that NaN goes through.
    by_norm = float32(math.sqrt(squares)) * float32(1 / norm)
    return by_norm + max(greatest * float32(1 / largest) - by_norm, float32(TINY))


@compiled
def embed(part: Part, tokens: Array, panels: Array, out: Array) -> None:
    """Look rows up in a packed matrix, so that a tied head and its embedding are one copy."""
    for row in share(part, len(tokens)):
        panel, column = divmod(tokens[row], panels.shape[2])
        scale = floats_at(at(panels, panel, panels.shape[1] - 1, column))[0]
        for k in range(out.shape[1]):
            at(out, row)[k] = halves_at(at(panels, panel, k // 2, column))[k % 2] * scale
