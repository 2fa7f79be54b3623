"""Another rank's transports, which rank 0 works by orders on a socket.

It is not gRPC, whose calls can fail while the other end still runs them. An order is answered only
when it has ended, and otherwise the whole worker dies, so no copy outlives its fetch.
"""

import asyncio
import itertools
import socket
from collections.abc import AsyncIterator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from google.protobuf.message import Message

from tasuki.settings import TransportChoice
from tasuki.transfer.choice import Chosen, Transports
from tasuki.transfer.interface import Unusable, outcome
from tasuki.wire.channels import LARGEST_MESSAGE, describe_failure
from tasuki.wire.v1 import worker_pb2 as pb

LENGTH_BYTES = 4
LINK_DOWN = "the link went down"


class Frames:
    """Messages on a socket. Those that are unsent are bounded by the open handoffs."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @staticmethod
    async def on(channel: socket.socket) -> "Frames":
        return Frames(*await asyncio.open_connection(sock=channel, limit=LARGEST_MESSAGE))

    def send(self, message: Message) -> None:
        content = message.SerializeToString()
        if not self._writer.is_closing():
            self._writer.writelines([len(content).to_bytes(LENGTH_BYTES), content])

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with suppress(asyncio.IncompleteReadError, ConnectionError):  # the other end has died
            while True:
                length = int.from_bytes(await self._reader.readexactly(LENGTH_BYTES))
                yield await self._reader.readexactly(length)


class RemoteShard:
    """Rank 0's end."""

    def __init__(self, rank: int, frames: Frames) -> None:
        self._rank = rank
        self._frames = frames
        self._numbers = itertools.count()
        self._unanswered: dict[int, Future[pb.RankReply]] = {}
        self._listening = asyncio.create_task(self._listen())

    async def describe(self) -> pb.Identity:
        return (await self.ask(pb.RankOrder(describe=pb.Nothing()))).identity

    async def open(self, address: str, peer: pb.Identity) -> Chosen:
        try:
            reply = await self.ask(pb.RankOrder(open=pb.RankLink(address=address, peer=peer)))
        except ConnectionError as error:
            raise Unusable(str(error)) from None
        name = TransportChoice(reply.link.transport)
        return Chosen(name, reply.link.reason, RemoteTransport(self, reply.number))

    async def read(self, pages: Sequence[int]) -> AsyncIterator[pb.PageBytes]:
        for page in pages:
            for piece in (await self.ask(pb.RankOrder(read=page))).pieces:
                yield piece

    @contextmanager
    def being_read(self) -> Iterator[None]:
        self._send(pb.RankOrder(being_read=True))
        try:
            yield
        finally:
            self._send(pb.RankOrder(being_read=False))

    async def ask(self, order: pb.RankOrder) -> pb.RankReply:
        """A cancellation waits for the reply too."""
        reply = await outcome(self._send(order))
        if reply.HasField("failure"):
            raise ConnectionError(f"on rank {self._rank}, {reply.failure}")
        return reply

    def _send(self, order: pb.RankOrder) -> Future[pb.RankReply]:
        order.number = next(self._numbers)
        reply = self._unanswered[order.number] = Future()
        reply.set_running_or_notify_cancel()
        self._frames.send(order)
        return reply

    async def _listen(self) -> None:
        async for content in self._frames:
            reply = pb.RankReply.FromString(content)
            self._unanswered.pop(reply.number).set_result(reply)


@dataclass(frozen=True)
class RemoteTransport:
    shard: RemoteShard
    link: int

    async def pull(self, theirs: Sequence[int], ours: Sequence[int]) -> None:
        pull = pb.RankPull(link=self.link, theirs=theirs, ours=ours)
        await self.shard.ask(pb.RankOrder(pull=pull))

    async def close(self) -> None:
        await self.shard.ask(pb.RankOrder(close=self.link))


class ShardServer:
    """The other rank's end."""

    def __init__(self, transports: Transports, frames: Frames) -> None:
        self._transports = transports
        self._frames = frames
        self._links: dict[int, Chosen] = {}
        self._readers: list[AbstractContextManager[None]] = []
        self._running: set[asyncio.Task[pb.RankReply]] = set()

    async def run(self) -> None:
        """Until rank 0 has gone."""
        async for content in self._frames:
            order = pb.RankOrder.FromString(content)
            self._running.add(task := asyncio.create_task(self._obey(order)))
            task.add_done_callback(partial(self._answer, order.number))

    async def _obey(self, order: pb.RankOrder) -> pb.RankReply:
        transports = self._transports
        match order.WhichOneof("order"):
            case "describe":
                return pb.RankReply(identity=transports.identity)
            case "open":
                link = await transports.open(order.open.address, order.open.peer)
                self._links[order.number] = link
                return pb.RankReply(link=pb.LinkStatus(transport=link.name, reason=link.why))
            case "read":
                return pb.RankReply(pieces=[each async for each in transports.read([order.read])])
            case "pull" if order.pull.link in self._links:
                pull = order.pull
                await self._links[pull.link].transport.pull(list(pull.theirs), list(pull.ours))
            case "pull":
                raise ConnectionError(LINK_DOWN)
            case "close":
                await self._links.pop(order.close).transport.close()
            case "being_read" if order.being_read:
                self._readers.append(transports.being_read())
                self._readers[-1].__enter__()
            case "being_read":
                self._readers.pop().__exit__(None, None, None)
        return pb.RankReply()

    def _answer(self, number: int, task: asyncio.Task[pb.RankReply]) -> None:
        self._running.remove(task)
        # Closing a channel cancels its calls.
        error = ConnectionError(LINK_DOWN) if task.cancelled() else task.exception()
        reply = pb.RankReply(failure=describe_failure(error)) if error else task.result()
        reply.number = number
        self._frames.send(reply)
