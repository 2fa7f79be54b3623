"""The small operations, each of which works on one token at a time."""

import math

from numpy import float32

from tasuki.kernels.cpu.native import LOG2_E, Array, Pointer, at, compiled, exp2
from tasuki.kernels.cpu.program import Part, share


@compiled
def rms_norm(x: Pointer, weight: Array, epsilon: float, out: Pointer) -> None:
    squares = float32(0)
    for i in range(len(weight)):
        squares += x[i] * x[i]
    scale = float32(1 / math.sqrt(squares / len(weight) + epsilon))
    weights = at(weight, 0)
    for i in range(len(weight)):
        out[i] = x[i] * scale * weights[i]


@compiled
def add_norm(
    part: Part, x: Array, residual: Array, weight: Array, epsilon: float, out: Array, total: Array
) -> None:
    """`residual` may be empty."""
    for row in share(part, len(x)):
        new, old, sums = at(x, row), at(residual, row), at(total, row)
        for i in range(len(weight)):
            sums[i] = new[i] + old[i] if len(residual) else new[i]
        rms_norm(sums, weight, epsilon, at(out, row))


@compiled
def gate(part: Part, gate_up: Array, out: Array) -> None:
    width = out.shape[1]
    for row in share(part, len(gate_up)):
        gates, ups, gated = at(gate_up, row), at(gate_up, row, width), at(out, row)
        for i in range(width):
            gated[i] = gates[i] * ups[i] / (float32(1) + exp2(gates[i] * float32(-LOG2_E)))


@compiled
def rotation(part: Part, positions: Array, frequencies: Array, scale: float, out: Array) -> None:
    half = len(frequencies)
    for row in share(part, len(positions)):
        for i in range(half):
            angle = float32(positions[row]) * frequencies[i]
            out[row, i] = math.cos(angle) * scale
            out[row, half + i] = math.sin(angle) * scale


@compiled
def pick(part: Part, picks: Array, x: Array, out: Array) -> None:
    for row in share(part, len(picks)):
        source, target = at(x, picks[row]), at(out, row)
        for i in range(x.shape[1]):
            target[i] = source[i]
