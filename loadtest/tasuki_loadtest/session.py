"""A command's run, from its progress bar to its reports."""

import gc
import signal
import sys
from collections.abc import Callable, Coroutine
from typing import TypeAlias

import uvloop
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from tasuki import host
from tasuki_loadtest.options import Method, Outputs
from tasuki_loadtest.report.data import as_json
from tasuki_loadtest.report.page import as_html
from tasuki_loadtest.report.table import print_results
from tasuki_loadtest.results import Results

Measuring: TypeAlias = Callable[[Results, Progress], Coroutine[None, None, None]]

INTERRUPTED = 130


def run(measure: Measuring, method: Method, outputs: Outputs) -> None:
    """Ctrl-C or SIGTERM still reports the trials that have ended."""
    host.allow_many_connections()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    gc.freeze()  # a full collection would pass for a stall of the server
    results, status = Results(method), 0
    try:
        with _progress() as progress:
            uvloop.run(measure(results, progress))
    except KeyboardInterrupt:
        results.notes.append("the run was interrupted")
        status = INTERRUPTED
    if results.trials:
        if outputs.json:
            outputs.json.write_bytes(as_json(results))
        if outputs.html:
            outputs.html.write_text(as_html(results), encoding="utf-8")
        print_results(results)
    sys.exit(status or int(not any(trial.answered for trial in results.trials)))


def _progress() -> Progress:
    label, console = TextColumn("{task.description}", markup=False), Console(stderr=True)
    return Progress(
        *(label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()),
        console=console,
        transient=True,
        refresh_per_second=2,  # it may be sharing cores with the server
        disable=not console.is_terminal,
    )
