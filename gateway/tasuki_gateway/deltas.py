"""The one stream of events that every API's replies are made from."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from tasuki.request import Finish
from tasuki_gateway.ask import Tool


class Kind(Enum):
    TEXT = auto()
    REASONING = auto()
    CALL = auto()  # a call begins
    ARGUMENTS = auto()  # more of the latest call's
    END = auto()


@dataclass(frozen=True)
class Call:
    index: int
    id: str
    tool: Tool  # made up, if the model has named one that it was not given


class Logprob(NamedTuple):
    token: int
    spelling: bytes
    value: float | None  # a prompt's first token has none
    rivals: tuple["Logprob", ...] = ()

    @property
    def text(self) -> str:
        """Part of a character is written as OpenAI does, so that no two tokens read alike."""
        try:
            return self.spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.spelling)


@dataclass(frozen=True)
class Ending:
    finish: Finish
    stop: str | None = None  # the string that matched


@dataclass(slots=True)
class Delta:
    choice: int
    kind: Kind
    text: str = ""
    call: Call | None = None
    logprobs: tuple[Logprob, ...] = ()  # of the tokens since the delta before
    ending: Ending | None = None


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    reasoning_tokens: int


@dataclass(frozen=True)
class Timings:
    queue_ms: float
    prefill_ms: float
    transfer_ms: float
    ttft_ms: float
    prefill_worker: str | None
    decode_worker: str
    transport: str | None
    migrations: int


@dataclass(frozen=True)
class Summary:
    usage: Usage
    timings: Timings


class Piece(NamedTuple):
    """All that has been written since the piece before. Only the last has a summary."""

    deltas: list[Delta]
    summary: Summary | None


@dataclass(slots=True)
class CallPart:
    call: Call
    opens: bool
    arguments: str = ""


@dataclass(slots=True)
class Said:
    """Deltas of one choice, joined, for the APIs that do not keep their order."""

    text: str = ""
    reasoning: str = ""
    calls: list[CallPart] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    ending: Ending | None = None


def gather(deltas: Iterable[Delta]) -> dict[int, Said]:
    choices: dict[int, Said] = {}
    for delta in deltas:
        said = choices.get(delta.choice) or choices.setdefault(delta.choice, Said())
        said.logprobs += delta.logprobs
        if delta.kind is Kind.TEXT:
            said.text += delta.text
        elif delta.kind is Kind.REASONING:
            said.reasoning += delta.text
        elif delta.call:
            if delta.kind is Kind.CALL or not said.calls:
                said.calls.append(CallPart(delta.call, opens=delta.kind is Kind.CALL))
            said.calls[-1].arguments += delta.text
        else:
            said.ending = delta.ending
    return choices
