"""The two ends of a trial link, each in a process of its own, with a worker's own transports."""

import os
import secrets
import statistics
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any

import grpc
import torch
from torch import Tensor

from tasuki.doctor.findings import Failure, remedied
from tasuki.doctor.messages import Moved, NoLink, Offer, Pool, Pull
from tasuki.engine.devices import open_device
from tasuki.errors import StartupError
from tasuki.kernels.pages import PageMemory
from tasuki.settings import ClusterOptions
from tasuki.transfer.choice import Transports
from tasuki.transfer.interface import Transport, Unusable
from tasuki.wire.channels import CALL_FAILURES, describe_failure, internal_server, listen
from tasuki.wire.v1 import worker_pb2 as pb

ROUNDS = 3  # the median leaves out the first, which also pays to connect


@dataclass(frozen=True)
class End:
    memory: PageMemory
    cluster: ClusterOptions
    transports: Transports


@asynccontextmanager
async def offer(pool: Pool) -> AsyncIterator[Offer | NoLink]:
    try:
        with _end(pool) as end:
            end.memory.pages.copy_(_content(pool))
            _settle(end.memory)
            server = _page_server(end)
            with remedied("Bring up the loopback interface."):
                port = listen(server, "127.0.0.1:0", pool.tls)
            await server.start()
            with end.transports.being_read():
                yield Offer(f"127.0.0.1:{port}", end.transports.identity.SerializeToString())
            await server.stop(None)
    except Unusable as error:
        yield NoLink(str(error))


async def pull(order: Pull) -> Moved | NoLink:
    peer = pb.Identity.FromString(order.offer.identity)
    try:
        with _end(order.into) as end:
            chosen = await end.transports.open(order.offer.address, peer)
            try:
                seconds = await time_pulls(chosen.transport, end.memory, _content(order.into))
            finally:
                await chosen.transport.close()
            return Moved(chosen.name, chosen.why, end.memory.pages.nbytes / seconds)
    except Unusable as error:
        return NoLink(str(error))
    except CALL_FAILURES as error:
        certificates = "Each certificate must be from --cluster-ca, with the DNS name tasuki. "
        raise Failure(
            f"the copy failed: {describe_failure(error)}",
            certificates * bool(order.into.tls) + "Connections on loopback must be allowed.",
        ) from None


async def time_pulls(transport: Transport, memory: PageMemory, content: Tensor) -> float:
    """The peer's pages hold `content`. They are taken in reverse, so that a misplaced one shows."""
    ours, expected, times = list(range(len(content))), content.flip(0), []
    for _ in range(ROUNDS):
        memory.pages.zero_()
        _settle(memory)
        began = time.perf_counter()
        await transport.pull(ours[::-1], ours)
        _settle(memory)
        times.append(time.perf_counter() - began)
        if not memory.pages.cpu().equal(expected):
            raise Failure(
                "the pages did not arrive intact, so answers would be wrong",
                "Name another --transport. Between GPUs, look at the IOMMU and at PCIe ACS.",
            )
    return statistics.median(times)


@contextmanager
def _end(pool: Pool) -> Iterator[End]:
    id, cluster = f"doctor-{secrets.token_hex(4)}", ClusterOptions(None, pool.secret, pool.tls)
    memory = PageMemory.allocate(pool.pages, pool.page_bytes, open_device(pool.device), id)
    try:
        yield End(memory, cluster, _transports(id, memory, pool, cluster))
    finally:
        if memory.file is not None:
            os.close(memory.file)


def _transports(id: str, memory: PageMemory, pool: Pool, cluster: ClusterOptions) -> Transports:
    try:
        return Transports(id, memory, pool.transport, cluster, loopback_only=True)
    except StartupError as error:
        raise Unusable(str(error).removeprefix("--transport ")) from None


def _content(pool: Pool) -> Tensor:
    """The same at both ends, and never zero."""
    generator, shape = torch.Generator().manual_seed(0), (pool.pages, pool.page_bytes)
    return torch.randint(1, 256, shape, dtype=torch.uint8, generator=generator)


def _settle(memory: PageMemory) -> None:
    """Transports copy on a stream of their own, which does not wait for torch's."""
    if memory.pages.is_cuda:
        torch.cuda.synchronize(memory.pages.device)


def _page_server(end: End) -> grpc.aio.Server:
    """Of a worker's methods, a transport calls only this one."""

    async def read_pages(request: pb.PageNumbers, _: Any) -> AsyncIterator[pb.PageBytes]:
        async for piece in end.transports.read(request.pages):
            yield piece

    handler: Any = grpc.unary_stream_rpc_method_handler(
        read_pages, pb.PageNumbers.FromString, pb.PageBytes.SerializeToString
    )
    service = pb.DESCRIPTOR.services_by_name["Worker"].full_name
    server = internal_server(end.cluster)
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(service, {"ReadPages": handler})]
    )
    return server
