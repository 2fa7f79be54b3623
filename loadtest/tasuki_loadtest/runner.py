"""Sends one round to one server."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from tasuki.terminal import printable
from tasuki_loadtest.clients.interface import Failure, Reply
from tasuki_loadtest.clients.targets import Target
from tasuki_loadtest.work.calls import Call, Round
from tasuki_loadtest.work.prose import Spelling

WATCH_S = 0.05
SHORTEST_LULL_S = 0.2  # in which a server can finish tidying up
SETTLED_TOKENS = 16  # a bystander is in its stride


@dataclass
class Played:
    replies: list[Reply] = field(default_factory=list)  # those that ended
    bystanders: list[Reply] = field(default_factory=list)
    cut_short: bool = False
    # The client's own health: how late it woke, and the share of a core that it used.
    lags: list[float] = field(default_factory=list)
    busy: float = 0.0


class Clock:
    def __init__(self) -> None:
        self._zero = time.perf_counter()

    def now(self) -> float:
        return time.perf_counter() - self._zero

    def skip(self, seconds: float) -> None:
        self._zero -= seconds


class Runner:
    def __init__(self, target: Target, spelling: Spelling, go_on: Callable[[Reply], bool]) -> None:
        """`go_on` is told of each reply, and may end the round."""
        self._target = target
        self._spelling = spelling
        self._go_on = go_on
        self._clock = Clock()
        self._played = Played()
        self._open: set[asyncio.Task[None]] = set()

    async def prime(self, round: Round) -> str | None:
        """Returns why a primer failed."""
        for call in round.primers:
            await self._send(reply := Reply(call, 0))
            if reply.failure:
                return reply.failure
        return None

    async def play(self, round: Round, concurrency: int | None, skip_lulls: bool) -> Played:
        """With `skip_lulls`, the clock jumps ahead while nothing is open. Arrivals have no memory,
        so that changes no figure, and a low rate takes far less time to measure."""
        self._clock = Clock()
        async with self._watching(), self._beside(round.bystanders), asyncio.TaskGroup() as tasks:
            offering = tasks.create_task(self._offer(round.calls, concurrency, skip_lulls, tasks))
            self._open.add(offering)
        self._played.replies.sort(key=lambda reply: reply.sent)
        return self._played

    async def _offer(
        self, calls: list[Call], concurrency: int | None, skip_lulls: bool, tasks: asyncio.TaskGroup
    ) -> None:
        places, start = asyncio.Semaphore(concurrency or len(calls)), self._clock.now()
        for call in calls:
            while (wait := start + call.at - self._clock.now()) > 0:
                if skip_lulls and wait > SHORTEST_LULL_S and len(self._open) == 1:
                    self._clock.skip(wait - SHORTEST_LULL_S)
                await asyncio.sleep(min(wait, SHORTEST_LULL_S))
            await places.acquire()
            self._open.add(task := tasks.create_task(self._measure(call)))
            task.add_done_callback(self._open.discard)
            task.add_done_callback(lambda _: places.release())

    async def _measure(self, call: Call) -> None:
        await self._send(reply := Reply(call, self._clock.now()))
        self._played.replies.append(reply)
        if not self._go_on(reply):
            self._played.cut_short = True
            for task in self._open:
                task.cancel()

    async def _send(self, reply: Reply) -> None:
        try:
            async with asyncio.timeout(self._target.timeout_s):
                await self._target.client.send(reply, self._spelling, self._clock)
        except Failure as error:
            reply.failure = printable(str(error))
        except TimeoutError:
            reply.failure = f"no whole answer within {self._target.timeout_s:g} s"
        finally:
            reply.ended = self._clock.now()

    @asynccontextmanager
    async def _beside(self, bystanders: list[Call]) -> AsyncIterator[None]:
        replies = self._played.bystanders = [Reply(call, self._clock.now()) for call in bystanders]
        async with asyncio.TaskGroup() as tasks:
            streams = [tasks.create_task(self._send(reply)) for reply in replies]
            while any(len(x.arrivals) < SETTLED_TOKENS and not x.ended for x in replies):  # noqa: ASYNC110
                await asyncio.sleep(WATCH_S)
            yield
            # A gap is known only once it has ended.
            until = self._clock.now()
            while any(not x.ended and x.arrivals[-1] < until for x in replies):  # noqa: ASYNC110
                await asyncio.sleep(WATCH_S)
            for stream in streams:
                stream.cancel()

    @asynccontextmanager
    async def _watching(self) -> AsyncIterator[None]:
        async def watch() -> None:
            while True:
                asleep = time.perf_counter()
                await asyncio.sleep(WATCH_S)
                self._played.lags.append(time.perf_counter() - asleep - WATCH_S)

        began, used = time.perf_counter(), time.process_time()
        watcher = asyncio.create_task(watch())
        try:
            yield
        finally:
            watcher.cancel()
        self._played.busy = (time.process_time() - used) / max(time.perf_counter() - began, WATCH_S)
