"""Times OpenAI-compatible servers on the same work, one at a time. See docs/performance.md."""

import asyncio
import json
import random
import time
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Annotated

import aiohttp
import numpy as np
import typer
from rich.console import Console
from rich.table import Table
from tokenizers import Tokenizer


@dataclass(frozen=True)
class Stream:
    sent: float
    arrivals: list[float]  # of each event that has text
    tokens: int


class Workloads:
    def __init__(self, session: aiohttp.ClientSession, url: str, prose: list[int], seed: int):
        self._session = session
        self._url = url
        self._prose = prose
        self._random = random.Random(seed)

    async def run(self) -> dict[str, float]:
        await self._stream(self._prompt(64), 8)  # warms up
        return await self._single() | await self._batch() | await self._long() | await self._stall()

    async def _single(self) -> dict[str, float]:
        return _latencies("single", [await self._stream(self._prompt(250), 100) for _ in range(4)])

    async def _batch(self) -> dict[str, float]:
        began = time.perf_counter()
        streams = await asyncio.gather(*(self._stream(self._prompt(100), 130) for _ in range(16)))
        rate = sum(stream.tokens for stream in streams) / (time.perf_counter() - began)
        return {"batch: tokens a second": rate} | _latencies("batch", streams)

    async def _long(self) -> dict[str, float]:
        system = self._prompt(2000)
        cold, *warm = [await self._stream(system + self._prompt(50), 50) for _ in range(4)]
        return {"long, cold: first token, ms": _first_ms(cold)} | _latencies("long, cached", warm)

    async def _stall(self) -> dict[str, float]:
        running = asyncio.gather(*(self._stream(self._prompt(30), 400) for _ in range(3)))
        await asyncio.sleep(0.5)
        document = await self._stream(self._prompt(1700), 4)
        gaps = [
            later - earlier
            for stream in await running
            for earlier, later in zip(stream.arrivals, stream.arrivals[1:], strict=False)
            if later > document.sent and earlier < document.arrivals[0]
        ]
        return {
            "stall: token gap p99, ms": np.percentile(gaps, 99) * 1000,
            "stall: the document's first token, ms": _first_ms(document),
        }

    def _prompt(self, length: int) -> list[int]:
        """Prose, behind two random tokens so that no cache has it."""
        start = self._random.randrange(len(self._prose) - length)
        return self._random.sample(self._prose, 2) + self._prose[start : start + length - 2]

    async def _stream(self, prompt: list[int], tokens: int) -> Stream:
        body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "stream": True}
        body |= {"temperature": 0.7, "top_p": 0.95, "stream_options": {"include_usage": True}}
        sent, arrivals, written = time.perf_counter(), [], 0
        async with self._session.post(f"{self._url}/v1/completions", json=body) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    event = json.loads(line[6:])
                    if any(choice["text"] for choice in event["choices"]):
                        arrivals.append(time.perf_counter())
                    written = (event.get("usage") or {}).get("completion_tokens", written)
        if written != tokens:
            raise RuntimeError(f"{self._url} wrote {written} tokens, not {tokens}")
        return Stream(sent, arrivals, tokens)


def _first_ms(stream: Stream) -> float:
    return (stream.arrivals[0] - stream.sent) * 1000


def _latencies(name: str, streams: list[Stream]) -> dict[str, float]:
    gaps = np.concatenate([np.diff(stream.arrivals) for stream in streams]) * 1000
    samples = {"first token": list(map(_first_ms, streams)), "token gap": gaps}
    return {
        f"{name}: {figure} p{rank}, ms": np.percentile(values, rank)
        for figure, values in samples.items()
        for rank in (50, 99)
    }


async def _race(
    urls: list[str], prose: list[int], rounds: int
) -> dict[str, list[dict[str, float]]]:
    results = {url: [] for url in urls}
    # A connection for each request, since some servers close theirs after a stream.
    connector = aiohttp.TCPConnector(force_close=True)
    async with aiohttp.ClientSession(connector=connector, raise_for_status=True) as session:
        for _ in range(rounds):
            seed = random.getrandbits(32)  # new each time, or a second race would find warm caches
            for url in urls:
                results[url].append(await Workloads(session, url, prose, seed).run())
    return results


def main(
    urls: list[str],
    model: Annotated[str, typer.Option(help="For its tokenizer.")] = (
        "HuggingFaceTB/SmolLM2-135M-Instruct"
    ),
    rounds: int = 3,
) -> None:
    """Prints each figure's median over the rounds."""
    text = " ".join(" ".join(topics.values()).split())
    prose = Tokenizer.from_pretrained(model).encode(text, add_special_tokens=False).ids
    results = asyncio.run(_race(urls, prose, rounds))
    table = Table("", *urls)
    for figure in results[urls[0]][0]:
        medians = (np.median([each[figure] for each in results[url]]) for url in urls)
        table.add_row(figure, *(f"{median:,.1f}" for median in medians))
    Console(width=120).print(table)


if __name__ == "__main__":
    typer.run(main)
