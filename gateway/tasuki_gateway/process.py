"""The gateway's process: both fronts, over the workers that Redis or the launcher lists."""

import asyncio
import socket
from functools import partial
from typing import NoReturn

import grpc
import structlog

from tasuki import addresses, host
from tasuki.child import Lifetime, Started, until_stopped
from tasuki.errors import StartupError
from tasuki.monitoring.sharing import share_metrics
from tasuki.monitoring.traces import export_traces
from tasuki.settings import GatewaySettings, Registration
from tasuki.wire.channels import internal_server, listen
from tasuki.wire.v1 import worker_pb2 as pb
from tasuki_gateway.gateway import Gateway
from tasuki_gateway.grpc_front import GrpcFront
from tasuki_gateway.http.app import make_app
from tasuki_gateway.http.server import HttpServer
from tasuki_gateway.sampling import sampling_defaults
from tasuki_gateway.scraping import Scraping

log = structlog.get_logger()

LAST_WORDS_S = 1.0  # for the events that end open streams to be sent


async def run_gateway(settings: GatewaySettings, lifetime: Lifetime) -> None:
    structlog.contextvars.bind_contextvars(process="gateway")
    host.allow_many_connections()
    options = settings.options
    sampling_defaults(pb.ModelDescription(), options)  # refuses the operator's, if they are bad
    flush_traces = export_traces(settings.cluster.traces_endpoint, "gateway")
    gateway = Gateway(settings.cluster, options)
    scraping = Scraping(gateway, settings)
    siblings = await _offer_metrics(gateway, scraping, settings)
    roster, listener = gateway.fleet.roster, socket.socket(fileno=settings.http_socket)
    http = HttpServer(make_app(gateway, options, scraping.everything), options.tls)
    grpc_front = GrpcFront(gateway, settings)
    await grpc_front.update_health()
    await grpc_front.server.start()
    log.info(
        "listening", http=addresses.join(*listener.getsockname()[:2]), grpc=settings.grpc_address
    )

    async def drain() -> None:
        log.info("draining")
        gateway.draining = http.should_exit = True
        await grpc_front.update_health()
        await gateway.drain(settings.cluster.drain_timeout)

    async with asyncio.TaskGroup() as tasks:
        serving = tasks.create_task(http.serve([listener]))
        tasks.create_task(roster.run())
        if gateway.directory:
            tasks.create_task(gateway.directory.watch(partial(roster.update, "redis")))
        tasks.create_task(_keep_health(gateway, grpc_front))
        if settings.workers:
            tasks.create_task(_follow_launcher(gateway, scraping, settings, lifetime))
        else:
            lifetime.report(Started(settings.grpc_address))
        await until_stopped(drain)
        gateway.end_answers()
        http.should_exit = True
        stopping = tasks.create_task(grpc_front.server.stop(LAST_WORDS_S))
        await asyncio.wait([serving, stopping], timeout=LAST_WORDS_S)
        await siblings.stop(None)
        flush_traces()
        lifetime.exit()


async def _offer_metrics(
    gateway: Gateway, scraping: Scraping, settings: GatewaySettings
) -> grpc.aio.Server:
    """Returns the server that the other gateways on our ports ask, which must be kept."""
    if settings.metrics_socket is not None:
        from tasuki.monitoring.port import open_port

        listener = socket.socket(fileno=settings.metrics_socket)
        await open_port(listener, scraping.everything, ready=lambda: gateway.healthy)
    server = internal_server(settings.cluster)
    if settings.gateways:
        share_metrics(scraping.own, server)
        listen(server, settings.gateways[settings.number], settings.cluster.tls)
        await server.start()
    return server


async def _keep_health(gateway: Gateway, grpc_front: GrpcFront) -> NoReturn:
    while True:
        await grpc_front.update_health()
        await gateway.fleet.changed()


async def _follow_launcher(
    gateway: Gateway, scraping: Scraping, settings: GatewaySettings, lifetime: Lifetime
) -> None:
    """Reports once the launcher's own workers have joined, and tried their links to each other."""
    own, workers = set[str](), settings.workers

    def listed(registrations: list[Registration]) -> None:
        scraping.workers = registrations
        own.clear()
        own.update(each.id for each in registrations)
        gateway.fleet.roster.update("launcher", registrations)

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(lifetime.watch_workers(listed))
        while True:
            status = await gateway.status()
            for id in own & gateway.fleet.unusable:
                raise StartupError(gateway.fleet.refused[id])
            ours = [each for each in status["workers"] if each["id"] in own]
            for worker in ours:
                worker["links"] = [link for link in worker["links"] if link["peer"] in own]
            if sum(len(worker["links"]) == workers - 1 for worker in ours) == workers:
                break
            await asyncio.sleep(0.02)
        models = [model for model in status["models"] if model["id"] == ours[0]["model"]]
        status |= {"workers": ours, "models": models}
        lifetime.report(Started(settings.grpc_address, status=status))
