"""What usual requests notice while dear ones arrive together, on a server with no API keys."""

import json
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import count, pairwise
from statistics import median
from threading import Event
from typing import Annotated

import grpc
import typer

from tasuki import host
from tasuki.wire.v1 import generation_pb2 as pb
from tests.support.checkpoints import SMOL
from tests.support.server import HELLO, Server

CHAT, COMPLETIONS, GRPC = "/v1/chat/completions", "/v1/completions", "Generate"
OPENING_BRACKET = 75  # in SmolLM2's vocabulary


def shaped(schema: dict) -> tuple[str, dict]:
    return COMPLETIONS, {"prompt": "a", "guided_json": schema, "logit_bias": {OPENING_BRACKET: 100}}


def ambiguous(number: int) -> tuple[str, dict]:
    arrays = [{"type": "array", "items": {"$ref": "#"}, "minItems": n} for n in range(300 + number)]
    return shaped({"anyOf": arrays})


def patterned(number: int) -> tuple[str, dict]:
    return shaped({"patternProperties": {f"^a{n}b{number}.*$": {} for n in range(2000)}})


def many_tools(number: int) -> tuple[str, dict]:
    parameters = {"properties": {f"p{n}": {"type": "string"} for n in range(30)}}
    tools = [{"name": f"t{number}_{n}", "parameters": parameters} for n in range(1000)]
    return CHAT, {"messages": HELLO, "tools": tools}


def message(times: int = 1, **fields) -> tuple[str, bytes]:
    """Messages that follow each other are merged."""
    return GRPC, pb.GenerateRequest(**fields).SerializeToString() * times


DEAR = {
    "nothing": lambda _: ("/tokenize", {"prompt": "a"}),
    "endless masks": ambiguous,
    "endless schemas": patterned,
    "1,000 tools": many_tools,
    "10,000 turns": lambda _: (CHAT, {"messages": HELLO * 10_000}),
    "260,000 empty lists": lambda _: (CHAT, {"messages": HELLO, "unknown": [[]] * 260_000}),
    "1.7 MB to tokenize": lambda n: ("/tokenize", {"prompt": f"{n % 10} word, " * 210_000}),
    "8 million gRPC turns": lambda _: message(8000, chat={"messages": [{}] * 1000}),
    "250,000 gRPC turns": lambda _: message(250, chat={"messages": [{}] * 1000}),
    "4 million gRPC tokens": lambda _: message(3900, prompt_tokens={"ids": [1] * 1000}),
}


def send(server: Server, channel: grpc.Channel, route: str, content: bytes) -> int | str:
    if route != GRPC:
        return server.call(route, content)[0]
    call = channel.unary_stream(f"/tasuki.wire.v1.Generation/{route}")(content)
    with suppress(grpc.RpcError):
        list(call)
    return call.code().name


def usual_requests(server: Server) -> dict:
    """Each returns the times that it waited."""
    numbers = count()

    def stream() -> list[float]:
        fields = {"max_tokens": 100, "stream": True, "extra_body": {"ignore_eos": True}}
        chunks = server.openai.completions.create(model="", prompt="Once", **fields)
        return [later - earlier for earlier, later in pairwise(map(now, chunks))]

    def timed(prompt: str, schema=lambda: None) -> list[float]:
        time.sleep(0.3)
        began = now()
        server.text(prompt, max_tokens=2, guided_json=schema())
        return [now() - began]

    return {
        "gap": stream,
        "long prompt": partial(timed, "The runners hand on a sash. " * 200),
        "new schema": partial(timed, "a", lambda: {"required": [f"x{next(numbers)}"]}),
    }


def now(_: object = None) -> float:
    return time.perf_counter()


def beside(usual: dict, flood: list) -> tuple[Counter, dict[str, list[float]]]:
    over, waits = Event(), defaultdict(list)

    def repeat(name: str) -> None:
        while not over.is_set():
            waits[name] += usual[name]()

    with ThreadPoolExecutor(len(usual) + len(flood)) as threads:
        repeating = [threads.submit(repeat, name) for name in usual]
        try:
            time.sleep(0.5)
            outcomes = Counter(threads.map(lambda send: send(), flood))
            time.sleep(2)
        finally:
            over.set()
        for each in repeating:
            each.result()
    return outcomes, waits


def main(kinds: Annotated[list[str] | None, typer.Argument()] = None, together: int = 16) -> None:
    """Each figure is a median and a longest wait, in ms. The long prompt is cached."""
    with (
        Server(SMOL, "--speculate", "off") as server,
        grpc.insecure_channel(server.grpc_address) as channel,
    ):
        usual = usual_requests(server)
        usual["long prompt"]()
        host.settle_memory()  # or our own collections would show as gaps
        for kind in kinds or DEAR:
            flood = []
            for route, body in map(DEAR[kind], range(together)):
                content = body if route == GRPC else json.dumps(body).encode()
                flood.append(partial(send, server, channel, route, content))
            outcomes, waits = beside(usual, flood)
            found = [f"{x} {median(waits[x]) * 1e3:.0f} / {max(waits[x]) * 1e3:.0f}" for x in usual]
            print(f"{kind}: {', '.join(found)}; {dict(outcomes)}", flush=True)


if __name__ == "__main__":
    typer.run(main)
