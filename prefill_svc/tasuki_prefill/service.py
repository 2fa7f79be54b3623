"""The Prefill service."""

import time
from typing import Any

import grpc

from tasuki.engine.loop import Command
from tasuki.scheduling.sequence import Source
from tasuki.wire.convert import request_from_wire
from tasuki.wire.v1 import worker_pb2 as pb
from tasuki.wire.v1.worker_pb2_grpc import PrefillServicer, add_PrefillServicer_to_server
from tasuki.worker.holding import HandoffContext, hold_pages
from tasuki.worker.worker import Worker


def add_prefill_service(worker: Worker, server: grpc.aio.Server) -> None:
    add_PrefillServicer_to_server(PrefillService(worker), server)


class PrefillService(PrefillServicer):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    async def Prefill(self, request_iterator: Any, context: HandoffContext) -> None:  # type: ignore[override]
        await hold_pages(self._worker, context, self._begin)

    def _begin(self, hold: str, opening: pb.OpenHandoff) -> Command:
        request, source = request_from_wire(opening.request), self._callers_pages(opening)
        now = time.monotonic()
        return lambda scheduler: scheduler.add(hold, request, now, source, opening.first_page)

    def _callers_pages(self, opening: pb.OpenHandoff) -> Source | None:
        """The earlier turns of a chat are cached on the decode worker that wrote them."""
        link = self._worker.links.up.get(opening.caller)
        if link is None:
            return None
        end = opening.first_page * self._worker.identity.page_size
        return Source(opening.caller, end, lambda outlook: outlook.compute_s > link.overhead_s)
