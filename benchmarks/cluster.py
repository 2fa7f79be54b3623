"""The cluster's figures: hit rate on a trace, the cost of a lookup and of routing, and overload."""

import asyncio
import json
import random
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import typer

from benchmarks.client import CLOCK, connect, stream
from tasuki.directory import Directory
from tasuki.kernels.cpu.storing import key_words, value_words
from tasuki.request import Request
from tasuki.scheduling.cache import KvCache
from tasuki.scheduling.groups import Groups
from tasuki.scheduling.names import page_names
from tasuki.scheduling.pace import Pace
from tasuki.scheduling.sequence import Sequence
from tasuki.settings import Registration
from tasuki_gateway.routing import Speeds, Standing, Wanted, route
from tasuki_loadtest.clients.interface import Failure
from tests.support.checkpoints import SMOL
from tests.support.cluster import Cluster, Redis
from tests.support.server import Server

app = typer.Typer(add_completion=False)

PAGE, TRACE_BLOCK = 16, 512
# Small enough to replay a trace on two cores, yet a page is still dearer to compute than to copy.
TRACE_MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 4096,
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "max_position_embeddings": 8192,
}
TRACE_PAGE_BYTES = 4 * 4 * (key_words(64) + value_words(64))  # layers, and bytes in a word


def spread(seconds: list[float]) -> str:
    return "p50 {:.2f} ms, p99 {:.2f} ms".format(*np.percentile(seconds, [50, 99]) * 1000)


def scaled(entry: dict) -> Request:
    """Each of the trace's blocks becomes one page."""
    pages = (random.Random(block).choices(range(4096), k=PAGE) for block in entry["hash_ids"])
    prompt, shrink = [token for page in pages for token in page], TRACE_BLOCK // PAGE
    length, answer = (-(-entry[name] // shrink) for name in ("input_length", "output_length"))
    return Request("", tuple(prompt[:length]), max(answer, 2))


def simulated_hits(requests: list[Request], caches: int, pages: int) -> int:
    """Requests go one at a time, and in turn, to caches like the workers' own."""
    pools, hits = [KvCache(pages, Groups(PAGE), b"") for _ in range(caches)], 0
    for number, request in enumerate(requests):
        cache = pools[number % caches]
        sequence = Sequence("", request, 0, [cache.root("")])
        sequence.tokens.extend(random.choices(range(4096), k=request.max_tokens - 1))
        cache.reserve(sequence)
        hits += min(sequence.computed, (len(request.prompt) - 1) // PAGE * PAGE)
        sequence.advance_to(len(sequence.tokens))
        cache.publish(sequence, 0)
        cache.release(sequence)
    return hits


async def replay(url: str, requests: list[Request], times: list[float]) -> int:
    async def send(request: Request, at: float) -> int:
        await asyncio.sleep(at)
        return (await stream(server, request.prompt, request.max_tokens)).cached_tokens

    async with connect(url) as server:
        return sum(await asyncio.gather(*map(send, requests, times)))


@app.command()
def trace(file: Path, prefill: int = 2, decode: int = 2, pages: int = 4096, speed: float = 10):
    """Replays a Mooncake trace through real workers, each with a cache of `pages`."""
    entries = list(map(json.loads, file.read_text().splitlines()))
    requests, workers = list(map(scaled, entries)), prefill + decode
    with tempfile.TemporaryDirectory() as folder, Cluster() as cluster:
        Path(folder, "config.json").write_text(json.dumps(TRACE_MODEL))
        options = folder, "--random-weights", "--kv-cache-size", pages * TRACE_PAGE_BYTES
        roles = ["prefill"] * prefill + ["decode"] * decode
        (gateway := cluster.gateway()).sees(*[cluster.worker(role, *options) for role in roles])
        assert {worker["pages_total"] for worker in gateway.workers()} == {pages}
        times = [entry["timestamp"] / 1000 / speed for entry in entries]
        hits = asyncio.run(replay(gateway.url, requests, times))
        firsts = [entry["ttft_ms"] / 1000 for entry in gateway.logged(event="answered")]
        failures = len(gateway.logged(event="lookup failed"))
        print(f"first token: {spread(firsts)}; {failures} lookups failed")
    ideal, total = (
        simulated_hits(requests, 1, workers * pages),
        sum(len(r.prompt) for r in requests),
    )
    for name, count in (
        ("tasuki", hits),
        ("one cache of the total size", ideal),
        ("round robin", simulated_hits(requests, workers, pages)),
    ):
        print(f"{name}: {count / total:.1%} of prompt tokens, {count / ideal:.0%} of one cache's")


@app.command()
def lookup(workers: int = 16, pages: int = 1_000_000, tokens: int = 32_000):
    """Each worker has some of the prompt, and the rest of the pages are others'."""

    async def measure(directory: Directory) -> None:
        prompt, began = random.choices(range(50_000), k=tokens), time.perf_counter()
        names = list(page_names(bytes(32), prompt, PAGE))
        print(f"naming the prompt's pages: {(time.perf_counter() - began) * 1000:.2f} ms")
        held = {str(number): random.randrange(len(names) + 1) for number in range(workers)}
        for id, count in held.items():
            others = [random.randbytes(32) for _ in range(pages // workers - count)]
            await directory.publish(
                Registration(id, ""), dict.fromkeys(names[:count] + others, True), True
            )
        directory.problem, seconds = None, []
        for _ in range(500):
            began = time.perf_counter()
            counts = await directory.lookup(list(held), names)
            seconds.append(time.perf_counter() - began)
            assert counts == list(held.values())
        print(f"lookup: {spread(seconds)}")
        await directory.close()

    redis = Redis().start()
    try:
        asyncio.run(measure(Directory(redis.url, "")))
    finally:
        redis.stop()


@app.command()
def routing(workers: int = 256):
    """Every worker is busy, and has a different part of the prompt."""
    standings = [Standing(str(n), 10**5, random.random(), 1, n % 9) for n in range(workers)]
    speeds, seconds = Speeds(Pace(0.01, 0.0005, 4000), 0.002, 1e-5), []
    for _ in range(2000):
        cached = {each.id: random.randrange(2000) * PAGE for each in standings}
        wanted, began = Wanted(32_000, 100, False, cached, now=0), time.perf_counter()
        route(wanted, standings[workers // 3 :], standings[: workers // 3], speeds)
        seconds.append(time.perf_counter() - began)
    print(f"routing: {spread(seconds)}")


async def offer(url: str, rate: float | None, seconds: float) -> float:
    """Poisson arrivals, or else 64 clients that never pause. Gives the answers a second."""
    answers, refusals, began = [], [], CLOCK.now()

    async def send() -> None:
        sent = CLOCK.now()
        try:
            answers.append(await stream(server, random.choices(range(300, 9000), k=100), 64))
        except Failure as error:
            assert str(error).startswith("HTTP 429")
            refusals.append(CLOCK.now() - sent)

    async def client() -> None:
        while CLOCK.now() < began + seconds:
            await send()

    async with connect(url) as server, asyncio.TaskGroup() as tasks:
        for _ in range(0 if rate else 64):
            tasks.create_task(client())
        due = began
        while rate and (due := due + random.expovariate(rate)) < began + seconds:
            await asyncio.sleep(due - CLOCK.now())
            tasks.create_task(send())
    times = (each.arrivals for each in answers)
    gaps = [b - a for each in times for a, b in pairwise(each) if b < began + seconds]
    answered = len(answers) / (CLOCK.now() - began)
    print(f"offered {rate or answered:.1f}/s, answered {answered:.1f}/s; token gap {spread(gaps)}")
    if refusals:
        print(
            f"{len(refusals)} refused in {spread(refusals)}, at most {max(refusals) * 1000:.1f} ms"
        )
    return answered


@app.command()
def overload(seconds: float = 20, times: float = 10):
    """Finds the capacity of a default server, and then offers it several times as much."""
    with Server(SMOL) as server:
        capacity = asyncio.run(offer(server.url, None, seconds))
        asyncio.run(offer(server.url, times * capacity, seconds))


if __name__ == "__main__":
    app()
