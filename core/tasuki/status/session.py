"""Showing a gateway's status once, or until interrupted."""

import asyncio
import json
import signal
import time
from collections.abc import Iterator
from contextlib import suppress

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from tasuki.status.client import Gateway, NoStatus, Reading
from tasuki.status.view import draw
from tasuki.terminal import plain_console

INTERVAL_S = 1.0


def show(gateway: Gateway, as_json: bool) -> bool:
    """Returns whether it can serve."""
    reading = asyncio.run(gateway.read())
    if as_json:
        print(json.dumps(reading.whole, indent=2))
    else:
        plain_console().print(draw(gateway.url, reading.snapshot))
    return reading.snapshot.can_serve


def watch(gateway: Gateway, as_json: bool) -> None:
    console = plain_console()
    for ending in (signal.SIGINT, signal.SIGTERM):  # the cursor must be given back
        signal.signal(ending, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        if as_json:
            for outcome in _outcomes(gateway):
                print(_json_line(outcome), flush=True)
        elif console.is_interactive:
            with Live(console=console, auto_refresh=False) as live:
                for outcome in _outcomes(gateway):
                    live.update(_frame(gateway.url, outcome), refresh=True)
        else:
            for outcome in _outcomes(gateway):
                console.print(_frame(gateway.url, outcome))


def _outcomes(gateway: Gateway) -> Iterator[Reading | NoStatus]:
    while True:
        try:
            yield asyncio.run(gateway.read())
        except NoStatus as error:
            yield error
        time.sleep(INTERVAL_S)


def _json_line(outcome: Reading | NoStatus) -> str:
    return json.dumps(outcome.whole if isinstance(outcome, Reading) else {"error": str(outcome)})


def _frame(url: str, outcome: Reading | NoStatus) -> RenderableType:
    """An error replaces the figures, so that old ones are never taken for new."""
    clock = Text(f"{time.strftime('%H:%M:%S')}, every {INTERVAL_S:g} s. Ctrl-C ends it.", "dim")
    if isinstance(outcome, Reading):
        return Group(clock, draw(url, outcome.snapshot))
    return Group(clock, Text(f"{outcome}\n", "bold red"))
