"""Runs gateways, workers and perhaps a Redis, until it is told to stop."""

import asyncio
import secrets
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tasuki import addresses, host
from tasuki.errors import StartupError
from tasuki.launcher.gateways import Front, Ports
from tasuki.launcher.placement import Places, Wishes, choose_workers
from tasuki.launcher.preflight import prepare_model
from tasuki.launcher.private_redis import PrivateRedis
from tasuki.launcher.summary import print_summary
from tasuki.launcher.supervisor import Supervised, supervise
from tasuki.settings import (
    ClusterOptions,
    EngineOptions,
    HostShare,
    Registration,
    TransportChoice,
    WorkerSettings,
)


@dataclass(frozen=True)
class Deployment:
    model: str
    front: Front
    wishes: Wishes
    engine: EngineOptions
    cluster: ClusterOptions


def launch(deployment: Deployment) -> None:
    workers = choose_workers(deployment.wishes, deployment.engine)
    ports = Ports.open(deployment.front, deployment.cluster)
    folder, engine = prepare_model(deployment.model, deployment.engine, workers)
    asyncio.run(Launcher(replace(deployment, engine=engine), workers, folder, ports).run())


class Launcher:
    def __init__(self, deployment: Deployment, workers: Places, folder: Path, ports: Ports) -> None:
        self._deployment = deployment
        self._ports = ports
        self._address = addresses.join(deployment.front.host, ports.http.getsockname()[1])
        self._announced = False
        given = deployment.cluster
        self._redis = None if given.redis else PrivateRedis.if_installed()
        cluster = replace(
            given,
            redis=self._redis.url if self._redis else given.redis,
            secret=given.secret or secrets.token_hex(16),
        )
        nameless = replace(deployment.front.options, served_model_names=())  # the workers have them
        settings = replace(ports.settings(cluster, len(workers)), options=nameless)
        self._gateways = ports.gateways(settings, self._changed)
        self._workers = self._make_workers(workers, folder, cluster)

    async def run(self) -> None:
        patience = self._deployment.engine.watchdog_timeout
        await supervise(self._ports.http, self._gateways, self._workers, self._redis, patience)

    def _make_workers(
        self, places: Places, folder: Path, cluster: ClusterOptions
    ) -> list[Supervised]:
        deployment = self._deployment
        share = HostShare(len(places) * deployment.engine.tensor_parallel, host.available_memory())
        workers: list[Supervised] = []
        lenders: dict[str, Supervised] = {}
        for number, (role, placement) in enumerate(places):
            name = f"{role}-{[other for other, _ in places[:number]].count(role)}"
            settings = WorkerSettings(
                role=role,
                name=name,
                model_names=deployment.front.options.served_model_names or (deployment.model,),
                folder=str(folder),
                host=share,
                placement=placement,
                options=deployment.engine,
                cluster=replace(cluster, metrics_port=None),  # the gateways report for it
            )
            lender = lenders.get(placement.device)
            current = partial(_with_loan, settings, lender)
            workers.append(Supervised(name, f"tasuki_{role}", current, self._changed, needs=lender))
            if placement.followers:
                lenders[placement.device] = workers[-1]
        return workers

    def _changed(self) -> None:
        """Each process hears of the others from us too, so that none of them needs Redis."""
        ready = [worker.started for worker in self._workers if worker.started]
        for child in self._gateways + self._workers:
            child.send([Registration(each.id, each.address) for each in ready])
        gateways = [gateway.started for gateway in self._gateways if gateway.started]
        if len(gateways) == len(self._gateways) and not self._announced:
            self._announced = True
            options, status = self._deployment.front.options, gateways[0].status
            _require_links(status, self._deployment.engine.transport)
            url = f"{'https' if options.tls else 'http'}://{self._address}"
            print_summary(url, self._ports.grpc_address, status, keyed=bool(options.api_keys))


def _with_loan(settings: WorkerSettings, lender: Supervised | None) -> WorkerSettings:
    """Each rank borrows from the lender's same rank."""
    if not (lender and lender.started):
        return settings
    lent = zip(settings.placement.ranks, lender.started.loans, strict=True)
    first, *others = (replace(placement, loan=loan) for placement, loan in lent)
    return replace(settings, placement=replace(first, other_ranks=tuple(others)))


def _require_links(status: dict[str, Any], transport: TransportChoice) -> None:
    """A transport that was asked for by name must work."""
    links = (link for worker in status["workers"] for link in worker["links"])
    down = next((link for link in links if not link["transport"]), None)
    if down and transport is not TransportChoice.AUTO:
        raise StartupError(f"the link to {down['peer']} is down: {down['reason']}")
