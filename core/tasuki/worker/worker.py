"""The event loop's side of an engine: it sends commands, and acts on the engine's events."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeAlias, TypeVar

from tasuki.engine.loop import Engine
from tasuki.guiding.masker import NO_CELL, TOO_COMPLEX
from tasuki.kernels.pages import PageMemory
from tasuki.model.grammars import BadGrammar
from tasuki.scheduling.events import Abandoned, Event, Failed, Fetch, Ready, Scored, Token
from tasuki.scheduling.scheduler import Scheduler
from tasuki.scheduling.sequence import Guide
from tasuki.settings import WorkerSettings
from tasuki.transfer.sharded import ShardedTransports
from tasuki.wire.v1 import worker_pb2 as pb
from tasuki.worker.fetching import Handoff
from tasuki.worker.guiding import Guides
from tasuki.worker.links import Links

Begin: TypeAlias = Callable[[Scheduler, Guide | None], None]  # makes a sequence
News: TypeAlias = Token | Scored | Ready | Failed
Answer = TypeVar("Answer")


class Opener(NamedTuple):
    gateway: str
    tenant: str
    batch: bool


class Worker:
    def __init__(
        self,
        identity: pb.Identity,
        settings: WorkerSettings,
        engine: Engine,
        memory: PageMemory,
        transports: ShardedTransports,
        guides: Guides,
    ) -> None:
        self.identity = identity
        self.options = settings.options
        self.engine = engine
        self.memory = memory
        self.transports = transports
        self.links = Links(identity, transports, settings.cluster)
        self.draining = False
        self.open_requests: Counter[Opener] = Counter()
        self._listeners: dict[str, Callable[[News], None]] = {}
        self._fetches: dict[Fetch, asyncio.Task[None]] = {}
        self._guides = guides
        self._compiling: set[asyncio.Task[None]] = set()
        self._idle_since = self._backlog_s = 0.0
        self._stirred = asyncio.Event()

    @property
    def idle_s(self) -> float:
        return 0 if self._listeners else time.monotonic() - self._idle_since

    async def pause(self, seconds: float, if_idle: float) -> None:
        """For loops that report on the engine. The longer pause ends when there is news."""
        await asyncio.sleep(seconds)
        if self.idle_s > if_idle and not self.draining:
            self._stirred.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(if_idle - seconds):
                    await self._stirred.wait()
                await asyncio.sleep(0 if self.draining else seconds)  # its work goes first

    def begin_draining(self) -> None:
        self.draining = True
        self._stirred.set()

    async def run(self) -> None:
        """Raises if the engine does: a worker that cannot step must exit, and be started afresh."""
        post = asyncio.get_running_loop().call_soon_threadsafe
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self.links.roster.run())
                await asyncio.to_thread(
                    self.engine.run, lambda events: post(self._dispatch, events)
                )
        finally:
            self.engine.stop()

    def start(
        self, id: str, grammar: str, tenant: str, begin: Begin, listener: Callable[[News], None]
    ) -> None:
        """The caller must `cancel` the sequence, even once it ends."""
        self._listeners[id] = listener
        self._stirred.set()
        if grammar:
            task = asyncio.create_task(self._start_guided(id, grammar, tenant, begin))
            self._compiling.add(task)
            task.add_done_callback(self._compiling.discard)
        else:
            self.engine.submit(lambda scheduler: begin(scheduler, None))

    def cancel(self, id: str) -> None:
        if self._listeners.pop(id, None):
            self._idle_since = time.monotonic()
            self.engine.submit(lambda scheduler: scheduler.cancel(id))

    async def ask(self, question: Callable[[Scheduler], Answer]) -> Answer:
        """It is answered between two steps."""
        answer: Future[Answer] = Future()
        answer.set_running_or_notify_cancel()
        self.engine.submit(lambda scheduler: answer.set_result(question(scheduler)))
        return await asyncio.wrap_future(answer)

    async def backlog_s(self, patience_s: float) -> float:
        """Of interactive prompts. If a step outlasts that patience, it is the answer before."""

        def measure(scheduler: Scheduler) -> None:
            self._backlog_s = scheduler.backlog_s(batch=False)

        with suppress(TimeoutError):
            async with asyncio.timeout(patience_s):
                await self.ask(measure)
        return self._backlog_s

    async def _start_guided(self, id: str, grammar: str, tenant: str, begin: Begin) -> None:
        try:
            guide = await self._guides.make(grammar, tenant)
        except BadGrammar:  # the gateway has checked all but what depends on the vocabulary
            self._dispatch([Failed(id, TOO_COMPLEX)])
        except (OSError, RuntimeError):  # the second, for want of a thread
            self._dispatch([Failed(id, NO_CELL)])
        else:
            if id in self._listeners:
                self.engine.submit(lambda scheduler: begin(scheduler, guide))

    def _dispatch(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, Fetch):
                task = self._fetches[event] = asyncio.create_task(self._fetch(event))
                # A callback, because a task that is cancelled before it starts runs no code.
                task.add_done_callback(partial(self._end_fetch, event))
            elif isinstance(event, Abandoned):
                if event.fetch in self._fetches:
                    self._fetches[event.fetch].cancel()
            elif listener := self._listeners.get(event.id):
                listener(event)

    async def _fetch(self, fetch: Fetch) -> None:
        if link := self.links.up.get(fetch.peer):
            await Handoff(fetch, link, self.identity.page_size, self.engine.submit).run()

    def _end_fetch(self, fetch: Fetch, _: asyncio.Task[None]) -> None:
        del self._fetches[fetch]
        self.engine.submit(lambda scheduler: scheduler.fetches.end(fetch))
