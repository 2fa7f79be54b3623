"""The rows of a comparison, which the terminal and the page both show."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tasuki_loadtest.figures import RANKS, percentiles
from tasuki_loadtest.results import Comparison

LATENCIES = {
    "ttft": "first token",
    "gap": "token gap",
    "second_token": "first to second token",
    "tpot": "time per token",
    "end_to_end": "end to end",
}
ABSENT = "-"
SPREAD = " / ".join(f"p{rank}" for rank in RANKS)


@dataclass(frozen=True)
class Row:
    label: str
    cells: list[str]
    lead: str = ""  # of the first server, over the best of the others


def number(value: float) -> str:
    return (
        f"{value:,.0f}" if value >= 99.95 else f"{value:.1f}" if value >= 9.995 else f"{value:.2f}"
    )


def rows_of(comparison: Comparison) -> Iterator[Row]:
    trials = comparison.trials
    if rates := comparison.highest_rates:
        yield _amount("highest rate that 90% meet, a second", rates)
    for name, label in LATENCIES.items():
        yield _latency(f"{label}, ms", [trial.samples[name] for trial in trials])
        if name == "ttft":
            for kind in trials[0].first_tokens_by_kind:
                yield _latency(f"  {kind}", [x.first_tokens_by_kind.get(kind, []) for x in trials])
    yield _amount("tokens a second", [trial.tokens_per_s for trial in trials])
    yield _amount("requests a second", [trial.requests_per_s for trial in trials])
    yield _amount("goodput, requests a second", [trial.goodput for trial in trials])
    yield Row("met the objective", [f"{trial.share_met:.0%}" for trial in trials])
    commonest = (trial.misses.most_common(1) for trial in trials)
    yield Row("commonest miss", [each[0][0] if each else ABSENT for each in commonest])
    hits = (trial.cache_hit_rate for trial in trials)
    yield Row("cache hit rate", [ABSENT if each is None else f"{each:.0%}" for each in hits])
    yield Row("failed", [f"{len(x.replies) - len(x.answered)} of {len(x.replies)}" for x in trials])


def _latency(label: str, samples: Sequence[Sequence[float]]) -> Row:
    spreads = list(map(percentiles, samples))
    cells = [" / ".join(map(number, each.values())) if each else ABSENT for each in spreads]
    known = [list(each.values()) for each in spreads if each]
    if len(known) < len(spreads):
        return Row(label, cells)
    leads = (
        _lead(values, lambda ours, others: (min(others), ours))
        for values in zip(*known, strict=True)
    )
    return Row(label, cells, " / ".join(filter(None, leads)))


def _amount(label: str, values: Sequence[float]) -> Row:
    lead = _lead(values, lambda ours, others: (ours, max(others)))
    return Row(label, list(map(number, values)), lead)


def _lead(
    values: Sequence[float], fraction: Callable[[float, Sequence[float]], tuple[float, float]]
) -> str:
    if len(values) < 2:
        return ""
    above, below = fraction(values[0], values[1:])
    return f"{number(above / below)}x" if below else ABSENT
