"""Keeps processes running."""

import asyncio
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import msgspec
import psutil
import structlog

from tasuki.child import (
    Refused,
    Report,
    Started,
    child_command,
    describe_exit,
    encode_line,
    until_stopped,
)
from tasuki.errors import StartupError, first_cause
from tasuki.launcher.private_redis import PrivateRedis

log = structlog.get_logger()

STOP_GRACE_S = 3.0
LONGEST_PAUSE_S = 10.0  # between restarts of a process that keeps dying
STEADY_AFTER_S = 30.0


class Supervised:
    def __init__(
        self,
        name: str,
        package: str,
        settings: Callable[[], object],
        on_change: Callable[[], None],
        files: tuple[int, ...] = (),
        needs: "Supervised | None" = None,
    ) -> None:
        """`on_change` is called after each start of the process, and whenever `started` changes.
        With `needs`, the process runs only while that one is ready."""
        self.name = name
        self._settings = settings
        self._needs = needs
        self._ready = asyncio.Event()
        self._ended = asyncio.Event()
        self.started: Started | None = None
        self._package = package
        self._files = files
        self._on_change = on_change
        self._writer: asyncio.StreamWriter | None = None
        self._process: asyncio.subprocess.Process | None = None
        self._ever_started = self._retired = False

    def send(self, message: object) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(encode_line(message))

    def retire(self) -> None:
        """Let it end, and do not start it again."""
        self._retired = True

    async def drain(self) -> None:
        if self._process:
            with suppress(ProcessLookupError):
                self._process.terminate()
            await self._process.wait()

    async def kill_if_frozen(self, patience: float) -> NoReturn:
        """A process that has been stopped cannot run its own watchdog."""
        tick, frozen_s = min(patience / 4, 1), 0.0
        while True:
            await asyncio.sleep(tick)
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                process = self._process
                stopped = process and psutil.Process(process.pid).status() == psutil.STATUS_STOPPED
                frozen_s = frozen_s + tick if stopped else 0
                if process and frozen_s >= patience:
                    log.error("frozen", child=self.name)
                    process.kill()

    async def keep_running(self) -> None:
        """Until cancelled. Only a failure to start the first time is fatal."""
        pause = 0.0
        while not self._retired:
            began = time.monotonic()
            reason = await (self._run_beside(self._needs) if self._needs else self._run_once())
            if reason is None or self._retired:
                continue
            if not self._ever_started:
                raise StartupError(reason)
            if time.monotonic() - began > STEADY_AFTER_S:
                pause = 0.0
            # When everything is signalled at once, the launcher's own signal is not far behind.
            await asyncio.sleep(0.05)
            if not self._retired:
                log.error("restarting", child=self.name, reason=reason)
            await asyncio.sleep(pause)
            pause = min(2 * pause + 0.25, LONGEST_PAUSE_S)

    async def _run_beside(self, needed: "Supervised") -> str | None:
        """None if the process was stopped because the one that it needs had ended."""
        while not needed.started:
            await needed._ready.wait()
        async with asyncio.TaskGroup() as group:
            running = group.create_task(self._run_once())
            lost = group.create_task(needed._ended.wait())
            running.add_done_callback(lambda _: lost.cancel())
            lost.add_done_callback(lambda _: running.cancel())
        return None if running.cancelled() else running.result()

    async def _run_once(self) -> str:
        """Returns why the process ended."""
        settings = self._settings()
        ours, theirs = socket.socketpair()
        with theirs:
            process = self._process = await asyncio.create_subprocess_exec(
                *child_command(self._package, theirs),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=(theirs.fileno(), *self._files),
                process_group=0,  # Ctrl-C is for the launcher, which stops the others in order
            )
        try:
            reader, self._writer = await asyncio.open_connection(sock=ours, limit=1 << 24)
            self.send(settings)
            self._on_change()
            refusal = await self._listen(reader)
            code = await process.wait()
            return refusal or f"{self.name} {describe_exit(code)}"
        finally:
            ready, self.started = bool(self.started), None
            self._ready.clear()
            self._ended.set()
            await _stop(process, ready)
            self._process = None
            if self._writer:
                self._writer.close()
            self._on_change()

    async def _listen(self, reader: asyncio.StreamReader) -> str | None:
        with suppress(ConnectionError):
            async for line in reader:
                report = msgspec.json.decode(line, type=Report)
                if isinstance(report, Refused):
                    return report.reason
                self.started, self._ever_started = report, True
                self._ended.clear()
                self._ready.set()
                self._on_change()
        return None


async def supervise(
    listening: socket.socket,
    gateways: list[Supervised],
    workers: list[Supervised],
    redis: PrivateRedis | None,
    patience: float,
) -> None:
    """Until a signal says to stop, or one of them fails to start."""
    children = gateways + workers

    def retire() -> None:
        listening.close()  # or connections would queue on our copy of it
        for child in children:
            child.retire()

    async def drain() -> None:
        """The workers go last. Other gateways may have streams on them too."""
        retire()
        for stage in (gateways, workers):
            await asyncio.gather(*(child.drain() for child in stage))

    try:
        async with asyncio.TaskGroup() as group:
            # In the order of stopping, so that none warns of losing what it depends on.
            stages: list[list[asyncio.Task[None]]] = [
                [group.create_task(child.kill_if_frozen(patience)) for child in children],
                [group.create_task(child.keep_running()) for child in gateways],
                [group.create_task(child.keep_running()) for child in workers],
                [group.create_task(redis.keep_running())] if redis else [],
            ]
            await until_stopped(drain)
            log.info("stopping")
            retire()
            for tasks in filter(None, stages):
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
    except* StartupError as errors:
        raise first_cause(errors) from None


async def _stop(process: asyncio.subprocess.Process, ready: bool) -> None:
    with suppress(ProcessLookupError):
        # One that is not ready has no handler yet, and would answer SIGINT with a traceback.
        process.send_signal(signal.SIGINT if ready else signal.SIGTERM)
        try:
            async with asyncio.timeout(STOP_GRACE_S):
                await process.wait()
        except TimeoutError:
            process.kill()
            await process.wait()
