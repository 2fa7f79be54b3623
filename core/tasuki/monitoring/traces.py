"""OpenTelemetry spans. Until an endpoint is given they record nothing, and cost next to nothing."""

import logging
import re
from collections.abc import Callable, Mapping
from typing import Any

from opentelemetry import trace
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tasuki.errors import StartupError

FLUSH_S = 1
SECRET_PARTS = re.compile(r"(?<=\?)\S+|(?<=//)\S+(?=@)")  # of a URL: its query, and its user

_propagator = TraceContextTextMapPropagator()
_tracer: trace.Tracer | None = None  # one for the process, as its logs are


def export_traces(endpoint: str | None, service: str) -> Callable[[], object]:
    """Returns what sends the last spans, before the process exits."""
    global _tracer
    if not endpoint:
        return lambda: None
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        raise StartupError("traces need the otel extra: pip install '.[otel]'") from None
    for handler in logging.getLogger().handlers:
        handler.addFilter(_hide_secrets)
    provider = TracerProvider(resource=Resource.create({"service.name": f"tasuki-{service}"}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint, timeout=FLUSH_S)))
    _tracer = provider.get_tracer("tasuki")
    return provider.force_flush


def _hide_secrets(record: logging.LogRecord) -> bool:
    """The exporter's errors quote its endpoint. Some versions raise them, and others log them."""
    if record.name.startswith(("opentelemetry", "urllib3")):
        cause = f" {record.exc_info[1]}" if record.exc_info else ""
        record.msg = SECRET_PARTS.sub("***", record.getMessage() + cause)
        record.args = record.exc_info = None
    return True


def begin_span(name: str, parent: str, kind: SpanKind = SpanKind.SERVER, **facts: Any) -> Span:
    """`parent` is a `traceparent` header. One that is not valid begins a new trace."""
    if not _tracer:
        return trace.INVALID_SPAN
    context = _propagator.extract({"traceparent": parent}) if parent else None
    return _tracer.start_span(name, context, kind, _attributes(facts))


def as_parent(span: Span) -> str:
    carrier: dict[str, str] = {}
    if _tracer:
        _propagator.inject(carrier, trace.set_span_in_context(span))
    return carrier.get("traceparent", "")


def end_span(span: Span, problem: str | None = None, **facts: Any) -> None:
    if span.is_recording():
        span.set_attributes(_attributes(facts))
        if problem:
            span.set_status(StatusCode.ERROR, problem)
        span.end()


def _attributes(facts: Mapping[str, Any]) -> dict[str, Any]:
    return {f"tasuki.{name}": value for name, value in facts.items() if value is not None}
