"""What a schema, logprobs and penalties each add to the time per token."""

import json
from statistics import median

import typer
import uvloop

from tasuki_loadtest.clients.targets import connect
from tasuki_loadtest.figures import per_token_ms
from tasuki_loadtest.options import Api, Asking
from tasuki_loadtest.runner import Runner
from tasuki_loadtest.work.calls import Call, Round
from tasuki_loadtest.work.prose import Words

RIVER = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "length_km": {"type": "integer"},
        "countries": {"type": "array", "items": {"type": "string"}},
        "description": {"type": "string"},
    },
    "required": ["name", "length_km", "countries", "description"],
    "additionalProperties": False,
}
FEATURES = {
    "plain": {},
    "a schema": {"guided_json": {"type": "array", "items": RIVER, "minItems": 50}},
    "logprobs": {"logprobs": True},
    "top 5 logprobs": {"logprobs": True, "top_logprobs": 5},
    "penalties": {"repetition_penalty": 1.1, "frequency_penalty": 0.3, "presence_penalty": 0.3},
}


async def time_per_token(url: str, fields: dict, streams: int, tokens: int) -> float:
    content = f"List rivers as JSON, each like {json.dumps(RIVER)}"
    calls = [Call([], tokens, content=content)] * streams
    async with connect(url, Asking(Api.CHAT, extra_body=fields)) as server:
        played = await Runner(server, Words(), lambda _: True).play(Round(calls), streams, False)
    assert all(reply.completion_tokens == tokens for reply in played.replies)
    return median(map(per_token_ms, played.replies))


def main(url: str, streams: int = 1, tokens: int = 60, rounds: int = 15) -> None:
    """Each cost is the median, over the rounds, of its ratio to that round's plain time."""
    times = [
        {name: uvloop.run(time_per_token(url, x, streams, tokens)) for name, x in FEATURES.items()}
        for _ in range(rounds)
    ]
    for name in FEATURES:
        cost = median(each[name] / each["plain"] - 1 for each in times)
        print(f"{name}: {median(each[name] for each in times):.2f} ms a token, {cost:+.1%}")


if __name__ == "__main__":
    typer.run(main)
