"""What the gateway costs, with a scripted worker behind it, and what an idle server costs."""

import asyncio
import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pydoc_data.topics import topics
from timeit import timeit

import aiohttp
import numpy as np
import psutil
import typer
import uvloop
from huggingface_hub import snapshot_download

from benchmarks.client import CLOCK, connect, stream
from tasuki import host
from tasuki_gateway.metrics import Metrics, ModelMetrics
from tasuki_loadtest.figures import gaps_ms
from tests.support.cluster import SECRET, Cluster, Gateway
from tests.support.server import HELLO, Process, Server, wait_for

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

app = typer.Typer(add_completion=False)


@contextmanager
def scripted(step_s: float) -> Iterator[Gateway]:
    host.allow_many_connections()
    folder = snapshot_download(SMOL, allow_patterns=["*.json"])
    with Cluster() as cluster:
        program = [sys.executable, "-m", "benchmarks.scripted_worker"]
        worker = Process(folder, step_s, cluster.redis.url, SECRET, program=program)
        try:
            gateway = cluster.gateway()
            wait_for(gateway.workers)
            yield gateway
        finally:
            worker.stop()


def cpu_s(*processes: psutil.Process) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def spread(milliseconds: list[float]) -> str:
    return "p50 {:.2f} ms, p99 {:.2f} ms".format(*np.percentile(milliseconds, [50, 99]))


@app.command()
def relay(streams: int = 256, tokens: int = 500, step_ms: float = 15):
    """Each token is an event of its own, unless the gateway falls behind."""

    async def measure(gateway: Gateway) -> None:
        process = psutil.Process(gateway.process.pid)
        async with connect(gateway.url) as server:
            before = cpu_s(process)
            replies = await asyncio.gather(*(stream(server, [1], tokens) for _ in range(streams)))
            used, memory = cpu_s(process) - before, process.memory_info().rss >> 20
        events, last_begun = (
            sum(len(x.arrivals) for x in replies),
            max(x.arrivals[0] for x in replies),
        )
        together = sum(reply.arrivals[-1] > last_begun for reply in replies)
        print(f"{streams * tokens / used:,.0f} tokens and {events / used:,.0f} events a CPU second")
        print(f"{together} streams open at once, in {memory} MiB")
        print(f"token gap {spread([gap for reply in replies for gap in gaps_ms(reply)])}")

    with scripted(step_ms / 1000) as gateway:
        uvloop.run(measure(gateway))


@app.command()
def first_token(requests: int = 300):
    """All of a short chat's first-token time: the client's, the worker's and both hops too."""

    async def measure(url: str) -> None:
        body, times = {"messages": HELLO, "max_tokens": 2, "stream": True}, []
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            for _ in range(requests):
                sent = CLOCK.now()
                async with session.post(f"{url}/v1/chat/completions", json=body) as response:
                    assert b'"content"' in await response.content.readline()
                    times.append((CLOCK.now() - sent) * 1000)
                    await response.read()
                await asyncio.sleep(0.01)
        print(f"first token {spread(times)}")

    with scripted(0.005) as gateway:
        uvloop.run(measure(gateway.url))


@app.command()
def huge_prompt(characters: int = 460_000, step_ms: float = 5, times: int = 10):
    """The longest gap of one stream, while a huge prompt is read and then while none is."""
    text = (" ".join(" ".join(topics.values()).split()) * 10)[:characters]
    turns = [{"role": "user", "content": text[at : at + 500]} for at in range(0, characters, 500)]
    bodies = {
        "prompt": ("completions", {"prompt": text}),
        "one message": ("chat/completions", {"messages": [{"role": "user", "content": text}]}),
        f"{len(turns)} messages": ("chat/completions", {"messages": turns}),
        "a short prompt": ("completions", {"prompt": "Hello"}),
    }

    async def longest_gap(url: str, route: str, body: bytes) -> tuple[float, int]:
        async with connect(url) as server, aiohttp.ClientSession(raise_for_status=True) as session:
            running = asyncio.create_task(stream(server, [1], round(600 / step_ms)))
            await asyncio.sleep(0.05)
            async with session.post(f"{url}/v1/{route}", data=body) as response:
                tokens = (await response.json())["usage"]["prompt_tokens"]
            assert not running.done()
            return max(gaps_ms(await running)), tokens

    with scripted(step_ms / 1000) as gateway:
        for name, (route, fields) in bodies.items():
            body = json.dumps(fields | {"max_tokens": 1}).encode()
            gaps, tokens = np.array(
                [uvloop.run(longest_gap(gateway.url, route, body)) for _ in range(times)]
            ).T
            usual, worst = np.percentile(gaps - step_ms, [50, 100])
            print(f"{name}, {tokens[0]:,.0f} tokens: delay {usual:.1f} ms, at most {worst:.1f}")


@app.command()
def metrics(scrapes: int = 200, every_s: float = 5):
    """A step's share of a token's recording and of scraping. Workers record only two sums."""
    recorded, count = ModelMetrics(Metrics(), SMOL), 100_000
    token_s = timeit(lambda: recorded.next_token(time.monotonic(), 0.005), number=count) / count
    with Server(SMOL, "--speculate", "off") as server:
        server.text("Hello", max_tokens=300, ignore_eos=True)
        worker, processes = server.worker("decode"), server.children()
        before = cpu_s(*processes)
        for _ in range(scrapes):
            server.call("/metrics")
        scrape_s = (cpu_s(*processes) - before) / scrapes
    step_s = worker["busy_s"] / worker["steps"]
    print(
        f"a token: {token_s * 1e6:.1f} µs, {token_s / step_s:.3%} of a {step_s * 1e3:.1f} ms step"
    )
    print(f"a scrape: {scrape_s * 1e3:.1f} ms, {scrape_s / every_s:.2%} of a core")


@app.command()
def idle(seconds: float = 20):
    """A default server, after one answer."""
    with Server(SMOL) as server:
        server.text("Hello", max_tokens=32)
        time.sleep(3)
        processes = [psutil.Process(server.process.pid), *server.children()]
        before = cpu_s(*processes)
        time.sleep(seconds)
        share, size = (
            (cpu_s(*processes) - before) / seconds,
            sum(x.memory_full_info().pss for x in processes),
        )
    print(f"{len(processes)} processes: {size / 2**30:.2f} GiB (PSS), {share:.1%} of a core")


if __name__ == "__main__":
    app()
