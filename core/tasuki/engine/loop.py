"""The engine's thread: the only one that touches the scheduler."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import TypeAlias

from tasuki.engine.runner import Launched, Runner
from tasuki.scheduling.events import Event
from tasuki.scheduling.scheduler import Scheduler
from tasuki.scheduling.steps import Plan

Command: TypeAlias = Callable[[Scheduler], None]
Outbox: TypeAlias = Callable[[list[Event]], object]


@dataclass(frozen=True, slots=True)
class Step:
    plan: Plan
    launched: Launched
    began: float


class Engine:
    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self._scheduler = scheduler
        self._runner = runner
        # Bounded by the gateway's limit on open requests, each of which sends a few commands.
        self._inbox: SimpleQueue[Command | None] = SimpleQueue()
        self._running: Step | None = None
        self.last_ended = 0.0
        self.busy_s = 0.0
        self.load = scheduler.load()  # a snapshot, which any thread may read
        self.busy_since: float | None = None  # for the watchdog

    def submit(self, command: Command) -> None:
        """From any thread. The command runs before the next step is planned."""
        self._inbox.put(command)

    def wake(self) -> None:
        """From any thread, when a sequence may be able to go on."""
        self.submit(lambda _: None)

    def stop(self) -> None:
        self._inbox.put(None)

    def run(self, outbox: Outbox) -> None:
        patience: float | None = 0
        while self._obey(patience):
            self.busy_since = time.monotonic()
            if self.step(outbox):
                self.busy_s += time.monotonic() - self.busy_since
                patience = 0
            else:
                patience = self._runner.rest()
            self.busy_since = None

    def step(self, outbox: Outbox) -> bool:
        """False if there was nothing to do.

        A step is launched before the one before it is read, so a device never waits for the host.
        """
        plan = self._scheduler.plan(time.monotonic())
        now = time.monotonic()  # a draft model's time is not the step's
        self._publish(outbox)
        running, self._running = self._running, None
        step = Step(plan, self._runner.launch(plan), now) if plan else None
        if running:
            self._apply(running, outbox)
        if step and step.launched.sampled.done():
            self._apply(step, outbox)
        else:
            self._running = step
        return bool(plan or running)

    def _apply(self, step: Step, outbox: Outbox) -> None:
        tokens, scores = step.launched.sampled.read(), step.launched.scores()
        began, self.last_ended = max(step.began, self.last_ended), time.monotonic()
        self._scheduler.apply(step.plan, tokens, began, self.last_ended, scores)
        self._publish(outbox)

    def _obey(self, patience: float | None) -> bool:
        """Runs every command, having waited that long for the first. False if told to stop."""
        try:
            while command := self._inbox.get(timeout=patience):
                command(self._scheduler)
                patience = 0
        except Empty:
            return True
        return False

    def _publish(self, outbox: Outbox) -> None:
        self.load = self._scheduler.load()
        if events := self._scheduler.take_events():
            outbox(events)
