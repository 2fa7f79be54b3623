"""Showing a gateway's status once, or until interrupted."""

import asyncio
import json
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import NoReturn

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from tasuki.child import until_stopped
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
    with ExitStack() as screen:
        console = plain_console()
        put: Callable[[RenderableType], None] = console.print
        if console.is_interactive and not as_json:
            live = screen.enter_context(Live(console=console, auto_refresh=False))
            put = lambda frame: live.update(frame, refresh=True)  # noqa: E731

        def report(outcome: Reading | NoStatus) -> None:
            if as_json:
                print(_json_line(outcome), flush=True)
            else:
                put(_frame(gateway.url, outcome))

        asyncio.run(_poll_until_stopped(gateway, report))


async def _poll_until_stopped(
    gateway: Gateway, report: Callable[[Reading | NoStatus], None]
) -> None:
    async def poll() -> NoReturn:
        while True:
            try:
                report(await gateway.read())
            except NoStatus as error:
                report(error)
            await asyncio.sleep(INTERVAL_S)

    # No task group: it would wrap a closed pipe's error, which the command line knows to ignore.
    tasks = map(asyncio.create_task, (until_stopped(lambda: asyncio.sleep(0)), poll()))
    ended, _ = await asyncio.wait(list(tasks), return_when=asyncio.FIRST_COMPLETED)
    await ended.pop()


def _json_line(outcome: Reading | NoStatus) -> str:
    return json.dumps(outcome.whole if isinstance(outcome, Reading) else {"error": str(outcome)})


def _frame(url: str, outcome: Reading | NoStatus) -> RenderableType:
    """An error replaces the figures, so that old ones are never taken for new."""
    clock = Text(f"{time.strftime('%H:%M:%S')}, every {INTERVAL_S:g} s. Ctrl-C ends it.", "dim")
    if isinstance(outcome, Reading):
        return Group(clock, draw(url, outcome.snapshot))
    return Group(clock, Text(f"{outcome}\n", "bold red"))
