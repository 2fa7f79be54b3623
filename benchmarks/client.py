"""One streamed completion, timed as its client sees it."""

import json
import time
from dataclasses import dataclass

import aiohttp


@dataclass(frozen=True)
class Stream:
    sent: float
    arrivals: list[float]  # of each event that has text
    tokens: int

    def ms_until(self, event: int) -> float:
        return (self.arrivals[event] - self.sent) * 1000


def connect() -> aiohttp.ClientSession:
    # A connection for each request, since some servers close theirs after a stream.
    connector = aiohttp.TCPConnector(force_close=True, limit=0)
    return aiohttp.ClientSession(connector=connector, raise_for_status=True)


async def stream(
    session: aiohttp.ClientSession, url: str, prompt: list[int], tokens: int
) -> Stream:
    body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "stream": True}
    body |= {"temperature": 0.7, "top_p": 0.95, "stream_options": {"include_usage": True}}
    sent, arrivals, written = time.perf_counter(), [], 0
    async with session.post(f"{url}/v1/completions", json=body) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                event = json.loads(line[6:])
                if any(choice["text"] for choice in event["choices"]):
                    arrivals.append(time.perf_counter())
                written = (event.get("usage") or {}).get("completion_tokens", written)
    if written != tokens:
        raise RuntimeError(f"{url} wrote {written} tokens, not {tokens}")
    return Stream(sent, arrivals, tokens)
