"""One request to send, and a round of them."""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

Tokens: TypeAlias = "array[int]"
Messages: TypeAlias = list[dict[str, Any]]

BLOCK = 16  # the grain at which a repeated opening is noticed


@dataclass(frozen=True)
class Call:
    tokens: Tokens  # the prompt, or for a chat an estimate of it
    max_tokens: int
    kind: str = ""  # first tokens are also reported by kind
    content: str | Messages | None = None  # sent in place of the tokens
    ignore_eos: bool = True
    at: float = 0.0  # seconds into the round
    reusable: int = 0  # tokens that an unbounded cache would have


@dataclass(frozen=True)
class Round:
    calls: list[Call]
    primers: list[Call] = field(default_factory=list)  # sent first, and not measured
    # Streams that run throughout. Their gaps while a call awaits its first token are what counts.
    bystanders: list[Call] = field(default_factory=list)


def mark_reusable(calls: Iterable[Call]) -> Iterator[Call]:
    """From the work alone: going by a server's own count would let a poor cache earn more time."""
    seen: set[int] = set()
    for call in calls:
        name = reusable = 0
        for end in range(BLOCK, len(call.tokens) + 1, BLOCK):
            name = hash((name, call.tokens[end - BLOCK : end].tobytes()))
            if name in seen:
                reusable = end
            seen.add(name)
        yield replace(call, reusable=reusable)
