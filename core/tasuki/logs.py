"""Logs on standard error: readable on a terminal, and a JSON object a line anywhere else."""

import logging
import sys
from contextlib import suppress

import structlog
from structlog.typing import Processor


class _Lines(structlog.WriteLogger):
    def msg(self, message: str) -> None:
        with suppress(OSError):  # a log that is full, or has lost its reader, must not stop answers
            super().msg(message)

    debug = info = warning = error = exception = msg


def _matters(record: logging.LogRecord) -> bool:
    """grpc logs a traceback when a caller hangs up just as its reply is being sent."""
    error = record.exc_info[1] if record.exc_info else None
    hung_up = type(error).__name__ in ("ExecuteBatchError", "InternalError")
    return not (record.name.startswith("grpc") and hung_up)


def configure_logs() -> None:
    terminal = sys.stderr.isatty()
    context: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper("%H:%M:%S" if terminal else "iso", utc=not terminal),
    ]
    # Tracebacks are plain in both forms: a frame's local variables could hold a prompt.
    render: list[Processor] = [
        structlog.processors.format_exc_info,
        structlog.processors.JSONRenderer(),
    ]
    if terminal:
        plain = structlog.dev.plain_traceback
        render = [structlog.dev.ConsoleRenderer(exception_formatter=plain, sort_keys=False)]
    structlog.configure(
        processors=context + render,
        logger_factory=lambda *_: _Lines(sys.stderr),
        cache_logger_on_first_use=True,
    )
    libraries = logging.StreamHandler()
    libraries.addFilter(_matters)
    unwrap = structlog.stdlib.ProcessorFormatter.remove_processors_meta
    libraries.setFormatter(
        structlog.stdlib.ProcessorFormatter(foreign_pre_chain=context, processors=[unwrap, *render])
    )
    logging.basicConfig(handlers=[libraries], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
