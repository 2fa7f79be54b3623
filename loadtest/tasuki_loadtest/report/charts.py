"""Where a chart's marks go, as shares of its width and height. The page's template draws them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from tasuki_loadtest.clients.interface import Reply
from tasuki_loadtest.runner import Played

MOST_TICKS = 7
MOST_LANES = 60
STALL_OVER_USUAL = 4  # a gap of this many times the stream's median can be seen


@dataclass(frozen=True)
class Axis:
    label: str
    ticks: list[tuple[float, str]]  # the first and the last are its ends
    logarithmic: bool = False

    @staticmethod
    def log(label: str, values: Sequence[float]) -> "Axis":
        low, high = min(values), max(values)
        for multiples in ((1, 2, 5), (1, 3), (1,)):
            steps = [x * 10.0**power for power in range(-4, 10) for x in multiples]
            first = max((step for step in steps if step <= low), default=steps[0])
            last = min((step for step in steps if step >= high and step > first), default=steps[-1])
            if len(ticks := [step for step in steps if first <= step <= last]) <= MOST_TICKS:
                break
        return Axis(label, [(tick, f"{tick:,.10g}") for tick in ticks], logarithmic=True)

    @staticmethod
    def linear(label: str, high: float) -> "Axis":
        steps = (x * 10.0**power for power in range(-3, 10) for x in (1, 2, 5))
        step = next(step for step in steps if high / step <= MOST_TICKS)
        ticks = [step * n for n in range(max(math.ceil(high / step), 1) + 1)]
        return Axis(label, [(tick, f"{tick:,.10g}") for tick in ticks])

    def place(self, value: float) -> float:
        low, high = self.ticks[0][0], self.ticks[-1][0]
        if self.logarithmic:
            return math.log(max(value, low) / low) / math.log(high / low)
        return (value - low) / (high - low)


@dataclass(frozen=True)
class Line:
    colour: int  # the server's number
    points: list[tuple[float, float]]
    dashed: bool = False


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis
    lines: list[Line]
    dotted: bool = True


@dataclass(frozen=True)
class Bar:
    lane: int
    start: float
    end: float
    kind: str  # waiting, streaming, stalled or failed


@dataclass(frozen=True)
class Timeline:
    title: str
    colour: int
    x: Axis
    lanes: int
    bars: list[Bar]


def shown_streams(played: Played) -> list[Reply]:
    return (played.bystanders + played.replies)[:MOST_LANES]


def bars_of(reply: Reply, lane: int, zero: float, stall_s: float) -> list[Bar]:
    """A gap is a stall if it is over `stall_s`, or both unusual and over a fifth of that."""
    first = (reply.arrivals or [reply.ended])[0]
    spans = [(reply.sent, first, "waiting"), (first, reply.ended, "streaming")]
    if reply.failure:
        spans = [(reply.sent, reply.ended, "failed")]
    gaps = sorted(later - earlier for earlier, later in pairwise(reply.arrivals)) or [0]
    visible = min(stall_s, max(STALL_OVER_USUAL * gaps[len(gaps) // 2], stall_s / 5))
    spans += [(a, b, "stalled") for a, b in pairwise(reply.arrivals) if b - a > visible]
    return [Bar(lane, start - zero, end - zero, kind) for start, end, kind in spans]
