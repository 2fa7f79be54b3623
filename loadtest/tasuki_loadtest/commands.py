"""The two commands and their options. What they run is imported late, to keep `tasuki` quick."""

import math
import os
import secrets
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from tasuki.cli.groups import option, variables, with_groups
from tasuki.cli.network_options import checked_key
from tasuki.cli.worker_options import DEFAULT_MODEL
from tasuki.errors import StartupError
from tasuki_loadtest.options import Api, Asking, Load, Method, Objective, Outputs, WorkChoice

# Not TASUKI_, or a server's own key would be sent to whichever others are measured beside it.
VARIABLES = variables("TASUKI_BENCH")
MOST_REQUESTS = 1_000_000
USUAL_OUTPUT, USUAL_INPUT = 100, 250

app = typer.Typer()


def work(
    workload: Annotated[
        list[str] | None,
        option("single, long, batch, stall, mixed, chat or all.", show_default="mixed"),
    ] = None,
    input_tokens: Annotated[int | None, option("Prompts of this length.", min=1, max=10**7)] = None,
    output_tokens: Annotated[int | None, option("Answers of this length.", min=1)] = None,
    prompts: Annotated[Path | None, option("Your own prompts, as JSON Lines.")] = None,
    trace: Annotated[Path | None, option("Traffic in Mooncake's or Azure's format.")] = None,
    length_scale: Annotated[float, option("Multiplies every length.", max=1000)] = 1,
    speed: Annotated[float, option("Replays a trace this many times faster.")] = 1,
    tokenizer: Annotated[
        str | None, option("A name or a path, or `words` or `bytes`.", show_default="the model's")
    ] = None,
) -> WorkChoice:
    lengths = None
    if input_tokens or output_tokens:
        lengths = input_tokens or USUAL_INPUT, output_tokens or USUAL_OUTPUT
    scales = _positive("--length-scale", length_scale), _positive("--speed", speed)
    return WorkChoice(tuple(_listed(workload)), lengths, prompts, trace, *scales, tokenizer)


def method(
    rate: Annotated[list[str] | None, option("Arrivals a second.", metavar="R,...")] = None,
    concurrency: Annotated[list[str] | None, option("Requests kept open.", metavar="N,...")] = None,
    sweep: Annotated[bool, option("Find the highest rate that 90% meet.", "--sweep")] = False,
    requests: Annotated[
        int | None, option("Requests in each round.", min=1, max=MOST_REQUESTS)
    ] = None,
    duration: Annotated[
        float, option("Seconds of arrivals, if not --requests.")
    ] = Method.duration_s,
    rounds: Annotated[int | None, option("Times that each server has its turn.", min=1)] = None,
    pause: Annotated[float, option("Seconds between rounds.", min=0, max=3600)] = Method.pause_s,
    seed: Annotated[int | None, option("Repeats an earlier run.", show_default="random")] = None,
    slo_ttft: Annotated[float, option("Objective: ms to the first token.")] = Objective.ttft_ms,
    slo_ttft_per_token: Annotated[
        float, option("Further ms for each uncached prompt token.", min=0)
    ] = Objective.ttft_ms_per_token,
    slo_tpot: Annotated[float, option("Objective: ms a token, on average.")] = Objective.tpot_ms,
    slo_gap: Annotated[float, option("Objective: ms of the longest gap.")] = Objective.gap_ms,
) -> Method:
    loads = [Load(rate=_positive("--rate", each)) for each in _listed(rate)]
    if not all(
        each.isdecimal() and 0 < int(each) <= MOST_REQUESTS for each in _listed(concurrency)
    ):
        raise StartupError(f"--concurrency takes whole numbers, from 1 to {MOST_REQUESTS}")
    if concurrency and (rate or sweep):
        raise StartupError("--concurrency cannot be given with --rate or --sweep")
    if sweep and len(loads) > 1:
        raise StartupError("--sweep takes one --rate, to start from")
    _positive("--duration", duration)
    if not requests and any((load.rate or 0) * duration > MOST_REQUESTS for load in loads):
        raise StartupError(f"--rate and --duration come to over {MOST_REQUESTS} requests")
    loads += [Load(concurrency=int(each)) for each in _listed(concurrency)]
    objective = Objective(
        ttft_ms=_positive("--slo-ttft", slo_ttft),
        ttft_ms_per_token=slo_ttft_per_token,
        tpot_ms=_positive("--slo-tpot", slo_tpot),
        gap_ms=_positive("--slo-gap", slo_gap),
    )
    seed = secrets.randbelow(10**9) if seed is None else seed
    distinct = tuple(dict.fromkeys(loads))
    return Method(seed, distinct, sweep, requests, duration, rounds, objective, pause)


def asking(
    api: Annotated[Api, option("`chat` sends each prompt as a message.")] = Asking.api,
    timeout: Annotated[
        float, option("Seconds before a request counts as failed.")
    ] = Asking.timeout_s,
    extra_body: Annotated[
        str, option("Fields for every request. A null removes one.", metavar="JSON")
    ] = "{}",
) -> Asking:
    try:
        extra = msgspec.json.decode(extra_body, type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise StartupError(f"--extra-body must be a JSON object: {error}") from None
    return Asking(api, timeout_s=_positive("--timeout", timeout), extra_body=extra)


def outputs(
    json: Annotated[Path | None, option("Every figure and request.", dir_okay=False)] = None,
    html: Annotated[Path | None, option("A report with charts.", dir_okay=False)] = None,
) -> Outputs:
    for path in filter(None, (json, html)):  # now, and not after an hour's measuring
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise StartupError(f"{path} cannot be written")
    return Outputs(json, html)


@app.command(**VARIABLES)
@with_groups(work, method, asking, outputs)
def bench(
    urls: Annotated[
        list[str], typer.Argument(metavar="[NAME=]URL...", help="http://, https:// or grpc://.")
    ],
    work: WorkChoice,
    method: Method,
    asking: Asking,
    outputs: Outputs,
    model: Annotated[
        str | None, option("The model's name.", show_default="each server's first")
    ] = None,
    api_key: Annotated[str | None, option("Sent to every server.")] = None,
) -> None:
    """Measure servers side by side. They may have OpenAI's API or tasuki's gRPC service."""
    from tasuki_loadtest import bench, session

    asking = replace(asking, model=model, api_key=checked_key(api_key) if api_key else None)
    session.run(partial(bench.bench, urls, work, asking), method, outputs)


@app.command(**VARIABLES)
@with_groups(work, method, asking, outputs)
def plan(
    work: WorkChoice,
    method: Method,
    asking: Asking,
    outputs: Outputs,
    serving: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MODEL] [-- OPTIONS]", help="As `tasuki serve` takes them."),
    ] = None,
) -> None:
    """Find this machine's best split between prefill and decode."""
    from tasuki_loadtest import plan, session

    serving = list(serving or ())
    if not serving or serving[0].startswith("-"):
        serving.insert(0, os.environ.get("TASUKI_MODEL") or DEFAULT_MODEL)
    if any(each.startswith(("--prefill", "--decode")) for each in serving):
        raise StartupError("plan chooses --prefill and --decode itself, over every visible GPU")
    method = replace(method, sweep=method.sweep or not method.loads)
    session.run(partial(plan.plan, serving, work, asking), method, outputs)


def _listed(given: list[str] | None) -> list[str]:
    """An option may be repeated, or have commas."""
    return " ".join(given or ()).replace(",", " ").lower().split()


def _positive(option: str, given: str | float) -> float:
    try:
        if 0 < float(given) < math.inf:
            return float(given)
    except ValueError:
        pass
    raise StartupError(f"{option} must be a number above 0, not {given}")
