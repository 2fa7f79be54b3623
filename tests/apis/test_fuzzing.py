"""Spoilt requests are answered or refused, and nothing else happens.

For a longer search: FUZZ_SEED=1 FUZZ_SCALE=100 pytest tests/apis/test_fuzzing.py
"""

import http.client
import json
import os
import random
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from threading import Event

import grpc
import pytest

from tasuki.request import Finish
from tasuki.settings import GatewayOptions
from tasuki.wire.v1 import worker_pb2
from tasuki_gateway.deltas import gather
from tasuki_gateway.errors import BadRequest
from tasuki_gateway.http.app import APIS
from tasuki_gateway.served_model import ServedModel
from tests.apis import mutations
from tests.support import templates
from tests.support.checkpoints import END, byte_tokenizer

SEED, SCALE = int(os.environ.get("FUZZ_SEED", 0)), int(os.environ.get("FUZZ_SCALE", 1))
TEMPLATES = "HERMES", "QWEN_XML", "LLAMA_3", "MISTRAL_LIST", "MISTRAL", "GEMMA_4", "GEMMA_3"
# Of every format's calls, so that a random row of them is often most of one.
SCRAPS = ["<think>", "</think>", "<|channel>thought", "<channel|>", "[TOOL_CALLS]", "[ARGS]"]
SCRAPS += ["<tool_call>", "</tool_call>", "</function>", "</parameter>", "<tool_call|>", '<|"|>']
SCRAPS += ["<parameter=days>", "<parameter=either>", "days:", "either:", "\\ud83d", "1e999", "NaN"]
SCRAPS += [*"{}[]\",:;'\\ \n<1é", '"arguments":', '"input":', "weather", "true"]
OPENINGS = ["<function=weather>", "<|tool_call>call:weather{", "[TOOL_CALLS]shell[ARGS]", ""]
OPENINGS += [f'{x}{{"name": "shell", "arguments": ' for x in ("", "<tool_call>", "[TOOL_CALLS][")]
# The scripted model's own answer to a "#", as in a reference.
POISONED = "not finite"


def served(template):
    description = worker_pb2.ModelDescription(
        tokenizer=byte_tokenizer().to_str(),
        chat_template=getattr(templates, template),
        eos_tokens=[END],
        vocabulary=288,
    )
    return ServedModel(description, worker_pb2.Identity(max_model_len=65536), GatewayOptions())


@pytest.mark.parametrize("template", TEMPLATES)
async def test_any_request_is_prepared_or_refused_and_any_answer_to_it_is_read(template):
    rng, model, prepared = random.Random(f"{SEED}{template}"), served(template), 0
    for _ in range(40 * SCALE):
        route, body = mutations.spoilt_request(rng)
        try:
            ask = APIS.get(route, APIS["/v1/chat/completions"]).read(body)
            scribe = (await model.make_orders("id", ask, ""))[0][0].scribe
        except BadRequest as error:
            assert mutations.PRIVATE not in error.why
            continue
        prepared += 1
        answer = rng.choice(OPENINGS) + "".join(rng.choices(SCRAPS, k=rng.randint(1, 25)))
        deltas = [x for byte in answer.encode() if not scribe.ending for x in write(scribe, byte)]
        if not scribe.ending:
            deltas += write(scribe, END, rng.choice([Finish.STOP, Finish.LENGTH]))
        assert gather(deltas)[0].ending
        assert not re.search("[\ud800-\udfff]", "".join(delta.text for delta in deltas))
    assert prepared > 3


def write(scribe, token, finish=None):
    return scribe.write(token, finish, None)


@pytest.fixture
def beside_a_stream(agent):
    """Which must come whole, while nothing of any request is logged."""
    enough = Event()

    def stream():
        fields = {"prompt": "A", "max_tokens": 200, "logit_bias": {ord("0"): 100}}
        while not enough.is_set():
            *chunks, done = agent.events("/v1/completions", **fields)
            assert ("".join(x["choices"][0]["text"] for x in chunks), done) == ("0" * 200, "[DONE]")

    with ThreadPoolExecutor(1) as thread:
        streaming = thread.submit(stream)
        yield agent
        enough.set()
        streaming.result()
    assert mutations.PRIVATE not in agent.log and not agent.logged(level="error")


def http_outcome(server, rng):
    route, body = mutations.spoilt_request(rng)
    content, headers, way = json.dumps(body).encode(), {}, rng.random()
    if way < 0.1:
        content = mutations.spoilt_bytes(content, rng)
    elif way < 0.2:
        route, headers = route + rng.choice(["", "", "/", "%ff", "%0a"]), mutations.odd_headers(rng)
    address = server.url.removeprefix("http://")
    with closing(http.client.HTTPConnection(address, timeout=60)) as connection:
        if way > 0.98:  # the client leaves, perhaps before its body is whole
            length = len(content) + rng.choice([0, 1])
            connection.request("POST", route, content, {"Content-Length": length})
            return "left", "", content
        connection.request("POST", route, content, headers)
        response = connection.getresponse()
        return response.status, response.read().decode(), (route, headers, content)


def test_no_http_request_fails_the_server(beside_a_stream):
    rng, statuses = random.Random(SEED), set()
    for _ in range(120 * SCALE):
        status, text, sent = http_outcome(beside_a_stream, rng)
        statuses.add(status)
        if POISONED not in text:
            assert status in ("left", 200, 307, 400, 404, 413), (text, sent)
            assert "server_error" not in text and "api_error" not in text, (text, sent)
    assert statuses >= {200, 400}


def grpc_outcome(channel, rng):
    content = mutations.spoilt_message(rng).SerializeToString()
    if rng.random() < 0.1:
        content = mutations.spoilt_bytes(content, rng) + b"\x28\x09"  # max_tokens is 9
    method = rng.choice(["Generate", "GenerateStream"] * 3 + ["Tokenize", "Detokenize"])
    call = channel.unary_stream(f"/tasuki.wire.v1.Generation/{method}")(content, timeout=60)
    with suppress(grpc.RpcError):
        list(call)
    return call.code().name, call.details() or "", (method, content)


def test_no_grpc_request_fails_the_server(beside_a_stream):
    rng, codes = random.Random(SEED), set()
    with grpc.insecure_channel(beside_a_stream.grpc_address) as channel:
        for _ in range(80 * SCALE):
            code, text, sent = grpc_outcome(channel, rng)
            codes.add(code)
            assert code in ("OK", "INVALID_ARGUMENT", "NOT_FOUND") or POISONED in text, (text, sent)
    assert codes >= {"OK", "INVALID_ARGUMENT"}
