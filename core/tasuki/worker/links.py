"""A worker's links to its peers, each over the best transport that is proved to work."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass

import structlog

from tasuki.kernels.pages import PageMemory
from tasuki.settings import TransportChoice
from tasuki.transfer.cuda_ipc import CudaIpcTransport
from tasuki.transfer.interface import Copier, Transport, Unusable
from tasuki.transfer.shm import SharedMemoryTransport
from tasuki.transfer.streamed import StreamedTransport
from tasuki.wire.channels import CALL_FAILURES, RETRY_S, Connection, attach, describe_failure
from tasuki.wire.v1 import worker_pb2 as pb

log = structlog.get_logger()

DIRECT_TRANSPORTS: dict[TransportChoice, type[SharedMemoryTransport | CudaIpcTransport]] = {
    TransportChoice.SHM: SharedMemoryTransport,
    TransportChoice.CUDA_IPC: CudaIpcTransport,
}


@dataclass
class Link:
    connection: Connection
    transport: Transport
    status: pb.LinkStatus
    overhead_s: float = 0.002  # what a handoff adds to the peer's own time; measured with use


@dataclass(frozen=True)
class LinkEnd:
    """This worker's side of every link."""

    cache_identity: bytes
    memory: PageMemory
    copier: Copier
    choice: TransportChoice
    secret: str


class Links:
    def __init__(self, end: LinkEnd) -> None:
        self._end = end
        self._keepers: dict[str, asyncio.Task[None]] = {}
        self._tried: dict[str, asyncio.Event] = {}
        self.statuses: dict[str, pb.LinkStatus] = {}
        self.up: dict[str, Link] = {}

    async def set_peers(self, addresses: Mapping[str, str]) -> None:
        for peer in self._keepers.keys() - addresses.keys():
            self._keepers.pop(peer).cancel()
            self._tried.pop(peer).set()
            del self.statuses[peer]
        for peer in addresses.keys() - self._keepers.keys():
            status = self.statuses[peer] = pb.LinkStatus(peer=peer)
            tried = self._tried[peer] = asyncio.Event()
            self._keepers[peer] = asyncio.create_task(self._keep(addresses[peer], status, tried))
        for tried in list(self._tried.values()):
            await tried.wait()

    async def _keep(self, address: str, status: pb.LinkStatus, tried: asyncio.Event) -> None:
        while True:
            try:
                await self._connect(address, status, tried)
            except (*CALL_FAILURES, Unusable) as error:
                if status.transport or not tried.is_set():
                    log.warning("link down", peer=status.peer, reason=describe_failure(error))
                status.ClearField("transport")
                status.reason = describe_failure(error)
            tried.set()
            await asyncio.sleep(RETRY_S)

    async def _connect(self, address: str, status: pb.LinkStatus, tried: asyncio.Event) -> None:
        async with attach(address, self._end.secret) as peer:
            if peer.identity.id != status.peer:
                raise Unusable("another worker has its address")
            if peer.identity.cache_identity != self._end.cache_identity:
                raise Unusable("its weights or its page format differ from ours")
            transport = self._open_transport(address, peer.identity, status)
            try:
                self.up[status.peer] = Link(peer.connection, transport, status)
                log.info("link up", peer=status.peer, transport=status.transport, why=status.reason)
                tried.set()
                await peer.lost()
            finally:
                self.up.pop(status.peer, None)
                await transport.close()

    def _open_transport(self, address: str, peer: pb.Identity, status: pb.LinkStatus) -> Transport:
        """A direct transport if one works. Falling back is never silent."""
        end = self._end
        direct = TransportChoice.SHM if end.memory.pages.is_cpu else TransportChoice.CUDA_IPC
        wanted = direct if end.choice is TransportChoice.AUTO else end.choice
        status.reason = f"chosen with --transport {end.choice}"
        if kind := DIRECT_TRANSPORTS.get(wanted):
            try:
                transport = kind(peer, end.memory, end.copier)
            except Unusable as error:
                status.reason = f"{wanted} cannot be used: {error}"
                if end.choice is wanted:
                    raise Unusable(status.reason) from None
                log.warning("falling back to grpc", peer=peer.id, why=status.reason)
            else:
                status.transport, status.reason = wanted, kind.why
                return transport
        status.transport = TransportChoice.GRPC
        return StreamedTransport(Connection(address, end.secret), end.memory, end.copier)
