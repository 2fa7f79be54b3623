"""Seeded requests whose answers are known, sent without pause, by clients that sometimes leave."""

import asyncio
import json
import random
import time
from collections import Counter
from dataclasses import dataclass, field

import aiohttp

CLIENTS = 8
HANG_UPS = 0.15


def make_cases(count, seed):
    """A few system prompts, each with many endings, under every kind of sampling."""
    rng = random.Random(seed)

    def tokens(length):
        return rng.choices(range(300, 20_000), k=length)

    systems = [[], *(tokens(rng.randint(30, 200)) for _ in range(5))]
    return [
        {
            "prompt": rng.choice(systems) + tokens(rng.choice([1, 5, 20, 70])),
            "max_tokens": rng.randint(1, 40),
            "temperature": rng.choice([0, 0.8]),
            "frequency_penalty": rng.choice([0, 0.5]),
            "seed": rng.randrange(1000),
            "priority": int(rng.random() < 0.1),
            "ignore_eos": True,
        }
        for _ in range(count)
    ]


@dataclass
class Outcome:
    counts: Counter = field(default_factory=Counter)
    faults: list = field(default_factory=list)
    pauses: list = field(default_factory=list)  # (when it began, seconds), of streams that moved


async def read_stream(response, leave_after):
    """Its text, its last event, and its longest pause. None if the client left."""
    text, last, before, pause = "", None, time.monotonic(), (0, 0)
    async for line in response.content:
        if line == b"data: [DONE]\n":
            return text, last, pause
        if line.startswith(b"data: "):
            last, now = json.loads(line[6:]), time.monotonic()
            assert "error" not in last, last
            text += last["choices"][0]["text"]
            pause, before = max(pause, (before, now - before), key=lambda each: each[1]), now
            if len(text) >= leave_after:
                return None
    raise AssertionError("the stream was cut short")


async def send(session, url, case, expected, rng, outcome):
    leaving, stream = rng.random() < HANG_UPS, rng.random() < 0.8
    patience = rng.random() / 4 if leaving and rng.random() < 0.5 else 120
    try:
        async with (
            asyncio.timeout(patience),
            session.post(f"{url}/v1/completions", json=case | {"stream": stream}) as response,
        ):
            assert response.status == 200, await response.text()
            if stream:
                result = await read_stream(response, rng.randint(1, 30) if leaving else 1e9)
            else:
                last = await response.json()
                result = last["choices"][0]["text"], last, (0, 0)
    except TimeoutError:
        assert leaving, "no answer came"
        result = None
    outcome.counts["hung up" if result is None else "answered"] += 1
    if result:
        text, last, pause = result
        assert (text, last["choices"][0]["finish_reason"]) == (expected, "length"), (text, expected)
        outcome.counts["handed off"] += bool(last["timings"]["prefill_worker"])
        if last["timings"]["migrations"]:
            outcome.counts["moved"] += 1
            outcome.pauses += [pause] * (stream and not case["priority"])


async def run_traffic(urls, cases, answers, seed, enough):
    outcome = Outcome()

    async def client(rng):
        while not enough(outcome):
            number = rng.randrange(len(cases))
            try:
                await send(session, rng.choice(urls), cases[number], answers[number], rng, outcome)
            except (AssertionError, aiohttp.ClientError) as error:
                outcome.faults.append(repr(error))

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(client(random.Random(f"{seed}/{n}")) for n in range(CLIENTS)))
    return outcome
