"""`tasuki bench` and `tasuki plan`, as a user runs them."""

import asyncio
import json
import re
import signal
import subprocess

import pytest

from tasuki_loadtest.figures import Trial
from tasuki_loadtest.options import Load, Method, Objective
from tasuki_loadtest.plan import Split, gpus_in, ranks_in, splits_for, verdict
from tasuki_loadtest.report.page import as_html
from tasuki_loadtest.results import Results
from tasuki_loadtest.runner import Played
from tests.loadtest.test_measuring import reply
from tests.support.mock_server import Mock, measure
from tests.support.server import TASUKI, refusal


def run(*arguments):
    return subprocess.check_output([*TASUKI, *map(str, arguments)], text=True, timeout=120)


def test_bench_measures_both_fronts_side_by_side(smol, tmp_path):
    data, page = tmp_path / "out.json", tmp_path / "out.html"
    urls = f"sse={smol.url}", f"grpc=grpc://{smol.grpc_address}"
    work = "--workload", "long", "--length-scale", 0.1, "--rounds", 1
    table = run("bench", *urls, *work, "--json", data, "--html", page)
    for label in (
        "first token",
        "token gap",
        "first to second token",
        "time per token",
        "end to end",
    ):
        assert re.search(rf"{label}, ms( +[\d.,]+ / [\d.,]+ / [\d.,]+){{2}}", table)
    assert "grpc, long, 1 at a time: the server had cached prompts that should be new" in table
    sse, grpc = json.loads(data.read_text())["trials"]
    for trial in (sse, grpc):
        assert [(x["prompt_tokens"], x["completion_tokens"]) for x in trial["requests"]] == [
            (205, 10)
        ] * 4
    assert sse["cache_hit_rate"] == pytest.approx(3 * 192 / 820)
    assert page.read_text().count('<rect class="streaming"') == 8


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
async def test_a_sweep_says_how_it_goes_and_loses_nothing_if_stopped(stop, tmp_path):
    work = "--sweep --rate 50 --requests 5 --input-tokens 40 --output-tokens 5 --tokenizer bytes"
    async with Mock() as mock, asyncio.timeout(60):
        bench = await asyncio.create_subprocess_exec(
            *(*TASUKI, "bench", f"ours={mock.url}", *work.split(), "--json", tmp_path / "out"),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        assert re.search(rb"on ours: \d+% met the objective", await bench.stderr.readline())
        bench.send_signal(stop)
        table, _ = await bench.communicate()
    assert bench.returncode == 130 and b"the run was interrupted" in table
    assert json.loads((tmp_path / "out").read_text())["trials"][0]["rate"] == 50


async def test_the_page_keeps_names_as_text_and_fetches_nothing():
    async with Mock() as mock:
        loads = Load(concurrency=1), Load(concurrency=2)
        page = as_html(await measure(f"<i>={mock.url}", loads=loads, requests=2))
    assert "&lt;b&gt;mock" in page and "&lt;i&gt;" in page and "<i>" not in page
    assert not re.search(r"<script|src=|url\(|//", page)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--workload", "mxied"], "no workload 'mxied'"),
        (["--rate", "nan"], "--rate must be a number above 0"),
        (["--sweep", "--concurrency", "2"], "cannot be given with"),
        (["--json", "/no/such/folder/out.json"], "cannot be written"),
        (["--api-key", "two\nlines"], "that a header cannot carry"),
    ],
)
def test_bad_options_are_refused_before_anything_is_sent(options, message):
    assert message in refusal(*options, command=["bench", "http://127.0.0.1:0"])


@pytest.mark.parametrize(("last_s", "warned"), [(0.1, True), (9, False)])
def test_a_sweep_that_never_fails_says_so(last_s, warned):
    trials = [
        Trial("ours", "mixed", Load(rate), Objective(), [Played([reply(0, seconds)])])
        for rate, seconds in ((1, 0.1), (2, last_s))
    ]
    results = Results(Method(1, sweep=True), {"ours": ""}, trials)
    assert any("no rate failed" in each for each in results.warnings()) == warned


def test_plan_tries_each_split_and_names_one(tiny, tmp_path):
    work = "--input-tokens", 40, "--output-tokens", 5, "--concurrency", 2, "--slo-gap", 60_000
    table = run(
        "plan", tiny("llama"), *work, "--json", tmp_path / "out", "--", "--max-model-len", 99
    )
    trials = json.loads((tmp_path / "out").read_text())["trials"]
    assert [trial["server"] for trial in trials[:2]] == [str(Split(0, 1)), str(Split(1, 1))]
    assert not any(trial["failures"] for trial in trials)
    assert re.search(r"(Do not split: use --prefill 0|Split: use --prefill [1-9])", table)
    assert "cannot" in refusal(tiny("llama"), "--", "--device", "nothing", command=["plan"])


def test_plan_divides_the_gpus_every_way():
    assert splits_for(4, 64) == [Split(0, 4), Split(1, 3), Split(2, 2), Split(3, 1)]
    ranks = ranks_in(["model", "--tensor-parallel", "4", "--tensor-parallel=2"])
    assert splits_for(5, 64, ranks) == [Split(0, 2), Split(1, 1)]
    assert splits_for(1, 64) == splits_for(0, 2) == [Split(0, 1), Split(1, 1)]


def test_plan_divides_only_the_gpus_that_serve_would_use(monkeypatch):
    monkeypatch.setattr("tasuki_loadtest.plan.count_gpus", lambda: 8)
    monkeypatch.setenv("TASUKI_DEVICE", "cpu")
    assert gpus_in(["model"]) == 0
    assert gpus_in(["model", "--device", "auto"]) == 8
    assert gpus_in(["model", "--device=cuda:2", "--tensor-parallel", "2"]) == 2


@pytest.mark.parametrize(
    ("combined", "split", "expected"),
    [
        ({1: 0.1, 2: 0.1}, {1: 0.1, 2: 9}, "Do not split: use --prefill 0"),
        ({1: 0.1, 2: 9}, {1: 0.2, 2: 0.2}, "Split: use --prefill 1"),
        ({1: 0.1}, {1: 0.2}, "Do not split.* a tie"),
        ({1: 9}, {1: 9}, "No split met the objective"),
    ],
)
def test_the_verdict_follows_goodput_and_then_latency(combined, split, expected):
    first_tokens = {Split(0, 1): combined, Split(1, 1): split}
    results = Results(Method(1, sweep=True), dict.fromkeys(map(str, first_tokens), ""))
    results.trials = [
        Trial(str(name), "mixed", Load(rate), Objective(), [Played([reply(0, seconds)])])
        for name, by_rate in first_tokens.items()
        for rate, seconds in by_rate.items()
    ]
    assert re.match(expected, verdict(results, list(first_tokens)))
