"""Making cells, and giving them work. A cell ends when it is dropped, or outspends an allowance."""

import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Generic, NamedTuple, TypeVar, cast

from tasuki import host

State = TypeVar("State")
Result = TypeVar("Result")


class Allowance(NamedTuple):
    """Of processor time, for one piece of work."""

    most_s: float
    prompt_s: float  # each time that it has had this much, its priority falls
    nicest: int  # where that ends


class CellDied(Exception):
    """Its work crashed it, or took too long."""


class Cell(Generic[State]):
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        try:
            connection.recv()
        except (EOFError, ConnectionError):
            raise ChildProcessError("a cell did not start") from None

    @property
    def died_idle(self) -> bool:
        return self._connection.poll()

    def run(self, work: Callable[[State], Result], allowance: Allowance) -> Result:
        """Both the work and its result are pickled, on a socket that only we and the cell hold.
        What a client sent is only ever a value inside them."""
        try:
            self._connection.send((work, allowance))
            return cast(Result, self._connection.recv())
        except (EOFError, ConnectionError):
            raise CellDied from None


class Nursery(Generic[State]):
    """A process that makes a state once, and forks cells that each have a copy of it. Unlike a
    service, it has no threads to make forking unsafe."""

    _next: Connection

    def __init__(self, prepare: Callable[[], State]) -> None:
        self._prepare = pickle.dumps(prepare)
        self._lock = threading.Lock()
        self._start()

    def cell(self) -> Cell[State]:
        """From any thread. The next is forked ahead, so that nobody waits for that."""
        cell = self._take()
        return self._take() if cell.died_idle else cell

    def _take(self) -> Cell[State]:
        with self._lock:
            if self._process.poll() is not None:
                self._start()
            connection, self._next = self._next, self._order()
        return Cell(connection)

    def _order(self) -> Connection:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            socket.send_fds(self._orders, [b"."], [theirs.fileno()])
            return Connection(ours.detach())

    def _start(self) -> None:
        self._orders, theirs = socket.socketpair()
        with theirs, os.fdopen(host.anonymous_file("nursery"), "w+b") as preparation:
            preparation.write(self._prepare)
            preparation.seek(0)
            # What Rust says as it dies could quote a request. Ctrl-C is for us, since we drain.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tasuki.cells.life", str(theirs.fileno())],
                stdin=preparation,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self._next = self._order()
