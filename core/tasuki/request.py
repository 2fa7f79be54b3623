"""A validated request, as the gateway hands it to workers."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

# Below this, dividing logits by the temperature only amplifies rounding.
GREEDY_BELOW = 1e-5
MOST_RIVALS = 20
LEAST_LOGPROB = -9999.0  # JSON has no infinity, and no NaN


@dataclass(frozen=True, slots=True)
class Sampling:
    """How to choose each token. The defaults leave the model's distribution as it is."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    seed: int = 0

    @property
    def greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW or self.top_k == 1 or self.top_p == 0

    @property
    def penalised(self) -> bool:
        return (self.repetition_penalty, self.frequency_penalty, self.presence_penalty) != (1, 0, 0)


@dataclass(frozen=True, slots=True)
class Request:
    id: str
    prompt: tuple[int, ...]
    max_tokens: int
    sampling: Sampling = Sampling()
    stop_tokens: frozenset[int] = frozenset()
    tenant: str = ""  # requests share cached pages only within a tenant
    resumed: int = 0  # tokens at the end of `prompt` that another worker wrote as the answer
    batch: bool = False  # it only fills the slack, and yields to other work
    prefill_keeps: bool = False  # after a handoff, whose copy of the pages is worth caching
    min_tokens: int = 0  # of the whole answer, before a stop token may come
    logit_bias: tuple[tuple[int, float], ...] = ()
    grammar: str = ""  # which the whole answer must match
    logprobs: int | None = None  # how many rivals each token's score is to have
    scores_prompt: bool = False  # its tokens get scores too, from the second on
    trace: str = ""  # the span that it is part of, as a traceparent header

    @property
    def asked(self) -> int:
        """Tokens of the client's own prompt."""
        return len(self.prompt) - self.resumed


class Score(NamedTuple):
    """A token, and then the likeliest ones in its place."""

    tokens: tuple[int, ...]
    logprobs: tuple[float, ...]

    @staticmethod
    def floored(tokens: list[int], logprobs: list[float]) -> "Score":
        return Score(tuple(tokens), tuple(max(LEAST_LOGPROB, each) for each in logprobs))


class Problem(NamedTuple):
    """Why a worker gave a request up."""

    reason: str
    detail: str = ""  # may quote the request, so only its client sees it
    invalid: bool = False  # the request is at fault, and would fail again


class Finish(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    TOOL_CALLS = "tool_calls"  # only the gateway can tell


@dataclass(slots=True)
class PromptReport:
    """Where a prompt's KV cache came from, and how long that took."""

    cached_tokens: int = 0  # computed by nobody for this request
    queue_ms: float = 0.0
    prefill_ms: float = 0.0
    transfer_ms: float = 0.0
    prefill_worker: str | None = None
    transport: str | None = None
