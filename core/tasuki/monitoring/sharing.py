"""Processes that are started together are scraped as one, through whichever gateway answers."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

import grpc

from tasuki.monitoring.exposition import merge
from tasuki.settings import ClusterOptions
from tasuki.wire.channels import CALL_FAILURES, Connection
from tasuki.wire.v1 import worker_pb2 as pb
from tasuki.wire.v1.worker_pb2_grpc import (
    MetricsServicer,
    MetricsStub,
    add_MetricsServicer_to_server,
)

if TYPE_CHECKING:
    from tasuki.wire.v1.worker_pb2_grpc import MetricsAsyncStub

Collect: TypeAlias = Callable[[], Awaitable[str]]
DEADLINE_S = 2.0


class _Service(MetricsServicer):
    def __init__(self, collect: Collect) -> None:
        self._collect = collect

    async def Collect(self, request: pb.Nothing, context: Any) -> pb.Exposition:
        return pb.Exposition(text=await self._collect())


def share_metrics(collect: Collect, server: grpc.aio.Server) -> None:
    add_MetricsServicer_to_server(_Service(collect), server)


async def with_others(own: str, addresses: Iterable[str], cluster: ClusterOptions) -> str:
    """One that does not answer is left out."""
    others = await asyncio.gather(*(_ask(address, cluster) for address in addresses))
    return await asyncio.to_thread(merge, [own, *others]) if others else own


async def _ask(address: str, cluster: ClusterOptions) -> str:
    connection = Connection(address, cluster)
    async with connection.channel:
        stub: MetricsAsyncStub = MetricsStub(connection.channel)
        try:
            reply = await stub.Collect(
                pb.Nothing(), metadata=connection.metadata, timeout=DEADLINE_S
            )
        except CALL_FAILURES:
            return ""
    return reply.text
