"""One request's answer, from a worker's updates to the pieces that a front sends."""

import time
from array import array
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import structlog

from tasuki.request import Finish, PromptReport, Request
from tasuki.wire.convert import FINISH_FROM_WIRE, report_from_wire
from tasuki.wire.mailbox import Mailbox
from tasuki.wire.v1 import worker_pb2 as pb
from tasuki_gateway.errors import ApiError, ClientGone
from tasuki_gateway.text.writer import TextWriter

log = structlog.get_logger()

# The socket's buffers fill first, so a client that is this far behind has stopped reading.
MOST_UNSENT_TOKENS = 4096
LONGEST_LABEL = 128


@dataclass(frozen=True)
class Arrival:
    id: str
    label: str | None  # the client's own id for the request, which only ever appears in logs
    tenant: str
    time: float

    def log(self, event: str, **facts: Any) -> None:
        label = {"label": self.label[:LONGEST_LABEL]} if self.label else {}
        tenant = {"tenant": self.tenant} if self.tenant else {}
        log.info(event, request=self.id, **label, **tenant, **facts)


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(frozen=True)
class Timings:
    queue_ms: float
    prefill_ms: float
    transfer_ms: float
    ttft_ms: float
    prefill_worker: str | None
    decode_worker: str
    transport: str | None
    migrations: int


@dataclass(frozen=True)
class Ending:
    finish: Finish
    usage: Usage
    timings: Timings


@dataclass(frozen=True, slots=True)
class Piece:
    text: str
    ending: Ending | None


@dataclass(frozen=True)
class Job:
    """A request that is valid, with what it takes to write its answer."""

    arrival: Arrival
    model: str
    request: Request
    writer: TextWriter
    token_bytes: Sequence[bytes]


class Answer:
    """Text is written as tokens arrive, so a stop string ends the work however slow the client."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.on_end: Callable[[], None] = lambda: None
        self.losses = 0  # workers that have died or frozen under it
        self._worker = ""
        self._stop_work: Callable[[], object] = lambda: None
        self._migrations = self._resumed = 0
        self._unsent: Mailbox[str] = Mailbox()
        self._outcome: Ending | ApiError | None = None
        self._report = PromptReport()
        self._tokens = array("i")
        self._ttft_ms = 0.0

    async def pieces(self) -> AsyncIterator[Piece]:
        """Ends with a piece that has an ending, or raises: never a made-up ending."""
        while True:
            text = "".join(await self._unsent.take(MOST_UNSENT_TOKENS))
            outcome = None if self._unsent else self._outcome
            if isinstance(outcome, ApiError):
                if text:
                    yield Piece(text, None)
                raise outcome
            yield Piece(text, outcome)
            if outcome:
                return

    async def whole(self) -> tuple[str, Ending]:
        pieces = [piece async for piece in self.pieces()]
        assert pieces[-1].ending
        return "".join(piece.text for piece in pieces), pieces[-1].ending

    def placed(self, worker: str, stop_work: Callable[[], object]) -> None:
        self._worker, self._stop_work = worker, stop_work

    def remainder(self) -> Request:
        """What another worker needs to go on, with no gap and no repeat."""
        asked, written = self.job.request, len(self._tokens)
        prompt = (*asked.prompt, *self._tokens)
        return replace(asked, prompt=prompt, max_tokens=asked.max_tokens - written, resumed=written)

    def moved(self, worker: str) -> None:
        self._migrations, self._resumed = self._migrations + 1, len(self._tokens)
        self.job.arrival.log(
            "moved", source=self._worker, target=worker, after_tokens=self._resumed
        )

    def receive(self, update: pb.Update) -> None:
        if update.error:
            self.fail(ApiError(f"the worker could not go on: {update.error}"))
            return
        if not self._tokens:
            self._ttft_ms = (time.monotonic() - self.job.arrival.time) * 1000
        self._tokens.append(update.token)
        if update.HasField("report") and not self._resumed:  # or it is not of the client's prompt
            self._report = report_from_wire(update.report)
        finish, writer = FINISH_FROM_WIRE[update.finish], self.job.writer
        content = b"" if finish is Finish.STOP else self.job.token_bytes[update.token]
        if text := writer.write(content, last=finish is not None):
            self._unsent.add(text)
        if finish := Finish.STOP if writer.stopped else finish:
            ending = self._ending(finish)
            self._end(ending, finish=finish, **asdict(ending.usage), **asdict(ending.timings))
        elif len(self._unsent) >= MOST_UNSENT_TOKENS:
            self.fail(ClientGone("the client stopped reading"))

    def fail(self, error: ApiError) -> None:
        self._end(
            error, finish=error.code or "error", why=str(error), completion_tokens=len(self._tokens)
        )

    def close(self) -> None:
        """The front has finished with it. If it had not ended, the work is cancelled."""
        if not self._outcome:
            self.fail(ClientGone("the client left"))

    def _end(self, outcome: Ending | ApiError, **facts: Any) -> None:
        if self._outcome:
            return
        self._outcome = outcome
        self._unsent.add("")
        self._stop_work()
        self.on_end()
        self.job.arrival.log("answered", **facts)

    def _ending(self, finish: Finish) -> Ending:
        report = self._report
        usage = Usage(len(self.job.request.prompt), len(self._tokens), report.cached_tokens)
        times = report.queue_ms, report.prefill_ms, report.transfer_ms, self._ttft_ms
        queue, prefill, transfer, ttft = (round(each, 2) for each in times)
        workers = report.prefill_worker, self._worker, report.transport
        return Ending(
            finish, usage, Timings(queue, prefill, transfer, ttft, *workers, self._migrations)
        )
