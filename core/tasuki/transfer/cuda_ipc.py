"""Pages straight from a peer's GPU memory: over NVLink where the two GPUs have it."""

from collections.abc import Sequence

import torch

from tasuki.kernels.cuda import ipc
from tasuki.kernels.pages import PageMemory
from tasuki.settings import GpuHandle
from tasuki.transfer.interface import Copier, Unusable, consecutive
from tasuki.wire.v1 import worker_pb2 as pb


class CudaIpcTransport:
    def __init__(self, peer: pb.Identity, memory: PageMemory, copier: Copier) -> None:
        if not peer.HasField("gpu_pages") or memory.handle is None:
            raise Unusable("the pages are not in GPU memory that can be shared")
        self._pages = memory.pages
        self._copier = copier
        shared = peer.gpu_pages
        handle = GpuHandle(shared.handle, shared.offset, shared.size)
        try:
            self._mapping = ipc.Mapping(ipc.Context(memory.pages.device), handle)
        except ipc.DriverError as error:
            raise Unusable(
                f"{error}. The GPUs need peer access, and both processes must see both of them "
                "and share a PID namespace"
            ) from None
        try:
            self._prove(peer.id, shared.size)
        except (Unusable, ipc.DriverError) as error:
            self._mapping.close()
            raise Unusable(str(error)) from None

    async def pull(self, theirs: Sequence[int], ours: Sequence[int]) -> None:
        page_bytes = self._pages.shape[1]
        runs = [
            (source * page_bytes, self._pages[target : target + count])
            for source, target, count in consecutive(theirs, ours)
        ]
        await self._copier.run(lambda: self._mapping.copy(runs))

    async def close(self) -> None:
        await self._copier.run(self._mapping.close)

    def _prove(self, peer: str, size: int) -> None:
        """Some machines allow peer copies, and then deliver zeros."""
        expected = PageMemory.signature(peer)
        found = torch.empty(len(expected), dtype=torch.uint8, device=self._pages.device)
        # Its memory may be that of a tensor which a step in flight has yet to write.
        found.cpu()
        self._mapping.copy([(size - len(expected), found)])
        if not found.cpu().equal(expected):
            raise Unusable("a trial copy from the peer's GPU did not arrive intact")
