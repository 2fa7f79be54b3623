"""What the gateway counts and times."""

import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics
from prometheus_client.core import HistogramMetricFamily, Metric

from tasuki.request import Finish
from tasuki_gateway.deltas import Summary
from tasuki_gateway.errors import CAUSES, ApiError, ClientGone
from tasuki_gateway.latency import BUCKETS, WINDOW_S, Latency, percentiles

FAILURES = "unavailable", "internal", "invalid_request"  # once an answer has begun
STAGES = "gateway", "queue", "prefill", "transfer", "decode"


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()
        self.first_tokens: defaultdict[str, Latency] = defaultdict(Latency)  # by model
        self.token_gaps: defaultdict[str, Latency] = defaultdict(Latency)
        self.stage = Histogram(
            "tasuki_stage_seconds",
            "Where each answer's time went.",
            ("model", "stage"),
            registry=self._registry,
            buckets=BUCKETS,
        )
        self.answers = self._count("answers", "Requests that were admitted and ended.", "finish")
        self.errors = self._count("errors", "Answers that ended in an error.", "cause")
        self.migrations = self._count("migrations", "Streams that changed worker.", "cause")
        self.prompt_tokens = self._count("prompt_tokens", "Of prompts that were computed.")
        self.cached_tokens = self._count("cached_tokens", "Of those, computed by nobody.")
        self.completion_tokens = self._count("completion_tokens", "Tokens that were written.")
        self._refusals = Counter(
            "tasuki_refusals",
            "Requests that were not admitted.",
            ["cause"],
            registry=self._registry,
        )
        for cause in CAUSES:  # a series that began at 1 would show no rate
            self._refusals.labels(cause)

    def refused(self, error: ApiError) -> None:
        self._refusals.labels(error.cause).inc()

    def latency(self) -> dict[str, Any]:
        now = time.monotonic()
        return {
            "window_s": WINDOW_S,
            "first_token_ms": percentiles(self.first_tokens.values(), now),
            "token_gap_ms": percentiles(self.token_gaps.values(), now),
        }

    def collect(self) -> Iterator[Metric]:
        for name, meaning, by_model in (
            ("first_token", "From arrival to a choice's first token.", self.first_tokens),
            ("token_gap", "Between the tokens of a choice.", self.token_gaps),
        ):
            family = HistogramMetricFamily(f"tasuki_{name}_seconds", meaning, labels=["model"])
            for model, latency in by_model.items():
                latency.report(family, model)
            yield family
        yield from self._registry.collect()

    def _count(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"tasuki_{name}", meaning, ("model", *labels), registry=self._registry)


class ModelMetrics:
    """With the labels of one model looked up once."""

    def __init__(self, every: Metrics, model: str) -> None:
        self.first_token = every.first_tokens[model].add
        self.next_token = every.token_gaps[model].add
        self._stages = [every.stage.labels(model, stage) for stage in STAGES]
        self._answers = {x: every.answers.labels(model, x) for x in (*Finish, "cancelled", "error")}
        self._errors = {x: every.errors.labels(model, x) for x in FAILURES}
        self._migrations = {x: every.migrations.labels(model, x) for x in ("lost", "drained")}
        self._prompt_tokens = every.prompt_tokens.labels(model)
        self._cached_tokens = every.cached_tokens.labels(model)
        self._completion_tokens = every.completion_tokens.labels(model)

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
            self.count_error(error)

    def count_error(self, error: ApiError) -> None:
        self._errors[error.cause].inc()
