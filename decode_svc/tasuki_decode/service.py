"""The Decode service: one long call from each gateway, and one reply for each engine step."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Any

import grpc

from tasuki.scheduling.events import Failed, Token
from tasuki.scheduling.sequence import Source
from tasuki.settings import Split
from tasuki.wire.convert import FINISH_TO_WIRE, report_to_wire, request_from_wire
from tasuki.wire.mailbox import Mailbox
from tasuki.wire.v1 import worker_pb2 as pb
from tasuki.wire.v1.worker_pb2_grpc import DecodeServicer, add_DecodeServicer_to_server
from tasuki.worker.worker import News, Worker
from tasuki_decode.placement import prefers_remote

UPDATES_IN_A_MESSAGE = 8192  # about 1 MB at most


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
                    session.submit(submission)
                for id in commands.cancellations:
                    session.cancel(id)
        finally:
            sending.cancel()
            session.cancel_all()


class Session:
    """One gateway's requests."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._open: set[str] = set()
        # If the gateway stops reading, keepalive ends the call long before this grows large.
        self._updates: Mailbox[pb.Update] = Mailbox()

    def submit(self, submission: pb.Submission) -> None:
        request, now = request_from_wire(submission.request), time.monotonic()
        source = self._source(submission.prefill_worker, len(request.prompt))
        self._open.add(request.id)
        self._worker.start(
            request.id, lambda it: it.add(request.id, request, now, source), self._relay
        )

    def cancel(self, id: str) -> None:
        if id in self._open:
            self._open.remove(id)
            self._worker.cancel(id)

    def cancel_all(self) -> None:
        for id in list(self._open):
            self.cancel(id)

    async def send_steps(self, context: Any) -> None:
        while True:
            updates = await self._updates.take(UPDATES_IN_A_MESSAGE)
            await context.write(pb.DecodeStep(updates=updates))

    def _source(self, peer: str, prompt_tokens: int) -> Source | None:
        link = self._worker.links.up.get(peer)
        if link is None:
            return None
        forced = self._worker.options.split is Split.ALWAYS
        return Source(peer, prompt_tokens, lambda it: forced or prefers_remote(it, link.overhead_s))

    def _relay(self, news: News) -> None:
        match news:
            case Token(id, token, finish, report):
                wire_report = report_to_wire(report) if report else None
                self._updates.add(
                    pb.Update(id=id, token=token, finish=FINISH_TO_WIRE[finish], report=wire_report)
                )
                if finish:
                    self.cancel(id)
            case Failed(id, reason):
                self._updates.add(pb.Update(id=id, error=reason))
                self.cancel(id)
