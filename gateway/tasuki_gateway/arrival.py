"""A request's identity, and the log lines and the span that bear it."""

import secrets
import time
from collections.abc import Mapping
from typing import Any

import structlog

from tasuki.monitoring.traces import as_parent, begin_span, end_span
from tasuki_gateway.errors import ApiError, stack_of

log = structlog.get_logger()

LONGEST_LABEL = 128


class Arrival:
    def __init__(self, route: str, headers: Mapping[str, str], tenant: str) -> None:
        self.id, self.tenant, self.time = secrets.token_hex(12), tenant, time.monotonic()
        # The client's own id for the request only ever appears in logs and traces.
        known = {"label": headers.get("x-request-id", "")[:LONGEST_LABEL], "tenant": tenant}
        self._facts = {"request": self.id} | {name: each for name, each in known.items() if each}
        self._span = begin_span(route, headers.get("traceparent", ""))
        self.trace = as_parent(self._span)

    def log(self, event: str, **facts: Any) -> None:
        log.info(event, **self._facts, **facts)

    def explain(self, error: Exception) -> ApiError:
        """What the client is told. A fault of our own is logged."""
        if isinstance(error, ApiError):
            return error
        log.error("internal error", **self._facts, exception=stack_of(error))
        return ApiError("internal error")

    def end(self, event: str, error: ApiError | None = None, **facts: Any) -> None:
        """Spans go to another system, so they get not even our own words."""
        if error:
            facts |= {"cause": error.cause} | ({"param": error.param} if error.param else {})
        self.log(event, **facts, **({"why": error.why} if error else {}))
        end_span(self._span, facts.get("cause"), **self._facts, **facts)
