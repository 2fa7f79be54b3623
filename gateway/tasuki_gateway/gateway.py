"""What both fronts call: it checks an ask, chooses workers, and starts the answer."""

import asyncio
import secrets
import time
from collections import Counter
from typing import Any

from tasuki.settings import Role
from tasuki_gateway.answer import Answer, Arrival, Job
from tasuki_gateway.ask import ChatAsk, CompletionAsk
from tasuki_gateway.decode_call import DecodeCall
from tasuki_gateway.errors import Overloaded, Unavailable
from tasuki_gateway.fleet import Fleet
from tasuki_gateway.served_model import ServedModel

MOST_OPEN_REQUESTS = 8192  # this bounds every queue behind the gateway
WORKER_WAIT_S = 30.0  # long enough for a worker to restart
BODY_BYTES_A_TOKEN = 32
SMALLEST_BODY_LIMIT = 4 << 20


def arrive(label: str | None) -> Arrival:
    return Arrival(secrets.token_hex(12), label, time.monotonic())


class Gateway:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._starting = 0

    @property
    def healthy(self) -> bool:
        return bool(self._decoders())

    @property
    def model(self) -> ServedModel:
        if self._fleet.model is None:
            raise Unavailable("the model is still loading")
        return self._fleet.model

    @property
    def largest_body(self) -> int:
        return max(SMALLEST_BODY_LIMIT, BODY_BYTES_A_TOKEN * self.model.context)

    async def start(self, arrival: Arrival, ask: ChatAsk | CompletionAsk) -> Answer:
        """Every refusal comes from here, before any of the answer. The caller must close it."""
        model = self.model
        name = model.check_name(ask.model)
        if (
            self._starting + sum(len(call.answers) for call in self._decoders())
            >= MOST_OPEN_REQUESTS
        ):
            raise Overloaded(f"{MOST_OPEN_REQUESTS} requests are open already: try again shortly")
        self._starting += 1
        try:
            request = await model.make_request(arrival.id, ask)
            decode = await self._choose_decode()
        finally:
            self._starting -= 1
        writer = model.make_writer(ask, request)
        job = Job(arrival, name, request, writer, model.vocabulary.token_bytes)
        return decode.submit(job, self._choose_prefill())

    async def status(self) -> dict[str, Any]:
        model, described = self._fleet.model, None
        if model:
            described = {
                "id": model.names[0],
                "max_model_len": model.context,
                "chat": model.template is not None,
                "sampling_defaults": model.sampling_defaults,
            }
        return {"model": described, "workers": await self._fleet.statuses()}

    def _decoders(self) -> list[DecodeCall]:
        return [member.decode for member in self._fleet.serving() if member.decode]

    async def _choose_decode(self) -> DecodeCall:
        """The one with the fewest of our requests."""
        try:
            async with asyncio.timeout(WORKER_WAIT_S):
                while not (decoders := self._decoders()):
                    await self._fleet.changed()
        except TimeoutError:
            raise Unavailable("no decode worker is running") from None
        return min(decoders, key=lambda call: len(call.answers))

    def _choose_prefill(self) -> str | None:
        """The one that may have the fewest of our prompt tokens still to compute."""
        pending = sum((call.prompt_tokens for call in self._decoders()), Counter[str | None]())
        workers = [member.worker.identity.id for member in self._fleet.serving(Role.PREFILL)]
        return min(workers, key=pending.__getitem__, default=None)
