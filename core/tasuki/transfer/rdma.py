"""The `nixl` transport: one-sided reads, by RDMA where there is a fabric and by TCP otherwise."""

import asyncio
import atexit
import importlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeAlias

import torch

from tasuki.kernels.pages import PageMemory
from tasuki.kernels.tensors.stream import activate
from tasuki.transfer.interface import Unusable, consecutive, outcome
from tasuki.wire.v1 import worker_pb2 as pb

# Without RDMA, a read advances only while both ends poll. NIXL's own thread would spin a core.
BUSY_POLL_S, IDLE_POLL_S = 0.0002, 0.02
PROOF_DEADLINE_S = 4.0
UCX_DEFAULTS = {
    # Its shared memory fails between containers, and we have our own for where that would work.
    "UCX_TLS": "^sm",
    "UCX_TCP_TX_SEG_SIZE": "1m",
    "UCX_TCP_RX_SEG_SIZE": "1m",
    "UCX_LOG_LEVEL": "fatal",  # its errors reach us as exceptions, and its own logs are not JSON
    "NIXL_LOG_LEVEL": "FATAL",
}

Span: TypeAlias = tuple[int, int, int]  # address, bytes, device


class Agent:
    """A worker's NIXL agent. It has no locks, so only its own thread calls it."""

    def __init__(self, name: str, memory: PageMemory, loopback_only: bool) -> None:
        # Left alone it listens on every interface, and takes another container's loopback for ours.
        devices = {"UCX_NET_DEVICES": "lo" if loopback_only else "^lo"}
        for variable, value in (UCX_DEFAULTS | devices).items():
            os.environ.setdefault(variable, value)
        block = memory.block
        activate(block.device)
        try:
            nixl = importlib.import_module("nixl")
            self.nixl = nixl.nixl_agent(name, nixl.nixl_agent_config(enable_prog_thread=False))
            self.nixl.register_memory(block)
            metadata = self.nixl.get_agent_metadata()
        except ImportError:
            raise Unusable("it is not installed: pip install '.[nixl]'") from None
        except Exception as error:  # its errors share no base class
            raise Unusable(f"its agent cannot start: {error}") from None
        self.advertised = pb.NixlMemory(
            agent=metadata, address=block.data_ptr(), size=block.nbytes, gpu=block.device.index
        )
        self._peers: dict[object, str] = {}  # by link
        self._readers = 0  # peers that may be reading our pages now
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any], bool]] = SimpleQueue()
        self._reads: list[tuple[Any, Future[Any]]] = []
        self._serving = True
        self._thread = threading.Thread(None, self._serve, "nixl", [block.device], daemon=True)
        self._thread.start()
        atexit.register(self._stop)

    def submit(self, work: Callable[[], Any], *, transfer: bool = False) -> Future[Any]:
        """For a `transfer`, `work` gives its handle, and the future ends only when it does."""
        future: Future[Any] = Future()
        self._jobs.put((work, future, transfer))
        return future

    def meet(self, link: object, peer: pb.Identity) -> None:
        """On the agent's thread. A peer can be met again before its old link's reads have ended."""
        self.nixl.add_remote_agent(peer.nixl.agent)
        self._peers[link] = peer.id

    def part(self, link: object) -> None:
        """It may be called twice, or for a link that never met its peer."""
        if (peer := self._peers.pop(link, None)) and peer not in self._peers.values():
            self.nixl.remove_remote_agent(peer)

    @contextmanager
    def attentive(self) -> Iterator[None]:
        self._readers += 1
        self.submit(lambda: None)  # ends the idle pause
        try:
            yield
        finally:
            self._readers -= 1

    def _stop(self) -> None:
        """A thread that is inside NIXL as the interpreter ends would abort the process."""
        self._serving = False
        self._thread.join(PROOF_DEADLINE_S)

    def _serve(self, device: torch.device) -> None:
        activate(device)  # on a thread with no CUDA context, UCX silently does without NVLink
        while self._serving:
            with suppress(Empty):
                pause = BUSY_POLL_S if self._reads or self._readers else IDLE_POLL_S
                self._start(*self._jobs.get(timeout=pause))
            with suppress(Exception):  # a read that this concerns reports it too
                self.nixl.get_new_notifs()
            self._reads = [read for read in self._reads if self._goes_on(*read, begun=True)]

    def _start(self, work: Callable[[], Any], future: Future[Any], transfer: bool) -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            result = work()
        except Exception as error:
            future.set_exception(ConnectionError(f"NIXL failed: {error}"))
            return
        if not transfer:
            future.set_result(result)
        elif self._goes_on(result, future, begun=False):
            self._reads.append((result, future))

    def _goes_on(self, handle: Any, future: Future[Any], begun: bool) -> bool:
        try:
            state = self.nixl.check_xfer_state(handle) if begun else self.nixl.transfer(handle)
        except Exception as error:
            state = str(error)
        if state == "PROC":
            return True
        with suppress(Exception):
            handle.release()
        if state == "DONE":
            future.set_result(None)
        else:
            future.set_exception(ConnectionError(f"NIXL failed: {state}"))
        return False


class NixlTransport:
    """NIXL cannot stop a read. One from a frozen peer keeps its pages out of use until it ends."""

    def __init__(self, peer: pb.Identity, memory: PageMemory, agent: Agent) -> None:
        self._peer = peer
        self._pages = memory.pages
        self._agent = agent
        self._reads: set[Future[Any]] = set()

    @staticmethod
    async def open(peer: pb.Identity, memory: PageMemory, agent: Agent) -> "NixlTransport":
        if not peer.HasField("nixl"):
            raise Unusable("the peer has no NIXL agent")
        transport = NixlTransport(peer, memory, agent)
        try:
            async with asyncio.timeout(PROOF_DEADLINE_S):
                await transport._prove()
        except OSError as error:
            await transport.close()
            raise Unusable(str(error) or "a trial read from the peer did not finish") from None
        return transport

    async def pull(self, theirs: Sequence[int], ours: Sequence[int]) -> None:
        size, gpu = self._pages.shape[1], self._pages.device.index or 0
        runs = list(consecutive(theirs, ours))
        targets = [(self._pages[target].data_ptr(), count * size, gpu) for _, target, count in runs]
        if runs:
            offsets = [source * size for source, _, _ in runs]
            await outcome(self._read(targets, not self._pages.is_cpu, offsets))

    async def close(self) -> None:
        """The peer is forgotten once its last read has ended, which is not waited for."""
        agent, reads = self._agent, self._reads

        def forget(_: object = None) -> None:
            if not reads:
                agent.submit(lambda: agent.part(self))

        for read in list(reads):
            read.add_done_callback(forget)
        forget()

    async def _prove(self) -> None:
        nixl, expected = self._agent.nixl, PageMemory.signature(self._peer.id)
        found = torch.zeros_like(expected)

        def prepare() -> Any:
            self._agent.meet(self, self._peer)
            return nixl.register_memory(found)

        registered = await asyncio.wrap_future(self._agent.submit(prepare))
        target = found.data_ptr(), found.nbytes, 0
        read = self._read([target], False, [self._peer.nixl.size - found.nbytes])
        # This also keeps `found` alive, should the read outlast our patience.
        read.add_done_callback(
            lambda _: self._agent.submit(lambda: (nixl.deregister_memory(registered), found))
        )
        await asyncio.wrap_future(read)
        if not found.equal(expected):
            raise ConnectionError("a trial read from the peer did not arrive intact")

    def _read(self, targets: list[Span], to_gpu: bool, offsets: list[int]) -> Future[Any]:
        nixl, theirs = self._agent.nixl, self._peer.nixl
        sizes = (size for _, size, _ in targets)
        sources = [
            (theirs.address + at, n, theirs.gpu) for at, n in zip(offsets, sizes, strict=True)
        ]

        def describe() -> Any:
            local = nixl.get_xfer_descs(targets, "VRAM" if to_gpu else "DRAM")
            remote = nixl.get_xfer_descs(sources, "VRAM" if theirs.HasField("gpu") else "DRAM")
            return nixl.initialize_xfer("READ", local, remote, self._peer.id)

        read = self._agent.submit(describe, transfer=True)
        self._reads.add(read)
        read.add_done_callback(self._reads.discard)
        return read
