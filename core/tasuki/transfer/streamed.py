"""The `grpc` transport: pages as a stream of bytes. It works between any two workers."""

from collections.abc import AsyncIterator, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from tasuki.kernels.pages import PageMemory
from tasuki.transfer.interface import Copier
from tasuki.wire.channels import Connection, read_message
from tasuki.wire.v1 import worker_pb2 as pb

PIECE_BYTES = 1 << 20  # the event loop handles each piece, and must not be kept for long


class StreamedTransport:
    def __init__(
        self, connection: Connection, rank: int, memory: PageMemory, copier: Copier
    ) -> None:
        """`connection` is for pages alone, so that they never delay a first token."""
        self._connection = connection
        self._rank = rank
        self._memory = memory
        self._copier = copier

    async def pull(self, theirs: Sequence[int], ours: Sequence[int]) -> None:
        worker, metadata = self._connection.worker, self._connection.metadata
        call = worker.ReadPages(pb.PageNumbers(pages=theirs, rank=self._rank), metadata=metadata)
        try:
            for piece in _pieces(self._memory, ours):
                await self._copier.run(partial(_store, await read_message(call), piece))
        finally:
            call.cancel()

    async def close(self) -> None:
        await self._connection.channel.close()


async def stream_pages(
    memory: PageMemory, pages: Sequence[int], copier: Copier
) -> AsyncIterator[pb.PageBytes]:
    """The peer's half of a pull."""
    for piece in _pieces(memory, pages):
        yield await copier.run(partial(_load, piece))


def _pieces(memory: PageMemory, pages: Sequence[int]) -> Iterator[Tensor]:
    for page in pages:
        yield from memory.pages[page].split(PIECE_BYTES)


def _load(piece: Tensor) -> pb.PageBytes:
    return pb.PageBytes(piece=piece.cpu().numpy().tobytes())


def _store(message: pb.PageBytes, piece: Tensor) -> None:
    content = bytearray(message.piece)
    if len(content) != len(piece):
        raise ConnectionError("the peer's pages are of another size")
    piece.copy_(torch.frombuffer(content, dtype=torch.uint8))
