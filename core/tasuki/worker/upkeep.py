"""What a worker does beside its requests: it stays listed, it watches itself, and it drains."""

import asyncio
import faulthandler
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import NoReturn

import structlog

from tasuki.directory import FAILURES, RENEW_S, Directory
from tasuki.engine.loop import Engine
from tasuki.settings import Registration
from tasuki.transfer.interface import Copier
from tasuki.worker.worker import Worker

log = structlog.get_logger()

PUBLISH_S = 0.05  # sooner than a chat's next turn can come
QUIET_S = 0.3  # by then every gateway has heard that we are draining


async def stay_listed(worker: Worker, directory: Directory, own: Registration) -> None:
    """Publishes the pages that it gains and loses, off the hot path, until it drains."""
    intact, renewed, published = False, 0.0, None
    while not worker.draining:
        load, now = worker.engine.load, time.monotonic()
        if not intact or load != published or now > renewed + RENEW_S:
            changes = {}
            if not intact or load != published:
                changes = await worker.ask(lambda it: it.cache.pool.take_changes(not intact))  # noqa: B023
            published = load
            try:
                if changes or not intact or now > renewed + RENEW_S:
                    intact, renewed = await directory.publish(own, changes, not intact), now
            except FAILURES:  # `Directory.watch` logs it
                intact = False
                await asyncio.sleep(RENEW_S / 4)
        await worker.pause(PUBLISH_S, if_idle=RENEW_S)
    with suppress(*FAILURES):
        await directory.withdraw(own)


async def watch_for_wedging(watched: Mapping[str, Engine | Copier], patience: float) -> NoReturn:
    """Ends the process if a step or a copy overruns, since keepalive cannot see that.

    If it is this loop that is stuck, faulthandler's own thread does the same, in twice the time.
    It cannot tell that from being suspended for as long.
    """
    tick = min(patience / 4, 1)
    stuck: dict[str, tuple[float | None, int]] = {}
    while True:
        faulthandler.dump_traceback_later(2 * patience, exit=True)
        await asyncio.sleep(tick)
        for what, part in watched.items():
            # Ticks are counted, and not seconds, so that time spent suspended is no overrun.
            since, (before, ticks) = part.busy_since, stuck.get(what, (None, 0))
            stuck[what] = since, ticks + 1 if since and since == before else 0
            if stuck[what][1] * tick >= patience:
                log.error("wedged", why=f"{what} has taken over {patience:g} s")
                faulthandler.dump_traceback()
                os._exit(1)


async def drain(worker: Worker, seconds: float) -> None:
    """Streams that are still open afterwards move to another worker."""
    worker.begin_draining()
    log.info("draining")
    with suppress(TimeoutError):
        async with asyncio.timeout(max(seconds, QUIET_S)):
            await asyncio.sleep(QUIET_S)
            while worker.idle_s < QUIET_S:  # noqa: ASYNC110
                await asyncio.sleep(QUIET_S / 4)
