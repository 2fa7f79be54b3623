"""The workers that the gateway can reach now, by model, and the names of those models."""

import asyncio
import gc
import secrets
from collections.abc import Callable
from typing import Any

import structlog

from tasuki.errors import StartupError
from tasuki.settings import ClusterOptions, GatewayOptions, Registration
from tasuki.wire.channels import CALL_FAILURES, Attachment, attach, describe_failure
from tasuki.wire.roster import Roster
from tasuki.wire.v1 import worker_pb2 as pb
from tasuki_gateway.errors import BadField, Unavailable, UnknownModel
from tasuki_gateway.member import Member
from tasuki_gateway.metrics import Metrics, ModelMetrics
from tasuki_gateway.served_model import ServedModel
from tasuki_gateway.team import Team

log = structlog.get_logger()


class Fleet:
    def __init__(
        self,
        cluster: ClusterOptions,
        options: GatewayOptions,
        metrics: Metrics,
        on_loss: Callable[[Team, Member], None],
    ) -> None:
        self.teams: dict[str, Team] = {}
        self.refused: dict[str, str] = {}  # why each listed worker is not in use
        self.roster = Roster(self._follow, self._forget)
        self.unusable: set[str] = set()  # of those, the ones that we can reach
        self._id = secrets.token_hex(8)
        self._cluster = cluster
        self._options = options
        self._metrics = metrics
        self._on_loss = on_loss
        self._changed = asyncio.Event()
        self._one_at_a_time = asyncio.Lock()

    def models(self) -> dict[str, ServedModel]:
        return {name: team.model for name, team in self._listed().items()}

    def find_model(self, name: str) -> tuple[str, Team]:
        listed = self._listed()
        # Even if the others have no worker now: an answer must never come from the wrong model.
        if not name and len(self.teams) > 1:
            raise BadField(
                "model", f"is required, since there are several: {', '.join(self.teams)}"
            )
        name = name or next(iter(listed))
        # One whose workers are all restarting is not listed, but a request may wait for it.
        known = (team for team in self.teams.values() if name in team.model.names)
        if team := listed.get(name) or next(known, None):
            return name, team
        raise UnknownModel("model", f"there is no such model here; use {', '.join(listed)}")

    async def changed(self) -> None:
        await self._changed.wait()

    async def statuses(self) -> tuple[list[dict[str, Any]], list[str]]:
        """Of the workers that answer, and the ids of those that do not."""
        members = {id: each for team in self.teams.values() for id, each in team.members.items()}
        asked = [members[id].status() for id in sorted(members)]
        answers = await asyncio.gather(*asked, return_exceptions=True)
        given = [each for each in answers if isinstance(each, dict)]
        return given, sorted(members.keys() - {each["id"] for each in given})

    def _listed(self) -> dict[str, Team]:
        """By each of their names. The operator's names apply until a second model is seen."""
        every = list(self.teams.values())
        teams = [team for team in every if team.members] or every
        if not teams:
            raise Unavailable("no worker has loaded a model yet")
        if len(every) == 1 and self._options.served_model_names:
            return dict.fromkeys(self._options.served_model_names, teams[0])
        return {name: team for team in teams for name in team.model.names}

    async def _follow(self, listed: Registration) -> None:
        try:
            async with attach(listed, self._cluster) as worker:
                member = Member(worker, self._id)
                await member.next_load()
                async with self._one_at_a_time:
                    team = await self._team_for(worker)
                    team.add(member)
                self._forget(listed)
                await self._serve(team, member)
        except* (*CALL_FAILURES, StartupError) as errors:
            why = describe_failure(errors)
            if listed.id not in self.refused:
                log.warning("worker not in use", worker=listed.id, address=listed.address, why=why)
            self.refused[listed.id] = why
            if errors.subgroup(StartupError):
                self.unusable.add(listed.id)

    def _forget(self, worker: Registration) -> None:
        self.refused.pop(worker.id, None)
        self.unusable.discard(worker.id)

    async def _team_for(self, worker: Attachment) -> Team:
        """A model's name passes to other weights only once no worker has the old ones."""
        identity, connection = worker.identity, worker.connection
        name = identity.model_names[0]
        others = (team for key, team in self.teams.items() if key != name and team.members)
        if taken := {each for team in others for each in team.model.names} & {
            *identity.model_names
        }:
            raise StartupError(f"{min(taken)} is already a name of another model")
        if team := self.teams.get(name):
            if not (mismatch := team.mismatch(identity)):
                return team
            if team.members:
                raise StartupError(mismatch)
        description = await connection.worker.Describe(pb.Nothing(), metadata=connection.metadata)
        model = await asyncio.to_thread(ServedModel, description, identity, self._options)
        log.info("model", name=name, max_model_len=model.context, **model.sampling_defaults)
        gc.freeze()  # or a full collection would walk the vocabulary in the middle of a stream
        if team:
            team.replaced = True
        metrics = ModelMetrics(self._metrics, name)
        team = self.teams[name] = Team(model, identity, self._options, metrics)
        return team

    async def _serve(self, team: Team, member: Member) -> None:
        """For as long as the worker lives."""
        log.info("worker joined", worker=member.identity.id)
        self.announce()
        try:
            async with asyncio.TaskGroup() as tasks:
                if member.decode:
                    tasks.create_task(member.decode.run())
                while True:
                    await member.next_load()
                    team.note_load()
                    if member.load.draining:
                        team.review()
                        self.announce()
        finally:
            team.remove(member)
            self._on_loss(team, member)
            self.announce()

    def announce(self) -> None:
        self._changed.set()
        self._changed.clear()
