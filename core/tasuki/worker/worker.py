"""The event loop's side of an engine: it sends commands, and acts on the engine's events."""

import asyncio
import os
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import TypeAlias

import structlog

from tasuki.engine.build import LoadedEngine
from tasuki.engine.loop import Command
from tasuki.scheduling.events import Abandoned, Event, Failed, Fetch, FirstToken, Ready, Token
from tasuki.settings import WorkerSettings
from tasuki.transfer.interface import Copier
from tasuki.wire.channels import describe_failure
from tasuki.wire.v1 import worker_pb2 as pb
from tasuki.worker.fetching import Handoff
from tasuki.worker.links import LinkEnd, Links

log = structlog.get_logger()

News: TypeAlias = Token | Ready | Failed


class Worker:
    def __init__(self, id: str, settings: WorkerSettings, loaded: LoadedEngine) -> None:
        self.options = settings.options
        self.engine = loaded.engine
        self.memory = loaded.memory
        self.loan = loaded.loan
        self.copier = Copier()
        self.identity = pb.Identity(
            id=id,
            role=settings.role,
            pid=os.getpid(),
            cache_identity=loaded.cache_identity,
            pages_file=loaded.memory.file,
            max_model_len=loaded.limits.context,
            device=str(loaded.kernels.device),
            kernels=loaded.kernels.description,
            gpu_pages=pb.GpuHandle(**asdict(handle)) if (handle := loaded.memory.handle) else None,
            page_size=loaded.kernels.page_size,
            page_bytes=loaded.kernels.page_bytes,
        )
        transport, secret = settings.options.transport, settings.secret
        self.links = Links(
            LinkEnd(loaded.cache_identity, self.memory, self.copier, transport, secret)
        )
        self._listeners: dict[str, Callable[[News], None]] = {}
        self._fetches: dict[str, asyncio.Task[float | None]] = {}

    async def run(self) -> None:
        """Raises if the engine does: a worker that cannot step must exit, and be started afresh."""
        post = asyncio.get_running_loop().call_soon_threadsafe
        try:
            await asyncio.to_thread(self.engine.run, lambda events: post(self._dispatch, events))
        finally:
            self.engine.stop()

    def start(self, id: str, command: Command, listener: Callable[[News], None]) -> None:
        """Run a command that makes a sequence. The caller must `cancel` it, even once it ends."""
        self._listeners[id] = listener
        self.engine.submit(command)

    def cancel(self, id: str) -> None:
        if self._listeners.pop(id, None):
            self.engine.submit(lambda scheduler: scheduler.cancel(id))

    def _dispatch(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, Fetch):
                task = self._fetches[event.id] = asyncio.create_task(self._fetch(event))
                # A callback, because a task that is cancelled before it starts runs no code.
                task.add_done_callback(partial(self._end_fetch, event))
            elif isinstance(event, Abandoned):
                if event.id in self._fetches:
                    self._fetches[event.id].cancel()
            elif listener := self._listeners.get(event.id):
                listener(event)

    async def _fetch(self, fetch: Fetch) -> float | None:
        link = self.links.up.get(fetch.peer)
        if link is None:
            return None
        transport = link.status.transport

        def deliver(first: FirstToken) -> None:
            self.engine.submit(lambda it: it.receive_first_token(fetch, first, transport))

        try:
            return await Handoff(fetch, link, deliver).run(caller=self.identity.id)
        except Exception as error:  # whatever went wrong, computing it here is still right
            link.status.failures += 1
            reason = describe_failure(error)
            log.warning("handoff failed", request=fetch.request.id, peer=fetch.peer, reason=reason)
            return None

    def _end_fetch(self, fetch: Fetch, task: asyncio.Task[float | None]) -> None:
        del self._fetches[fetch.id]
        transfer_ms = None if task.cancelled() else task.result()
        self.engine.submit(lambda scheduler: scheduler.end_fetch(fetch, transfer_ms))
