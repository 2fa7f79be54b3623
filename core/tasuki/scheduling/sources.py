"""The choice between computing a prompt's pages and fetching them. Each role makes its own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from tasuki.scheduling.pace import Pace


@dataclass(frozen=True)
class Prefix:
    """A worker that is thought to have the start of a prompt cached."""

    worker: str
    tokens: int


@dataclass(frozen=True)
class Source:
    """A peer that is to supply the KV cache of the prompt's first `end` tokens."""

    peer: str
    end: int
    prefix: Prefix | None = None  # if it is to compute them: where it might find some
    otherwise: "Sourcing | None" = None  # if it is only to export them, and has too few


@dataclass(frozen=True)
class Outlook:
    """What is known once a request has its pages. Queues count only more urgent prompts."""

    cached: int
    length: int
    pace: Pace
    local_queue_s: float
    remote_queue_s: Mapping[str, float]  # what this worker has already asked of each peer
    alone: bool = False  # no other request has pages here


Sourcing: TypeAlias = Callable[[Outlook], Source | None]
