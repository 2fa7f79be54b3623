"""The load test against servers whose behaviour is known."""

import asyncio
import itertools
import time

import pytest
from aiohttp import web

from tasuki.errors import StartupError
from tasuki_loadtest.clients.interface import Reply
from tasuki_loadtest.figures import Trial, miss, percentiles
from tasuki_loadtest.options import Api, Asking, Load, Objective
from tasuki_loadtest.runner import Played
from tasuki_loadtest.sweep import RESOLUTION, highest_rate, next_rate
from tasuki_loadtest.work.calls import Call
from tests.support.mock_server import Mock, event, measure, plain, text

PATIENT = Objective(60_000, 0, 60_000, 60_000)


def reply(sent, *arrivals, prompt=100, reusable=0, **facts):
    call = Call([0] * prompt, len(arrivals), reusable=reusable)
    return Reply(call, sent, list(arrivals), ended=arrivals[-1] if arrivals else sent, **facts)


def trial(*replies, rate=1, **played):
    return Trial("", "", Load(rate), Objective(), [Played(list(replies), **played)])


def after_warm_up(manner):
    return lambda body: plain(body) if body["max_tokens"] == 4 else manner(body)


def test_figures_by_hand():
    measured = trial(
        reply(0, 0.1, 0.13, 0.14, completion_tokens=5, prompt_tokens=100, cached_tokens=80),
        reply(1, 1.3, 2.0, completion_tokens=2, prompt_tokens=300),
        reply(1.5, failure="HTTP 429"),
    )
    assert measured.samples == {
        "ttft": pytest.approx([100, 300]),
        "gap": pytest.approx([30, 10, 700]),
        "second_token": pytest.approx([30, 700]),
        "tpot": pytest.approx([10, 700]),
        "end_to_end": pytest.approx([140, 1000]),
    }
    assert measured.misses == {"token gap": 1, "failed": 1}
    rates = measured.tokens_per_s, measured.requests_per_s, measured.goodput
    assert rates == pytest.approx((3.5, 1, 0.5))
    assert measured.cache_hit_rate == 0.2
    assert percentiles(range(101)) == {"p50": 50, "p95": 95, "p99": 99}


@pytest.mark.parametrize(
    ("given", "missed"),
    [
        (reply(0, 0.69, 0.73), None),
        (reply(0, 0.71, 0.73), "first token"),
        (reply(0, 0.5, 0.51, reusable=80), "first token"),
        (reply(0, 0.5, 0.51, cached_tokens=80), None),
        (reply(0, 0.1, 0.16), "time per token"),
        (reply(0, 0.1, 0.36, completion_tokens=50), "token gap"),
    ],
)
def test_the_objective(given, missed):
    assert miss(given, Objective()) == missed


def test_a_stall_is_the_bystanders_gaps_until_the_first_token():
    bystander = reply(0, 0.1, 0.9, 1.2, 2.5, 2.6)
    assert trial(reply(1, 2, 9), bystanders=[bystander]).samples["gap"] == pytest.approx(
        [300, 1300]
    )


@pytest.mark.parametrize("capacity", [0.07, 0.9, 1, 3.3, 700])
def test_a_sweep_closes_in_on_the_capacity(capacity):
    trials = []
    while rate := next_rate(trials, 1):
        late = [reply(0, 9)] * (1 if rate <= capacity else 2)
        trials.append(trial(*late, *[reply(0, 0.1)] * 9, rate=rate))
    assert capacity / RESOLUTION <= highest_rate(trials) <= capacity


async def test_a_sweep_of_a_failing_server_is_cut_short_and_finds_nothing():
    async def refusing(body):
        raise web.HTTPTooManyRequests(text='{"error": {"message": "full\\u001b[2J"}}')
        yield

    async with Mock(after_warm_up(refusing)) as mock:
        results = await measure(mock.url, sweep=True, loads=(Load(2000),), requests=100)
    assert all(each.cut_short and not each.share_met for each in results.trials)
    assert highest_rate(results.trials) == 0
    assert r"failed: HTTP 429: full\x1b[2J" in results.warnings()[0]


async def test_servers_get_the_same_work_and_a_seed_repeats_it():
    async def sent(seed):
        async with Mock() as one, Mock() as other:
            work = {"names": ("mixed", "chat"), "length_scale": 0.05}
            loads = (Load(concurrency=1),)
            await measure(one.url, other.url, work=work, seed=seed, requests=7, loads=loads)
        assert one.bodies == other.bodies
        return one.bodies

    assert await sent(1) == await sent(1) != await sent(2)


async def test_arrivals_do_not_wait_for_answers_but_a_concurrency_does():
    everyone = asyncio.Barrier(12)

    async def gathering(body):
        await everyone.wait()
        yield text("a", "stop")

    async with Mock(after_warm_up(gathering)) as mock:
        results = await measure(mock.url, loads=(Load(500),), requests=12)
    assert len(results.trials[0].answered) == 12
    async with Mock() as mock:
        await measure(mock.url, loads=(Load(concurrency=3),), requests=12)
    assert mock.most_open == 3


async def test_only_events_with_text_are_tokens_however_they_are_split():
    async def chatty(body):
        pieces = [
            b": keep-alive\n\n",
            event(choices=[{"delta": {"role": "assistant", "content": ""}}]),
            event(choices=[{"delta": {"reasoning_content": "h\u2028m"}}], usage=None),
            event(choices=[{"delta": {"content": "a"}}]).replace(b"data: ", b"data:"),
            event(choices=[{"delta": {}, "finish_reason": "stop"}]),
        ]
        for byte in b"".join(pieces):
            yield bytes([byte])

    async with Mock(chatty) as mock:
        asking = Asking(Api.CHAT, api_key="k", extra_body={"ignore_eos": None, "top_k": 3})
        results = await measure(mock.url, asking=asking, requests=1)
    assert len(results.trials[0].answered[0].arrivals) == 2
    assert "no usage" in results.warnings()[0]
    assert {"messages", "top_k", "ignore_eos"} & {*mock.bodies[-1]} == {"messages", "top_k"}
    assert mock.headers[-1]["Authorization"] == "Bearer k"


@pytest.mark.parametrize(
    ("ending", "failure"),
    [
        (b"", "no finish_reason"),
        (b"data: [DONE]\n\n", "no finish_reason"),
        (event(error={"message": "lost"}), "lost"),
        (b"data: {]\n\n", "not in OpenAI's format"),
        (None, "no whole answer within 0.5 s"),
    ],
)
async def test_a_broken_stream_is_a_failure_and_a_miss(ending, failure):
    async def broken(body):
        yield text("a")
        yield await asyncio.Future() if ending is None else ending

    async with Mock(after_warm_up(broken)) as mock:
        results = await measure(
            mock.url, asking=Asking(timeout_s=0.5), requests=1, objective=PATIENT
        )
    (measured,) = results.trials
    assert failure in measured.replies[0].failure
    assert measured.goodput == measured.share_met == 0


async def test_a_client_that_is_kept_busy_says_so():
    async def hogging(body):  # on the client's own loop
        until = time.process_time() + 0.2
        while time.process_time() < until:
            pass
        await asyncio.sleep(0.001)
        yield text("a", "stop")

    async with Mock(after_warm_up(hogging)) as mock:
        results = await measure(mock.url, requests=2)
    assert "the client was the bottleneck" in results.warnings()[0]


async def test_bystanders_run_until_the_document_is_answered():
    async def endless(body):
        for _ in itertools.count() if body["max_tokens"] > 4 else range(4):
            yield text("a")
            await asyncio.sleep(0.002)
        yield text("", "length")

    async with Mock(endless) as mock:
        results = await measure(mock.url, work={"names": ("stall",)}, rounds=1)
    assert mock.most_open == 4 and len(results.trials[0].samples["gap"]) >= 3


@pytest.mark.parametrize("url", ["ftp://127.0.0.1", "http://127.0.0.1:x", "http://a:b@127.0.0.1"])
async def test_a_bad_url_is_refused(url):
    with pytest.raises(StartupError, match="must be like"):
        await measure(url)


async def test_urls_are_understood_as_people_paste_them():
    async with Mock() as mock:
        bare = mock.url.removeprefix("http://")
        urls = bare, f"a={mock.url}/", f"b={mock.url}/v1/", f"c d={mock.url}/v1/chat/completions"
        results = await measure(*urls, requests=1)
    assert [(x.server, len(x.answered)) for x in results.trials] == [
        (name, 1) for name in (bare, "a", "b", "c d")
    ]
    assert "messages" in mock.bodies[-1]
    with pytest.raises(StartupError, match="cannot be measured"):
        await measure(mock.url)
