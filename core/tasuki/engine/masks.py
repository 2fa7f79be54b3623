"""Grammars' masks, made on a thread that can be left behind.

llguidance's own limits let one mask take many seconds, and every stream would wait for it. So each
answer has an allowance of processor time, and fails when that runs out. After such a failure its
key's answers may save far less for a while, or many bad grammars would each stall every stream.
"""

import os
import threading
import time
from array import array
from collections import defaultdict
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from weakref import WeakKeyDictionary

from tasuki.scheduling.sequence import Guide

MOST_SAVED_S, EARNED_A_TOKEN_S = 0.25, 0.01
MOST_FOR_GUESSES_S = 0.002  # of one answer in one step. Later guesses get no token
MOST_SAVED_ON_PROBATION_S, PROBATION_S = 0.025, 10
LOOK_S = 0.005
LOWEST_PRIORITY = 19


@dataclass(frozen=True)
class Job:
    """What `Guide.allowed` takes, and whose it is."""

    guide: Guide
    tokens: "array[int]"
    start: int
    latest: int | None
    guessed: tuple[int, ...]
    tenant: str = ""


@dataclass
class Standing:
    """Of one key."""

    failed_at: float = float("-inf")

    @property
    def most_saved_s(self) -> float:
        lately = time.monotonic() - self.failed_at < PROBATION_S
        return MOST_SAVED_ON_PROBATION_S if lately else MOST_SAVED_S


@dataclass
class Account:
    standing: Standing
    left_s: float = MOST_SAVED_S
    step_s: float = 0.0
    written: int = 0

    def open_step(self, job: Job) -> None:
        written = len(job.tokens) - job.start + (job.latest is not None)
        earned_s = EARNED_A_TOKEN_S * (written - self.written)
        self.left_s = min(self.left_s, self.standing.most_saved_s) + earned_s
        self.written, self.step_s = written, 0

    def fail(self, guide: Guide) -> None:
        guide.give_up()
        self.standing.failed_at = time.monotonic()


class Masks:
    def __init__(self) -> None:
        self._accounts: WeakKeyDictionary[Guide, Account] = WeakKeyDictionary()
        self._standings = defaultdict[str, Standing](Standing)
        self._maker: Maker | None = None

    def make(self, jobs: list[Job]) -> list[bytes]:
        """An answer's own row comes before its guesses."""
        accounts, masks = list(map(self._account, jobs)), list[bytes]()
        while (done := len(masks)) < len(jobs):
            self._maker = self._maker or Maker()
            masks += self._maker.make(list(zip(jobs[done:], accounts[done:], strict=True)))
            if len(masks) < len(jobs):
                accounts[len(masks)].fail(jobs[len(masks)].guide)
                self._maker = None
        return masks

    def _account(self, job: Job) -> Account:
        return self._accounts.setdefault(job.guide, Account(self._standings[job.tenant]))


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
        if not job.guessed:
            account.open_step(job)
        elif account.step_s > MOST_FOR_GUESSES_S:
            return job.guide.nothing
        began = time.thread_time()
        allowed_s = account.standing.most_saved_s if job.guessed else account.left_s
        self._due = number, began + allowed_s
        mask = job.guide.allowed(job.tokens, job.start, job.latest, job.guessed)
        account.step_s += (spent_s := time.thread_time() - began)
        account.left_s -= 0 if job.guessed else spent_s
        if account.left_s < 0:
            account.fail(job.guide)
            return job.guide.nothing
        return mask
