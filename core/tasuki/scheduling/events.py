"""What the scheduler tells the rest of the worker."""

from dataclasses import dataclass
from typing import TypeAlias

from tasuki.request import Finish, Problem, PromptReport, Request, Score
from tasuki.scheduling.sources import Source


@dataclass(frozen=True, slots=True)
class Token:
    id: str
    token: int
    finish: Finish | None = None
    report: PromptReport | None = None  # with the first token, and again whenever it has changed
    score: Score | None = None


@dataclass(frozen=True, slots=True)
class Scored:
    """The next token of a prompt."""

    id: str
    score: Score


@dataclass(frozen=True, slots=True)
class Failed:
    id: str
    problem: Problem


@dataclass(frozen=True, slots=True)
class FirstToken:
    token: int
    report: PromptReport
    score: Score | None = None


@dataclass(frozen=True, slots=True)
class Ready:
    """The next pages of a hold are final, and the peer may copy them."""

    id: str
    pages: tuple[int, ...]
    last: bool
    first_token: FirstToken | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Fetch:
    """An order to fill `pages` from a peer. It holds its own reference to each, until it ends.

    If the source is for the whole prompt, the peer computes it and samples the first token.
    Otherwise the peer only exports what it has cached.
    """

    id: str
    request: Request
    source: Source
    first_page: int  # the index of the first that the sequence lacks
    pages: tuple[int, ...]

    @property
    def peer(self) -> str:
        return self.source.peer

    @property
    def computes(self) -> bool:
        return self.source.end == len(self.request.prompt)


@dataclass(frozen=True, slots=True)
class Abandoned:
    """A fetch is no longer wanted."""

    fetch: Fetch


Event: TypeAlias = Token | Scored | Failed | Ready | Fetch | Abandoned
