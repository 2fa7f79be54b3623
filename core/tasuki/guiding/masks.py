"""A step's masks. It waits only briefly for them, and goes on without an answer whose is late."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import wait
from typing import NamedTuple

from tasuki.guiding.masker import Account, Job, Masker, usual_s
from tasuki.request import Problem


class Follower:
    """The scheduler's `Guide` for one answer."""

    def __init__(self, masker: Masker) -> None:
        self.masker = masker
        self.missed: int | None = None
        self._account = Account()
        self._latest = Job(self._account, (), mask=masker.first)

    @property
    def problem(self) -> Problem | None:
        return self._account.problem

    @property
    def busy(self) -> bool:
        return self._latest.mask is None

    def end(self) -> None:
        self._account.ended = True

    def job(self, written: Sequence[int], guessed: tuple[int, ...]) -> Job:
        """It is made already, if the last step that asked for it had to go on without."""
        if guessed:
            return Job(self._account, written, guessed)
        if len(written) != len(self._latest.written):
            self._latest = Job(self._account, written)
        return self._latest


class Row(NamedTuple):
    follower: Follower
    position: int  # of the token that it samples
    written: Sequence[int]
    guessed: tuple[int, ...] = ()


def make_masks(rows: Sequence[Row]) -> list[bytes]:
    """One that is late allows nothing."""
    jobs = [row.follower.job(row.written, row.guessed) for row in rows]
    unmade = defaultdict[Masker, list[Job]](list)
    for row, job in zip(rows, jobs, strict=True):
        if job.mask is None:
            unmade[row.follower.masker].append(job)
    wait([masker.make(each) for masker, each in unmade.items()], usual_s(len(rows)))
    masks = [job.mask for job in jobs]
    for row, mask in zip(rows, masks, strict=True):
        if not row.guessed:
            row.follower.missed = None if mask else row.position
    return [mask or row.follower.masker.nothing for row, mask in zip(rows, masks, strict=True)]
