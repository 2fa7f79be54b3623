"""What both fronts call: it admits an ask, starts its answer, and moves that when it must."""

import asyncio
from collections.abc import Coroutine, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from tasuki.directory import Directory
from tasuki.request import Request
from tasuki.settings import ClusterOptions, GatewayOptions
from tasuki_gateway.admission import Ticket
from tasuki_gateway.answer import Answer
from tasuki_gateway.arrival import Arrival
from tasuki_gateway.ask import Ask
from tasuki_gateway.choice import Choice
from tasuki_gateway.errors import ApiError, Overloaded, Unavailable
from tasuki_gateway.fleet import Fleet
from tasuki_gateway.keys import Keys
from tasuki_gateway.member import Member
from tasuki_gateway.metrics import Metrics
from tasuki_gateway.reading import Reading
from tasuki_gateway.routing import Route, Wanted
from tasuki_gateway.served_model import ServedModel
from tasuki_gateway.team import Team

MOST_OPEN_REQUESTS = 32_768  # for the gateway's own memory, however large the cluster
MOST_LOSSES = 2  # so that a request which kills workers cannot take them all
WORKER_WAIT_S = 30.0  # long enough for a worker to restart
BODY_BYTES_A_TOKEN = 32
SMALLEST_BODY_LIMIT = 4 << 20


class Gateway:
    def __init__(self, cluster: ClusterOptions, options: GatewayOptions) -> None:
        self.keys = Keys(options.api_keys, cluster.secret)
        self.directory = Directory(cluster.redis, cluster.secret) if cluster.redis else None
        self.metrics, self.reading = Metrics(), Reading()
        self.fleet = Fleet(cluster, options, self.metrics, self._move_choices)
        self.draining = self._stopped = False
        self.open = 0
        self._answers: set[Answer] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def healthy(self) -> bool:
        return not self.draining and any(team.decoders for team in self.fleet.teams.values())

    @property
    def largest_body(self) -> int:
        contexts = (team.model.context for team in self.fleet.teams.values())
        return max(SMALLEST_BODY_LIMIT, BODY_BYTES_A_TOKEN * max(contexts, default=0))

    async def start(self, arrival: Arrival, ask: Ask) -> Answer:
        """Every refusal comes from here, before any of the answer. The caller must close it."""
        name, team = self._find_open(ask.options.model)
        with ExitStack() as place:
            # First, so that a refusal costs no tokenizing.
            entitled = self._enter(
                place, team, Ticket(arrival.tenant, ask.options.batch), ask.choices
            )
            orders = await team.model.make_orders(arrival.id, ask, arrival.tenant)
            answer = Answer(arrival, name, orders, team.metrics)
            first, *others = answer.groups
            chosen, wanted = await self._route(team, first[0].request)
            if not entitled:
                team.admission.check_wait(chosen.queue_s)
            self._answers.add(answer)
            place.callback(self._answers.discard, answer)
            team.send(first, first[0].request, chosen, wanted)
            answer.on_end = place.pop_all().close
        if others:
            sending = self._in_background(self._send_others(team, others))
            others[-1][0].placed("", sending.cancel)
        return answer

    def refuse(self, arrival: Arrival, error: Exception) -> ApiError:
        """Ends a request that has no answer. Returns what the client is to be told."""
        told = arrival.explain(error)
        self.metrics.refused(told)
        arrival.end("refused", told)
        return told

    @contextmanager
    def using(self, name: str, tenant: str) -> Iterator[ServedModel]:
        """For work that needs no worker, but is admitted like any other."""
        _, team = self._find_open(name)
        with ExitStack() as place:
            self._enter(place, team, Ticket(tenant, batch=False), 1)
            yield team.model

    async def drain(self, seconds: float) -> None:
        self.draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.open:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)

    def end_answers(self) -> None:
        self.draining = self._stopped = True
        self.fleet.announce()
        for answer in list(self._answers):
            answer.fail(Unavailable("the server stopped before the answer was complete"))

    async def status(self) -> dict[str, Any]:
        models = [
            {
                "id": name,
                "max_model_len": model.context,
                "chat": model.template is not None,
                "sampling_defaults": model.sampling_defaults,
            }
            for name, model in (self.fleet.models() if self.fleet.teams else {}).items()
        ]
        workers, silent = await self.fleet.statuses()
        return {
            "models": models,
            "redis": (self.directory.problem or "ok") if self.directory else None,
            "latency": self.metrics.latency(),
            "workers": workers,
            "silent_workers": silent,
            "refused_workers": self.fleet.refused,
        }

    def _find_open(self, name: str) -> tuple[str, Team]:
        if self.draining:
            raise Unavailable("this gateway is shutting down")
        if self.open >= MOST_OPEN_REQUESTS:
            raise Overloaded(
                f"the queue is full, with {self.open} requests open: try again shortly"
            )
        return self.fleet.find_model(name)

    def _enter(self, place: ExitStack, team: Team, ticket: Ticket, count: int) -> bool:
        def leave() -> None:
            self.open -= count
            team.admission.leave(ticket, count)

        entitled = team.enter(ticket, count)
        self.open += count
        place.callback(leave)
        return entitled

    async def _route(self, team: Team, request: Request) -> tuple[Route, Wanted]:
        cached = await team.find_pages(request, self.directory)
        try:
            async with asyncio.timeout(WORKER_WAIT_S):
                while not (routed := team.choose(request, cached)):
                    if self._stopped or team.replaced:
                        raise Unavailable("the server stopped, or its model changed: try again")
                    await self.fleet.changed()
        except TimeoutError:
            raise Unavailable("no decode worker is running") from None
        return routed

    def _move_choices(self, team: Team, lost: Member) -> None:
        for choice in list(lost.decode.choices.values()) if lost.decode else ():
            choice.losses += not lost.load.draining
            if choice.audience.ended:  # another of its choices has just been lost too often
                continue
            if choice.losses > MOST_LOSSES:
                why = f"{choice.losses} workers stopped while writing this answer"
                choice.audience.fail(Unavailable(why))
            else:
                moving = self._in_background(self._move(team, choice, lost.load.draining))
                choice.placed(lost.identity.id, moving.cancel)

    def _in_background(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _send_others(self, team: Team, groups: list[list[Choice]]) -> None:
        """One prompt at a time, so that other streams go on meanwhile."""
        try:
            for group in groups:
                team.send(group, group[0].request, *await self._route(team, group[0].request))
                await asyncio.sleep(0)
        except Exception as error:
            groups[0][0].audience.fail(error)

    async def _move(self, team: Team, choice: Choice, drained: bool) -> None:
        try:
            request = choice.remainder()
            chosen, wanted = await self._route(team, request)
            choice.moved(chosen.decode.id, drained)
            team.send([choice], request, chosen, wanted)
        except Unavailable:
            why = "the worker stopped, and no other could finish the answer"
            choice.audience.fail(Unavailable(why))
        except Exception as error:
            choice.audience.fail(error)
