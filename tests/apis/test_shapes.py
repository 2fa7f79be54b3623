"""Structured output."""

import json
import re
import signal

import jsonschema
import pydantic
import pytest

from tasuki.model.grammars import Grammars
from tasuki.request import Sampling
from tasuki.settings import KernelChoice
from tests.support.checkpoints import END
from tests.support.cluster import Cluster, patched
from tests.support.engines import cluster
from tests.support.server import HELLO, wait_for


class Pet(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=10)
    legs: int = pydantic.Field(ge=0, le=8)
    tame: bool


def test_the_sdks_parse_helpers_get_their_model(smol):
    fields = {"model": smol.model, "temperature": 1}
    chat = smol.openai.chat.completions.parse(messages=HELLO, response_format=Pet, n=3, **fields)
    assert all(isinstance(choice.message.parsed, Pet) for choice in chat.choices)
    assert smol.openai.responses.parse(input="A pet?", text_format=Pet, **fields).output_parsed
    fields = {"model": smol.model, "messages": HELLO, "max_tokens": 200}
    format = {
        "type": "json_schema",
        "schema": Pet.model_json_schema() | {"additionalProperties": False},
    }
    (block,) = smol.anthropic.messages.create(output_config={"format": format}, **fields).content
    assert Pet.model_validate_json(block.text)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"response_format": {"type": "json_object"}, "logit_bias": {"125": 50}}, r"\{\}"),
        ({"structured_outputs": {"regex": r"x/\d{3}\n🌶"}}, r"x/\d{3}\n🌶"),
        ({"structured_outputs": {"choice": ['say "no"', "a\\b"]}}, r'say "no"|a\\b'),
        ({"guided_json": '{"enum": [7]}', "ignore_eos": True, "min_tokens": 9}, "7"),
        ({"guided_regex": "[B-Z]{3}"}, "BCD"),
    ],
)
def test_a_shape_holds_from_the_first_token_which_another_worker_samples(scripted, fields, pattern):
    answer = scripted.complete("A", max_tokens=50, **fields)
    assert re.fullmatch(pattern, answer["choices"][0]["text"])
    assert answer["choices"][0]["finish_reason"] == "stop" and answer["timings"]["prefill_worker"]


@pytest.mark.parametrize("space", "\n \t")
def test_whitespace_cannot_go_on_for_ever(scripted, space):
    schema = {"properties": {"a": {"const": [1]}}, "required": ["a"], "type": "object"}
    schema["additionalProperties"] = False
    text = scripted.text("A", max_tokens=400, guided_json=schema, logit_bias={ord(space): 100})
    jsonschema.validate(json.loads(text), schema)


def test_a_schema_may_have_a_thousand_optional_properties(scripted):
    schema = {"type": "object", "properties": {f"p{n}": {"const": n} for n in range(1000)}}
    schema["additionalProperties"] = False
    no_space = dict.fromkeys(b" \n", -9)
    text = scripted.text("A", max_tokens=30, guided_json=schema, logit_bias=no_space)
    assert re.match(r'\{("p(\d+)":\2,){2}', text)


async def test_grammars_and_biases_hold_when_steps_overlap_as_on_a_gpu(tiny):
    options = {"grammar": 'start: /[a-f]{6}/ "-" /[0-9]{6}/', "stop_tokens": frozenset([END])}
    options |= {"logit_bias": ((ord("7"), 100.0),), "logprobs": 2}
    async with cluster(tiny("llama"), kernels=KernelChoice.REFERENCE) as workers:
        updates = [x async for x in workers.updates([1, 2, 3], 30, Sampling(seed=1), **options)]
    assert re.fullmatch(b"[a-f]{6}-7{6}", bytes(update.token for update in updates[:-1]))
    assert all(x.score.tokens[0] == x.token and len(x.score.logprobs) == 3 for x in updates)


def test_a_matcher_that_has_failed_allows_nothing_rather_than_an_ending():
    matcher = Grammars.of_bytes().compile('start: "a"')
    assert not any(matcher.read(b"b").allowed()) and matcher.problem


def test_a_shaped_answer_with_logprobs_is_the_same_across_a_migration(tiny):
    fields = {"model": "", "prompt": "abc", "max_tokens": 300, "seed": 1, "n": 2, "echo": True}
    fields |= {"logprobs": 1, "extra_body": {"guided_regex": r"([a-z]{4}\d){40}"}}
    with Cluster() as services:
        slow = patched("time.sleep(0.004)")
        workers = [services.worker("decode", tiny("llama"), program=slow) for _ in range(2)]
        (gateway := services.gateway()).sees(*workers)
        expected = gateway.openai.completions.create(**fields).choices
        stream = gateway.openai.completions.create(stream=True, **fields)
        chunks = [next(stream) for _ in range(15)]
        (busy,) = wait_for(lambda: [each["id"] for each in gateway.workers() if each["running"]])
        next(worker for worker in workers if worker.id == busy).process.send_signal(signal.SIGKILL)
        chunks += stream
    assert chunks[-1].timings["migrations"] == 1
    for whole in expected:
        pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == whole.index]
        assert "".join(piece.text for piece in pieces) == whole.text
        assert re.fullmatch(r"abc([a-z]{4}\d){40}", whole.text)
        logprobs = [x for piece in pieces if piece.logprobs for x in piece.logprobs.token_logprobs]
        assert logprobs == whole.logprobs.token_logprobs
