"""What a check concludes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum

from tasuki.errors import StartupError


class Verdict(StrEnum):
    OK = "ok"
    ABSENT = "absent"  # not here, and not needed
    SKIPPED = "skipped"  # it depends on something that failed
    WARNING = "warning"  # `serve` would work, but worse than it could
    FAILED = "failed"


@dataclass(frozen=True)
class Finding:
    check: str
    verdict: Verdict
    detail: str
    remedy: str = ""


class Failure(Exception):
    """Ends a check."""

    def __init__(self, detail: str, remedy: str) -> None:
        super().__init__(detail)
        self.remedy = remedy

    def of(self, check: str) -> Finding:
        return Finding(check, Verdict.FAILED, str(self), self.remedy)


@contextmanager
def remedied(remedy: str) -> Iterator[None]:
    """Adds a remedy to the refusal that `serve` itself would give."""
    try:
        yield
    except StartupError as error:
        raise Failure(str(error), remedy) from None
