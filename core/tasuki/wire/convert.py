"""Between messages and our own types. Where the two have the same fields, they share names."""

from dataclasses import asdict, fields
from typing import Any

from google.protobuf.message import Message

from tasuki.request import Finish, PromptReport, Request, Sampling, Score
from tasuki.wire.v1 import generation_pb2 as public
from tasuki.wire.v1 import worker_pb2 as pb

FINISH_TO_WIRE = {
    None: public.FINISH_REASON_UNSPECIFIED,
    Finish.STOP: public.FINISH_REASON_STOP,
    Finish.LENGTH: public.FINISH_REASON_LENGTH,
    Finish.TOOL_CALLS: public.FINISH_REASON_TOOL_CALLS,
}
FINISH_FROM_WIRE = {wire: finish for finish, wire in FINISH_TO_WIRE.items()}


def stated_fields(message: Message) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields()}


_COPIED = [field.name for field in fields(Request) if field.name not in ("sampling", "logit_bias")]


def request_to_wire(request: Request) -> pb.Request:
    sampling = {field.name: getattr(request.sampling, field.name) for field in fields(Sampling)}
    return pb.Request(
        sampling=public.Sampling(**sampling),
        logit_bias=dict(request.logit_bias),
        **{name: getattr(request, name) for name in _COPIED},
    )


def request_from_wire(message: pb.Request) -> Request:
    converted: dict[str, Any] = {
        "prompt": tuple(message.prompt),
        "sampling": Sampling(**stated_fields(message.sampling)),
        "stop_tokens": frozenset(message.stop_tokens),
        "logit_bias": tuple(message.logit_bias.items()),
        "logprobs": message.logprobs if message.HasField("logprobs") else None,
    }
    return Request(**{name: getattr(message, name) for name in _COPIED} | converted)


def score_to_wire(score: Score | None) -> pb.Score | None:
    return pb.Score(tokens=score.tokens, logprobs=score.logprobs) if score else None


def score_from_wire(message: pb.Score) -> Score | None:
    return Score(tuple(message.tokens), tuple(message.logprobs)) if message.tokens else None


def report_to_wire(report: PromptReport) -> pb.PromptReport:
    return pb.PromptReport(**asdict(report))


def report_from_wire(message: pb.PromptReport) -> PromptReport:
    return PromptReport(**stated_fields(message))
