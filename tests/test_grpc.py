"""The public gRPC service."""

import math
import random
import time

import grpc
import pytest
from google.protobuf.message import DecodeError
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from tasuki.wire.v1 import generation_pb2 as pb
from tasuki.wire.v1.generation_pb2_grpc import GenerationStub
from tasuki_gateway.errors import BadRequest
from tasuki_gateway.grpc_messages import parse_within, values_in
from tasuki_gateway.reading import INLINE_VALUES
from tests.support.server import HELLO

SERVICE = "tasuki.wire.v1.Generation"


@pytest.fixture
def channel(smol):
    with grpc.insecure_channel(smol.grpc_address) as channel:
        yield channel


@pytest.fixture
def stub(channel):
    return GenerationStub(channel)


def test_it_gives_the_answer_that_http_gives(smol, stub):
    sampling = {"temperature": 0.8, "top_p": 0.9, "seed": 0}
    body = {"messages": HELLO, "max_tokens": 20, "ignore_eos": True} | sampling
    over_http = smol.json("/v1/chat/completions", body)
    request = pb.GenerateRequest(
        chat={"messages": HELLO}, max_tokens=20, ignore_eos=True, sampling=sampling
    )
    pieces = list(stub.GenerateStream(request))
    assert len(pieces) > 1 and not any(piece.finish_reason for piece in pieces[:-1])
    for answer in (pieces, [stub.Generate(request)]):
        assert "".join(p.text for p in answer) == over_http["choices"][0]["message"]["content"]
        assert answer[-1].finish_reason == pb.FINISH_REASON_LENGTH
        assert answer[-1].usage.prompt_tokens == over_http["usage"]["prompt_tokens"]
        assert answer[-1].timings.decode_worker == over_http["timings"]["decode_worker"]


def test_text_and_token_prompts_with_a_stop(stub, smol_tokenizer):
    text = "1, 2, 3, 4,"
    for prompt in ({"prompt": text}, {"prompt_tokens": {"ids": smol_tokenizer.encode(text)}}):
        answer = stub.Generate(
            pb.GenerateRequest(**prompt, stop=["7"], sampling={"temperature": 0})
        )
        assert (answer.text, answer.finish_reason) == (" 5, 6, ", pb.FINISH_REASON_STOP)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({}, "input"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": "a", "max_tokens": 0}, "max_tokens"),
        ({"prompt": "a", "sampling": {"temperature": math.nan}}, "temperature"),
        ({"prompt": "a", "stop": ["x"] * 100}, "stop"),
        ({"prompt_tokens": {"ids": [-1]}}, "prompt"),
        ({"prompt_tokens": {"ids": [5] * 9000}}, "maximum context length is 8192"),
        ({"chat": {}}, "messages"),
        ({"chat": {"messages": [{"role": "wizard"}]}}, "messages[0].role"),
        ({"prompt": "a", "model": "gpt-4"}, "model"),
    ],
)
def test_bad_requests_name_the_field(stub, fields, named):
    code = grpc.StatusCode.NOT_FOUND if named == "model" else grpc.StatusCode.INVALID_ARGUMENT
    for call in (stub.Generate, lambda request: next(stub.GenerateStream(request))):
        with pytest.raises(grpc.RpcError) as caught:
            call(pb.GenerateRequest(**fields))
        assert caught.value.code() == code and named in caught.value.details()


def test_a_deadline_or_a_cancel_stops_the_work(smol, stub):
    endless, before = pb.GenerateRequest(prompt="z", ignore_eos=True), smol.worker("decode")
    with pytest.raises(grpc.RpcError) as caught:
        stub.Generate(endless, timeout=0.2)
    assert caught.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    stream = stub.GenerateStream(endless)
    next(stream)
    stream.cancel()
    smol.settle()
    assert smol.worker("decode")["pages_cached"] - before["pages_cached"] < 100


def test_health_reflection_and_models(smol, channel, stub):
    for service in ("", SERVICE):
        reply = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(service=service)
        )
        assert reply.status == reply.SERVING
    reflected = ProtoReflectionDescriptorDatabase(channel)
    assert SERVICE in reflected.get_services()
    assert reflected.FindFileContainingSymbol(SERVICE).name == "tasuki/wire/v1/generation.proto"
    (model,) = stub.ListModels(pb.ListModelsRequest()).models
    assert (model.id, model.max_model_len) == (smol.model, 8192)


def test_a_quiet_call_survives_its_clients_pings(smol):
    pings = [("grpc.keepalive_time_ms", 1000), ("grpc.http2.max_pings_without_data", 0)]
    with grpc.insecure_channel(smol.grpc_address, pings) as channel:
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        next(watch)
        time.sleep(6)  # with gRPC's defaults the third needless ping ends the call
        assert watch.is_active()
        watch.cancel()


def test_tools_reasoning_and_choices_stream_as_they_come_whole(agent):
    tools = [{"name": "weather", "parameters": '{"type": "object"}'}, {"name": "time"}]
    with grpc.insecure_channel(agent.grpc_address) as channel:
        stub = GenerationStub(channel)
        chat = {"messages": [{"role": "user", "content": "Go!"}], "tools": tools}
        whole = stub.Generate(request := pb.GenerateRequest(chat=chat, n=2))
        pieces = list(stub.GenerateStream(request))
        history = [
            {"role": "assistant", "tool_calls": whole.tool_calls},
            {"role": "tool", "content": "?"},
        ]
        after = stub.Generate(pb.GenerateRequest(chat={"messages": history}))
        forcing = chat | {"forced_tool": "time"}
        forced = stub.Generate(pb.GenerateRequest(chat=forcing, sampling={"seed": 0}))
    for choice in (whole, *whole.other_choices):
        calls = [call for x in pieces if x.index == choice.index for call in x.tool_calls]
        assert [call.name for call in calls if call.id] == [call.name for call in choice.tool_calls]
        arguments = "".join(call.arguments for call in calls if call.index == 0)
        assert arguments == choice.tool_calls[0].arguments == '{"city": "Paris"}'
        assert choice.finish_reason == pb.FINISH_REASON_TOOL_CALLS
    assert [piece.HasField("usage") for piece in pieces] == [False] * (len(pieces) - 1) + [True]
    assert (after.reasoning, after.text) == ("Let me see.", "It is sunny.")
    assert [call.name for call in forced.tool_calls] == ["time"]


def test_shapes_logprobs_biases_and_tokenizing(smol, stub):
    for shape in (
        {"json_schema": '{"const": 12}'},
        {"regex": "12"},
        {"choice": {"values": ["12"]}},
    ):
        assert stub.Generate(pb.GenerateRequest(prompt="a", **shape)).text == "12"
    ids = stub.Tokenize(pb.GenerateRequest(prompt="One, two")).ids
    assert stub.Detokenize(pb.DetokenizeRequest(ids=ids)).text == "One, two"
    fields = {"echo": True, "logprobs": 2, "max_tokens": 2, "logit_bias": {500: 100}}
    prompts = {"prompts": [{"text": "One, two"}, {"tokens": {"ids": ids}}]}
    answer = stub.Generate(pb.GenerateRequest(prompts=prompts, **fields))
    expected = smol.complete("One, two", **fields)["choices"][0]["logprobs"]["token_logprobs"]
    for choice in (answer, *answer.other_choices):
        assert [each.token for each in choice.logprobs] == [*ids, 500, 500]
        assert [x.logprob if x.HasField("logprob") else None for x in choice.logprobs] == expected


@pytest.mark.parametrize("method", ["Generate", "GenerateStream", "ListModels"])
def test_bytes_that_are_not_a_message_are_the_callers_fault(scripted, method):
    with grpc.insecure_channel(scripted.grpc_address) as channel:
        call = channel.unary_stream(f"/{SERVICE}/{method}")(b"\xff")
        assert call.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_reflection_answers_bytes_that_are_not_a_message_with_an_error(channel):
    ask = channel.stream_stream("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo")
    large = reflection_pb2.ServerReflectionRequest(list_services="x" * 100_000).SerializeToString()
    replies = map(reflection_pb2.ServerReflectionResponse.FromString, ask(iter([b"\xff", large])))
    invalid = grpc.StatusCode.INVALID_ARGUMENT.value[0]
    assert [each.error_response.error_code for each in replies] == [invalid] * 2


@pytest.mark.parametrize(
    ("fields", "times"),
    [
        ({"chat": {"messages": [{}] * 1000}}, 8000),
        ({"chat": {"messages": [{"tool_calls": [{"arguments": "[" + "[]," * 1000}]}]}}, 200),
        ({"prompt_tokens": {"ids": [1] * 1000}}, 5000),
        ({"json_schema": "[]," * 200_000}, 1),
    ],
)
def test_a_message_of_too_many_values_is_refused_before_it_is_parsed(channel, fields, times):
    content = pb.GenerateRequest(**fields).SerializeToString() * times  # which merges them
    call = channel.unary_stream(f"/{SERVICE}/GenerateStream")(content)
    assert call.code() == grpc.StatusCode.INVALID_ARGUMENT and "262144 values" in call.details()


def test_long_text_is_read_at_once_and_many_turns_are_not():
    def waits(**fields):
        content = pb.GenerateRequest(**fields).SerializeToString()
        return values_in(pb.GenerateRequest, content) > INLINE_VALUES

    assert not waits(prompt="a, " * 100_000) and waits(chat={"messages": HELLO * 2000})


def test_counting_values_refuses_nothing_that_protobuf_would_read():
    text, rng, outcomes = "[a, é]" * 30, random.Random(0), set()
    message = {"role": "user", "content": text, "tool_calls": [{"index": 300, "arguments": "{}"}]}
    fields = {"sampling": {"top_p": 0.5, "seed": -1}, "logit_bias": {9: 1}, "stop_token_ids": [999]}
    whole = pb.GenerateRequest(chat={"messages": [message] * 2}, **fields).SerializeToString()
    for _ in range(5000):
        content = bytearray(whole)
        content[rng.randrange(len(content))] = rng.randrange(256)
        try:
            expected = pb.GenerateRequest.FromString(bytes(content))
        except DecodeError:
            with pytest.raises(BadRequest):
                parse_within(400, pb.GenerateRequest, bytes(content))
            outcomes.add("refused")
        else:
            parsed = parse_within(400, pb.GenerateRequest, bytes(content))
            assert parsed.SerializeToString() == expected.SerializeToString()
            outcomes.add("read")
    assert len(whole) > 400 and outcomes == {"refused", "read"}
