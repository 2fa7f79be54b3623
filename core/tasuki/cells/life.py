"""The nursery's process, and the cells that it forks."""

import gc
import os
import pickle
import resource
import signal
import socket
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from tasuki import host

MEMORY, STACK = 2 << 30, 4 << 20
NICER_BY = 2


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    with suppress(OSError):  # if memory runs out, the kernel is to take a cell and not a service
        Path("/proc/self/oom_score_adj").write_text("1000")
    threading.stack_size(STACK)
    # Nobody waits for a cell. A service manager signals every process, and ours must drain.
    for each in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(each, signal.SIG_IGN)
    orders, state = socket.socket(fileno=int(sys.argv[1])), pickle.load(sys.stdin.buffer)()
    gc.freeze()  # or a cell's collections would copy every page
    while files := socket.recv_fds(orders, 1, 1)[1]:
        with Connection(files[0]) as connection:
            if not os.fork():
                orders.close()
                Life(connection, state).live()


class Life:
    """A thread's priority can only fall. So one whose work was slow is replaced after it."""

    def __init__(self, connection: Connection, state: object) -> None:
        self._connection, self._state = connection, state
        self._usual = self._nice = self._nicest = os.nice(0)

    def live(self) -> NoReturn:
        host.end_with_parent(signal.SIGKILL)
        signal.signal(signal.SIGVTALRM, self._give_way)
        self._connection.send(None)
        while True:
            self._nice, self._thread = self._usual, threading.Thread(target=self._serve)
            self._thread.start()
            self._thread.join()

    def _serve(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGVTALRM])  # it must wake the other
        try:
            while self._nice == self._usual:
                work, (most_s, prompt_s, self._nicest) = self._connection.recv()
                signal.setitimer(signal.ITIMER_PROF, most_s)  # whose signal ends the process
                signal.setitimer(signal.ITIMER_VIRTUAL, prompt_s, prompt_s)
                result = work(self._state)
                for timer in (signal.ITIMER_PROF, signal.ITIMER_VIRTUAL):
                    signal.setitimer(timer, 0)
                self._connection.send(result)
        except BaseException:  # as a panic in Rust is
            os._exit(1)

    def _give_way(self, *_: object) -> None:
        self._nice = max(self._usual, min(self._nice + NICER_BY, self._nicest))
        with suppress(OSError):  # it has just ended
            os.setpriority(os.PRIO_PROCESS, self._thread.native_id or 0, self._nice)


if __name__ == "__main__":
    main()
