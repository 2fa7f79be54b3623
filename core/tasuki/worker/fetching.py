"""The side of a handoff that takes the pages."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, TypeAlias

import grpc
import structlog
from opentelemetry.trace import SpanKind

from tasuki.engine.loop import Command
from tasuki.monitoring.traces import as_parent, begin_span, end_span
from tasuki.scheduling.events import Fetch, FirstToken
from tasuki.wire.channels import describe_failure, read_message
from tasuki.wire.convert import report_from_wire, request_to_wire, score_from_wire
from tasuki.wire.v1 import worker_pb2 as pb
from tasuki.wire.v1.worker_pb2_grpc import PrefillStub
from tasuki.worker.links import Link

log = structlog.get_logger()

Call: TypeAlias = "grpc.aio.StreamStreamCall[pb.HandoffRequest, pb.HandoffReply]"

# Keepalive notices a peer that is gone, but not a fabric that has stopped carrying pages.
PULL_DEADLINE_S, PULL_PATIENCE = 5.0, 50


class Handoff:
    """Pulls each run of pages as the peer names it, while the peer computes the next."""

    def __init__(
        self, fetch: Fetch, link: Link, page_size: int, submit: Callable[[Command], None]
    ) -> None:
        self._fetch = fetch
        self._link = link
        self._transport_name = link.status.transport
        self._page_size = page_size
        self._submit = submit
        self._copies = asyncio.TaskGroup()
        self._turn = asyncio.Lock()
        self._doubted: str | None = None
        self._pulled = 0
        self._copying_s = 0.0
        self._peer_s = 0.0
        self._last_named = 0.0
        self._span = begin_span("handoff", fetch.request.trace, SpanKind.CLIENT, peer=fetch.peer)

    async def run(self) -> None:
        """Tells the scheduler how it went, as soon as that is known. No copy outlives this call."""
        began = time.monotonic()
        try:
            async with self._copies:
                await self._guarded(self._converse())
        finally:
            copied = {"pages": self._pulled, "transfer_ms": self._copying_s * 1000}
            end_span(self._span, self._doubted, transport=self._transport_name, **copied)
        if self._doubted:
            return
        pages, copying_s = self._pulled, self._copying_s
        self._submit(lambda it: it.fetches.confirm(self._fetch, pages, copying_s * 1000))
        unhidden_s = min(copying_s, time.monotonic() - self._last_named)
        rest_s = time.monotonic() - began - self._peer_s - unhidden_s
        self._link.record(pages * self._page_size, copying_s, rest_s)

    async def _guarded(self, work: Awaitable[None]) -> None:
        try:
            await work
        except Exception as error:  # whatever went wrong, computing it here is still right
            self._doubt(describe_failure(error))
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            self._doubt("the link went down")  # closing a channel cancels its calls

    def _doubt(self, why: str) -> None:
        """The scheduler answers by having this task cancelled."""
        if not self._doubted:
            self._doubted, fetch = why, self._fetch
            self._link.handoff_failed()
            log.warning("handoff failed", request=fetch.request.id, peer=fetch.peer, why=why)
            self._submit(lambda scheduler: scheduler.fetches.doubt(fetch))

    def _call(self) -> Call:
        connection = self._link.connection
        method: Any = connection.worker.Export
        if self._fetch.computes:
            method = PrefillStub(connection.channel).Prefill
        call: Call = method(metadata=connection.metadata)
        return call

    def _opening(self) -> pb.OpenHandoff:
        fetch, source = self._fetch, self._fetch.source
        prompt, trace = fetch.request.prompt[: source.end], as_parent(self._span)
        request = replace(fetch.request, prompt=prompt, trace=trace)
        if not fetch.computes:
            request = replace(request, grammar="")
        prefix = pb.Prefix(**asdict(source.prefix)) if source.prefix else None
        return pb.OpenHandoff(
            request=request_to_wire(request), first_page=fetch.first_page, prefix=prefix
        )

    async def _converse(self) -> None:
        call = self._call()
        try:
            await call.write(pb.HandoffRequest(open=self._opening()))
            await self._follow_pages(call)
            # It waits its turn behind the pulls. We go on reading, to notice a peer that has gone.
            self._copies.create_task(self._in_turn(partial(self._say_copied, call)))
            if not (await read_message(call)).confirmed:
                raise ConnectionError("the peer did not confirm that it held the pages")
        finally:
            call.cancel()

    async def _follow_pages(self, call: Call) -> None:
        unfilled, last = self._fetch.pages, False
        while not last:
            reply = await read_message(call)
            if reply.HasField("first_token"):
                report, score = report_from_wire(reply.report), score_from_wire(reply.score)
                self._deliver(FirstToken(reply.first_token, report, score))
            count, last = len(reply.pages), reply.last
            if count > len(unfilled) or (last and self._fetch.computes and count < len(unfilled)):
                raise ConnectionError("the peer named the wrong number of pages")
            pull = partial(self._pull, list(reply.pages), unfilled[:count])
            self._copies.create_task(self._in_turn(pull))
            unfilled = unfilled[count:]
        self._last_named = time.monotonic()

    async def _in_turn(self, work: Callable[[], Awaitable[None]]) -> None:
        async with self._turn:
            if not self._doubted:
                await self._guarded(work())

    async def _say_copied(self, call: Call) -> None:
        await call.write(pb.HandoffRequest(copied=pb.Nothing()))

    def _deliver(self, first: FirstToken) -> None:
        self._peer_s = (first.report.queue_ms + first.report.prefill_ms) / 1000
        self._submit(
            lambda it: it.fetches.receive_first_token(self._fetch, first, self._transport_name)
        )

    async def _pull(self, theirs: Sequence[int], ours: Sequence[int]) -> None:
        expected_s = self._link.token_copy_s * len(ours) * self._page_size
        overdue = asyncio.get_running_loop().call_later(
            PULL_DEADLINE_S + PULL_PATIENCE * expected_s, self._overdue
        )
        began = time.monotonic()
        try:
            await self._link.transport.pull(theirs, ours)
        except Exception:
            self._link.pull_failed(hopeless=False)
            raise
        finally:
            overdue.cancel()
        seconds = time.monotonic() - began
        self._link.pulled(len(ours), seconds)
        self._copying_s += seconds
        self._pulled += len(ours)

    def _overdue(self) -> None:
        self._doubt("a copy is overdue")
        self._link.pull_failed(hopeless=True)
