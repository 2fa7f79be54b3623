"""uvicorn, with what it lacks for a public port."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httptools
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tasuki.settings import Tls

# Longer than clients' pools keep a connection, so that we never close one as it is being reused.
IDLE_CONNECTION_S = 120
LARGEST_HEAD = 1 << 20  # all of a request but its body


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, tls: Tls | None) -> None:
        config = uvicorn.Config(
            app,
            http=_Connection,
            ws="none",
            lifespan="off",
            proxy_headers=False,
            log_config=None,
            access_log=False,
            timeout_keep_alive=IDLE_CONNECTION_S,
            ssl_certfile=tls.certificate if tls else None,
            ssl_keyfile=tls.key if tls else None,
        )
        super().__init__(config)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """They are for the whole process, which has two fronts to drain."""
        yield


class _Connection(HttpToolsProtocol):
    """uvicorn waits for headers for ever, and keeps them at any size. It also loses the body of a
    request that offers to upgrade, as Java's client does, so that is read again with no offer."""

    def __init__(self, *given: Any, **named: Any) -> None:
        super().__init__(*given, **named)
        self._head_size = 0
        self._plain_head = b""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._close_if_left_idle()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._head_size += len(data)
        try:
            self._parse(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.send_400_response("the request is not valid HTTP")
        else:
            if self._head_size > LARGEST_HEAD:
                self.send_400_response(f"the limit on headers is {LARGEST_HEAD} bytes")
            else:
                self._close_if_left_idle()

    def on_headers_complete(self) -> None:
        others = [header for header in self.headers if header[0] != b"upgrade"]
        if not self.parser.should_upgrade() or others == self.headers:
            super().on_headers_complete()
            return
        start = self.parser.get_method(), self.url, self.parser.get_http_version().encode()
        lines = b"%b %b HTTP/%b" % start, *map(b": ".join, others), b"\r\n"
        self._plain_head = b"\r\n".join(lines)

    def on_body(self, body: bytes) -> None:
        self._head_size -= len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._plain_head:
            self._head_size = 0
            super().on_message_complete()

    def _close_if_left_idle(self) -> None:
        if not self.cycle or self.cycle.response_complete:
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )

    def _parse(self, data: bytes) -> None:
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as offer:
                if not self._plain_head:  # CONNECT
                    raise
                data, self._plain_head = self._plain_head + data[offer.args[0] :], b""
                self.parser = httptools.HttpRequestParser(self)
