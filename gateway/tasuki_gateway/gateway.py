"""What both fronts call: it admits an ask, starts its answer, and moves that when it must."""

import asyncio
import secrets
import time
from contextlib import ExitStack, suppress
from typing import Any

from tasuki.directory import Directory
from tasuki.request import Request
from tasuki.settings import ClusterOptions, GatewayOptions
from tasuki_gateway.admission import Ticket
from tasuki_gateway.answer import Answer, Arrival, Job
from tasuki_gateway.ask import ChatAsk, CompletionAsk
from tasuki_gateway.errors import BadField, Overloaded, Unavailable, UnknownModel
from tasuki_gateway.fleet import Fleet
from tasuki_gateway.keys import Keys
from tasuki_gateway.member import Member
from tasuki_gateway.routing import Route, Wanted
from tasuki_gateway.served_model import ServedModel
from tasuki_gateway.team import Team

MOST_OPEN_REQUESTS = 32_768  # for the gateway's own memory, however large the cluster
MOST_LOSSES = 2  # so that a request which kills workers cannot take them all
WORKER_WAIT_S = 30.0  # long enough for a worker to restart
BODY_BYTES_A_TOKEN = 32
SMALLEST_BODY_LIMIT = 4 << 20


def arrive(label: str | None, tenant: str) -> Arrival:
    return Arrival(secrets.token_hex(12), label, tenant, time.monotonic())


class Gateway:
    def __init__(self, cluster: ClusterOptions, options: GatewayOptions) -> None:
        self.keys = Keys(options.api_keys, cluster.secret)
        self.directory = Directory(cluster.redis, cluster.secret) if cluster.redis else None
        self.fleet = Fleet(cluster, options, self._move_answers)
        self.draining = self._stopped = False
        self._options = options
        self._open = 0
        self._answers: set[Answer] = set()
        self._moves: set[asyncio.Task[None]] = set()

    @property
    def healthy(self) -> bool:
        return not self.draining and any(team.decoders for team in self.fleet.teams.values())

    @property
    def largest_body(self) -> int:
        contexts = (team.model.context for team in self.fleet.teams.values())
        return max(SMALLEST_BODY_LIMIT, BODY_BYTES_A_TOKEN * max(contexts, default=0))

    def models(self) -> dict[str, ServedModel]:
        return {name: team.model for name, team in self._listed().items()}

    def find_model(self, name: str) -> tuple[str, Team]:
        listed = self._listed()
        # Even if the others have no worker now: an answer must never come from the wrong model.
        if not name and len(self.fleet.teams) > 1:
            raise BadField(
                "model", f"is required, since there are several: {', '.join(self.fleet.teams)}"
            )
        name = name or next(iter(listed))
        # One whose workers are all restarting is not listed, but a request may wait for it.
        known = (team for team in self.fleet.teams.values() if name in team.model.names)
        if team := listed.get(name) or next(known, None):
            return name, team
        raise UnknownModel("model", f"there is no such model here; use {', '.join(listed)}")

    async def start(self, arrival: Arrival, ask: ChatAsk | CompletionAsk) -> Answer:
        """Every refusal comes from here, before any of the answer. The caller must close it."""
        if self.draining:
            raise Unavailable("this gateway is shutting down")
        if self._open >= MOST_OPEN_REQUESTS:
            raise Overloaded(
                f"the queue is full, with {self._open} requests open: try again shortly"
            )
        name, team = self.find_model(ask.model)
        ticket, model = Ticket(arrival.tenant, ask.batch), team.model
        with ExitStack() as place:
            entitled = team.enter(ticket)  # first, so that a refusal costs no tokenizing
            self._open += 1
            place.callback(self._leave, team, ticket)
            request = await model.make_request(arrival.id, ask, arrival.tenant)
            chosen, wanted = await self._route(team, request)
            if not entitled:
                team.admission.check_wait(chosen.queue_s)
            writer = model.make_writer(ask, request)
            answer = Answer(Job(arrival, name, request, writer, model.vocabulary.token_bytes))
            self._answers.add(answer)
            place.callback(self._answers.discard, answer)
            team.send(answer, request, chosen, wanted)
            answer.on_end = place.pop_all().close
        return answer

    async def drain(self, seconds: float) -> None:
        self.draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._open:  # noqa: ASYNC110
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
            for name, model in (self.models() if self.fleet.teams else {}).items()
        ]
        return {
            "models": models,
            "redis": (self.directory.problem or "ok") if self.directory else None,
            "workers": await self.fleet.statuses(),
            "refused_workers": self.fleet.refused,
        }

    def _listed(self) -> dict[str, Team]:
        """By each of their names. The operator's names apply until a second model is seen."""
        every = list(self.fleet.teams.values())
        teams = [team for team in every if team.members] or every
        if not teams:
            raise Unavailable("no worker has loaded a model yet")
        if len(every) == 1 and self._options.served_model_names:
            return dict.fromkeys(self._options.served_model_names, teams[0])
        return {name: team for team in teams for name in team.model.names}

    def _leave(self, team: Team, ticket: Ticket) -> None:
        self._open -= 1
        team.admission.leave(ticket)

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

    def _move_answers(self, team: Team, lost: Member) -> None:
        for answer in list(lost.decode.answers.values()) if lost.decode else ():
            answer.losses += not lost.load.draining
            if answer.losses > MOST_LOSSES:
                answer.fail(
                    Unavailable(f"{answer.losses} workers stopped while writing this answer")
                )
            else:
                self._moves.add(move := asyncio.create_task(self._move(team, answer)))
                move.add_done_callback(self._moves.discard)
                answer.placed(lost.identity.id, move.cancel)

    async def _move(self, team: Team, answer: Answer) -> None:
        request = answer.remainder()
        try:
            chosen, wanted = await self._route(team, request)
        except Unavailable:
            answer.fail(Unavailable("the worker stopped, and no other could finish the answer"))
        else:
            answer.moved(chosen.decode.id)
            team.send(answer, request, chosen, wanted)
