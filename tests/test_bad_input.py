"""A bad request is refused by field, before any stream begins, and disturbs no other."""

import asyncio
import functools
import http.client
import json
import math
import socket

import openai
import pytest
from starlette.applications import Starlette
from starlette.requests import Request

from tasuki_gateway.errors import BadField
from tasuki_gateway.http import bodies
from tasuki_gateway.http import server as http_server
from tests.support.server import HELLO

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


def message(**fields):
    return {"messages": [{"role": "user"} | fields]}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}


def tool(**fields):
    return {"messages": HELLO, "tools": [{"type": "function", "function": {"name": "f"} | fields}]}


BAD_SCHEMAS = [
    {"properties": {"a": "b"}},
    {"type": "string", "pattern": "("},
    {"$ref": "#/nowhere"},
    {"$ref": "#/hidden", "hidden": {"type": "string", "pattern": "a?" * 5001}},
    {"type": "array", "uniqueItems": True},
    {"type": "integer", "minimum": 2, "maximum": 1},
    {"const": math.nan},
    {"description": "x" * (2 << 20)},
    functools.reduce(lambda inner, _: {"items": inner}, range(70), {}),
]
BAD_OPTIONS = {
    "temperature": [-0.1, 2.1, "hot", math.nan, math.inf, True, 10**400],
    "top_p": [1.1, -1, math.nan],
    "top_k": [-2, 1.5, 2**40],
    "min_p": [2],
    "repetition_penalty": [0, 1e300],
    "frequency_penalty": [3],
    "presence_penalty": [-3],
    "max_tokens": [0, -1, "5"],
    "max_completion_tokens": [0],
    "seed": ["x", 0.5],
    "stop": [5, ["x"] * 500_000, "x" * 1001],
    "ignore_eos": ["yes"],
    "model": [5],
    "stream_options": [7],
    "n": [129, 1_000_000, 0],
    "logit_bias": [{"9999999": 1}, {"-1": 1}, {"a": 1}, {"1": 101}, dict.fromkeys(range(2000), 1)],
    "stop_token_ids": [[9999999], [1] * 2000],
    "min_tokens": [-1],
    "logprobs": [21, "yes"],
    "tools": [5, [{}] * 2000],
    "tool_choice": ["required", "always"],
    "response_format": [
        "json",
        {"type": "json_schema"},
        *(schema_format(each) for each in BAD_SCHEMAS),
    ],
    "guided_regex": ["(", "", "\ud83d", r"(?=a)b", r"[^\s\S]"],
    "guided_choice": [[], ["a" * (2 << 20)]],
    "guided_json": ["{", "5"],
    "chat_template_kwargs": [{"chat_template": "x"}, {"messages": []}, {"a": "x" * 20_000}],
    "chat_template": ["x"],
    "best_of": [2],
}
BAD = [
    *(
        (route, good | {name: value}, name)
        for route, good in ((CHAT, {"messages": HELLO}), (COMPLETIONS, {"prompt": "A"}))
        for name, values in BAD_OPTIONS.items()
        for value in values
    ),
    *((COMPLETIONS, {"prompt": x}, "prompt") for x in (None, "", [], [-1], [264], [2**70], 5)),
    *((COMPLETIONS, {"prompt": x}, "prompt") for x in ("\ud83d", ["a", ""], ["a"] * 513, [[]])),
    (COMPLETIONS, {"prompt": ["a"] * 5, "n": 128}, "prompt"),
    (COMPLETIONS, {"prompt": "A", "min_tokens": 5, "max_tokens": 4}, "min_tokens"),
    (COMPLETIONS, {"prompt": "A", "guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
    (CHAT, tool(name='a"b'), "tools[0].function.name"),
    (CHAT, tool(description="\ud83d"), "tools"),
    (CHAT, tool(parameters=BAD_SCHEMAS[0]) | {"tool_choice": "required"}, "tools"),
    (CHAT, tool(parameters=BAD_SCHEMAS[-1]), "tools"),
    (
        CHAT,
        tool() | {"tool_choice": {"type": "function", "function": {"name": "g"}}},
        "tool_choice",
    ),
    (CHAT, {"messages": HELLO, "tools": [{"type": "web_search"}]}, "tools[0].type"),
    (CHAT, {"messages": HELLO, "top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"messages": HELLO, "continue_final_message": True}, "continue_final_message"),
    (COMPLETIONS, {"prompt": [1] * 2000, "echo": True, "logprobs": 20, "n": 128}, "logprobs"),
    (COMPLETIONS, {"prompt": "A", "guided_choice": ["a" * 300_000], "n": 128}, "n"),
    (
        CHAT,
        message(role="assistant") | {"continue_final_message": True, "guided_regex": "a"},
        "messages",
    ),
    (RESPONSES, {"input": "hi"}, "model"),
    *(
        (RESPONSES, {"model": "alias", "input": "hi"} | fields, param)
        for fields, param in (
            ({"previous_response_id": "resp_1"}, "previous_response_id"),
            ({"n": 2}, "n"),
            (
                {"text": {"format": {"type": "json_schema", "schema": {"title": "\ud83d"}}}}
                | {"tools": [{"name": "f"}], "tool_choice": "required"},
                "text.format",
            ),
            ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
            ({"input": [{"role": "user", "content": [IMAGE]}]}, "input[0].content[0].type"),
            ({"input": "a" * 70_000}, "input"),
            (
                {"text": {"format": {"type": "json_schema", "schema": BAD_SCHEMAS[0]}}},
                "text.format",
            ),
        )
    ),
    (COMPLETIONS, {"prompt": [1, "a"]}, "prompt[1]"),
    (COMPLETIONS, {"prompt": "A", "stop": ["a", 5]}, "stop[1]"),
    *((CHAT, {"messages": x}, "messages") for x in (None, [], "hi", HELLO * 10_001)),
    (CHAT, {"messages": ["hi"]}, "messages[0]"),
    (CHAT, {"messages": [{"content": "hi"}]}, "messages[0].role"),
    (CHAT, message(role="wizard", content="hi"), "messages[0].role"),
    (CHAT, message(role="\ud83d", content="hi"), "messages"),
    *((CHAT, message(content=x), "messages[0].content") for x in (None, 5, {}, "a\ud83d")),
    (CHAT, message(content=[IMAGE]), "messages[0].content[0].type"),
    (CHAT, message(content=[{"type": "text"}]), "messages[0].content[0].text"),
]


def refusal(server, route, body, status=400):
    found, headers, text = server.call(route, body)
    assert (found, headers["Content-Type"]) == (status, "application/json"), text[:200]
    error = json.loads(text)["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert error["type"] == "invalid_request_error"
    return error


@pytest.mark.parametrize("stream", [False, True])
def test_bad_fields_are_named_beside_a_healthy_stream(scripted, stream):
    healthy = scripted.openai.completions.create(model="", prompt="0", max_tokens=4000, stream=True)
    for route, body, param in BAD:
        error = refusal(scripted, route, body | {"stream": stream})
        assert error["param"] == param and error["message"].startswith(param)
    assert "".join(chunk.choices[0].text for chunk in healthy) == "1234567890" * 400


def test_a_schema_that_overflows_the_grammar_compilers_stack_is_only_refused(scripted):
    def chain(length):
        links = {f"d{n}": {"items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(length)}
        return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {}}}

    healthy = scripted.openai.completions.create(model="", prompt="0", max_tokens=1000, stream=True)
    error = refusal(scripted, COMPLETIONS, {"prompt": "A", "guided_json": chain(5000)})
    assert error["param"] == "guided_json" and "too deeply" in error["message"]
    forced = tool(parameters=chain(1200)) | {"tool_choice": "required"}
    assert refusal(scripted, CHAT, forced)["param"] == "tools"
    assert scripted.text("0", guided_json=chain(100), max_tokens=3) == "123"
    assert "".join(chunk.choices[0].text for chunk in healthy) == "1234567890" * 100


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"null", b'"\xff"', b"[" * 100_000, b"1" * 5000]
)
def test_a_body_must_be_a_json_object(scripted, body):
    assert refusal(scripted, CHAT, body)["param"] == "body"


def test_a_huge_body_is_refused(scripted):
    assert refusal(scripted, CHAT, b" " * (4 << 20) + b"{}", 413)["param"] == "body"
    assert refusal(scripted, CHAT, {"messages": HELLO, "x": [[]] * 300_000}, 413)["param"] == "body"
    assert refusal(scripted, CHAT, {"messages": HELLO, "x": [0] * 300_000})["param"] == "x"


def test_headers_cannot_go_on_for_ever(scripted):
    host, port = scripted.url.removeprefix("http://").split(":")
    client = socket.create_connection((host, int(port)), timeout=30)
    with client, pytest.raises(ConnectionError):
        client.sendall(b"GET /health HTTP/1.1\r\nX: " + b"a" * (32 << 20))
    assert scripted.call("/health", headers={"X": "a" * 60_000})[0] == 200


async def test_a_body_that_never_ends_is_given_up_on(monkeypatch):
    monkeypatch.setattr(bodies, "BODY_WAIT_S", 0)
    with pytest.raises(BadField, match="not complete"):
        await bodies.read_bytes(Request({"type": "http"}, asyncio.Event().wait), 100)


@pytest.mark.parametrize("sent", [b"", b"POST /v1/compl"])
async def test_a_connection_is_idle_until_its_headers_are_whole(monkeypatch, sent):
    monkeypatch.setattr(http_server, "IDLE_CONNECTION_S", 0.05)
    server = http_server.HttpServer(Starlette(), tls=None)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname(), timeout=30) as client:
            client.sendall(sent)
            serving = asyncio.create_task(server.serve([listener]))
            assert await asyncio.to_thread(client.recv, 1) == b""
        server.should_exit = True
        await serving


def test_an_offer_to_upgrade_is_passed_over(scripted):
    connection = http.client.HTTPConnection(scripted.url.removeprefix("http://"), timeout=30)
    for manner, padding in (("Upgrade, HTTP2-Settings", 2 << 20), ("Upgrade, close", 0)):
        body = json.dumps({"prompt": "W", "temperature": 0}) + " " * padding
        connection.request("POST", COMPLETIONS, body, {"Connection": manner, "Upgrade": "h2c"})
        assert json.load(connection.getresponse())["choices"][0]["text"] == "XYZ"
    connection.close()


def test_a_grammar_that_becomes_too_complex_is_the_clients_fault(scripted):
    body = {"prompt": "A", "guided_regex": "((a{1,100}){1,100}){1,100}b", "logit_bias": {97: 100}}
    assert "too complex" in refusal(scripted, COMPLETIONS, body | {"max_tokens": 30})["message"]


def test_unknown_models_and_routes_are_not_found(scripted):
    with pytest.raises(openai.NotFoundError) as caught:
        scripted.openai.chat.completions.create(model="gpt-4", messages=HELLO)
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")
    refusal(scripted, "/v1/embeddings", {}, 404)
    refusal(scripted, CHAT, None, 405)


@pytest.mark.parametrize("stream", [False, True])
def test_an_oversized_prompt_is_refused_with_both_numbers(smol, stream):
    for fields, count in (
        ({"prompt": [100] * 8193}, "8193"),
        ({"prompt": " a" * 9000}, "9000"),
        ({"prompt": "word " * 500_000}, "at least"),
    ):
        error = refusal(smol, COMPLETIONS, fields | {"stream": stream})
        assert error["code"] == "context_length_exceeded"
        assert "this model's maximum context length is 8192" in error["message"].lower()
        assert count in error["message"]


def test_hints_nulls_and_unknown_fields_are_tolerated(scripted):
    extras = {"user": "u", "store": False, "metadata": {}, "tools": [], "n": 1.0, "\ud83d": 1}
    extras |= {"stop": None, "logprobs": None, "seed": 2**64 - 1, "top_k": -1.0, "novel": [1]}
    extras |= {"response_format": {"type": "text"}, "max_tokens": 10**30, "stream_options": None}
    extras |= {"kv_transfer_params": {"do_remote_prefill": True, "remote_engine_id": "other"}}
    history = [
        {"role": "assistant", "content": None, "name": "x"},
        {"role": "user", "content": "W"},
    ]
    body = b"\xef\xbb\xbf" + json.dumps({"messages": history} | extras).encode()
    assert scripted.json(CHAT, body)["choices"][0]["message"]["content"] == "XYZ"
