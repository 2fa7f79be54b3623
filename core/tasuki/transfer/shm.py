"""Pages straight from the memory of a peer on the same machine, in one copy.

The peer's pool is an anonymous file. The kernel lets only the same user open it, through /proc.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from tasuki.kernels.pages import PageMemory
from tasuki.transfer.interface import Copier, Unusable
from tasuki.wire.v1 import worker_pb2 as pb


class SharedMemoryTransport:
    def __init__(self, peer: pb.Identity, memory: PageMemory, copier: Copier) -> None:
        if memory.file is None or not peer.HasField("pages_file"):
            raise Unusable("the pages are not in the host's memory")
        path = Path(f"/proc/{peer.pid}/fd/{peer.pages_file}")
        try:
            # The file is labelled with the peer's id, which proves that this pid is the peer.
            if peer.id not in str(path.readlink()):
                raise Unusable("the peer is on another machine, or in another PID namespace")
            self._file = path.open("rb", buffering=0)
        except OSError as error:
            raise Unusable(f"the peer's memory cannot be opened: {error.strerror}") from None
        self._pages = memory.pages.numpy()
        self._copier = copier

    async def pull(self, theirs: Sequence[int], ours: Sequence[int]) -> None:
        def copy() -> None:
            for source, target in zip(theirs, ours, strict=True):
                page = self._pages[target]
                if os.preadv(self._file.fileno(), [page], source * page.nbytes) != page.nbytes:
                    raise ConnectionError(f"the peer has no page {source}")

        await self._copier.run(copy)

    async def close(self) -> None:
        """Frees a dead peer's memory. It waits its turn, so that no copy loses its file."""
        await self._copier.run(self._file.close)
