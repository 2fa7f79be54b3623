"""Answers through the whole server, from a model whose every token is scripted."""

import asyncio
import http.client
import json
import time
from types import SimpleNamespace

import openai
import pytest

from tasuki_gateway.apis import completions
from tasuki_gateway.deltas import Piece
from tasuki_gateway.http.sending import EventStreamResponse
from tests.support.server import Server, wait_for

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def user(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module", params=["split", "combined"])
def either(request, scripted, scripted_folder):
    if request.param == "split":
        yield scripted
        return
    with Server(scripted_folder, "--prefill", 0) as server:
        yield server


@pytest.mark.parametrize(
    ("prompt", "fields", "text", "finish", "tokens"),
    [
        pytest.param("a", {}, "🌶客", "stop", 8, id="a byte a token"),
        pytest.param("b", {}, "\ufffdc", "stop", 3, id="a stray byte"),
        pytest.param("a", {"max_tokens": 6}, "🌶\ufffd", "length", 6, id="cut inside a character"),
        pytest.param([*b"Hi \xf0\x9f"], {}, "🌶客", "stop", 6, id="prompt ends in a character"),
        pytest.param("d", {}, "\u2028e\x85f", "stop", 8, id="line separators"),
        pytest.param("\u2029Y", {"echo": True}, "\u2029YZ", "stop", 2, id="a paragraph separator"),
        pytest.param("A", {"stop": ["EFG"]}, "BCD", "stop", 6, id="stop"),
        pytest.param("A", {"stop": "EFX", "max_tokens": 7}, "BCDEFGH", "length", 7, id="near miss"),
        pytest.param(
            "A", {"stop": "EFG", "max_tokens": 5}, "BCDEF", "length", 5, id="cut in a stop"
        ),
        pytest.param("A", {"stop": ["", "B"]}, "", "stop", 1, id="the first token is a stop"),
        pytest.param("A", {"max_tokens": 1}, "B", "length", 1, id="the first token is the last"),
        pytest.param("Z", {}, "", "stop", 1, id="the first token is the tokenizer's EOS"),
        pytest.param("g", {}, "", "stop", 1, id="the generation config's EOS"),
        pytest.param(
            "Y", {"ignore_eos": True, "max_tokens": 5}, "Z!?", "length", 5, id="ignore_eos"
        ),
        pytest.param("0", {}, "1234567890123456", "length", 16, id="the default limit"),
        pytest.param(["X"], {}, "YZ", "stop", 3, id="a list of one prompt"),
    ],
)
def test_streamed_and_whole_answers_agree(either, scripted, prompt, fields, text, finish, tokens):
    whole = either.complete(prompt, **fields)
    options = {"include_usage": True}
    *chunks, usage, done = either.events(
        COMPLETIONS, prompt=prompt, stream_options=options, **fields
    )
    for choices, last in (([whole], whole), (chunks, usage)):
        assert "".join(chunk["choices"][0]["text"] for chunk in choices) == text
        assert choices[-1]["choices"][0]["finish_reason"] == finish
        assert last["usage"]["completion_tokens"] == tokens
        assert bool(last["timings"]["prefill_worker"]) == (either is scripted)
    assert done == "[DONE]"


def test_the_role_comes_once_with_the_first_text_and_usage_only_when_asked(scripted):
    *chunks, _ = scripted.events(CHAT, messages=user("A"))
    first, *others = (chunk["choices"][0]["delta"] for chunk in chunks)
    assert first["role"] == "assistant" and first["content"].startswith("B")
    assert not any("role" in delta for delta in others)
    assert not any("usage" in chunk for chunk in chunks) and "timings" in chunks[-1]

    options = {"include_usage": True}
    finish, usage, _ = scripted.events(CHAT, messages=user("Z"), stream_options=options)
    assert finish["choices"][0]["delta"]["role"] == "assistant" and "usage" not in finish
    assert usage["choices"] == [] and usage["object"] == "chat.completion.chunk"


def test_the_sdks_stream_helper_assembles_the_answer(scripted):
    with scripted.openai.chat.completions.stream(model="alias", messages=user("W")) as stream:
        answer = stream.get_final_completion()
    assert (answer.model, answer.choices[0].message.content) == ("alias", "XYZ")


def test_proxies_are_told_not_to_buffer(scripted):
    body = {"prompt": "A", "stream": True}
    _, headers, _ = scripted.call(COMPLETIONS, body, {"Accept-Encoding": "gzip"})
    assert headers["Content-Type"].startswith("text/event-stream")
    assert (headers["X-Accel-Buffering"], headers["Cache-Control"]) == ("no", "no-cache")
    assert "Content-Encoding" not in headers


def test_a_stop_string_ends_the_work(scripted):
    cached = scripted.worker("decode")["pages_cached"]
    assert scripted.text("stop 0", stop="789", max_tokens=60_000) == "123456"
    scripted.settle()
    assert scripted.worker("decode")["pages_cached"] - cached < 60_000 // 16 // 2


@pytest.mark.parametrize("prompt", ["#", "h"], ids=["in prefill", "in decode"])
def test_numbers_that_are_not_finite_fail_that_request_alone(scripted, prompt):
    create = scripted.openai.completions.create
    healthy = create(model="", prompt="0", max_tokens=3000, stream=True)
    with pytest.raises(openai.APIError, match="not finite"):
        list(create(model="", prompt=prompt, stream=True))
    assert scripted.call(COMPLETIONS, {"prompt": prompt})[0] == 500
    assert "".join(chunk.choices[0].text for chunk in healthy) == "1234567890" * 300


def test_defaults_are_the_operators_then_the_models(scripted):
    defaults = scripted.json("/status")["models"][0]["sampling_defaults"]
    assert {"temperature": 0.6, "top_k": 30, "min_p": 0.1, "top_p": 1}.items() <= defaults.items()
    assert scripted.logged(event="model", temperature=0.6, top_k=30)

    def distinct_tokens(**fields):  # after "~" every token is as likely as any other
        bodies = ({"prompt": "~", "max_tokens": 1, "seed": seed} | fields for seed in range(10))
        return len({scripted.json(COMPLETIONS, body)["choices"][0]["text"] for body in bodies})

    assert distinct_tokens() > 1 and distinct_tokens(temperature=0) == 1


def test_an_idle_connection_outlives_a_clients_pool(scripted):
    connection = http.client.HTTPConnection(scripted.url.removeprefix("http://"))
    for pause in (6, 0):
        connection.request("POST", COMPLETIONS, json.dumps({"prompt": "Y"}))
        assert json.load(connection.getresponse())["choices"][0]["text"] == "Z"
        time.sleep(pause)
    connection.close()


def test_a_client_that_stops_reading_is_cancelled_and_delays_nobody(scripted_folder):
    # A long name fills the socket's buffers within the model's context.
    with Server(scripted_folder, "--served-model-name", "n" * 4000, "--prefill", 0) as server:
        body = {"prompt": "0", "max_tokens": 60_000, "stream": True}
        with server.send_only(COMPLETIONS, body):
            assert server.text("W") == "XYZ"
            wait_for(lambda: server.logged(why="the client stopped reading"), 60)
            server.settle()


async def test_comments_break_a_silence_unless_they_are_switched_off():
    async def sent_with(keep_alive_s):
        async def pieces():
            await asyncio.sleep(0.05)
            yield Piece([], summary=True)

        async def send(message):
            sent.append(message.get("body", b""))

        sent, answer = [], SimpleNamespace(pieces=pieces, close=lambda: None)
        replies = SimpleNamespace(events=lambda _: [])
        response = EventStreamResponse(answer, completions.API, replies, keep_alive_s)
        await response({}, asyncio.Event().wait, send)
        return b"".join(sent)

    assert (await sent_with(0.001)).startswith(b": keep-alive\n\n")
    assert await sent_with(0) == b"data: [DONE]\n\n"


@pytest.mark.parametrize(
    "fields", [{"temperature": 1e-5}, {"temperature": 1e-40}, {"top_p": 0}, {"top_p": 1}]
)
def test_the_ends_of_each_range_are_taken(scripted, fields):
    assert scripted.text("W", **{"temperature": 1} | fields) == "XYZ"


def test_logprobs_are_finite_for_tokens_that_a_filter_rules_out(scripted):
    answer = scripted.complete("AZW", echo=True, logprobs=5, top_k=1, temperature=1)
    _, *rows = answer["choices"][0]["logprobs"]["top_logprobs"]
    assert len(rows) == 6 and all(-9999 <= x <= 0 for row in rows for x in row.values())
