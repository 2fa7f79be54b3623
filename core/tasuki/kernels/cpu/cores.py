"""How the workers on one machine share its cores.

Each worker says on a shared board whether it has work. Its threads read the board between parts
of a kernel, so a core changes hands in a fraction of a millisecond, with no message sent.
"""

import fcntl
import mmap
import os
import struct
import time
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from tasuki import host
from tasuki.errors import StartupError
from tasuki.kernels.cpu.native import Array, at, atomic_load, compiled
from tasuki.settings import Role

IDLE, PREFILLING, DECODING = range(3)
SEATS = 32
SWEEP_S = 0.25


class CoreBoard:
    """A seat is held by a lock on its byte of the file, which it closes. Death frees it too."""

    def __init__(self, file: int, role: Role, cores: int) -> None:
        size = SEATS * np.dtype(np.int64).itemsize
        os.ftruncate(file, size)
        self.states = np.frombuffer(mmap.mmap(file, size), np.int64)
        self.cores = cores
        self._file = file
        weakref.finalize(self, os.close, file)
        self._busy = DECODING if role is Role.DECODE else PREFILLING
        self._swept = 0.0
        seat = next(filter(self._take, range(SEATS)), None)
        if seat is None:
            raise StartupError(f"{SEATS} workers are already sharing these cores")
        self.seat = seat
        self.lend()

    @staticmethod
    def of_this_host(role: Role) -> "CoreBoard":
        """Shared by all of this user's workers that may run on the same cores."""
        cores, allowed = host.usable_cores(), sorted(os.sched_getaffinity(0))
        label = f"cores-{cores}-{zlib.crc32(repr(allowed).encode()):x}"
        return CoreBoard(host.shared_file(label), role, cores)

    @property
    def quiet(self) -> bool:
        return not self.states.any()

    @contextmanager
    def in_turn(self) -> Iterator[None]:
        fcntl.flock(self._file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)

    def claim(self) -> None:
        self.states[self.seat] = self._busy
        if (now := time.monotonic()) > self._swept + SWEEP_S:
            self._swept = now
            self._free_the_cores_of_the_dead()

    def lend(self) -> None:
        self.states[self.seat] = IDLE

    def _free_the_cores_of_the_dead(self) -> None:
        for seat, state in enumerate(self.states.tolist()):
            if state != IDLE and seat != self.seat and self._take(seat):
                self.states[seat] = IDLE
                self._lock(seat, fcntl.F_UNLCK)

    def _take(self, seat: int) -> bool:
        try:
            self._lock(seat, fcntl.F_WRLCK)
        except BlockingIOError:
            return False
        return True

    def _lock(self, seat: int, kind: int) -> None:
        fcntl.fcntl(self._file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, 0, seat, 1, 0))


@compiled
def allowance(states: Array, seat: int, cores: int) -> int:
    """How many threads the worker in `seat` may run now.

    Busy roles halve the cores, and decode has the odd one. A role's busy workers share equally.
    """
    own = atomic_load(at(states, seat))
    alike = ahead = others = 0
    for other in range(len(states)):
        state = atomic_load(at(states, other))
        alike += state == own
        ahead += state == own and other < seat
        others += state != own and state != IDLE
    if others:
        cores = (cores + (own == DECODING)) // 2
    alike = max(alike, 1)
    return max(1, cores // alike + (ahead < cores % alike))
