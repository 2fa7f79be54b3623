"""Checks all that can be checked quickly, then runs the processes until it is told to stop."""

import asyncio
import os
import secrets
import signal
import socket
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import structlog

from tasuki import host
from tasuki.errors import StartupError, first_cause
from tasuki.launcher.placement import Wishes, count_gpus, place_workers
from tasuki.launcher.summary import print_summary
from tasuki.launcher.supervisor import Supervised
from tasuki.model.files import fetch_model
from tasuki.model.memory import host_allowance
from tasuki.model.spec import read_spec
from tasuki.model.text_files import read_text_files
from tasuki.settings import (
    EngineOptions,
    GatewayOptions,
    GatewaySettings,
    Placement,
    Role,
    Seat,
    Split,
    TransportChoice,
    WorkerSettings,
)

log = structlog.get_logger()

BACKLOG = 4096


@dataclass(frozen=True)
class Deployment:
    model: str
    host: str
    port: int
    grpc_port: int
    wishes: Wishes
    engine: EngineOptions
    gateway: GatewayOptions


Workers = list[tuple[Role, Placement]]


def serve(deployment: Deployment) -> None:
    wishes, options = deployment.wishes, deployment.engine
    if options.split is Split.ALWAYS and wishes.prefill == 0:
        raise StartupError("--split always needs a prefill worker, but --prefill is 0")
    with _listen(deployment.host, deployment.port, "--port") as http:
        _listen(deployment.host, deployment.grpc_port, "--grpc-port").close()
        workers = place_workers(wishes, 0 if wishes.device == "cpu" else count_gpus())
        log.info("loading", model=deployment.model)
        check = partial(_check_model, options, workers)
        folder = fetch_model(deployment.model, check, weights=not options.random_weights)
        asyncio.run(Launcher(deployment, workers, folder, http).run())


def _listen(name: str, port: int, option: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in name else socket.AF_INET
    try:
        return socket.create_server((name, port), family=family, backlog=BACKLOG)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
        raise StartupError(
            f"cannot listen on {_address(name, port)}: {reason}. Choose another {option} or --host"
        ) from None


def _address(name: str, port: int) -> str:
    return f"[{name}]:{port}" if ":" in name else f"{name}:{port}"


def _check_model(options: EngineOptions, workers: Workers, folder: Path) -> None:
    spec = read_spec(folder)
    if (options.max_model_len or 0) > spec.context_length:
        raise StartupError(
            f"--max-model-len is {options.max_model_len}, "
            f"but the model's own limit is {spec.context_length}"
        )
    if all(placement.device == "cpu" for _, placement in workers):
        # At 16 bits a weight, the least that they can take.
        host_allowance(host.available_memory(), 2 * spec.parameters, len(workers))
    read_text_files(folder, tokenizer_needed=not options.random_weights)


class Launcher:
    def __init__(
        self, deployment: Deployment, workers: Workers, folder: Path, http: socket.socket
    ) -> None:
        self._deployment = deployment
        self._url = f"http://{_address(deployment.host, http.getsockname()[1])}"
        self._announced = False
        secret = secrets.token_hex(16)
        grpc_address = _address(deployment.host, deployment.grpc_port)
        self._gateway_settings = GatewaySettings(
            http_socket=http.fileno(),
            grpc_address=grpc_address,
            workers=len(workers),
            options=deployment.gateway,
            secret=secret,
        )
        self._gateway = Supervised(
            "gateway",
            "tasuki_gateway",
            lambda: self._gateway_settings,
            (http.fileno(),),
            self._changed,
        )
        self._board_file = host.anonymous_file("cores")
        self._workers = self._make_workers(workers, folder, secret)

    async def run(self) -> None:
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        try:
            async with asyncio.TaskGroup() as group:
                children = (self._gateway, *self._workers)
                tasks = [group.create_task(child.keep_running()) for child in children]
                await stop.wait()
                log.info("stopping")
                for task in tasks:
                    task.cancel()
        except* StartupError as errors:
            raise first_cause(errors) from None

    def _make_workers(self, places: Workers, folder: Path, secret: str) -> list[Supervised]:
        files = self._board_file, host.anonymous_file("weights")
        seat = Seat(0, len(places), host.usable_cores(), host.available_memory(), *files)
        workers: list[Supervised] = []
        lenders: dict[str, Supervised] = {}
        for number, (role, placement) in enumerate(places):
            name = f"{role}-{[other for other, _ in places[:number]].count(role)}"
            settings = WorkerSettings(
                role=role,
                name=name,
                model=self._deployment.model,
                folder=str(folder),
                seat=replace(seat, number=number),
                placement=placement,
                options=self._deployment.engine,
                secret=secret,
            )
            lender = lenders.get(placement.device)
            current = partial(_with_loan, settings, lender)
            workers.append(
                Supervised(name, f"tasuki_{role}", current, files, self._changed, lender)
            )
            if placement.followers:
                lenders[placement.device] = workers[-1]
        return workers

    def _changed(self) -> None:
        self._gateway.send([worker.started.address for worker in self._workers if worker.started])
        for seat, worker in enumerate(self._workers):
            if not worker.started:  # one that died at work would keep its cores
                os.pwrite(self._board_file, bytes(Seat.BOARD_BYTES), seat * Seat.BOARD_BYTES)
        if (ready := self._gateway.started) and not self._announced:
            self._announced = True
            _require_links(ready.status, self._deployment.engine.transport)
            # If the system chose the gRPC port, a restarted gateway must come back on it.
            self._gateway_settings = replace(self._gateway_settings, grpc_address=ready.address)
            print_summary(self._url, ready.address, ready.status)


def _with_loan(settings: WorkerSettings, lender: Supervised | None) -> WorkerSettings:
    loan = lender.started.loan if lender and lender.started else None
    return replace(settings, placement=replace(settings.placement, loan=loan))


def _require_links(status: dict[str, Any], transport: TransportChoice) -> None:
    """A transport that was asked for by name must work."""
    links = (link for worker in status["workers"] for link in worker["links"])
    down = next((link for link in links if not link["transport"]), None)
    if down and transport is not TransportChoice.AUTO:
        raise StartupError(f"the link to {down['peer']} is down: {down['reason']}")
