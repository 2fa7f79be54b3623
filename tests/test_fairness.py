"""Slow work for one API key holds up no other key, nor that key's other kinds of work."""

import asyncio
import itertools
import threading
from contextlib import asynccontextmanager

import pytest

from tasuki.cells.nursery import CellDied
from tasuki.lane import Lane
from tasuki.model.text_files import read_text_files
from tasuki.settings import GatewayOptions
from tasuki.wire.v1 import worker_pb2 as pb
from tasuki_gateway.apis import completions
from tasuki_gateway.errors import Overloaded
from tasuki_gateway.prompts import Prompter
from tasuki_gateway.reading import MOST_UNREAD, Reading
from tasuki_gateway.served_model import ServedModel
from tasuki_gateway.text.isolation import QUICK, GrammarMaker
from tests.support.engines import cancel, until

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

    def slowed(self, *arguments):
        if not is_slow(*arguments):
            return real(self, *arguments)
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


async def test_schemas_in_their_first_try_hold_up_only_their_own_keys_new_ones(model, monkeypatch):
    usual = await grammar_for(model, "a", guided_regex="usual")
    flood = lambda: grammar_for(model, "a", guided_regex="slow")  # noqa: E731
    async with stuck(monkeypatch, GrammarMaker, "_try", lambda x, *_: b"slow" in x.job, flood):
        assert "novel" in await grammar_for(model, "b", guided_regex="novel")
        assert await grammar_for(model, "a", guided_regex="usual") == usual
        assert await grammar_for(model, "a", prompt=LONG) == ""


async def test_slow_schemas_hold_up_no_usual_one_of_any_key(model, monkeypatch):
    def is_slow(recipe, allowance, _):
        if b"slow" in recipe.job and allowance is QUICK:
            raise CellDied
        return allowance is not QUICK

    tenants = itertools.cycle("abc")
    flood = lambda: grammar_for(model, next(tenants), guided_regex="slow")  # noqa: E731
    async with stuck(monkeypatch, GrammarMaker, "_try", is_slow, flood):
        assert "novel" in await grammar_for(model, "a", guided_regex="novel")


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


async def test_a_large_request_waits_only_for_its_keys_others_of_that_size():
    reading, released, size = Reading(), threading.Event(), MOST_UNREAD // (FLOOD + 1)
    flood = (reading.run("a", size, 200_000, released.wait) for _ in range(FLOOD))
    flooding = asyncio.gather(*flood)
    try:
        async with asyncio.timeout(60):
            await asyncio.sleep(0)
            for tenant, values in (("b", 200_000), ("a", 20_000), ("a", 10)):
                assert await reading.run(tenant, size, values, lambda: "read") == "read"
            with pytest.raises(Overloaded):
                await reading.run("a", 2 * size, 200_000, int)
    finally:
        released.set()
    assert all(await flooding) and await reading.run("a", MOST_UNREAD, 200_000, int) == 0
