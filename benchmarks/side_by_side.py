"""Times OpenAI-compatible servers on the same work, one at a time. See docs/performance.md."""

import asyncio
import random
import time
from pydoc_data.topics import topics
from typing import Annotated

import aiohttp
import numpy as np
import typer
from rich.console import Console
from rich.table import Table
from tokenizers import Tokenizer

from benchmarks.client import Stream, connect, stream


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
        rate = sum(each.tokens for each in streams) / (time.perf_counter() - began)
        return {"batch: tokens a second": rate} | _latencies("batch", streams)

    async def _long(self) -> dict[str, float]:
        system = self._prompt(2000)
        cold, *warm = [await self._stream(system + self._prompt(50), 50) for _ in range(4)]
        return {"long, cold: first token, ms": cold.ms_until(0)} | _latencies("long, cached", warm)

    async def _stall(self) -> dict[str, float]:
        running = asyncio.gather(*(self._stream(self._prompt(30), 400) for _ in range(3)))
        await asyncio.sleep(0.5)
        document = await self._stream(self._prompt(1700), 4)
        gaps = [
            later - earlier
            for each in await running
            for earlier, later in zip(each.arrivals, each.arrivals[1:], strict=False)
            if later > document.sent and earlier < document.arrivals[0]
        ]
        return {
            "stall: token gap p99, ms": np.percentile(gaps, 99) * 1000,
            "stall: the document's first token, ms": document.ms_until(0),
        }

    def _prompt(self, length: int) -> list[int]:
        """Prose, behind two random tokens so that no cache has it."""
        start = self._random.randrange(len(self._prose) - length)
        return self._random.sample(self._prose, 2) + self._prose[start : start + length - 2]

    async def _stream(self, prompt: list[int], tokens: int) -> Stream:
        return await stream(self._session, self._url, prompt, tokens)


def _latencies(name: str, streams: list[Stream]) -> dict[str, float]:
    gaps = np.concatenate([np.diff(each.arrivals) for each in streams]) * 1000
    samples = {"first token": [each.ms_until(0) for each in streams], "token gap": gaps}
    return {
        f"{name}: {figure} p{rank}, ms": np.percentile(values, rank)
        for figure, values in samples.items()
        for rank in (50, 99)
    }


async def _race(
    urls: list[str], prose: list[int], rounds: int
) -> dict[str, list[dict[str, float]]]:
    results = {url: [] for url in urls}
    async with connect() as session:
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
