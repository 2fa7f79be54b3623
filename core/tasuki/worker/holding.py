"""The side of a handoff that has the pages. A hold lives exactly as long as its call."""

import asyncio
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from typing import TypeAlias

import grpc

from tasuki.monitoring.traces import as_parent, begin_span, end_span
from tasuki.scheduling.events import Failed, Ready
from tasuki.wire.convert import report_to_wire, score_to_wire
from tasuki.wire.v1 import worker_pb2 as pb
from tasuki.worker.worker import Begin, News, Worker

HandoffContext: TypeAlias = "grpc.aio.ServicerContext[pb.HandoffRequest, pb.HandoffReply]"


async def hold_pages(
    worker: Worker,
    name: str,
    context: HandoffContext,
    begin: Callable[[str, pb.OpenHandoff], Begin],
) -> None:
    """`begin` gives what starts the hold, under the id that it is passed."""
    opening = await _expect(context, "open")
    hold, reading = uuid.uuid4().hex, ExitStack()
    news: asyncio.Queue[News] = asyncio.Queue()  # at most an entry for each page of the prompt
    request = opening.open.request
    span, facts = begin_span(name, request.trace, worker=worker.identity.id), {}
    request.trace = as_parent(span)
    worker.start(hold, request.grammar, request.tenant, begin(hold, opening.open), news.put_nowait)
    try:
        while isinstance(event := await news.get(), Ready):
            reading.enter_context(worker.transports.being_read())
            await context.write(_reply(event))
            if event.last:
                facts = asdict(event.first_token.report) if event.first_token else {}
                await _expect(context, "copied")
                worker.engine.submit(lambda scheduler: scheduler.holds.handed_over(hold))
                await context.write(pb.HandoffReply(confirmed=True))
                return
        assert isinstance(event, Failed)
        facts = {"problem": event.problem.reason}
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, facts["problem"])
    finally:
        reading.close()
        worker.cancel(hold)
        end_span(span, **facts)


async def _expect(context: HandoffContext, step: str) -> pb.HandoffRequest:
    message = await context.read()
    if not isinstance(message, pb.HandoffRequest) or message.WhichOneof("step") != step:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"expected `{step}`")
    return message


def _reply(ready: Ready) -> pb.HandoffReply:
    first = ready.first_token
    return pb.HandoffReply(
        pages=ready.pages,
        last=ready.last,
        first_token=first.token if first else None,
        report=report_to_wire(first.report) if first else None,
        score=score_to_wire(first.score) if first else None,
    )
