"""Each feature through each interface, at a usual size and at ten times that.

Prompts are cached, so that what shows is the cost of the feature. Schemas are new each time.
"""

import asyncio
import itertools
import json
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pydoc_data.topics import topics

import aiohttp
import grpc
import typer
import uvloop

from tasuki.wire.v1.generation_pb2 import GenerateRequest
from tasuki.wire.v1.generation_pb2_grpc import GenerationStub

WORDS = [word for word in " ".join(topics.values()).split() if word.isalpha()]
NUMBERS = itertools.count()


def text(words: int, start: int = 0) -> str:
    return " ".join(WORDS[start : start + words])


def record(fields: int, label: object = "") -> dict:
    properties = {f"field{label}_{n}": {"type": "string"} for n in range(fields)}
    return {"type": "object", "properties": properties, "required": list(properties)}


def tools(count: int) -> list[dict]:
    return [
        {"name": f"tool_{n}", "description": text(8, 8 * n), "parameters": record(1)}
        for n in range(count)
    ]


# The usual size, and the request for a size. Unless it says otherwise, it asks for 8 tokens.
CASES: dict[str, tuple[int, Callable[[int], dict]]] = {
    "turns": (50, lambda n: {"turns": [text(8, 8 * each) for each in range(n + 1)]}),
    "words of prompt": (720, lambda n: {"turns": [text(n)]}),
    "words of prompt, penalties": (720, lambda n: {"turns": [text(n)], "presence_penalty": 0.5}),
    "tools": (10, lambda n: {"tools": tools(n)}),
    "tools, a call forced": (10, lambda n: {"tools": tools(n), "forced": True}),
    "fields of a new schema": (20, lambda n: {"schema": record(n, next(NUMBERS))}),
    "stop strings": (6, lambda n: {"stop": [f"{text(9, each)}!" for each in range(n)]}),
    "biases": (100, lambda n: {"logit_bias": dict.fromkeys(range(1000, 1000 + n), 0.1)}),
    "tokens of answer": (40, lambda n: {"max_tokens": n}),
    "tokens, top 20 logprobs": (40, lambda n: {"max_tokens": n, "logprobs": 20}),
    "words of prompt, scored": (100, lambda n: {"turns": [text(n)], "logprobs": 1, "echo": True}),
    "choices": (12, lambda n: {"turns": [text(200)], "n": n}),
    "streams": (20, lambda n: {"streams": n}),
}
USUAL = {"turns": ["Tell me a story."], "max_tokens": 8, "temperature": 0, "ignore_eos": True}


def as_chat(turns, tools=(), forced=False, schema=None, logprobs=None, **fields) -> dict:
    return fields | {
        "messages": _messages(turns),
        "tools": [{"type": "function", "function": tool} for tool in tools],
        "tool_choice": "required" if forced else None,
        "guided_json": schema,
        "logprobs": bool(logprobs),
        "top_logprobs": logprobs,
    }


def as_completion(turns, schema=None, **fields) -> dict:
    return fields | {"prompt": "\n".join(turns), "guided_json": schema}


def as_response(turns, max_tokens, tools=(), forced=False, schema=None, logprobs=None, **fields):
    shape = {"type": "json_schema", "name": "record", "schema": schema}
    return fields | {
        "input": _messages(turns),
        "max_output_tokens": max_tokens,
        "tools": [{"type": "function", **tool} for tool in tools],
        "tool_choice": "required" if forced else None,
        "text": {"format": shape} if schema else None,
        "top_logprobs": logprobs,
        "include": ["message.output_text.logprobs"] * bool(logprobs),
    }


def as_message(turns, tools=(), forced=False, schema=None, stop=None, **fields) -> dict:
    return fields | {
        "messages": _messages(turns),
        "tools": [
            tool | {"input_schema": tool["parameters"], "parameters": None} for tool in tools
        ],
        "tool_choice": {"type": "any"} if forced else None,
        "output_config": {"format": {"type": "json_schema", "schema": schema}} if schema else None,
        "stop_sequences": stop,
    }


def as_grpc(turns, tools=(), forced=False, schema=None, **fields) -> GenerateRequest:
    sampling = {x: fields.pop(x, None) for x in ("temperature", "presence_penalty")}
    chat = {
        "messages": _messages(turns),
        "tools": [tool | {"parameters": json.dumps(tool["parameters"])} for tool in tools],
        "tool_choice": "required" if forced else None,
    }
    fields |= {"prompt": turns[0]} if fields.get("echo") else {"chat": chat}
    return GenerateRequest(sampling=sampling, json_schema=schema and json.dumps(schema), **fields)


def _messages(turns: list[str]) -> list[dict]:
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": role, "content": turn} for turn, role in zip(turns, roles, strict=False)]


async def post(session, url: str, translate, fields: dict, stream: bool) -> None:
    async with session.post(url, json=translate(**fields) | {"stream": stream}) as response:
        content = await response.read()
        assert response.ok and b'"error":{' not in content, content[-300:]


async def call(stub: GenerationStub, fields: dict, stream: bool) -> None:
    if stream:
        assert [piece async for piece in stub.GenerateStream(as_grpc(**fields))]
    else:
        await stub.Generate(as_grpc(**fields))


async def best_ms(send: Callable[[dict], Awaitable[None]], make: Callable[[], dict], runs: int):
    times = []
    for _ in range(runs):
        fields = make()
        streams, began = fields.pop("streams", 1), time.perf_counter()
        await asyncio.gather(*(send(fields) for _ in range(streams)))
        times.append((time.perf_counter() - began) * 1000)
    return min(times)


async def measure(http: str, rpc: str, only: str, runs: int) -> None:
    pool = aiohttp.TCPConnector(limit=0)
    async with (
        aiohttp.ClientSession(f"http://{http}", connector=pool) as session,
        grpc.aio.insecure_channel(rpc) as channel,
    ):
        usual = USUAL | {"model": (await (await session.get("/v1/models")).json())["data"][0]["id"]}
        # How to send through each, and the fields that it lacks.
        interfaces = {
            "Chat": (partial(post, session, "/v1/chat/completions", as_chat), {"echo"}),
            "Completions": (partial(post, session, "/v1/completions", as_completion), {"tools"}),
            "Responses": (partial(post, session, "/v1/responses", as_response), {"echo", "n"}),
            "Messages": (partial(post, session, "/v1/messages", as_message), {"logprobs", "n"}),
            "gRPC": (partial(call, GenerationStub(channel)), set()),
        }
        print("| Size |", " | ".join(interfaces), "|\n|---|" + "--:|" * len(interfaces))
        for name, (least, case) in CASES.items():
            for size in (least, 10 * least) if only in name else ():
                make, cells = (lambda: usual | case(size)), []  # noqa: B023
                for send, lacks in interfaces.values():
                    ways = [] if lacks & make().keys() else [True, False]
                    times = [await best_ms(partial(send, stream=x), make, runs) for x in ways]
                    cells.append(" / ".join(f"{each:,.0f}" for each in times))
                print(f"| {size:,} {name} |", " | ".join(cells), "|", flush=True)


def main(http: str, rpc: str, only: str = "", runs: int = 3) -> None:
    """The best of the runs, in ms, streamed / whole."""
    uvloop.run(measure(http, rpc, only, runs))


if __name__ == "__main__":
    typer.run(main)
