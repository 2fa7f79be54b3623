"""Runs workloads on servers, one server at a time and in turn, so that drift falls on all alike."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack

from rich.progress import Progress

from tasuki.errors import StartupError
from tasuki_loadtest.clients.interface import Reply
from tasuki_loadtest.clients.targets import Target, connect
from tasuki_loadtest.figures import WANTED_SHARE, Trial, miss
from tasuki_loadtest.options import Asking, Load, WorkChoice
from tasuki_loadtest.results import Results
from tasuki_loadtest.runner import Played, Runner
from tasuki_loadtest.sweep import next_rate
from tasuki_loadtest.work.calls import Round
from tasuki_loadtest.work.choice import choose_workloads
from tasuki_loadtest.work.prose import Prose, Spelling, Words, open_spelling
from tasuki_loadtest.work.workload import RoundMaker, Workload


async def bench(
    urls: Sequence[str], work: WorkChoice, asking: Asking, results: Results, progress: Progress
) -> None:
    workloads = choose_workloads(work)
    async with AsyncExitStack() as stack:
        targets = [await stack.enter_async_context(connect(url, asking)) for url in urls]
        if len({target.name for target in targets}) < len(targets):
            raise StartupError("two servers have the same name: give each its own, as NAME=URL")
        if len({target.model for target in targets}) > 1:
            results.notes.append("the servers name different models")
        spelling = choose_spelling(work.tokenizer, targets[0].model, results)
        maker = RoundMaker(Prose(spelling), results.method, work.length_scale)
        for workload in workloads:
            await Bench(maker, workload, results, progress).run(targets)


def choose_spelling(named: str | None, model: str, results: Results) -> Spelling:
    try:
        return open_spelling(named or model)
    except StartupError:
        if named:
            raise
    results.notes.append(f"{model} names no tokenizer, so lengths are in words: give --tokenizer")
    return Words()


class Bench:
    """Of one workload."""

    def __init__(
        self, maker: RoundMaker, workload: Workload, results: Results, progress: Progress
    ) -> None:
        self._maker = maker
        self._workload = workload
        self._results = results
        self._method = results.method
        self._progress = progress
        self._begun: set[str] = set()

    async def run(self, targets: Sequence[Target]) -> None:
        self._results.servers |= {target.name: target.model for target in targets}
        if self._method.sweep:
            await self._sweep(targets)
        else:
            for load in self._method.loads or [self._workload.load]:
                await self._try(dict.fromkeys(targets, load))

    async def _sweep(self, targets: Sequence[Target]) -> None:
        first = (self._method.loads or [self._workload.load])[0].rate or 1
        while True:
            tried = self._results.by_server(self._workload.name)
            rates = {target: next_rate(tried.get(target.name, []), first) for target in targets}
            if not (loads := {target: Load(rate) for target, rate in rates.items() if rate}):
                return
            await self._try(loads)

    async def _try(self, loads: dict[Target, Load]) -> None:
        workload, method = self._workload, self._method
        rounds: dict[Target, list[Played]] = {target: [] for target in loads}
        usual = workload.rounds if set(loads.values()) == {workload.load} else 1
        for number in range(count := method.rounds or usual):
            for target, load in loads.items():
                if not any(played.cut_short for played in rounds[target]):
                    round = self._maker.make(workload, load, number, target.name not in self._begun)
                    allowed = count * len(round.calls) * (1 - WANTED_SHARE) + 1e-9
                    rounds[target].append(await self._play(target, round, load, allowed))
        for target, load in loads.items():
            trial = Trial(target.name, workload.name, load, method.objective, rounds[target])
            self._results.trials.append(trial)
            if method.sweep:  # which may take an hour
                self._progress.console.out(
                    f"{self._label(target, load)}: {trial.share_met:.0%} met the objective",
                    highlight=False,
                )

    def _label(self, target: Target, load: Load) -> str:
        return f"{self._workload.name}, {load}, on {target.name}"

    async def _play(self, target: Target, round: Round, load: Load, allowed: float) -> Played:
        """A sweep ends a round once it has more misses than are `allowed`."""
        sweep, misses = self._method.sweep, 0
        bar = self._progress.add_task(self._label(target, load), total=len(round.calls))

        def go_on(reply: Reply) -> bool:
            nonlocal misses
            self._progress.advance(bar)
            misses += sweep and bool(miss(reply, self._method.objective))
            return misses <= allowed

        if self._begun or self._results.trials:
            await asyncio.sleep(self._method.pause_s)
        runner = Runner(target, self._maker.prose.spelling, go_on)
        # Later on a failure is a finding. At the start it is more likely a mistake in the options.
        failure = await runner.prime(round)
        known = self._begun | {trial.server for trial in self._results.trials}
        if failure and target.name not in known:
            raise StartupError(f"{target.name} cannot be measured: {failure}")
        self._begun.add(target.name)
        played = await runner.play(round, load.concurrency, skip_lulls=sweep)
        self._progress.remove_task(bar)
        return played
