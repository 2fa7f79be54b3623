"""A worker's other ranks, as rank 0 starts and watches them. The loss of any ends the worker."""

import asyncio
import contextvars
import socket
import subprocess
import threading
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import NoReturn

import msgspec
import structlog

from tasuki import host
from tasuki.child import Lifetime, Refused, Report, child_command, describe_exit, encode_line
from tasuki.engine.collectives import Wiring
from tasuki.settings import Loan, Shard, WorkerSettings
from tasuki.transfer.remote import Frames, RemoteShard

log = structlog.get_logger()


@dataclass(frozen=True)
class RankSettings:
    worker: WorkerSettings  # with this rank's placement
    shard: Shard
    # Descriptors that it inherits.
    meeting: int
    steps: int
    orders: int


class OtherRank:
    def __init__(self, settings: RankSettings, shard: RemoteShard, lifetime: Lifetime) -> None:
        """On the main thread, since the process is killed when the thread that started it ends."""
        self.shard = shard
        self.loan: Future[Loan | None] = Future()  # known once it is ready
        self._name = f"rank {settings.shard.rank}"
        self._lifetime = lifetime
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                child_command("tasuki.worker.rank", theirs),
                stdin=subprocess.DEVNULL,
                pass_fds=(theirs.fileno(), settings.meeting, settings.steps, settings.orders),
                process_group=0,  # Ctrl-C is for rank 0
            )
            ours.sendall(encode_line(settings))
        # A thread, because the others may all be waiting for that rank.
        watch = contextvars.copy_context().run
        threading.Thread(target=watch, args=(self._watch, ours), daemon=True).start()

    async def watch_for_freezing(self, patience: float) -> NoReturn:
        """It has half of the watchdog's time, so that the blame does not go to a step that is
        waiting for it. Ticks are counted, so that time spent suspended is no overrun."""
        tick = min(patience / 8, 1)
        while True:
            answer, silent_s = asyncio.create_task(self.shard.describe()), 0.0
            while not answer.done():
                if silent_s >= patience / 2:
                    self._lose(f"has not answered for {patience / 2:g} s")
                await asyncio.sleep(tick)
                silent_s += tick

    def _watch(self, reports: socket.socket) -> NoReturn:
        with suppress(ConnectionError):
            for line in reports.makefile("rb"):
                report = msgspec.json.decode(line, type=Report)
                if isinstance(report, Refused):
                    self._lifetime.refuse(f"on {self._name}, {report.reason}")
                self.loan.set_result(report.loans[0])
        self._lose(describe_exit(self._process.wait()))

    def _lose(self, how: str) -> NoReturn:
        log.error("rank lost", why=f"{self._name} {how}", pid=self._process.pid)
        self._lifetime.refuse(f"{self._name} {how}")


@dataclass(frozen=True)
class Ranks:
    others: tuple[OtherRank, ...]
    wiring: Wiring | None


ALONE = Ranks((), None)


async def start_ranks(settings: WorkerSettings, lifetime: Lifetime) -> Ranks:
    places = settings.placement.ranks
    if len(places) == 1:
        return ALONE
    meeting, others, steps = host.anonymous_file("ranks"), [], []
    for rank, placement in enumerate(places[1:], 1):
        our_steps, their_steps = socket.socketpair()
        our_orders, their_orders = socket.socketpair()
        with their_steps, their_orders:
            own = replace(settings, name=f"{settings.name}-rank{rank}", placement=placement)
            files = meeting, their_steps.fileno(), their_orders.fileno()
            shard = RemoteShard(rank, await Frames.on(our_orders))
            told = RankSettings(own, Shard(rank, len(places)), *files)
            others.append(OtherRank(told, shard, lifetime))
        steps.append(Connection(our_steps.detach()))
    return Ranks(tuple(others), Wiring(Shard(0, len(places)), meeting, steps))
