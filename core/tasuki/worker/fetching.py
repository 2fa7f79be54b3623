"""The side of a handoff that takes the pages."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import grpc

from tasuki.scheduling.events import Fetch, FirstToken
from tasuki.scheduling.pace import smoothed
from tasuki.wire.channels import read_message
from tasuki.wire.convert import report_from_wire, request_to_wire
from tasuki.wire.v1 import worker_pb2 as pb
from tasuki.wire.v1.worker_pb2_grpc import PrefillStub
from tasuki.worker.links import Link


class Handoff:
    """Pulls each run of pages as the peer names it, while the peer computes the next."""

    def __init__(self, fetch: Fetch, link: Link, deliver: Callable[[FirstToken], None]) -> None:
        self._fetch = fetch
        self._link = link
        self._deliver = deliver
        self._one_pull = asyncio.Lock()
        self._copying_s = 0.0
        self._peer_s = 0.0

    async def run(self, caller: str) -> float:
        """Milliseconds spent copying, once the peer has confirmed. No copy outlives this call."""
        began, link = time.monotonic(), self._link
        call = self._call()
        try:
            await call.write(pb.HandoffRequest(open=self._opening(caller)))
            await self._pull_all(call)
            await call.write(pb.HandoffRequest(copied=pb.Nothing()))
            if not (await read_message(call)).confirmed:
                raise ConnectionError("the peer did not confirm that it held the pages")
        finally:
            call.cancel()
        link.overhead_s = smoothed(link.overhead_s, time.monotonic() - began - self._peer_s)
        return self._copying_s * 1000

    def _call(self) -> "grpc.aio.StreamStreamCall[pb.HandoffRequest, pb.HandoffReply]":
        connection = self._link.connection
        method: Any = connection.worker.Export
        if self._fetch.computes:
            method = PrefillStub(connection.channel).Prefill
        call: grpc.aio.StreamStreamCall[Any, Any] = method(metadata=connection.metadata)
        return call

    def _opening(self, caller: str) -> pb.OpenHandoff:
        fetch = self._fetch
        request = replace(fetch.request, prompt=fetch.request.prompt[: fetch.end])
        return pb.OpenHandoff(
            request=request_to_wire(request), first_page=fetch.first_page, caller=caller
        )

    async def _pull_all(self, call: "grpc.aio.StreamStreamCall[Any, pb.HandoffReply]") -> None:
        unfilled, last = self._fetch.pages, False
        async with asyncio.TaskGroup() as pulls:
            while not last:
                reply = await read_message(call)
                if reply.HasField("first_token"):
                    report = report_from_wire(reply.report)
                    self._peer_s = (report.queue_ms + report.prefill_ms) / 1000
                    self._deliver(FirstToken(reply.first_token, report))
                count, last = len(reply.pages), reply.last
                if count > len(unfilled) or (last and count < len(unfilled)):
                    raise ConnectionError("the peer named the wrong number of pages")
                pulls.create_task(self._pull(list(reply.pages), unfilled[:count]))
                unfilled = unfilled[count:]

    async def _pull(self, theirs: Sequence[int], ours: Sequence[int]) -> None:
        async with self._one_pull:
            began = time.monotonic()
            await self._link.transport.pull(theirs, ours)
            self._copying_s += time.monotonic() - began
            self._link.status.pages_pulled += len(ours)
