"""Sending an answer, whole or as server-sent events, and noticing when the client leaves."""

import asyncio
import time
from collections.abc import Iterable
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tasuki_gateway.answer import Answer, reply
from tasuki_gateway.apis.interface import Api, Replies
from tasuki_gateway.errors import ApiError
from tasuki_gateway.fields import Json

DONE = b"data: [DONE]\n\n"
ERROR_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}
# Python's splitlines, and so some clients' readers, break at these, though JSON allows them.
LINE_BREAKS = {chr(code).encode(): b"\\u%04x" % code for code in (0x85, 0x2028, 0x2029)}


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


def error_response(api: Api, error: ApiError) -> Response:
    return JsonResponse(
        api.error_body(error), error.http_status, ERROR_HEADERS.get(error.http_status)
    )


class AnswerResponse(Response):
    """However the response ends, the answer is closed, and so the work stops."""

    def __init__(self, answer: Answer, api: Api, replies: Replies) -> None:
        self._answer = answer
        self._api = api
        self._replies = replies
        self.raw_headers = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watching = asyncio.create_task(self._watch(receive))
        try:
            await self._respond(scope, receive, send)
        finally:
            watching.cancel()
            self._answer.close()

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._answer.close()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response: Response = JsonResponse(
                await reply(self._replies.whole, await self._answer.whole())
            )
        except Exception as error:
            response = error_response(self._api, self._answer.fail(error))
        response.raw_headers += self.raw_headers
        await response(scope, receive, send)


class EventStreamResponse(AnswerResponse):
    def __init__(self, answer: Answer, api: Api, replies: Replies, keep_alive_s: float) -> None:
        super().__init__(answer, api, replies)
        self._keep_alive_s = keep_alive_s
        self._last_sent = time.monotonic()
        self.raw_headers += [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
        ]

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        keeping_alive = asyncio.create_task(self._keep_alive(send))
        closing, named = b"", self._api.named_events
        try:
            async for piece in self._answer.pieces():
                events = _events(await reply(self._replies.events, piece), named)
                if piece.summary:
                    closing = events if named else events + DONE
                else:
                    await self._send_more(send, events)
        except Exception as error:
            closing = _events(self._replies.failure(self._answer.fail(error)), named)
        finally:
            keeping_alive.cancel()
        await send({"type": "http.response.body", "body": closing})

    async def _send_more(self, send: Send, body: bytes) -> None:
        self._last_sent = time.monotonic()
        await send({"type": "http.response.body", "body": body, "more_body": True})

    async def _keep_alive(self, send: Send) -> None:
        """Proxies drop a connection that is silent, as it is behind a long prompt."""
        while self._keep_alive_s:
            await asyncio.sleep(self._last_sent + self._keep_alive_s - time.monotonic())
            if time.monotonic() - self._last_sent >= self._keep_alive_s:
                await self._send_more(send, b": keep-alive\n\n")


def _events(bodies: Iterable[Json], named: bool) -> bytes:
    events = b""
    for body in bodies:
        name = b"event: %b\n" % body["type"].encode() if named else b""
        events += b"%bdata: %b\n\n" % (name, msgspec.json.encode(body))
    if not events.isascii():
        for raw, escaped in LINE_BREAKS.items():
            events = events.replace(raw, escaped)
    return events
