"""The Prefill service."""

import time
from typing import Any

import grpc

from tasuki.wire.convert import request_from_wire
from tasuki.wire.v1 import worker_pb2 as pb
from tasuki.wire.v1.worker_pb2_grpc import PrefillServicer, add_PrefillServicer_to_server
from tasuki.worker.holding import HandoffContext, hold_pages
from tasuki.worker.prefixes import Owned
from tasuki.worker.worker import Begin, Worker


def add_prefill_service(worker: Worker, server: grpc.aio.Server) -> None:
    add_PrefillServicer_to_server(PrefillService(worker), server)


class PrefillService(PrefillServicer):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    async def Prefill(self, request_iterator: Any, context: HandoffContext) -> None:  # type: ignore[override]
        await hold_pages(self._worker, "prefill", context, self._begin)

    def _begin(self, hold: str, opening: pb.OpenHandoff) -> Begin:
        request, now = request_from_wire(opening.request), time.monotonic()
        # The earlier turns of a chat, for one, are cached on the decode worker that wrote them.
        owned = Owned.reachable(self._worker, opening.prefix, len(request.prompt))
        sourcing = owned.pull_if_quicker if owned else None
        return lambda it, guide: it.add(hold, request, now, sourcing, opening.first_page, guide)
