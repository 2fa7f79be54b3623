"""The port of `--metrics-port`: metrics and probes in plain HTTP, with no key."""

import socket
from collections.abc import Callable

from aiohttp import web

from tasuki.monitoring.exposition import CONTENT_TYPE
from tasuki.monitoring.sharing import Collect


async def open_port(listener: socket.socket, collect: Collect, ready: Callable[[], bool]) -> None:
    """It stays open while the service drains. Liveness is that the event loop answers: a wedged
    engine ends its own process."""

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=(await collect()).encode(), headers={"content-type": CONTENT_TYPE})

    async def health(_: web.Request) -> web.Response:
        return web.Response(text="ready") if ready() else web.Response(text="not ready", status=503)

    async def live(_: web.Request) -> web.Response:
        return web.Response(text="live")

    app = web.Application()
    app.add_routes([web.get(f"/{route.__name__}", route) for route in (metrics, health, live)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.SockSite(runner, listener).start()
