"""One request's answer: the deltas of all its choices, in the pieces that a front sends."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import asdict
from typing import Any, TypeVar

from tasuki.request import Finish
from tasuki.wire.mailbox import Mailbox
from tasuki_gateway.arrival import Arrival
from tasuki_gateway.choice import Choice
from tasuki_gateway.deltas import Delta, Piece, Summary, Timings, Usage
from tasuki_gateway.errors import ApiError, ClientGone
from tasuki_gateway.metrics import ModelMetrics
from tasuki_gateway.served_model import Order

# The socket's buffers fill first, so a client that is this far behind has stopped reading.
MOST_UNSENT, MORE_FOR_EACH_CHOICE = 4096, 256
LARGEST_INLINE = 1000  # deltas and logprobs: about a millisecond's work

Reply = TypeVar("Reply")


class Answer:
    def __init__(
        self, arrival: Arrival, model: str, orders: list[list[Order]], metrics: ModelMetrics
    ) -> None:
        self.arrival, self.model, self.metrics = arrival, model, metrics
        self._prepared = time.monotonic()
        self.on_end: Callable[[], None] = lambda: None
        self.groups: list[list[Choice]] = []  # those of each prompt
        for first, *others in orders:
            leader = Choice(first, self, None)
            self.groups.append([leader, *(Choice(order, self, leader) for order in others)])
        self._choices = [choice for group in self.groups for choice in group]
        self._unfinished = len(self._choices)
        self._most_unsent = MOST_UNSENT + MORE_FOR_EACH_CHOICE * (len(self._choices) - 1)
        self._unsent: Mailbox[Delta] = Mailbox()
        self._outcome: Summary | ApiError | None = None

    @property
    def ended(self) -> bool:
        return self._outcome is not None

    @property
    def usage(self) -> Usage:
        """So far. Each prompt counts once."""
        leaders, scribes = [group[0] for group in self.groups], [x.scribe for x in self._choices]
        return Usage(
            prompt_tokens=sum(len(leader.request.prompt) for leader in leaders),
            completion_tokens=sum(scribe.written for scribe in scribes),
            cached_tokens=sum(leader.report.cached_tokens for leader in leaders),
            reasoning_tokens=sum(scribe.reasoning_tokens for scribe in scribes),
        )

    async def pieces(self) -> AsyncIterator[Piece]:
        """Ends with a piece that has a summary, or raises: never a made-up ending."""
        while True:
            deltas = await self._unsent.take(self._most_unsent)
            outcome = None if self._unsent else self._outcome
            if isinstance(outcome, ApiError):
                if deltas:
                    yield Piece(deltas, None)
                raise outcome
            yield Piece(deltas, outcome)
            if outcome:
                return

    async def whole(self) -> Piece:
        pieces = [piece async for piece in self.pieces()]
        return Piece([delta for piece in pieces for delta in piece.deltas], pieces[-1].summary)

    def add(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            self._unsent.add(delta)
            self._unfinished -= delta.ending is not None
        if not self._unfinished and (last := deltas[-1].ending):
            self._succeed(last.finish)
        elif len(self._unsent) >= self._most_unsent:
            self.fail(ClientGone("the client stopped reading"))

    def fail(self, error: Exception) -> ApiError:
        """Unless it has ended. Returns what the client is to be told of the error."""
        told = self.arrival.explain(error)
        if not self._outcome:
            written = self.usage.completion_tokens
            self.metrics.failed(told, written)
            self._end(told, error=told, finish=told.code or "error", completion_tokens=written)
        elif told is not error:  # it was all written, but could not be made into a reply
            self.metrics.count_error(told)
        return told

    def close(self) -> None:
        """The front has finished with it. If it had not ended, the work is cancelled."""
        self.fail(ClientGone())

    def _succeed(self, finish: Finish) -> None:
        if not self._outcome:
            summary = Summary(self.usage, self._timings())
            decode_s = time.monotonic() - self._choices[0].first_token_at
            self.metrics.answered(summary, finish, self._prepared - self.arrival.time, decode_s)
            facts = asdict(summary.usage) | asdict(summary.timings)
            self._end(summary, finish=finish.value, **facts, decode_ms=round(decode_s * 1000, 2))

    def _end(self, outcome: Summary | ApiError, **facts: Any) -> None:
        self._outcome = outcome
        self._unsent.wake()
        for choice in self._choices:
            choice.stop_work()
        self.on_end()
        self.arrival.end("answered", **facts)

    def _timings(self) -> Timings:
        first = self._choices[0]
        report, ttft_ms = first.report, (first.first_token_at - self.arrival.time) * 1000
        times = report.queue_ms, report.prefill_ms, report.transfer_ms, ttft_ms
        queue, prefill, transfer, ttft = (round(each, 2) for each in times)
        workers = report.prefill_worker, first.worker, report.transport
        return Timings(queue, prefill, transfer, ttft, *workers, first.migrations)


async def reply(make: Callable[[Piece], Reply], piece: Piece) -> Reply:
    """A large one is made on a thread, so that other streams go on meanwhile."""
    size = len(piece.deltas)
    for delta in piece.deltas:
        if delta.logprobs:
            size += len(delta.logprobs) * (1 + len(delta.logprobs[-1].rivals))
    return await asyncio.to_thread(make, piece) if size > LARGEST_INLINE else make(piece)
