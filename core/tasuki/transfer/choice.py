"""The best transport that two workers can prove to work between them."""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass

import structlog

from tasuki.errors import StartupError
from tasuki.kernels.pages import PageMemory
from tasuki.settings import ClusterOptions, TransportChoice
from tasuki.transfer.cuda_ipc import CudaIpcTransport
from tasuki.transfer.interface import FIRST_CHOICE, NAMED_CHOICE, Copier, Transport, Unusable
from tasuki.transfer.rdma import Agent, NixlTransport
from tasuki.transfer.shm import SharedMemoryTransport
from tasuki.transfer.streamed import StreamedTransport, stream_pages
from tasuki.wire.channels import Connection
from tasuki.wire.v1 import worker_pb2 as pb

log = structlog.get_logger()


@dataclass(frozen=True)
class Chosen:
    name: TransportChoice
    why: str
    transport: Transport


class Transports:
    """This worker's end of every link."""

    def __init__(
        self,
        worker: str,
        memory: PageMemory,
        choice: TransportChoice,
        cluster: ClusterOptions,
        loopback_only: bool,
    ) -> None:
        self.copier = Copier()
        self.agent: Agent | None = None
        self._memory = memory
        self._choice = choice
        self._cluster = cluster
        # NIXL opens ports of its own, so it is started unasked only where it could be of use.
        self._no_agent = "this worker listens only on loopback" if loopback_only else ""
        if cluster.tls:
            self._no_agent = "it does not encrypt, and this cluster uses TLS"
        if choice is TransportChoice.NIXL or (
            choice is TransportChoice.AUTO and not self._no_agent
        ):
            try:
                self.agent = Agent(worker, memory, loopback_only)
            except Unusable as error:
                self._no_agent = str(error)
        if choice is TransportChoice.NIXL and not self.agent:
            raise StartupError(f"--transport nixl cannot be used: {self._no_agent}")
        # All that a peer needs, to reach these pages.
        self.identity = pb.Identity(
            id=worker,
            pid=os.getpid(),
            device=str(memory.pages.device),
            page_bytes=memory.pages.shape[1],
            pages_file=memory.file,
            gpu_pages=pb.GpuHandle(**asdict(memory.handle)) if memory.handle else None,
            nixl=self.agent.advertised if self.agent else None,
        )

    def read(self, pages: Sequence[int]) -> AsyncIterator[pb.PageBytes]:
        """For a peer that pulls by grpc."""
        return stream_pages(self._memory, pages, self.copier)

    def being_read(self) -> AbstractContextManager[None]:
        """Around the time in which a peer may be pulling our pages."""
        return self.agent.attentive() if self.agent else nullcontext()

    async def open(self, address: str, peer: pb.Identity) -> Chosen:
        """Falling back is never silent."""
        direct = TransportChoice.SHM if self._memory.pages.is_cpu else TransportChoice.CUDA_IPC
        automatic = self._choice is TransportChoice.AUTO
        failures = []
        for name in (
            (direct, TransportChoice.NIXL, TransportChoice.GRPC) if automatic else (self._choice,)
        ):
            try:
                transport = await self._open(name, address, peer)
            except Unusable as error:
                failures.append(f"{name} cannot be used: {error}")
                continue
            why = "; ".join(failures) or (FIRST_CHOICE if automatic else NAMED_CHOICE)
            if automatic and name is TransportChoice.GRPC:
                log.warning("falling back to grpc", peer=peer.id, why=why)
            return Chosen(name, why, transport)
        raise Unusable("; ".join(failures))

    async def _open(self, name: TransportChoice, address: str, peer: pb.Identity) -> Transport:
        match name:
            case TransportChoice.SHM:
                return SharedMemoryTransport(peer, self._memory, self.copier)
            case TransportChoice.CUDA_IPC:
                return CudaIpcTransport(peer, self._memory, self.copier)
            case TransportChoice.NIXL:
                if not self.agent:
                    raise Unusable(self._no_agent)
                return await NixlTransport.open(peer, self._memory, self.agent)
        connection = Connection(address, self._cluster)
        return StreamedTransport(connection, peer.rank, self._memory, self.copier)
