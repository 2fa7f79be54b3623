"""How a process that the launcher started talks to it: a line of JSON at a time, on a socket.

The first line down is the process's settings. The socket closes when the launcher dies, however
it dies, and the process then exits.
"""

import asyncio
import os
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
from tasuki.settings import Loan

Message = TypeVar("Message")


class Started(msgspec.Struct, tag=True):
    address: str  # of its gRPC server
    status: dict[str, Any] = {}  # from the gateway
    loan: Loan | None = None  # from a worker that shares its GPU


class Refused(msgspec.Struct, tag=True):
    reason: str


Report: TypeAlias = Started | Refused


def encode_line(message: object) -> bytes:
    return msgspec.json.encode(message) + b"\n"


class Parent:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._lines: SimpleQueue[bytes] = SimpleQueue()
        # A thread, so that a process that is busy loading still notices.
        threading.Thread(target=self._listen, name="parent", daemon=True).start()

    async def receive(self, kind: type[Message]) -> Message:
        return msgspec.json.decode(await asyncio.to_thread(self._lines.get), type=kind)

    def report(self, report: Report) -> None:
        self._socket.sendall(encode_line(report))

    def _listen(self) -> None:
        try:
            for line in self._socket.makefile("rb"):
                self._lines.put(line)
        finally:
            os._exit(0)


def run_child(kind: type[Message], main: Callable[[Message, Parent], Awaitable[None]]) -> NoReturn:
    configure_logs()
    parent = Parent(int(sys.argv[1]))

    async def run() -> NoReturn:
        code = 1
        try:
            await main(await parent.receive(kind), parent)
            code = 0
        except* StartupError as errors:
            parent.report(Refused(str(first_cause(errors))))
        except* Exception:
            structlog.get_logger().exception("crashed")
        os._exit(code)  # threads that are blocked, or inside a kernel, cannot be joined

    uvloop.run(run())
    raise AssertionError("unreachable")
