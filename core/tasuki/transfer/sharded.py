"""A worker's transports over all its ranks, each of which pulls from the peer's same rank."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from tasuki import addresses
from tasuki.kernels.pages import PageMemory
from tasuki.settings import TransportChoice, WorkerSettings
from tasuki.transfer.choice import Chosen, Transports
from tasuki.transfer.interface import Transport
from tasuki.transfer.remote import RemoteShard
from tasuki.wire.v1 import worker_pb2 as pb

FASTEST_FIRST = list(TransportChoice)


def own_transports(id: str, memory: PageMemory, settings: WorkerSettings) -> Transports:
    loopback = addresses.is_loopback(settings.endpoint.host)
    return Transports(id, memory, settings.options.transport, settings.cluster, loopback)


class ShardedTransports:
    def __init__(self, own: Transports, others: Sequence[RemoteShard]) -> None:
        self.copier, self.agent = own.copier, own.agent
        self._own = own
        self._others = others
        self._ranks: list[Transports | RemoteShard] = [own, *others]

    async def describe(self) -> pb.Identity:
        whole = pb.Identity()
        whole.CopyFrom(self._own.identity)
        for rank, other in enumerate(self._others, 1):
            part = await other.describe()
            part.rank = rank
            whole.page_bytes += part.page_bytes
            whole.other_ranks.append(part)
        return whole

    def read(self, pages: Sequence[int], rank: int) -> AsyncIterator[pb.PageBytes]:
        """Every shard passes through rank 0, so that a worker has only one port."""
        return self._ranks[rank].read(pages)

    @contextmanager
    def being_read(self) -> Iterator[None]:
        with ExitStack() as stack:
            for rank in self._ranks:
                stack.enter_context(rank.being_read())
            yield

    async def open(self, address: str, peer: pb.Identity) -> Chosen:
        """Each rank takes the best that it can. The link is known by the slowest of those."""
        if not self._others:
            return await self._own.open(address, peer)
        pairs = zip(self._ranks, (peer, *peer.other_ranks), strict=True)
        opening = [asyncio.create_task(ours.open(address, theirs)) for ours, theirs in pairs]
        try:
            await _all_ended(opening)
        except Exception:
            await _all_ended(x.result().transport.close() for x in opening if not x.exception())
            raise
        links = [each.result() for each in opening]
        slowest = max(links, key=lambda link: FASTEST_FIRST.index(link.name))
        return replace(slowest, transport=ShardedTransport([link.transport for link in links]))


@dataclass(frozen=True)
class ShardedTransport:
    ranks: list[Transport]

    async def pull(self, theirs: Sequence[int], ours: Sequence[int]) -> None:
        await _all_ended(rank.pull(theirs, ours) for rank in self.ranks)

    async def close(self) -> None:
        await _all_ended(rank.close() for rank in self.ranks)


async def _all_ended(work: Iterable[Awaitable[object]]) -> None:
    """Neither a failure nor a cancellation is raised while any of it is still running."""
    for result in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
