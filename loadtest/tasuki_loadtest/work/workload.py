"""A kind of traffic, and the making of one round of it from a seed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random

from tasuki_loadtest.options import Load, Method
from tasuki_loadtest.work.calls import Call, Round, Tokens, mark_reusable
from tasuki_loadtest.work.prose import Prose


@dataclass(frozen=True)
class Draws:
    """Lengths are the same at every load, so that loads compare. Text is new, and so cold."""

    prose: Prose
    lengths: Random
    text: Random
    scale: float
    first: bool  # nothing of this workload has been sent before

    def length(self, least: int, most: int | None = None) -> int:
        return max(1, round(self.lengths.randint(least, most or least) * self.scale))

    def passage(self, least: int, most: int | None = None) -> Tokens:
        return self.prose.passage(self.length(least, most), self.text)


@dataclass(frozen=True)
class Workload:
    name: str
    make: Callable[[Draws, int], Round]  # with that many calls, if it has so many
    load: Load
    requests: int
    rounds: int = 1
    recorded: bool = False  # its calls come with their times

    def count(self, load: Load, method: Method) -> int:
        """Arrivals go on for long enough that a queue which grows would show."""
        if method.requests:
            return method.requests
        if load.rate:
            return max(FEWEST_ARRIVALS, round(load.rate * method.duration_s))
        if load == self.load or self.recorded:
            return self.requests
        return max(self.requests, TURNS_EACH * (load.concurrency or 0))


FEWEST_ARRIVALS = 50
TURNS_EACH = 4
WARM_UP = 32, 4  # tokens in and out


@dataclass(frozen=True)
class RoundMaker:
    prose: Prose
    method: Method
    scale: float

    def make(self, workload: Workload, load: Load, number: int, first: bool) -> Round:
        """The same for every server."""
        seed = f"{self.method.seed} {workload.name} {number}"
        draws = Draws(self.prose, Random(seed), Random(f"{seed} {load!r}"), self.scale, first)
        made = workload.make(draws, workload.count(load, self.method))
        # It also waits behind whatever an earlier round has left the server doing.
        primers = [Call(self.prose.passage(WARM_UP[0], draws.text), WARM_UP[1]), *made.primers]
        calls = list(mark_reusable(primers + made.calls))[len(primers) :]
        times = _times(calls, load, workload.recorded, Random(f"{seed} arrivals"))
        timed = [replace(call, at=at) for call, at in zip(calls, times, strict=True)]
        return Round(timed, primers, made.bystanders)


def _times(calls: list[Call], load: Load, recorded: bool, draws: Random) -> list[float]:
    if not load.rate:
        return [0 if load.concurrency else call.at for call in calls]
    span = len(calls) / load.rate
    if recorded and calls[-1].at:
        return [call.at / calls[-1].at * span for call in calls]
    # Given how many there are, Poisson arrivals are spread uniformly. So the rate is exact.
    return sorted(draws.random() * span for _ in calls)
