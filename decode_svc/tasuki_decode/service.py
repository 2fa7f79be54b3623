"""The Decode service: one long call from each gateway, and one reply for each engine step."""

import asyncio
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial
from typing import Any

import grpc
from opentelemetry.trace import Span

from tasuki.monitoring.traces import as_parent, begin_span, end_span
from tasuki.request import Request
from tasuki.scheduling.events import Failed, Scored, Token
from tasuki.scheduling.scheduler import Scheduler
from tasuki.scheduling.sequence import Guide
from tasuki.scheduling.sources import Sourcing
from tasuki.settings import Split
from tasuki.wire.convert import FINISH_TO_WIRE, report_to_wire, request_from_wire, score_to_wire
from tasuki.wire.mailbox import Mailbox
from tasuki.wire.v1 import worker_pb2 as pb
from tasuki.wire.v1.worker_pb2_grpc import DecodeServicer, add_DecodeServicer_to_server
from tasuki.worker.prefixes import Owned
from tasuki.worker.worker import News, Opener, Worker
from tasuki_decode.placement import Options

UPDATES_IN_A_MESSAGE = 8192  # about 3 MB at most


def add_decode_service(worker: Worker, server: grpc.aio.Server) -> None:
    add_DecodeServicer_to_server(DecodeService(worker), server)


class DecodeService(DecodeServicer):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    async def Decode(  # type: ignore[override]
        self, request_iterator: AsyncIterator[pb.DecodeCommands], context: Any
    ) -> None:
        session = Session(self._worker)
        sending = asyncio.create_task(session.send_steps(context))
        try:
            async for commands in request_iterator:
                for submission in commands.submissions:
                    session.submit(submission, commands.gateway)
                for id in commands.cancellations:
                    session.cancel(id)
        finally:
            sending.cancel()
            session.cancel_all()
        # The commands end only with the connection, and grpc is about to cancel us. To return
        # would have it send a status, which is an error while a write is unfinished.
        await asyncio.Event().wait()


class Session:
    """One gateway's requests."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        # A stream can come back on a new call while its old one is still being cleared away.
        self._namespace = uuid.uuid4().hex
        self._open: dict[str, tuple[Opener, Span]] = {}
        # If the gateway stops reading, keepalive ends the call long before this grows large.
        self._updates: Mailbox[pb.Update] = Mailbox()

    def submit(self, submission: pb.Submission, gateway: str) -> None:
        worker, request, now = self._worker, request_from_wire(submission.request), time.monotonic()
        options = Options(
            own_id=worker.identity.id,
            prefill=worker.links.up.get(submission.prefill_worker),
            owned=Owned.reachable(worker, submission.prefix, len(request.prompt)),
            always_split=worker.options.split is Split.ALWAYS,
        )
        sourcing = options.choose if options.prefill or options.owned else None
        opener = Opener(gateway, request.tenant, request.batch)
        self._start(request, opener, now, sourcing, leader="")
        for each in submission.followers:
            sampling = replace(request.sampling, seed=each.seed)
            follower = replace(request, id=each.id, sampling=sampling, scores_prompt=False)
            self._start(follower, opener, now, sourcing, self._namespace + request.id)

    def cancel(self, id: str, problem: str | None = None) -> None:
        if id in self._open:
            opener, span = self._open.pop(id)
            self._worker.open_requests -= Counter([opener])
            self._worker.cancel(self._namespace + id)
            end_span(span, problem)

    def cancel_all(self) -> None:
        for id in list(self._open):
            self.cancel(id)

    async def send_steps(self, context: Any) -> None:
        while True:
            updates = await self._updates.take(UPDATES_IN_A_MESSAGE)
            await context.write(pb.DecodeStep(updates=updates))

    def _start(
        self, request: Request, opener: Opener, now: float, sourcing: Sourcing | None, leader: str
    ) -> None:
        worker, id = self._worker, self._namespace + request.id
        span = begin_span("decode", request.trace, worker=worker.identity.id)
        request = replace(request, trace=as_parent(span))
        self._open[request.id] = opener, span
        worker.open_requests[opener] += 1

        def begin(scheduler: Scheduler, guide: Guide | None) -> None:
            scheduler.add(id, request, now, sourcing, guide=guide, leader=leader)

        worker.start(id, request.grammar, request.tenant, begin, partial(self._relay, request.id))

    def _relay(self, id: str, news: News) -> None:
        match news:
            case Token(_, token, finish, report, score):
                update = pb.Update(
                    id=id,
                    token=token,
                    finish=FINISH_TO_WIRE[finish],
                    report=report_to_wire(report) if report else None,
                    score=score_to_wire(score),
                )
                self._updates.add(update)
                if finish:
                    self.cancel(id)
            case Scored(_, score):
                self._updates.add(pb.Update(id=id, prompt_score=score_to_wire(score)))
            case Failed(_, (reason, detail, invalid)):
                self._updates.add(pb.Update(id=id, error=reason, detail=detail, invalid=invalid))
                self.cancel(id, reason)
