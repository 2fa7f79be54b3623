"""An OpenAI-compatible server that is not ours, and whose manner each test chooses."""

import asyncio
import contextlib
import json

from aiohttp import web
from rich.progress import Progress

from tasuki_loadtest.bench import bench
from tasuki_loadtest.options import Asking, Method, WorkChoice
from tasuki_loadtest.results import Results


def event(**fields):
    return f"data: {json.dumps(fields)}\r\n\r\n".encode()


def text(piece, finish=None):
    return event(choices=[{"text": piece, "finish_reason": finish}])


async def plain(body):
    for _ in range(min(body["max_tokens"], 200)):
        yield text("a")
        await asyncio.sleep(0.001)
    yield text("", "length")
    yield event(choices=[], usage={"completion_tokens": body["max_tokens"]})
    yield b"data: [DONE]\r\n\r\n"


class Mock:
    """`manner(body)` yields the bytes of a stream. Before any, it may raise an HTTP error."""

    def __init__(self, manner=plain):
        self.manner, self.bodies, self.headers = manner, [], []
        self.open = self.most_open = 0

    async def __aenter__(self):
        app = web.Application()
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/{route:(chat/)?completions}", self._complete)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def _models(self, request):
        return web.json_response({"data": [{"id": "<b>mock</b>"}]})

    async def _complete(self, request):
        self.bodies.append(body := await request.json())
        self.headers.append(request.headers)
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        response = web.StreamResponse()
        try:
            with contextlib.suppress(ConnectionError):
                async for piece in self.manner(body):
                    await response.prepare(request)
                    await response.write(piece)
        finally:
            self.open -= 1
        return response


async def measure(*urls, work=None, asking=None, **method):
    results = Results(Method(**{"seed": 1, "pause_s": 0} | method))
    choice = WorkChoice(**{"tokenizer": "bytes"} | (work or {"lengths": (40, 5)}))
    await bench(urls, choice, asking or Asking(), results, Progress(disable=True))
    return results
