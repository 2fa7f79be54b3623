"""Makes the masks of one grammar, in a cell.

llguidance's limits do not bound a mask's time, and only a process can be stopped. Its answers
share a lexer, which grows until it fails. So when a cell is lost, they are tried one by one in a
new one, and only an answer that fails with a new cell to itself is at fault.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from tasuki.cells.nursery import Allowance, Cell, CellDied, Nursery
from tasuki.guiding.matching import Matching, Question, Reply
from tasuki.model.grammars import BadGrammar
from tasuki.request import Problem

MOST_SAVED_S, EARNED_A_TOKEN_S = 0.25, 0.01  # of processor time, for each answer
USUAL_S, USUAL_A_MASK_S = 0.005, 0.0002
COMPILING = Allowance(most_s=20, prompt_s=0.05, nicest=10)
TOO_COMPLEX = Problem("the grammar is too complex to follow", invalid=True)
TOO_SLOW = TOO_COMPLEX._replace(detail="it takes too long")
NO_CELL = Problem("no process could be started for the grammar")


def usual_s(masks: int) -> float:
    """What so many take at the most, unless a grammar is dear."""
    return USUAL_S + USUAL_A_MASK_S * masks


@dataclass(eq=False)
class Account:
    """Of one answer."""

    left_s: float = MOST_SAVED_S
    problem: Problem | None = None
    ended: bool = False

    def charge(self, spent_s: float) -> None:
        self.left_s = min(self.left_s, MOST_SAVED_S) + EARNED_A_TOKEN_S - spent_s
        if self.left_s < 0:
            self.problem = TOO_SLOW


@dataclass(eq=False)
class Job:
    """The mask of the token after those that are written, and then those that are guessed."""

    account: Account
    written: Sequence[int]
    guessed: tuple[int, ...] = ()
    mask: bytes | None = None  # until it is made


class Masker:
    """All that waits for its cell runs on a thread of its own, in order."""

    def __init__(self, nursery: Nursery[Matching], lark: str, on_made: Callable[[], None]) -> None:
        self.first = self.nothing = b""  # two masks, once it has compiled
        self._nursery, self._lark, self._on_made = nursery, lark, on_made
        self._cell: Cell[Matching] | None = None
        self._read: dict[Account, int] = {}  # tokens that the cell has
        self._thread = ThreadPoolExecutor(1, "masks")

    def compile(self) -> Future[object]:
        return self._thread.submit(self._open)

    def make(self, jobs: list[Job]) -> Future[None]:
        """A step's jobs go together, since waking a process costs more than most masks."""
        return self._thread.submit(self._make, jobs)

    def _make(self, jobs: list[Job]) -> None:
        live = [job for job in jobs if not (job.account.ended or job.account.problem)]
        alone = len(live) == 1 and not self._cell
        if live and (problem := self._try(live)):
            self._cell, self._read = None, {}
            for job in (job for job in live if not job.guessed):
                if alone:
                    job.account.problem = problem
                else:
                    self._make([job])
        for job in jobs:
            job.mask = job.mask or self.nothing
        self._on_made()

    def _try(self, jobs: list[Job]) -> Problem | None:
        """Returns why it failed."""
        try:
            replies = self._ask(self._cell or self._open(), jobs)
        except CellDied:
            return TOO_SLOW
        except BadGrammar:
            return TOO_COMPLEX
        except OSError:
            return NO_CELL
        if detail := next((reply.problem for reply in replies if reply.problem), None):
            return TOO_COMPLEX._replace(detail=detail)
        for job, reply in zip(jobs, replies, strict=True):
            if not job.guessed:
                job.account.charge(reply.spent_s)
            job.mask = None if job.account.problem else reply.mask
        return None

    def _ask(self, cell: Cell[Matching], jobs: list[Job]) -> list[Reply]:
        questions = []
        for job in jobs:
            unread = list(job.written[self._read.get(job.account, 0) :])
            questions.append(Question(id(job.account), unread, job.guessed))
            self._read[job.account] = len(job.written)
        asking = {job.account for job in jobs}
        ended = [account for account in self._read if account.ended and account not in asking]
        for account in ended:
            del self._read[account]
        tokens = sum(len(question.unread) for question in questions)
        allowance = Allowance(MOST_SAVED_S + EARNED_A_TOKEN_S * tokens, usual_s(len(jobs)), 19)
        work = partial(Matching.reply, questions=questions, ended=list(map(id, ended)))
        return cell.run(work, allowance)

    def _open(self) -> Cell[Matching]:
        cell = self._nursery.cell()
        if not (first := cell.run(partial(Matching.compile, lark=self._lark), COMPILING)):
            raise BadGrammar
        self._cell, self.first, self.nothing = cell, first, bytes(len(first))
        return cell
