"""What the user has asked to measure."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any


class Api(StrEnum):
    COMPLETIONS = "completions"
    CHAT = "chat"


@dataclass(frozen=True)
class Load:
    """Requests arrive at `rate` a second, or `concurrency` are always open. With neither, they
    keep the times that their workload gave them."""

    rate: float | None = None
    concurrency: int | None = None

    def __str__(self) -> str:
        if self.concurrency:
            return f"{self.concurrency} at a time"
        return f"{self.rate:.3g} a second" if self.rate else "as recorded"


@dataclass(frozen=True)
class Objective:
    """When a request is on time and smooth."""

    ttft_ms: float = 300
    ttft_ms_per_token: float = 4  # of the prompt, less what earlier prompts began with
    tpot_ms: float = 50
    gap_ms: float = 250

    def __str__(self) -> str:
        return (
            f"the first token within {self.ttft_ms:g} ms plus {self.ttft_ms_per_token:g} ms for "
            f"each uncached prompt token, {self.tpot_ms:g} ms a token on average, and no gap over "
            f"{self.gap_ms:g} ms"
        )


@dataclass(frozen=True)
class WorkChoice:
    names: tuple[str, ...] = ()
    lengths: tuple[int, int] | None = None  # tokens in and out, for a workload of that one shape
    prompts: Path | None = None
    trace: Path | None = None
    length_scale: float = 1.0
    speed: float = 1.0
    tokenizer: str | None = None


@dataclass(frozen=True)
class Method:
    """None and () leave a choice to each workload."""

    seed: int
    loads: tuple[Load, ...] = ()
    sweep: bool = False
    requests: int | None = None
    duration_s: float = 30.0
    rounds: int | None = None
    objective: Objective = Objective()
    pause_s: float = 1.5  # some servers spin for a second after their last answer


@dataclass(frozen=True)
class Asking:
    """What goes with every request."""

    api: Api = Api.COMPLETIONS
    model: str | None = None
    api_key: str | None = None
    timeout_s: float = 300.0
    extra_body: dict[str, Any] | None = None


@dataclass(frozen=True)
class Outputs:
    json: Path | None = None
    html: Path | None = None
