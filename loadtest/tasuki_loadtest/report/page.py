"""Results as one HTML file, which needs no script and fetches nothing."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import jinja2
import numpy as np

from tasuki_loadtest.figures import Trial, first_token_ms
from tasuki_loadtest.report.charts import Axis, Chart, Line, Timeline, bars_of, shown_streams
from tasuki_loadtest.report.rows import LATENCIES, SPREAD, rows_of
from tasuki_loadtest.results import Results

CHARTED = "ttft", "gap"
SHORTEST_MS = 0.1  # events that came together have no gap at all, which a log scale cannot show
# Percentiles are placed by how rare they are, which spreads out the tail.
RARITIES = Axis("percentile", [(1, "0"), (2, "50"), (10, "90"), (100, "99"), (1000, "99.9")], True)

Samples = dict[float, list[float]]  # by load


def as_html(results: Results) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True
    )
    return templates.get_template("page.html").render(
        results=results,
        sections=[Section(results, workload) for workload in results.workloads],
        rows_of=rows_of,
        spread=SPREAD,
    )


@dataclass(frozen=True)
class Section:
    results: Results
    workload: str

    @property
    def alike(self) -> list[Trial]:
        """The same work on every server: at the highest load that most of them have run."""
        groups = self.results.by_server(self.workload).values()
        side_by_side = (self.results.at(self.workload, x.load) for each in groups for x in each)
        return max(side_by_side, key=lambda trials: (len(trials), _amount(trials[0])))

    def against_load(self) -> Iterator[Chart]:
        """With one load, its own ebb and flow stands in for several."""
        groups = self.results.by_server(self.workload)
        several, rated = any(len(each) > 1 for each in groups.values()), self.alike[0].load.rate
        unit = "requests a second" if several and rated else "requests open"
        for name in CHARTED:
            lines = []
            for server, trials in groups.items():
                samples = {_amount(trial): trial.samples[name] for trial in trials}
                by_load = samples if several else _by_requests_open(trials[0], name)
                for rank in (50, 99):
                    points = [(x, _at(ms, rank)) for x, ms in sorted(by_load.items()) if ms]
                    lines.append(Line(self._colour(server), points, dashed=rank == 99))
            if loads := [x for line in lines for x, _ in line.points]:
                title = f"{LATENCIES[name]}: p50, and p99 dashed"
                yield Chart(title, Axis.log(unit, loads), _milliseconds(lines), lines)
        if several:
            shares = [
                Line(self._colour(server), sorted((_amount(x), 100 * x.share_met) for x in trials))
                for server, trials in groups.items()
            ]
            x = Axis.log(unit, [x for line in shares for x, _ in line.points])
            yield Chart("met the objective", x, Axis.linear("%", 100), shares)

    def distributions(self) -> Iterator[Chart]:
        for name in CHARTED:
            lines = []
            for trial in self.alike:
                if samples := trial.samples[name]:
                    rarities = np.geomspace(1, min(len(samples), 1000), 80).tolist()
                    points = [(x, _at(samples, 100 - 100 / x)) for x in rarities]
                    lines.append(Line(self._colour(trial.server), points))
            if lines:
                yield Chart(LATENCIES[name], RARITIES, _milliseconds(lines), lines, dotted=False)

    def timelines(self) -> Iterator[Timeline]:
        shown = {trial.server: shown_streams(trial.rounds[0]) for trial in self.alike}
        longest = max(max(x.ended for x in each) - each[0].sent for each in shown.values())
        x, stall_s = Axis.linear("seconds", longest), self.results.method.objective.gap_ms / 1000
        for server, streams in shown.items():
            bars = (
                bars_of(each, lane, streams[0].sent, stall_s) for lane, each in enumerate(streams)
            )
            flat = [bar for each in bars for bar in each]
            yield Timeline(server, self._colour(server), x, len(streams), flat)

    def _colour(self, server: str) -> int:
        return list(self.results.servers).index(server)


def _amount(trial: Trial) -> float:
    return trial.load.rate or trial.load.concurrency or 1


def _at(samples: list[float], rank: float) -> float:
    return max(float(np.percentile(samples, rank)), SHORTEST_MS)


def _milliseconds(lines: list[Line]) -> Axis:
    return Axis.log("ms", [y for line in lines for _, y in line.points])


def _by_requests_open(trial: Trial, name: str) -> Samples:
    """In bins that double."""
    binned: Samples = defaultdict(list)
    for played in trial.rounds:
        every = played.bystanders + played.replies
        sent, ended = sorted(x.sent for x in every), sorted(x.ended for x in every)
        timed = [(x.sent, first_token_ms(x)) for x in played.replies if not x.failure]
        if name == "gap":
            timed = [((a + b) / 2, (b - a) * 1000) for x in every for a, b in pairwise(x.arrivals)]
        for time, ms in timed:
            count = bisect_right(sent, time) - bisect_right(ended, time)
            binned[1 << (max(count, 1).bit_length() - 1)].append(ms)
    return binned
