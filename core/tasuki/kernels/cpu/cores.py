"""How the workers on one machine share its cores.

Each worker says on a shared board whether it has work. Its threads read the board between parts
of a kernel, so a core changes hands in a fraction of a millisecond, with no message sent.
"""

import mmap
import os

import numpy as np

from tasuki.kernels.cpu.native import Array, at, atomic_load, compiled
from tasuki.settings import Role, Seat

IDLE, PREFILLING, DECODING = range(3)


class CoreBoard:
    def __init__(self, seat: Seat, role: Role) -> None:
        size = seat.workers * Seat.BOARD_BYTES
        os.ftruncate(seat.board_file, size)
        self.states = np.frombuffer(mmap.mmap(seat.board_file, size), np.int64)
        self.seat = seat.number
        self.cores = seat.cores
        self._busy = DECODING if role is Role.DECODE else PREFILLING
        self.lend()

    def claim(self) -> None:
        self.states[self.seat] = self._busy

    def lend(self) -> None:
        self.states[self.seat] = IDLE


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
