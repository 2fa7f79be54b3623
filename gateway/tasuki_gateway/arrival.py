"""A request's identity, and the log lines and the span that bear it."""

import secrets
import time
from collections.abc import Mapping
from typing import Any

import structlog

from tasuki.monitoring.traces import as_parent, begin_span, end_span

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

    def end(self, event: str, **facts: Any) -> None:
        self.log(event, **facts)
        end_span(self._span, facts.get("why"), **self._facts, **facts)
