"""One sequence of an answer, from a worker's updates to deltas, on whichever worker it is."""

import time
from array import array
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from tasuki.request import Finish, PromptReport, Request
from tasuki.wire.convert import FINISH_FROM_WIRE, report_from_wire, score_from_wire
from tasuki.wire.v1 import worker_pb2 as pb
from tasuki_gateway.arrival import Arrival
from tasuki_gateway.deltas import Delta, Logprob
from tasuki_gateway.errors import ApiError, BadRequest
from tasuki_gateway.metrics import ModelMetrics
from tasuki_gateway.served_model import Order


class Audience(Protocol):
    arrival: Arrival
    metrics: ModelMetrics

    @property
    def ended(self) -> bool: ...

    def add(self, deltas: list[Delta]) -> None: ...

    def fail(self, error: Exception) -> ApiError: ...


class Choice:
    """Text is written as tokens arrive, so a stop string ends the work however slow the client."""

    def __init__(self, order: Order, audience: Audience, leader: "Choice | None") -> None:
        """A `leader` has the same prompt, and computes it for both."""
        self.request, self.scribe, self.leader = order.request, order.scribe, leader
        self.audience = audience
        self.worker = ""
        self.stop_work: Callable[[], object] = lambda: None
        self.losses = 0  # workers that have died or frozen under it
        self.migrations = 0
        self.report = PromptReport()
        self.first_token_at = self._last_token_at = 0.0
        self._order = order
        self._resumed = 0
        self._tokens = array("i")
        self._prompt_logprobs: list[Logprob] = leader._prompt_logprobs if leader else []

    def placed(self, worker: str, stop_work: Callable[[], object]) -> None:
        self.worker, self.stop_work = worker, stop_work

    def remainder(self) -> Request:
        """What another worker needs to go on, with no gap and no repeat."""
        asked, written, self._prompt_logprobs = self.request, len(self._tokens), []
        return replace(
            asked,
            prompt=(*asked.prompt, *self._tokens),
            max_tokens=asked.max_tokens - written,
            resumed=written,
            scores_prompt=self._echoes_logprobs and not written,
        )

    def moved(self, worker: str, drained: bool) -> None:
        self.migrations, self._resumed = self.migrations + 1, len(self._tokens)
        self.audience.metrics.moved(drained)
        self.audience.arrival.log(
            "moved", source=self.worker, target=worker, after_tokens=self._resumed
        )

    def receive(self, update: pb.Update) -> None:
        news = update.WhichOneof("news")
        if news == "token":
            self._write(update)
        elif news == "error":
            kind, why = BadRequest if update.invalid else ApiError, update.error
            self.audience.fail(kind(f"the worker could not go on: {why}", quoting=update.detail))
        elif score := score_from_wire(update.prompt_score):
            self._prompt_logprobs.append(self.scribe.logprob(score))

    @property
    def _echoes_logprobs(self) -> bool:
        return self._order.echo is not None and self.request.logprobs is not None

    def _write(self, update: pb.Update) -> None:
        scribe, before, now = self.scribe, self._last_token_at, time.monotonic()
        self._last_token_at = now
        if update.HasField("report") and not self._resumed:  # or it is not of the client's prompt
            self.report = report_from_wire(update.report)
        if self._tokens:
            self.audience.metrics.next_token(now, now - before)
        else:
            self.first_token_at = now
            self.audience.metrics.first_token(now, now - self.audience.arrival.time)
            if self._order.echo is not None:
                self.audience.add([scribe.echo(self._order.echo, self._echoed_logprobs())])
        self._tokens.append(update.token)
        if self._order.echo_only:
            deltas = [scribe.end(Finish.LENGTH)]
        else:
            score = None if self.request.logprobs is None else score_from_wire(update.score)
            deltas = scribe.write(update.token, FINISH_FROM_WIRE[update.finish], score)
        if scribe.ending:
            self.stop_work()
        self.audience.add(deltas)

    def _echoed_logprobs(self) -> list[Logprob]:
        if not self._echoes_logprobs:
            return []
        first = self.request.prompt[0]
        return [Logprob(first, self.scribe.spellings.pieces[first], None), *self._prompt_logprobs]
