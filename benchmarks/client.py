"""The load test's client, one request at a time, for figures that `tasuki bench` does not give."""

from array import array
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager

from tasuki_loadtest.clients import targets
from tasuki_loadtest.clients.interface import Reply
from tasuki_loadtest.options import Asking
from tasuki_loadtest.runner import Clock
from tasuki_loadtest.work.calls import Call
from tasuki_loadtest.work.prose import Bytes

CLOCK = Clock()


def connect(url: str) -> AbstractAsyncContextManager[targets.Target]:
    return targets.connect(url, Asking())


async def stream(server: targets.Target, prompt: Sequence[int], tokens: int) -> Reply:
    reply = Reply(Call(array("i", prompt), tokens), CLOCK.now())
    await server.client.send(reply, Bytes(), CLOCK)
    assert reply.completion_tokens == tokens
    return reply
