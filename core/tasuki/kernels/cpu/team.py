"""The threads that run a program.

A call is divided into parts, which any thread may take, and whoever finishes the last part opens
the next call. Nobody waits for a thread that holds no part, as they would at a barrier. So helpers
can leave and join in the middle of a step, when the cores are lent or taken back.

Each thread first takes its own run of parts, so that it finds its rows in its own cache.
"""

import os
import threading
import weakref
from typing import Any

import numba
import numpy as np

from tasuki.kernels.cpu.cores import CoreBoard, allowance
from tasuki.kernels.cpu.native import (
    OPTIONS,
    Array,
    at,
    atomic_add,
    atomic_load,
    atomic_store,
    compare_and_swap,
    compiled,
    read_byte,
    words_at,
    write_byte,
    yield_core,
)
from tasuki.kernels.cpu.program import (
    FIXED_NS,
    NEXT_CALL,
    ROW_COUNT,
    ROW_NS,
    Program,
    cacheable,
    run_part,
    zeros,
)

# The team's shared words. UNCLAIMED counts the open call's free parts, or is FINISHED.
# From TAKEN on, there is a count for each run.
UNCLAIMED, UNFINISHED, CALL, PARTS, RUNS, TAKEN = range(6)
FINISHED = -1
# The columns of the helpers' table, in which row 0 stands for the leader.
AWAKE, WAKE_PIPE = range(2)

SMALLEST_SHARED_NS = 3_000  # below this, passing data between cores costs more than it saves
LONGEST_PART_NS = 200_000  # bounds the wait for a lent core
SPINS_BEFORE_YIELD = 20_000  # by now the thread that we wait for has probably lost its core


class Team:
    """The thread that calls `run` leads. Helpers sleep between programs, and never take the GIL."""

    def __init__(self, board: CoreBoard) -> None:
        self._board = board
        state = zeros(TAKEN + board.cores, dtype=np.int64)
        state[UNCLAIMED] = FINISHED
        helpers = np.zeros((board.cores, 2), np.int64)
        self._shared = state, helpers, board.states, board.seat
        self._lead = _entry(_lead, (0, *self._shared))
        serve = _entry(_serve, (0, 0, *self._shared))
        for thread in range(1, board.cores):
            listen, helpers[thread, WAKE_PIPE] = os.pipe()
            weakref.finalize(self, os.close, int(helpers[thread, WAKE_PIPE])).atexit = False
            arguments = serve, thread, listen, *self._shared
            threading.Thread(target=_help, args=arguments, name="kernels", daemon=True).start()

    def run(self, program: Program) -> None:
        self._board.claim()
        self._lead(program.address, *self._shared)


def _entry(function: Any, example: tuple[Any, ...]) -> Any:
    signature = tuple(map(numba.typeof, example))
    return numba.njit(signature, nogil=True, cache=True, **OPTIONS)(cacheable(function))


def _help(serve: Any, thread: int, listen: int, *shared: Any) -> None:
    serve(thread, listen, *shared)
    os.close(listen)


def _lead(first_call: int, state: Array, helpers: Array, board: Array, seat: int) -> None:
    _open(state, first_call, allowance(board, seat, len(helpers)))
    while True:
        threads = allowance(board, seat, len(helpers))
        if atomic_load(at(state, UNCLAIMED)) > 1:
            _wake(helpers, threads)
        if not _take_part(state, 0, threads):
            return


def _serve(thread: int, listen: int, state: Array, helpers: Array, board: Array, seat: int) -> None:
    while read_byte(listen) != 0:
        while True:
            threads = allowance(board, seat, len(helpers))
            if thread >= threads or not _take_part(state, thread, threads):
                break
        atomic_store(at(helpers, thread, AWAKE), 0)


@compiled
def _wake(helpers: Array, threads: int) -> None:
    for thread in range(1, threads):
        if not atomic_load(at(helpers, thread, AWAKE)):
            atomic_store(at(helpers, thread, AWAKE), 1)
            write_byte(helpers[thread, WAKE_PIPE])


@compiled
def _take_part(state: Array, thread: int, threads: int) -> bool:
    """Do one part, if one comes free soon. False once the program has finished."""
    for _ in range(SPINS_BEFORE_YIELD):
        unclaimed = atomic_load(at(state, UNCLAIMED))
        if unclaimed == FINISHED:
            return False
        if unclaimed and compare_and_swap(at(state, UNCLAIMED), unclaimed, unclaimed - 1):
            # The call cannot change while we hold one of its parts.
            call = words_at(state[CALL])
            run_part(call, _choose_part(state, thread), state[PARTS], thread, state[RUNS])
            if atomic_add(at(state, UNFINISHED), -1) == 1:
                _open(state, call[NEXT_CALL], threads)
            return True
    yield_core()
    return True


@compiled
def _choose_part(state: Array, thread: int) -> int:
    """The caller has claimed one, so some run has it."""
    parts, runs = state[PARTS], state[RUNS]
    run = thread % runs
    while True:
        part: int = parts * run // runs + atomic_add(at(state, TAKEN + run), 1)
        if part < parts * (run + 1) // runs:
            return part
        run = (run + 1) % runs


@compiled
def _open(state: Array, address: int, threads: int) -> None:
    """Offer the parts of the first call, from this one on, that has any rows."""
    while address:
        call = words_at(address)
        rows = words_at(call[ROW_COUNT])[0]
        if rows:
            cost = call[FIXED_NS] + rows * call[ROW_NS]
            rounds = 1 + cost // (threads * LONGEST_PART_NS)
            parts = max(1, min(threads * rounds, cost // SMALLEST_SHARED_NS))
            state[CALL], state[PARTS], state[UNFINISHED] = address, parts, parts
            state[RUNS] = threads
            for run in range(threads):
                state[TAKEN + run] = 0
            atomic_store(at(state, UNCLAIMED), parts)
            return
        address = call[NEXT_CALL]
    atomic_store(at(state, UNCLAIMED), FINISHED)
