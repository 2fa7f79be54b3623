"""Between messages and our own types. Where the two have the same fields, they share names."""

from dataclasses import asdict, fields
from typing import Any

from google.protobuf.message import Message

from tasuki.request import Finish, PromptReport, Request, Sampling
from tasuki.wire.v1 import generation_pb2 as public
from tasuki.wire.v1 import worker_pb2 as pb

FINISH_TO_WIRE = {
    None: public.FINISH_REASON_UNSPECIFIED,
    Finish.STOP: public.FINISH_REASON_STOP,
    Finish.LENGTH: public.FINISH_REASON_LENGTH,
}
FINISH_FROM_WIRE = {wire: finish for finish, wire in FINISH_TO_WIRE.items()}


def stated_fields(message: Message) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields()}


def request_to_wire(request: Request) -> pb.Request:
    sampling = {field.name: getattr(request.sampling, field.name) for field in fields(Sampling)}
    return pb.Request(
        id=request.id,
        prompt=request.prompt,
        max_tokens=request.max_tokens,
        sampling=public.Sampling(**sampling),
        stop_tokens=request.stop_tokens,
        tenant=request.tenant,
        resumed=request.resumed,
        batch=request.batch,
        prefill_keeps=request.prefill_keeps,
    )


def request_from_wire(message: pb.Request) -> Request:
    return Request(
        id=message.id,
        prompt=tuple(message.prompt),
        max_tokens=message.max_tokens,
        sampling=Sampling(**stated_fields(message.sampling)),
        stop_tokens=frozenset(message.stop_tokens),
        tenant=message.tenant,
        resumed=message.resumed,
        batch=message.batch,
        prefill_keeps=message.prefill_keeps,
    )


def report_to_wire(report: PromptReport) -> pb.PromptReport:
    return pb.PromptReport(**asdict(report))


def report_from_wire(message: pb.PromptReport) -> PromptReport:
    return PromptReport(**stated_fields(message))
