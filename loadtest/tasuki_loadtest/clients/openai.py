"""Any server with OpenAI's streamed completions."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct

from tasuki_loadtest.clients.interface import Clock, Failure, Reply, options_of, prompt_of
from tasuki_loadtest.options import Asking
from tasuki_loadtest.work.prose import Spelling

LONGEST_LINE = 1 << 22
LONGEST_COMPLAINT = 300


class Delta(Struct):
    content: Any = None
    reasoning_content: Any = None
    reasoning: Any = None
    tool_calls: Any = None


class Choice(Struct):
    text: str | None = None
    delta: Delta | None = None
    finish_reason: str | None = None


class PromptDetails(Struct):
    cached_tokens: int | None = None


class Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: PromptDetails | None = None


class Event(Struct):
    choices: list[Choice] | None = None
    usage: Usage | None = None
    error: Any = None


class Model(Struct):
    id: str


class Models(Struct):
    data: list[Model]


_EVENT = msgspec.json.Decoder(Event)


class OpenAiClient:
    def __init__(self, base: str, asking: Asking) -> None:
        """`base` usually ends in /v1."""
        self._base = base
        self._asking = asking
        self._model = asking.model
        headers = {"Content-Type": "application/json"}
        if asking.api_key:
            headers["Authorization"] = f"Bearer {asking.api_key}"
        # A connection for each request, as each comes from another user.
        connector = aiohttp.TCPConnector(force_close=True, limit=0)
        self._session = aiohttp.ClientSession(
            connector=connector, headers=headers, timeout=aiohttp.ClientTimeout()
        )

    async def find_model(self) -> str:
        if not self._model:
            async with self._request("GET", "models") as response:
                listed = msgspec.json.decode(await response.read(), type=Models).data
            if not listed:
                raise Failure("it lists no model: give --model")
            self._model = listed[0].id
        return self._model

    async def send(self, reply: Reply, spelling: Spelling, clock: Clock) -> None:
        body = prompt_of(reply.call, spelling, self._asking) | {"model": self._model}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        body |= options_of(reply.call, self._asking)
        data = msgspec.json.encode({name: x for name, x in body.items() if x is not None})
        route, finished = "chat/completions" if "messages" in body else "completions", False
        async with self._request("POST", route, data) as response:
            unfinished = b""
            async for received in response.content.iter_any():
                now = clock.now()
                *lines, unfinished = (unfinished + received).split(b"\n")
                for line in lines:
                    finished |= line.startswith(b"data:") and _note(line[5:].strip(), reply, now)
                if len(unfinished) > LONGEST_LINE:
                    raise Failure("the reply is not a stream of events")
        if not finished:
            raise Failure("the stream ended with no finish_reason")

    async def aclose(self) -> None:
        await self._session.close()

    @asynccontextmanager
    async def _request(
        self, method: str, route: str, data: bytes | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(
                method, f"{self._base}/{route}", data=data
            ) as response:
                if response.status != 200:
                    body = await response.content.read(LONGEST_LINE)
                    raise Failure(f"HTTP {response.status}: {_complaint(body)}")
                yield response
        except (aiohttp.ClientError, OSError) as error:
            raise Failure(str(error) or type(error).__name__) from None
        except (ValueError, RecursionError) as error:
            raise Failure(f"the reply is not in OpenAI's format: {error}") from None


def _note(data: bytes, reply: Reply, now: float) -> bool:
    """Whether the event finishes the answer. One that has only a role is not a token."""
    if data in (b"[DONE]", b""):
        return False
    event = _EVENT.decode(data)
    if event.error:
        raise Failure(_complaint(data))
    if usage := event.usage:
        reply.prompt_tokens, reply.completion_tokens = usage.prompt_tokens, usage.completion_tokens
        if usage.prompt_tokens_details:
            reply.cached_tokens = usage.prompt_tokens_details.cached_tokens
    if not event.choices:
        return False
    choice = event.choices[0]
    if choice.text or (choice.delta and any(msgspec.structs.astuple(choice.delta))):
        reply.arrivals.append(now)
    if choice.finish_reason in ("error", "abort"):
        raise Failure(f"the finish_reason was {choice.finish_reason}")
    return bool(choice.finish_reason)


def _complaint(body: bytes) -> str:
    try:
        message = str(msgspec.json.decode(body)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        message = body.decode(errors="replace")
    return message[:LONGEST_COMPLAINT]
