"""Slow work for one API key holds up no other key, nor that key's other kinds of work."""

import asyncio
import threading
from contextlib import asynccontextmanager

import pytest

from tasuki.lane import Lane
from tasuki.model.text_files import read_text_files
from tasuki.settings import GatewayOptions
from tasuki.wire.v1 import worker_pb2 as pb
from tasuki.worker import guiding
from tasuki_gateway.apis import completions
from tasuki_gateway.choice import _worker_error
from tasuki_gateway.metrics import Metrics, ModelMetrics
from tasuki_gateway.prompts import Prompter
from tasuki_gateway.served_model import ServedModel
from tasuki_gateway.text.isolation import GrammarMaker
from tests.support.engines import cancel, cluster, until

FLOOD = 80  # more than any pool has threads
LONG = "ab " * 2000


@pytest.fixture
def model(tiny):
    tokenizer = read_text_files(tiny("llama"), True).tokenizer
    description = pb.ModelDescription(tokenizer=tokenizer, vocabulary=301, eos_tokens=[257])
    return ServedModel(description, pb.Identity(max_model_len=1 << 20), GatewayOptions())


async def grammar_for(model, tenant, **fields):
    ask = completions.read({"prompt": "a"} | fields)
    return (await model.make_orders("id", ask, tenant))[0][0].request.grammar


@asynccontextmanager
async def stuck(monkeypatch, owner, method, is_slow, flood):
    """Within it, the flood's calls of that method do not return."""
    released, entered, real = threading.Event(), threading.Event(), getattr(owner, method)

    def slowed(self, argument):
        if not is_slow(argument):
            return real(self, argument)
        entered.set()
        released.wait()
        raise TimeoutError

    monkeypatch.setattr(owner, method, slowed)
    flooding = asyncio.gather(*(flood() for _ in range(FLOOD)), return_exceptions=True)
    try:
        await until(entered.is_set)
        async with asyncio.timeout(60):
            yield
    finally:
        released.set()
    assert {type(each) for each in await flooding} == {TimeoutError}


async def test_slow_schemas_hold_up_only_their_own_keys_new_ones(model, monkeypatch):
    usual = await grammar_for(model, "a", guided_regex="usual")
    flood = lambda: grammar_for(model, "a", guided_regex="slow")  # noqa: E731
    async with stuck(monkeypatch, GrammarMaker, "_exchange", lambda job: b"slow" in job, flood):
        assert "novel" in await grammar_for(model, "b", guided_regex="novel")
        assert await grammar_for(model, "a", guided_regex="usual") == usual
        assert await grammar_for(model, "a", prompt=LONG) == ""


@pytest.mark.parametrize(("times", "spared"), [(2, "b"), (100, "ab")], ids=["long", "huge"])
async def test_slow_prompts_hold_up_only_their_own_keys_of_that_size(
    model, monkeypatch, times, spared
):
    flood = lambda: grammar_for(model, "a", prompt=LONG * times)  # noqa: E731
    async with stuck(monkeypatch, Prompter, "tokenize", lambda ask: ask.input[0] != LONG, flood):
        for tenant in spared:
            assert await grammar_for(model, tenant, prompt=LONG) == ""


async def test_leaving_wins_a_key_no_more_threads():
    lane, released, begun = Lane(threads_for_a_key=1), threading.Event(), []

    def work():
        begun.append(None)
        released.wait()

    try:
        for _ in range(3):
            task = asyncio.create_task(lane.run("a", work))
            await until(lambda: begun)
            await asyncio.sleep(0.01)
            await cancel(task)
        assert await asyncio.wait_for(lane.run("b", lambda: len(begun)), 60) == 1
    finally:
        released.set()
    assert await lane.run("a", lambda: len(begun)) == 1


async def test_a_grammar_that_is_given_up_takes_no_other_keys_answer(tiny):
    guides = guiding.Guides(read_text_files(tiny("llama"), True), 301)
    bad, sibling, other = [await guides.make("start: /a+/", tenant) for tenant in "aab"]
    bad.give_up()
    assert sibling.problem and not other.problem and any(other.allowed([], 0, None))


async def test_a_key_can_leave_only_so_many_masks_behind(tiny):
    guides = guiding.Guides(read_text_files(tiny("llama"), True), 301)
    released, threads = threading.Event(), []
    await guides.make("start: /usual/", "a")
    try:
        for number in range(guiding.MOST_LEFT_BEHIND):
            matcher = await guides.make(f"start: /a{number}/", "a")
            matcher._mask_after = lambda *_: released.wait()
            threads.append(threading.Thread(target=matcher.allowed, args=([], 0, None)))
            threads[-1].start()
            await until(lambda matcher=matcher: matcher._compiled.busy)
            matcher.give_up()
        with pytest.raises(guiding.NoRoomForGrammar):
            await guides.make("start: /novel/", "a")
        for spared in (("start: /usual/", "a"), ("start: /novel/", "b")):
            assert any((await guides.make(*spared)).allowed([], 0, None))
    finally:
        released.set()
    for thread in threads:
        thread.join()
    assert any((await guides.make("start: /novel/", "a")).allowed([], 0, None))


async def test_a_client_is_told_to_try_a_grammar_again_when_there_is_no_room(tiny, monkeypatch):
    monkeypatch.setattr(guiding, "MOST_LEFT_BEHIND", 0)
    async with cluster(tiny("llama"), combined=True) as running:
        (update,) = [each async for each in running.updates([1], 2, grammar="start: /a+/")]
    error, metrics = _worker_error(update.error), Metrics()
    ModelMetrics(metrics, "tiny").failed(error, 0)
    samples = [x for family in metrics.errors.collect() for x in family.samples if x.value]
    assert error.http_status == 429 and [x.labels["cause"] for x in samples] == ["overloaded"]
