"""Which split of this machine serves a workload best."""

import asyncio
import os
import re
import signal
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from statistics import geometric_mean

from rich.progress import Progress

from tasuki import host
from tasuki.errors import StartupError
from tasuki.launcher.placement import count_gpus
from tasuki_loadtest.bench import Bench, choose_spelling
from tasuki_loadtest.clients.targets import connect
from tasuki_loadtest.figures import percentiles
from tasuki_loadtest.options import Asking, WorkChoice
from tasuki_loadtest.results import Results
from tasuki_loadtest.work.choice import choose_workloads
from tasuki_loadtest.work.prose import Prose
from tasuki_loadtest.work.workload import RoundMaker

CORES_FOR_EACH_WORKER = 4  # with fewer, more workers only divide the same memory bandwidth
MOST_CPU_WORKERS = 4
NOT_INHERITED = "TASUKI_API_KEY", "TASUKI_REDIS", "TASUKI_SSL_", "TASUKI_PREFILL", "TASUKI_DECODE"
TIE = 0.97  # goodputs that are closer than this are not told apart by one run


@dataclass(frozen=True)
class Split:
    prefill: int
    decode: int

    def __str__(self) -> str:
        return f"--prefill {self.prefill} --decode {self.decode}"


def splits_for(gpus: int, cores: int, ranks: int = 1) -> list[Split]:
    """Every division of the GPUs. One worker's worth of them, or a CPU, is shared by the roles."""
    gpus, cores = gpus // ranks, cores // ranks
    if gpus > 1:
        return [Split(prefill, gpus - prefill) for prefill in range(gpus)]
    most = 2 if gpus else min(max(cores // CORES_FOR_EACH_WORKER, 2), MOST_CPU_WORKERS)
    larger = [Split(prefill, most - prefill) for prefill in range(most)] if most > 2 else []
    return [Split(0, 1), Split(1, 1), *larger]


def ranks_in(serving: Sequence[str]) -> int:
    value = _option(serving, "tensor-parallel")
    return max(int(value), 1) if value.isdecimal() else 1


def gpus_in(serving: Sequence[str]) -> int:
    """Those that `serve` may use. With a device named, all the workers share one worker's."""
    device = _option(serving, "device")
    if device in ("", "auto", "cuda"):
        return count_gpus()
    return ranks_in(serving) if device.startswith("cuda") else 0


def _option(serving: Sequence[str], name: str) -> str:
    """What `serve` will take for it, or nothing. It is left to refuse a bad value."""
    given: list[str] = re.findall(rf"--{name}[ =](\S+)", " ".join(serving))
    return given[-1] if given else os.environ.get(f"TASUKI_{name.upper().replace('-', '_')}", "")


async def plan(
    serving: Sequence[str], work: WorkChoice, asking: Asking, results: Results, progress: Progress
) -> None:
    """`serving` is the model, and any further arguments for `tasuki serve`."""
    workloads = choose_workloads(work)
    tokenizer = work.tokenizer or ("bytes" if "--random-weights" in serving else serving[0])
    maker, tried, refusals = None, [], []
    for split in splits_for(gpus_in(serving), host.usable_cores(), ranks_in(serving)):
        try:
            async with _served(serving, split, progress) as url, connect(url, asking) as target:
                if not maker:
                    prose = Prose(choose_spelling(tokenizer, target.model, results))
                    maker = RoundMaker(prose, results.method, work.length_scale)
                for workload in workloads:
                    await Bench(maker, workload, results, progress).run([target])
            tried.append(split)
        except Unfit as error:
            refusals.append(str(error))
            results.notes.append(f"{split} did not start: {error}")
    if not tried:
        raise StartupError(refusals[0])
    results.verdict = verdict(results, tried)


def verdict(results: Results, splits: Sequence[Split]) -> str:
    """By goodput, and among equals by the p99 of both latencies."""
    goodputs = {split: _goodput(results, str(split)) for split in splits}
    if not (best := max(goodputs.values())):
        return "No split met the objective. Loosen it, or try a smaller model."
    equals = [split for split in splits if goodputs[split] >= TIE * best]
    winner = min(equals, key=lambda split: _tails(results, str(split)))
    others = max((goodputs[split] for split in splits if split != winner), default=None)
    reason = f"Its goodput is {goodputs[winner]:.3g} requests a second"
    if others is not None:
        reason += f", against {others:.3g} for the next best"
    if len(equals) > 1:
        reason += ". That is a tie, which its lower p99 latencies decide"
    return f"{'Split' if winner.prefill else 'Do not split'}: use {winner}. {reason}."


def _goodput(results: Results, server: str) -> float:
    figures = [
        comparison.highest_rates[column] if comparison.highest_rates else trial.goodput
        for workload in results.workloads
        for comparison in results.comparisons(workload)
        for column, trial in enumerate(comparison.trials)
        if trial.server == server
    ]
    return geometric_mean(figures) if all(figures) else 0


def _tails(results: Results, server: str) -> float:
    """At the loads that every split has run."""
    shared = [
        trial
        for trial in results.trials
        if trial.server == server
        and len(results.at(trial.workload, trial.load)) == len(results.servers)
    ]
    spreads = (percentiles(trial.samples[name]) for trial in shared for name in ("ttft", "gap"))
    return geometric_mean([max(each["p99"], 1e-3) for each in spreads if each] or [1])


class Unfit(Exception):
    """Says why a split did not start."""


@asynccontextmanager
async def _served(serving: Sequence[str], split: Split, progress: Progress) -> AsyncIterator[str]:
    """Gives NAME=URL. The server is ours alone: on loopback, with no keys and no shared Redis."""
    bar = progress.add_task(f"starting {split}", total=None)
    private = "--host", "127.0.0.1", "--port", "0", "--grpc-port", "0"
    with tempfile.TemporaryFile("w+") as log:
        server = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "tasuki", "serve"),
            *(*serving, *private, *str(split).split()),
            stdout=asyncio.subprocess.PIPE,
            stderr=log,
            env={name: x for name, x in os.environ.items() if not name.startswith(NOT_INHERITED)},
            preexec_fn=partial(host.end_with_parent, signal.SIGINT),
        )
        try:
            assert server.stdout
            try:
                summary = (await server.stdout.readuntil(b"\ncurl ")).decode()
            except asyncio.IncompleteReadError:
                log.seek(0)
                said = (line.strip() for line in log if not line.startswith("{"))
                raise Unfit(" ".join(filter(None, said)).removeprefix("tasuki: ")) from None
            finally:
                progress.remove_task(bar)
            yield f"{split}={re.findall('http://[0-9.:]+', summary)[0]}"
        finally:
            with suppress(ProcessLookupError):
                server.send_signal(signal.SIGINT)
            await server.wait()
