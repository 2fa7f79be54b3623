"""Checks all that can be checked quickly, then runs the processes until it is told to stop."""

import asyncio
import os
import secrets
import signal
import socket
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import structlog

from tasuki import host
from tasuki.errors import StartupError, first_cause
from tasuki.launcher.summary import print_summary
from tasuki.launcher.supervisor import Supervised
from tasuki.model.files import fetch_model
from tasuki.model.memory import spare_memory
from tasuki.model.spec import read_spec
from tasuki.model.text_files import read_text_files
from tasuki.settings import (
    EngineOptions,
    GatewayOptions,
    GatewaySettings,
    Role,
    Seat,
    Split,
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
    prefill: int
    decode: int
    engine: EngineOptions
    gateway: GatewayOptions


def serve(deployment: Deployment) -> None:
    if deployment.engine.split is Split.ALWAYS and not deployment.prefill:
        raise StartupError("--split always needs a prefill worker, but --prefill is 0")
    with _listen(deployment.host, deployment.port, "--port") as http:
        _listen(deployment.host, deployment.grpc_port, "--grpc-port").close()
        log.info("loading", model=deployment.model)
        folder = fetch_model(deployment.model, partial(_check_model, deployment))
        asyncio.run(Launcher(deployment, folder, http).run())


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


def _check_model(deployment: Deployment, folder: Path) -> None:
    spec, options = read_spec(folder), deployment.engine
    if (options.max_model_len or 0) > spec.context_length:
        raise StartupError(
            f"--max-model-len is {options.max_model_len}, "
            f"but the model's own limit is {spec.context_length}"
        )
    if options.device == "cpu":
        # At 16 bits a weight, the least that they can take.
        workers = deployment.prefill + deployment.decode
        spare_memory(host.available_memory(), 2 * spec.parameters, workers)
    read_text_files(folder)


class Launcher:
    def __init__(self, deployment: Deployment, folder: Path, http: socket.socket) -> None:
        self._deployment = deployment
        self._url = f"http://{_address(deployment.host, http.getsockname()[1])}"
        self._announced = False
        secret = secrets.token_hex(16)
        grpc_address = _address(deployment.host, deployment.grpc_port)
        self._gateway_settings = GatewaySettings(
            http_socket=http.fileno(),
            grpc_address=grpc_address,
            workers=deployment.prefill + deployment.decode,
            options=deployment.gateway,
            secret=secret,
        )
        self._gateway = Supervised(
            "gateway", "tasuki_gateway", self._gateway_settings, (http.fileno(),), self._changed
        )
        self._board_file = host.anonymous_file("cores")
        self._workers = self._make_workers(folder, secret)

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

    def _make_workers(self, folder: Path, secret: str) -> list[Supervised]:
        deployment = self._deployment
        counts = {Role.PREFILL: deployment.prefill, Role.DECODE: deployment.decode}
        places = [(role, f"{role}-{n}") for role, count in counts.items() for n in range(count)]
        files = self._board_file, host.anonymous_file("weights")
        seat = Seat(0, len(places), host.usable_cores(), host.available_memory(), *files)
        workers = []
        for number, (role, name) in enumerate(places):
            settings = WorkerSettings(
                role=role,
                name=name,
                model=deployment.model,
                folder=str(folder),
                seat=replace(seat, number=number),
                options=deployment.engine,
                secret=secret,
            )
            workers.append(Supervised(name, f"tasuki_{role}", settings, files, self._changed))
        return workers

    def _changed(self) -> None:
        self._gateway.send([worker.started.address for worker in self._workers if worker.started])
        for seat, worker in enumerate(self._workers):
            if not worker.started:  # one that died at work would keep its cores
                os.pwrite(self._board_file, bytes(Seat.BOARD_BYTES), seat * Seat.BOARD_BYTES)
        if (ready := self._gateway.started) and not self._announced:
            self._announced = True
            # If the system chose the gRPC port, a restarted gateway must come back on it.
            self._gateway.settings = replace(self._gateway_settings, grpc_address=ready.address)
            print_summary(self._url, ready.address, ready.status)
