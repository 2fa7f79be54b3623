"""The Worker service, which both roles answer."""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import asdict
from statistics import fmean
from typing import Any

import grpc

from tasuki.scheduling.scheduler import Scheduler
from tasuki.wire.convert import request_from_wire
from tasuki.wire.v1 import worker_pb2 as pb
from tasuki.wire.v1.worker_pb2_grpc import WorkerServicer
from tasuki.worker.holding import HandoffContext, hold_pages
from tasuki.worker.worker import Begin, Worker

LOAD_INTERVAL_S, IDLE_INTERVAL_S = 0.1, 1.0


class WorkerService(WorkerServicer):
    def __init__(self, worker: Worker, description: pb.ModelDescription) -> None:
        self._worker = worker
        self._description = description

    async def Attach(self, request: pb.Nothing, context: Any) -> AsyncIterator[pb.Identity]:
        yield self._worker.identity
        await asyncio.Event().wait()

    async def Describe(self, request: pb.Nothing, context: Any) -> pb.ModelDescription:
        return self._description

    async def WatchLoad(self, request: pb.GatewayId, context: Any) -> AsyncIterator[pb.Load]:
        worker, reported = self._worker, None
        while True:
            if (state := (worker.engine.load, worker.draining)) != reported:
                reported = state
                yield await describe_load(worker, request.id)
            await worker.pause(LOAD_INTERVAL_S, if_idle=IDLE_INTERVAL_S)

    async def GetStatus(self, request: pb.Nothing, context: Any) -> pb.WorkerStatus:
        engine, links = self._worker.engine, self._worker.links.statuses.values()
        since = round(time.monotonic() - engine.last_ended, 3) if engine.last_ended else None
        load = asdict(engine.load)
        return pb.WorkerStatus(**load, busy_s=engine.busy_s, links=links, last_step_s=since)

    async def Export(self, request_iterator: Any, context: HandoffContext) -> None:  # type: ignore[override]
        def begin(hold: str, opening: pb.OpenHandoff) -> Begin:
            request, now = request_from_wire(opening.request), time.monotonic()
            return lambda scheduler, _: scheduler.holds.export(
                hold, request, now, opening.first_page
            )

        await hold_pages(self._worker, "export", context, begin)

    async def ReadPages(self, request: pb.PageNumbers, context: Any) -> AsyncIterator[pb.PageBytes]:
        own, pages, rank = self._worker.identity, request.pages, request.rank
        if max(pages, default=0) >= own.pages_total or rank > len(own.other_ranks):
            await context.abort(grpc.StatusCode.OUT_OF_RANGE, "there is no such page")
        async for piece in self._worker.transports.read(pages, rank):
            yield piece


async def describe_load(worker: Worker, gateway: str) -> pb.Load:
    load = await worker.ask(_schedulers_part)
    for opener, count in worker.open_requests.items():
        if opener.gateway != gateway:
            (load.other_batch if opener.batch else load.other_interactive)[opener.tenant] += count
    load.draining = worker.draining
    if links := worker.links.up.values():
        load.handoff_s = fmean(link.handoff_s for link in links)
        load.token_copy_s = fmean(link.token_copy_s for link in links)
    return load


def _schedulers_part(scheduler: Scheduler) -> pb.Load:
    return pb.Load(
        interactive_backlog_s=scheduler.backlog_s(batch=False),
        batch_backlog_s=scheduler.backlog_s(batch=True),
        **asdict(scheduler.pace),
    )
