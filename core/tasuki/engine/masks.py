"""Grammars' masks, made on a thread that can be left behind.

llguidance's own limits let one mask take many seconds, and every stream would wait for it. So each
answer has an allowance of processor time, and fails when that runs out.
"""

import os
import threading
import time
from array import array
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from weakref import WeakKeyDictionary

from tasuki.scheduling.sequence import Guide

MOST_SAVED_S, EARNED_A_TOKEN_S = 0.25, 0.01
MOST_FOR_GUESSES_S = 0.002  # of one answer in one step. Later guesses get no token
LOOK_S = 0.02
LOWEST_PRIORITY = 19


@dataclass(frozen=True)
class Job:
    """What `Guide.allowed` takes."""

    guide: Guide
    tokens: "array[int]"
    start: int
    latest: int | None
    guessed: tuple[int, ...]


@dataclass
class Account:
    left_s: float = MOST_SAVED_S
    step_s: float = 0.0
    written: int = 0


class Masks:
    def __init__(self) -> None:
        self._accounts: WeakKeyDictionary[Guide, Account] = WeakKeyDictionary()
        self._maker: Maker | None = None

    def make(self, jobs: list[Job]) -> list[bytes]:
        """An answer's own row comes before its guesses."""
        accounts, masks = list(map(self._open, jobs)), list[bytes]()
        while (done := len(masks)) < len(jobs):
            self._maker = self._maker or Maker()
            masks += self._maker.make(list(zip(jobs[done:], accounts[done:], strict=True)))
            if len(masks) < len(jobs):
                jobs[len(masks)].guide.give_up()
                self._maker = None
        return masks

    def _open(self, job: Job) -> Account:
        account = self._accounts.setdefault(job.guide, Account())
        if not job.guessed:
            written = len(job.tokens) - job.start + (job.latest is not None)
            earned_s = EARNED_A_TOKEN_S * (written - account.written)
            account.left_s = min(account.left_s, MOST_SAVED_S) + earned_s
            account.written, account.step_s = written, 0
        return account


class Maker:
    """It takes a step's jobs together, since waking a thread costs more than most masks."""

    def __init__(self) -> None:
        self._work: SimpleQueue[list[tuple[Job, Account]]] = SimpleQueue()
        self._done: SimpleQueue[Exception | None] = SimpleQueue()
        self._masks: list[bytes] = []
        self._due = 0, float("inf")  # a job's number, and its deadline on the thread's clock
        self._abandoned, self._lock = False, threading.Lock()
        self._thread = threading.Thread(target=self._serve, name="masks", daemon=True)
        self._thread.start()
        self._clock = time.pthread_getcpuclockid(self._thread.ident or 0)

    def make(self, work: list[tuple[Job, Account]]) -> list[bytes]:
        """Fewer than were asked for, if the next has overrun. It is then of no more use."""
        self._masks, self._due = [], (0, float("inf"))
        self._work.put(work)
        while True:
            try:
                error = self._done.get(timeout=LOOK_S)
            except Empty:
                if self._abandon_if_overdue():
                    return self._masks
            else:
                if error:
                    raise error
                return self._masks

    def _abandon_if_overdue(self) -> bool:
        with self._lock:
            now, (number, due) = time.clock_gettime(self._clock), self._due
            if now > due and number == len(self._masks):
                os.setpriority(os.PRIO_PROCESS, self._thread.native_id or 0, LOWEST_PRIORITY)
                self._abandoned = True
        return self._abandoned

    def _serve(self) -> None:
        while True:
            try:
                for number, (job, account) in enumerate(self._work.get()):
                    mask = self._make(number, job, account)
                    with self._lock:
                        if self._abandoned:
                            return
                        self._masks.append(mask)
            except Exception as error:
                self._done.put(error)
            else:
                self._done.put(None)

    def _make(self, number: int, job: Job, account: Account) -> bytes:
        if job.guessed and account.step_s > MOST_FOR_GUESSES_S:
            return job.guide.nothing
        began = time.thread_time()
        self._due = number, began + (MOST_SAVED_S if job.guessed else account.left_s)
        mask = job.guide.allowed(job.tokens, job.start, job.latest, job.guessed)
        account.step_s += (spent_s := time.thread_time() - began)
        account.left_s -= 0 if job.guessed else spent_s
        if account.left_s < 0:
            job.guide.give_up()
            return job.guide.nothing
        return mask
