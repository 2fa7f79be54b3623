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

from tasuki.cli.options import DEFAULT_MODEL, panel, with_groups
from tasuki.errors import StartupError
from tasuki_loadtest.options import Api, Asking, Load, Method, Objective, Outputs, WorkChoice

# Not TASUKI_, or a server's own key would be sent to whichever others are measured beside it.
VARIABLES = {"auto_envvar_prefix": "TASUKI_BENCH"}
MOST_REQUESTS = 1_000_000
USUAL_OUTPUT, USUAL_INPUT = 100, 250

app = typer.Typer()
_work, _load, _objective, _requests, _output = map(
    panel, ("Work", "Load", "Objective", "Requests", "Output")
)


def work(
    workload: Annotated[
        list[str] | None,
        _work("single, long, batch, stall, mixed, chat or all.", show_default="mixed"),
    ] = None,
    input_tokens: Annotated[int | None, _work("Prompts of this length.", min=1, max=10**7)] = None,
    output_tokens: Annotated[int | None, _work("Answers of this length.", min=1)] = None,
    prompts: Annotated[Path | None, _work("Your own, as JSON Lines.")] = None,
    trace: Annotated[Path | None, _work("In Mooncake's or Azure's format.")] = None,
    length_scale: Annotated[float, _work("Multiplies every length.", max=1000)] = 1,
    speed: Annotated[float, _work("Replays a trace this many times faster.")] = 1,
    tokenizer: Annotated[
        str | None, _work("A name or a path, or `words` or `bytes`.", show_default="the model's")
    ] = None,
) -> WorkChoice:
    lengths = None
    if input_tokens or output_tokens:
        lengths = input_tokens or USUAL_INPUT, output_tokens or USUAL_OUTPUT
    scales = _positive("--length-scale", length_scale), _positive("--speed", speed)
    return WorkChoice(tuple(_listed(workload)), lengths, prompts, trace, *scales, tokenizer)


def method(
    rate: Annotated[list[str] | None, _load("Arrivals a second.", metavar="R,...")] = None,
    concurrency: Annotated[list[str] | None, _load("Requests kept open.", metavar="N,...")] = None,
    sweep: Annotated[bool, _load("Find the highest rate that 90% meet.", "--sweep")] = False,
    requests: Annotated[int | None, _load("In each round.", min=1, max=MOST_REQUESTS)] = None,
    duration: Annotated[
        float, _load("Seconds of arrivals, if not --requests.")
    ] = Method.duration_s,
    rounds: Annotated[int | None, _load("Times that each server has its turn.", min=1)] = None,
    pause: Annotated[float, _load("Seconds between rounds.", min=0, max=3600)] = Method.pause_s,
    seed: Annotated[int | None, _load("Repeats an earlier run.", show_default="random")] = None,
    slo_ttft: Annotated[float, _objective("ms to the first token.")] = Objective.ttft_ms,
    slo_ttft_per_token: Annotated[
        float, _objective("Further ms for each uncached prompt token.", min=0)
    ] = Objective.ttft_ms_per_token,
    slo_tpot: Annotated[float, _objective("ms a token, on average.")] = Objective.tpot_ms,
    slo_gap: Annotated[float, _objective("ms of the longest gap.")] = Objective.gap_ms,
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
    api: Annotated[Api, _requests("`chat` sends each prompt as a message.")] = Asking.api,
    timeout: Annotated[float, _requests("Seconds before one counts as failed.")] = Asking.timeout_s,
    extra_body: Annotated[
        str, _requests("Fields to add. A null removes one.", metavar="JSON")
    ] = "{}",
) -> Asking:
    try:
        extra = msgspec.json.decode(extra_body, type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise StartupError(f"--extra-body must be a JSON object: {error}") from None
    return Asking(api, timeout_s=_positive("--timeout", timeout), extra_body=extra)


def outputs(
    json: Annotated[Path | None, _output("Every figure and request.", dir_okay=False)] = None,
    html: Annotated[Path | None, _output("A report with charts.", dir_okay=False)] = None,
) -> Outputs:
    for path in filter(None, (json, html)):  # now, and not after an hour's measuring
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise StartupError(f"{path} cannot be written")
    return Outputs(json, html)


@app.command(context_settings=VARIABLES)
@with_groups(work=work, method=method, asking=asking, outputs=outputs)
def bench(
    urls: Annotated[
        list[str], typer.Argument(metavar="[NAME=]URL...", help="http://, https:// or grpc://.")
    ],
    work: WorkChoice,
    method: Method,
    asking: Asking,
    outputs: Outputs,
    model: Annotated[str | None, _requests("Its name.", show_default="each server's first")] = None,
    api_key: Annotated[str | None, _requests("Sent to every server.")] = None,
) -> None:
    """Measure OpenAI-compatible servers, or tasuki's gRPC service, side by side."""
    from tasuki_loadtest import bench, session

    asking = replace(asking, model=model, api_key=api_key.strip() if api_key else None)
    session.run(partial(bench.bench, urls, work, asking), method, outputs)


@app.command(context_settings=VARIABLES)
@with_groups(work=work, method=method, asking=asking, outputs=outputs)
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
    """Try each split of this machine between prefill and decode, and name the best."""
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
