"""One latency, counted once for both Prometheus and the live view."""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable
from itertools import accumulate

from prometheus_client.core import HistogramMetricFamily

WINDOW_S = 60  # of the live view
# From 1 ms to over two minutes, each a half or a third more than the one before.
BUCKETS = sorted(round(base * 2**power / 1000, 4) for power in range(18) for base in (1, 1.5))
# The tops of the bins: at most 2% apart, from 10 µs to an hour. One more bin has all beyond.
EDGES = sorted({*BUCKETS, *(1e-5 * 1.02**power for power in range(1000))})


class Latency:
    """Counts only rise, so a window's are those of now less those of its start."""

    def __init__(self) -> None:
        self._counts = [0] * (len(EDGES) + 1)
        self._sum = self._next_mark = 0.0
        # When, and the counts then. They are a second or more apart.
        self._marks: deque[tuple[float, list[int]]] = deque(maxlen=WINDOW_S + 1)

    def add(self, now: float, seconds: float) -> None:
        if now >= self._next_mark:
            self._marks.append((now, self._counts.copy()))
            self._next_mark = now + 1
        self._counts[bisect_left(EDGES, seconds)] += 1
        self._sum += seconds

    def recent(self, now: float) -> list[int]:
        """Each bin's count in the window, whose start is true to within a second."""
        start = next((x for when, x in self._marks if when >= now - WINDOW_S), self._counts)
        return [count - before for count, before in zip(self._counts, start, strict=True)]

    def report(self, family: HistogramMetricFamily, model: str) -> None:
        totals = list(accumulate(self._counts))
        buckets = [(str(top), totals[bisect_left(EDGES, top)]) for top in BUCKETS]
        family.add_metric([model], [*buckets, ("+Inf", totals[-1])], self._sum)


def percentiles(latencies: Iterable[Latency], now: float) -> dict[str, float | None]:
    """In milliseconds, over the window, of all of them together."""
    bins = zip(*(latency.recent(now) for latency in latencies), strict=True)
    totals = list(accumulate(map(sum, bins)))
    count = totals[-1] if totals else 0

    def percentile(share: float) -> float | None:
        top = EDGES[min(bisect_right(totals, int(share * count)), len(EDGES) - 1)]
        return round(top * 1000, 2) if count else None

    return {"p50": percentile(0.5), "p99": percentile(0.99), "count": count}
