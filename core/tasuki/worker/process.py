"""A worker's process, from its settings to its exit."""

import gc
import secrets
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn, TypeAlias

import grpc
import structlog

from tasuki.child import Parent, Started, run_child
from tasuki.engine.build import build_engine
from tasuki.model.text_files import read_text_files
from tasuki.settings import WorkerSettings
from tasuki.wire.channels import internal_server
from tasuki.wire.v1 import worker_pb2 as pb
from tasuki.wire.v1.worker_pb2_grpc import add_WorkerServicer_to_server
from tasuki.worker.service import WorkerService
from tasuki.worker.worker import Worker

AddRole: TypeAlias = Callable[[Worker, grpc.aio.Server], None]


def run_worker(add_role: AddRole) -> NoReturn:
    """`add_role` puts the role's own service on the server."""

    async def main(settings: WorkerSettings, parent: Parent) -> None:
        structlog.contextvars.bind_contextvars(process=settings.name)
        worker, server, address = await start_worker(settings, add_role)
        gc.freeze()  # or a full collection would walk all of torch in the middle of a stream
        parent.report(Started(address, loan=worker.loan))
        try:
            await worker.run()
        finally:
            await server.stop(None)

    run_child(WorkerSettings, main)


async def start_worker(
    settings: WorkerSettings, add_role: AddRole
) -> tuple[Worker, grpc.aio.Server, str]:
    id = f"{settings.name}-{secrets.token_hex(3)}"
    loaded = build_engine(settings, id)
    worker = Worker(id, settings, loaded)
    description = pb.ModelDescription(
        name=settings.model,
        vocabulary=loaded.limits.vocabulary,
        **asdict(read_text_files(Path(settings.folder), not settings.options.random_weights)),
    )
    server = internal_server(settings.secret)
    add_WorkerServicer_to_server(WorkerService(worker, description), server)
    add_role(worker, server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    return worker, server, f"127.0.0.1:{port}"
