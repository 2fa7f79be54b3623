"""The gateway's process: both fronts, over the workers that the launcher names."""

import asyncio
import gc
import resource
import socket
from contextlib import suppress
from typing import NoReturn

import structlog
import uvicorn

from tasuki.child import Parent, Started
from tasuki.settings import GatewaySettings
from tasuki_gateway.fleet import Fleet
from tasuki_gateway.gateway import Gateway
from tasuki_gateway.grpc_front import GrpcFront
from tasuki_gateway.http.app import make_app

# Longer than clients' pools keep a connection, so that we never close one as it is being reused.
IDLE_CONNECTION_S = 120
SHUTDOWN_S = 1


async def run_gateway(settings: GatewaySettings, parent: Parent) -> None:
    structlog.contextvars.bind_contextvars(process="gateway")
    # Each client takes a descriptor, and the usual soft limit is only 1,024.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    fleet = Fleet(settings.secret, settings.options)
    gateway = Gateway(fleet)
    grpc_front = GrpcFront(gateway, settings.grpc_address)
    await grpc_front.update_health()
    await grpc_front.server.start()
    config = uvicorn.Config(
        make_app(gateway, settings.options),
        http="httptools",
        ws="none",
        lifespan="off",
        proxy_headers=False,
        log_config=None,
        access_log=False,
        timeout_keep_alive=IDLE_CONNECTION_S,
        timeout_graceful_shutdown=SHUTDOWN_S,
    )

    async def follow_launcher() -> NoReturn:
        while True:
            fleet.set_addresses(await parent.receive(list[str]), tasks)

    async def keep_health() -> NoReturn:
        while True:
            await grpc_front.update_health()
            await fleet.changed()

    async def report_ready() -> None:
        while len(fleet.serving()) < settings.workers:
            await fleet.changed()
        gc.freeze()  # or a full collection would walk the vocabulary in the middle of a stream
        parent.report(Started(grpc_front.address, await gateway.status()))

    async with asyncio.TaskGroup() as tasks:
        for duty in (follow_launcher, keep_health, report_ready):
            tasks.create_task(duty())
        # On SIGTERM this stops serving, and then ends the process with that signal.
        await uvicorn.Server(config).serve([socket.socket(fileno=settings.http_socket)])
