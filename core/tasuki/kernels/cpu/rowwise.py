"""The small operations, each of which works on one token at a time."""

import math

from numpy import float32

from tasuki.kernels.cpu.native import LOG2_E, Array, Float, Pointer, at, compiled, exp2, inlined
from tasuki.kernels.cpu.program import Part, share
from tasuki.kernels.interface import GELU_BEND, GELU_SLOPE, Activation

GELU, SIGMOID = int(Activation.GELU), int(Activation.SIGMOID)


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


@inlined
def sigmoid(x: Float) -> Float:
    return float32(1) / (float32(1) + exp2(x * float32(-LOG2_E)))


@compiled
def gate(part: Part, out: Array, gates: Array, activation: int, ups: Array) -> None:
    """Each activation is a sigmoid of a cubic, times the gate or 1."""
    slope, bend = float32(1), float32(0)
    if activation == GELU:
        slope, bend = float32(GELU_SLOPE), float32(GELU_SLOPE * GELU_BEND)
    for row in share(part, len(out)):
        own, up, gated = at(gates, row), at(ups, row), at(out, row)
        if gates.shape[1] < out.shape[1]:
            opening = _activate(own[0], slope, bend, activation)
            for i in range(out.shape[1]):
                gated[i] = opening * up[i]
        else:
            for i in range(out.shape[1]):
                gated[i] = _activate(own[i], slope, bend, activation) * up[i]


@inlined
def _activate(x: Float, slope: Float, bend: Float, activation: int) -> Float:
    return sigmoid(x * (slope + bend * x * x)) * (float32(1) if activation == SIGMOID else x)


@compiled
def combine(part: Part, x: Array, x_scale: float, y: Array, y_scale: float, out: Array) -> None:
    for row in share(part, len(x)):
        first, second, sums = at(x, row), at(y, row), at(out, row)
        for i in range(x.shape[1]):
            sums[i] = first[i] * float32(x_scale) + second[i] * float32(y_scale)


@compiled
def cap(part: Part, x: Array, limit: float) -> None:
    for row in share(part, len(x)):
        own = at(x, row)
        for i in range(x.shape[1]):
            own[i] = sigmoid(own[i] * float32(2 / limit)) * float32(2 * limit) - float32(limit)


@compiled
def rotation(part: Part, positions: Array, frequencies: Array, scales: Array, out: Array) -> None:
    half = len(frequencies)
    for row in share(part, len(positions)):
        for i in range(half):
            angle = float32(positions[row]) * frequencies[i]
            out[row, i] = math.cos(angle) * scales[i]
            out[row, half + i] = math.sin(angle) * scales[i]


@compiled
def pick(part: Part, out: Array, picks: Array, x: Array) -> None:
    for row in share(part, len(picks)):
        source, target = at(x, picks[row]), at(out, row)
        for i in range(x.shape[1]):
            target[i] = source[i]


@compiled
def spread(part: Part, out: Array, x: Array, start: int) -> None:
    for row in share(part, len(out)):
        for i in range(out.shape[1]):
            out[row, i] = x[row, i - start] if 0 <= i - start < x.shape[1] else 0
