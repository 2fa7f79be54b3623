"""What the gateway counts and times."""

import time
from collections import deque
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics

from tasuki.request import Finish
from tasuki_gateway.deltas import Summary
from tasuki_gateway.errors import CAUSES, ApiError, ClientGone

WINDOW_S, MOST_SAMPLES = 60, 8192  # of the live view, which sorts them each time it is asked
# From 1 ms to over two minutes, each a half or a third more than the one before.
BUCKETS = sorted(round(base * 2**power / 1000, 4) for power in range(18) for base in (1, 1.5))
STAGES = "gateway", "queue", "prefill", "transfer", "decode"


class Recent:
    """The latest values of one latency."""

    def __init__(self) -> None:
        self.samples: deque[tuple[float, float]] = deque(maxlen=MOST_SAMPLES)  # when, and how long

    def summary(self) -> dict[str, Any]:
        since = time.monotonic() - WINDOW_S
        values = sorted([seconds for when, seconds in self.samples if when > since])

        def percentile(share: float) -> float | None:
            return round(values[int(share * len(values))] * 1000, 2) if values else None

        return {"p50": percentile(0.5), "p99": percentile(0.99), "count": len(values)}


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self.recent_first_tokens, self.recent_gaps = Recent(), Recent()
        self.first_token = self._times("first_token", "From arrival to a choice's first token.")
        self.token_gap = self._times("token_gap", "Between the tokens of a choice.")
        self.stage = self._times("stage", "Where each answer's time went.", "stage")
        self.answers = self._count("answers", "Requests that were admitted and ended.", "finish")
        self.errors = self._count("errors", "Answers that ended in an error.", "cause")
        self.migrations = self._count("migrations", "Streams that changed worker.", "cause")
        self.prompt_tokens = self._count("prompt_tokens", "Of prompts that were computed.")
        self.cached_tokens = self._count("cached_tokens", "Of those, computed by nobody.")
        self.completion_tokens = self._count("completion_tokens", "Tokens that were written.")
        self._refusals = Counter(
            "tasuki_refusals", "Requests that were not admitted.", ["cause"], registry=self.registry
        )
        for cause in CAUSES:  # a series that began at 1 would show no rate
            self._refusals.labels(cause)

    def refused(self, error: ApiError) -> None:
        self._refusals.labels(error.cause).inc()

    def latency(self) -> dict[str, Any]:
        return {
            "window_s": WINDOW_S,
            "first_token_ms": self.recent_first_tokens.summary(),
            "token_gap_ms": self.recent_gaps.summary(),
        }

    def _times(self, name: str, meaning: str, *labels: str) -> Histogram:
        name, labels = f"tasuki_{name}_seconds", ("model", *labels)
        return Histogram(name, meaning, labels, registry=self.registry, buckets=BUCKETS)

    def _count(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"tasuki_{name}", meaning, ("model", *labels), registry=self.registry)


class ModelMetrics:
    """With the labels of one model looked up once."""

    def __init__(self, every: Metrics, model: str) -> None:
        self._recent_first_tokens = every.recent_first_tokens.samples
        self._recent_gaps = every.recent_gaps.samples
        self._first_token = every.first_token.labels(model)
        self._token_gap = every.token_gap.labels(model)
        self._stages = [every.stage.labels(model, stage) for stage in STAGES]
        self._answers = {x: every.answers.labels(model, x) for x in (*Finish, "cancelled", "error")}
        self._errors = {x: every.errors.labels(model, x) for x in ("unavailable", "internal")}
        self._migrations = {x: every.migrations.labels(model, x) for x in ("lost", "drained")}
        self._prompt_tokens = every.prompt_tokens.labels(model)
        self._cached_tokens = every.cached_tokens.labels(model)
        self._completion_tokens = every.completion_tokens.labels(model)

    def first_token(self, now: float, seconds: float) -> None:
        self._first_token.observe(seconds)
        self._recent_first_tokens.append((now, seconds))

    def next_token(self, now: float, seconds: float) -> None:
        self._token_gap.observe(seconds)
        self._recent_gaps.append((now, seconds))

    def moved(self, drained: bool) -> None:
        self._migrations["drained" if drained else "lost"].inc()

    def answered(self, summary: Summary, finish: Finish, gateway_s: float, decode_s: float) -> None:
        usage, timings = summary.usage, summary.timings
        self._answers[finish].inc()
        self._prompt_tokens.inc(usage.prompt_tokens)
        self._cached_tokens.inc(usage.cached_tokens)
        self._completion_tokens.inc(usage.completion_tokens)
        workers_s = timings.queue_ms / 1000, timings.prefill_ms / 1000, timings.transfer_ms / 1000
        for stage, seconds in zip(self._stages, (gateway_s, *workers_s, decode_s), strict=True):
            if seconds:  # or requests with no transfer would hide what one takes
                stage.observe(seconds)

    def failed(self, error: ApiError, written: int) -> None:
        self._completion_tokens.inc(written)
        if isinstance(error, ClientGone):
            self._answers["cancelled"].inc()
        else:
            self._answers["error"].inc()
            self._errors[error.cause].inc()
