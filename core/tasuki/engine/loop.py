"""The engine's thread: the only one that touches the scheduler."""

import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import TypeAlias

from tasuki.engine.runner import Runner
from tasuki.scheduling.events import Event
from tasuki.scheduling.scheduler import Scheduler

Command: TypeAlias = Callable[[Scheduler], None]
Outbox: TypeAlias = Callable[[list[Event]], object]


class Engine:
    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self._scheduler = scheduler
        self._runner = runner
        # Bounded by the gateway's limit on open requests, each of which sends a few commands.
        self._inbox: SimpleQueue[Command | None] = SimpleQueue()
        self.load = scheduler.load()  # a snapshot, which any thread may read

    def submit(self, command: Command) -> None:
        """From any thread. The command runs before the next step is planned."""
        self._inbox.put(command)

    def stop(self) -> None:
        self._inbox.put(None)

    def run(self, outbox: Outbox) -> None:
        busy = False
        while self._obey(wait=not busy):
            busy = self.step(outbox)

    def step(self, outbox: Outbox) -> bool:
        """False if there was nothing to do."""
        began = time.monotonic()
        plan = self._scheduler.plan(began)
        self._publish(outbox)
        if not plan:
            self._runner.rest()
            return False
        tokens = self._runner.run(plan)
        self._scheduler.apply(plan, tokens, began, time.monotonic())
        self._publish(outbox)
        return True

    def _obey(self, wait: bool) -> bool:
        while wait or not self._inbox.empty():
            command, wait = self._inbox.get(), False
            if command is None:
                return False
            command(self._scheduler)
        return True

    def _publish(self, outbox: Outbox) -> None:
        self.load = self._scheduler.load()
        if events := self._scheduler.take_events():
            outbox(events)
