"""The life of a gateway's or a worker's process, whether it runs alone or under the launcher.

The launcher talks to it in lines of JSON on a socket: first its settings, and then each new list
of workers. The socket closes when the launcher dies, however it dies, and the process then exits.
A worker is the launcher of its other ranks.
"""

import asyncio
import os
import signal
import socket
import sys
import threading
from collections.abc import Awaitable, Callable
from queue import SimpleQueue
from typing import Any, NoReturn, TypeAlias, TypeVar

import msgspec
import structlog
import uvloop

from tasuki.errors import StartupError, first_cause
from tasuki.logs import configure_logs
from tasuki.settings import Loan, Registration

Settings = TypeVar("Settings")

LONGEST_TURN_S = 0.001  # with the GIL, while a thread that has tokens to pass on is waiting


class Started(msgspec.Struct, tag=True):
    address: str  # of its gRPC server
    id: str = ""  # from a worker
    status: dict[str, Any] = {}  # from the gateway
    loans: list[Loan | None] = []  # from a worker: each rank's, if it shares its GPU


class Refused(msgspec.Struct, tag=True):
    reason: str


Report: TypeAlias = Started | Refused


def encode_line(message: object) -> bytes:
    return msgspec.json.encode(message) + b"\n"


def describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    return (
        f"exited with status {code}" if code >= 0 else f"was ended by {signal.Signals(-code).name}"
    )


def child_command(module: str, channel: socket.socket) -> list[str]:
    """For a module that calls `run_child`."""
    return [sys.executable, "-P", "-m", module, str(channel.fileno())]


class Lifetime:
    def __init__(self, launcher: socket.socket | None) -> None:
        self._launcher = launcher
        self._last_word = threading.Lock()
        self.lines: SimpleQueue[bytes] = SimpleQueue()
        if launcher:  # a thread, so that a process that is busy loading still notices
            threading.Thread(target=self._listen, args=[launcher], daemon=True).start()

    def report(self, report: Report) -> None:
        if self._launcher:
            self._launcher.sendall(encode_line(report))
        elif isinstance(report, Refused):
            print(f"tasuki: {report.reason}", file=sys.stderr, flush=True)

    def refuse(self, reason: str) -> NoReturn:
        """From any thread. Of several reasons, only the first is given."""
        with self._last_word:
            try:
                self.report(Refused(reason))
            finally:
                self.exit(1)

    async def watch_workers(self, on_change: Callable[[list[Registration]], None]) -> None:
        while self._launcher:
            line = await asyncio.to_thread(self.lines.get)
            on_change(msgspec.json.decode(line, type=list[Registration]))

    def exit(self, code: int = 0) -> NoReturn:
        os._exit(code)  # threads that are blocked, or inside a kernel, cannot be joined

    def _listen(self, launcher: socket.socket) -> None:
        try:
            for line in launcher.makefile("rb"):
                self.lines.put(line)
        finally:
            self.exit()


async def until_stopped(drain: Callable[[], Awaitable[None]]) -> None:
    """SIGTERM begins to drain, and this returns when that is done. SIGINT does not wait."""
    terminated, interrupted, loop = asyncio.Event(), asyncio.Event(), asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, terminated.set)
    loop.add_signal_handler(signal.SIGINT, interrupted.set)

    async def drain_when_asked() -> None:
        await terminated.wait()
        await drain()
        interrupted.set()

    async with asyncio.TaskGroup() as tasks:
        draining = tasks.create_task(drain_when_asked())
        await interrupted.wait()
        draining.cancel()


Main: TypeAlias = Callable[[Settings, Lifetime], Awaitable[None]]


def run_alone(main: Main[Settings], settings: Settings) -> NoReturn:
    _run(main, settings, Lifetime(None))


def run_child(main: Main[Settings], kind: type[Settings]) -> NoReturn:
    configure_logs()
    lifetime = Lifetime(socket.socket(fileno=int(sys.argv[1])))
    _run(main, msgspec.json.decode(lifetime.lines.get(), type=kind), lifetime)


def _run(main: Main[Settings], settings: Settings, lifetime: Lifetime) -> NoReturn:
    async def run() -> None:
        # Until it is ready it has nothing to drain, and Ctrl-C should not wait for a load.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        try:
            await main(settings, lifetime)
        except* StartupError as errors:
            lifetime.refuse(str(first_cause(errors)))
        except* Exception:
            structlog.get_logger().exception("crashed")
        lifetime.exit(1)

    sys.setswitchinterval(LONGEST_TURN_S)
    uvloop.run(run())
    lifetime.exit(1)
