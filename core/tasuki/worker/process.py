"""A worker's process, from its settings to its exit."""

import asyncio
import hashlib
import secrets
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TypeAlias

import grpc
import structlog

from tasuki import addresses, host
from tasuki.child import Lifetime, Started, until_stopped
from tasuki.directory import Directory
from tasuki.engine.build import LoadedEngine, build_engine
from tasuki.model.text_files import read_text_files
from tasuki.monitoring.sharing import share_metrics
from tasuki.monitoring.traces import export_traces
from tasuki.settings import Loan, Registration, WorkerSettings
from tasuki.transfer.sharded import ShardedTransports, own_transports
from tasuki.wire.channels import internal_server, listen
from tasuki.wire.v1 import worker_pb2 as pb
from tasuki.wire.v1.worker_pb2_grpc import add_WorkerServicer_to_server
from tasuki.worker.guiding import Guides
from tasuki.worker.metrics import collect
from tasuki.worker.ranks import ALONE, Ranks, start_ranks
from tasuki.worker.service import WorkerService
from tasuki.worker.upkeep import drain, stay_listed, watch_for_wedging
from tasuki.worker.worker import Worker

log = structlog.get_logger()

AddRole: TypeAlias = Callable[[Worker, grpc.aio.Server], None]


@dataclass(frozen=True)
class Listening:
    worker: Worker
    server: grpc.aio.Server
    registration: Registration
    loans: list[Loan | None]


async def run_worker(add_role: AddRole, settings: WorkerSettings, lifetime: Lifetime) -> None:
    """`add_role` puts the role's own service on the server."""
    structlog.contextvars.bind_contextvars(process=settings.name)
    cluster = settings.cluster
    directory = Directory(cluster.redis, cluster.secret) if cluster.redis else None
    flush_traces = export_traces(cluster.traces_endpoint, settings.role)
    host.allow_many_connections()  # each grammar has one to its cell
    ranks = await start_ranks(settings, lifetime)
    listening = await start_worker(settings, add_role, ranks)
    worker, own = listening.worker, listening.registration
    if cluster.metrics_port:
        from tasuki.monitoring.port import open_port

        listener = addresses.bind(settings.endpoint.host, cluster.metrics_port, "--metrics-port")
        own_metrics = partial(collect, worker, settings.name)
        await open_port(listener, own_metrics, ready=lambda: not worker.draining)
    host.settle_memory()
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(worker.run())
        timeout, copier = settings.options.watchdog_timeout, worker.transports.copier
        tasks.create_task(watch_for_wedging({"a step": worker.engine, "a copy": copier}, timeout))
        for rank in ranks.others:
            tasks.create_task(rank.watch_for_freezing(timeout))
        tasks.create_task(lifetime.watch_workers(partial(worker.links.roster.update, "launcher")))
        if directory:
            tasks.create_task(directory.watch(partial(worker.links.roster.update, "redis")))
            tasks.create_task(stay_listed(worker, directory, own))
        log.info("ready", **asdict(own), max_model_len=worker.identity.max_model_len)
        lifetime.report(Started(own.address, own.id, loans=listening.loans))
        await until_stopped(partial(drain, worker, cluster.drain_timeout))
        flush_traces()
        lifetime.exit()


async def start_worker(
    settings: WorkerSettings, add_role: AddRole, ranks: Ranks = ALONE
) -> Listening:
    id, endpoint = f"{settings.name}-{secrets.token_hex(3)}", settings.endpoint
    loaded = build_engine(settings, id, ranks.wiring)
    files = read_text_files(Path(settings.folder), not settings.options.random_weights)
    description = pb.ModelDescription(vocabulary=loaded.limits.vocabulary, **asdict(files))
    loans = [loaded.loan, *[await asyncio.wrap_future(rank.loan) for rank in ranks.others]]
    shards = [rank.shard for rank in ranks.others]
    transports = ShardedTransports(own_transports(id, loaded.memory, settings), shards)
    identity = await transports.describe()
    identity.MergeFrom(_identity(settings, loaded, description))
    guides = Guides(files, loaded.limits.vocabulary, loaded.engine.wake)
    worker = Worker(identity, settings, loaded.engine, loaded.memory, transports, guides)

    server = internal_server(settings.cluster)
    add_WorkerServicer_to_server(WorkerService(worker, description), server)
    add_role(worker, server)
    share_metrics(partial(collect, worker, settings.name), server)
    port = listen(server, addresses.join(endpoint.host, endpoint.port), settings.cluster.tls)
    await server.start()
    address = addresses.advertised(endpoint, port, settings.cluster.redis)
    return Listening(worker, server, Registration(id, address), loans)


def _identity(
    settings: WorkerSettings, loaded: LoadedEngine, description: pb.ModelDescription
) -> pb.Identity:
    serialized = description.SerializeToString(deterministic=True)
    return pb.Identity(
        role=settings.role,
        model_names=settings.model_names,
        cache_identity=loaded.cache_identity,
        description_digest=hashlib.sha256(serialized).digest(),
        max_model_len=loaded.limits.context,
        max_num_seqs=loaded.limits.sequences,
        kernels=loaded.kernels.description,
        page_size=loaded.kernels.page_size,
        pages_total=len(loaded.memory.pages),
    )
