"""Runs a gateway, workers and perhaps a Redis, until it is told to stop."""

import asyncio
import secrets
import socket
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import structlog

from tasuki import addresses, host
from tasuki.child import until_stopped
from tasuki.errors import StartupError, first_cause
from tasuki.launcher.placement import Wishes, count_gpus, place_workers
from tasuki.launcher.preflight import prepare_model
from tasuki.launcher.private_redis import PrivateRedis
from tasuki.launcher.summary import print_summary
from tasuki.launcher.supervisor import Supervised
from tasuki.settings import (
    ClusterOptions,
    EngineOptions,
    GatewayOptions,
    GatewaySettings,
    HostShare,
    Placement,
    Registration,
    Role,
    Split,
    TransportChoice,
    WorkerSettings,
)

log = structlog.get_logger()

Workers = list[tuple[Role, Placement]]


@dataclass(frozen=True)
class Deployment:
    model: str
    host: str
    port: int
    grpc_port: int
    wishes: Wishes
    engine: EngineOptions
    gateway: GatewayOptions
    cluster: ClusterOptions


def launch(deployment: Deployment) -> None:
    wishes, options = deployment.wishes, deployment.engine
    if options.split is Split.ALWAYS and wishes.prefill == 0:
        raise StartupError("--split always needs a prefill worker, but --prefill is 0")
    with addresses.bind(deployment.host, deployment.port, "--port") as http:
        addresses.bind(deployment.host, deployment.grpc_port, "--grpc-port").close()
        workers = place_workers(wishes, 0 if wishes.device == "cpu" else count_gpus())
        folder = prepare_model(deployment.model, options, [where for _, where in workers])
        asyncio.run(Launcher(deployment, workers, folder, http).run())


class Launcher:
    def __init__(
        self, deployment: Deployment, workers: Workers, folder: Path, http: socket.socket
    ) -> None:
        self._deployment = deployment
        self._http, self._port = http, http.getsockname()[1]
        self._announced = False
        given = deployment.cluster
        self._redis = None if given.redis else PrivateRedis.if_installed()
        cluster = replace(
            given,
            redis=self._redis.url if self._redis else given.redis,
            secret=given.secret or secrets.token_hex(16),
        )
        self._gateway_settings = GatewaySettings(
            http_socket=http.fileno(),
            grpc_address=addresses.join(deployment.host, deployment.grpc_port),
            workers=len(workers),
            options=replace(deployment.gateway, served_model_names=()),  # the workers have them
            cluster=cluster,
        )
        self._gateway = Supervised(
            "gateway",
            "tasuki_gateway",
            lambda: self._gateway_settings,
            self._changed,
            files=(http.fileno(),),
        )
        self._workers = self._make_workers(workers, folder, cluster)

    async def run(self) -> None:
        children, patience = (
            (self._gateway, *self._workers),
            self._deployment.engine.watchdog_timeout,
        )
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(child.keep_running()) for child in children]
                tasks += [group.create_task(child.kill_if_frozen(patience)) for child in children]
                if self._redis:
                    tasks.append(group.create_task(self._redis.keep_running()))
                await until_stopped(self._drain)
                log.info("stopping")
                for task in tasks:
                    task.cancel()
        except* StartupError as errors:
            raise first_cause(errors) from None

    async def _drain(self) -> None:
        """The workers go last. Other gateways may have streams on them too."""
        self._http.close()  # or connections would queue on our copy of it
        for child in (self._gateway, *self._workers):
            child.retire()
        await self._gateway.drain()
        await asyncio.gather(*(worker.drain() for worker in self._workers))

    def _make_workers(
        self, places: Workers, folder: Path, cluster: ClusterOptions
    ) -> list[Supervised]:
        deployment, share = self._deployment, HostShare(len(places), host.available_memory())
        workers: list[Supervised] = []
        lenders: dict[str, Supervised] = {}
        for number, (role, placement) in enumerate(places):
            name = f"{role}-{[other for other, _ in places[:number]].count(role)}"
            settings = WorkerSettings(
                role=role,
                name=name,
                model_names=deployment.gateway.served_model_names or (deployment.model,),
                folder=str(folder),
                host=share,
                placement=placement,
                options=deployment.engine,
                cluster=cluster,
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
        for child in (self._gateway, *self._workers):
            child.send([Registration(each.id, each.address) for each in ready])
        if (gateway := self._gateway.started) and not self._announced:
            self._announced = True
            deployment, options = self._deployment, self._deployment.gateway
            _require_links(gateway.status, deployment.engine.transport)
            # If the system chose the gRPC port, a restarted gateway must come back on it.
            self._gateway_settings = replace(self._gateway_settings, grpc_address=gateway.address)
            where = addresses.join(deployment.host, self._port)
            url = f"{'https' if options.tls else 'http'}://{where}"
            print_summary(url, gateway.address, gateway.status, keyed=bool(options.api_keys))


def _with_loan(settings: WorkerSettings, lender: Supervised | None) -> WorkerSettings:
    loan = lender.started.loan if lender and lender.started else None
    return replace(settings, placement=replace(settings.placement, loan=loan))


def _require_links(status: dict[str, Any], transport: TransportChoice) -> None:
    """A transport that was asked for by name must work."""
    links = (link for worker in status["workers"] for link in worker["links"])
    down = next((link for link in links if not link["transport"]), None)
    if down and transport is not TransportChoice.AUTO:
        raise StartupError(f"the link to {down['peer']} is down: {down['reason']}")
