"""The process of a rank other than 0. It runs rank 0's steps, and moves its own shard of pages."""

import asyncio
import secrets
import signal
import socket
from multiprocessing.connection import Connection

import structlog

from tasuki import host
from tasuki.child import Lifetime, Started, run_child
from tasuki.engine.build import build_rank
from tasuki.engine.collectives import Wiring
from tasuki.engine.lockstep import follow
from tasuki.transfer.remote import Frames, ShardServer
from tasuki.transfer.sharded import own_transports
from tasuki.worker.ranks import RankSettings
from tasuki.worker.upkeep import watch_for_wedging


async def main(told: RankSettings, lifetime: Lifetime) -> None:
    host.end_with_parent(signal.SIGKILL)  # if frozen, it would not see its socket close
    # A service manager signals every process, and rank 0 needs us while it drains.
    for each in (signal.SIGTERM, signal.SIGINT):
        signal.signal(each, signal.SIG_IGN)
    settings, id = told.worker, f"{told.worker.name}-{secrets.token_hex(3)}"
    structlog.contextvars.bind_contextvars(process=settings.name)
    loaded = build_rank(settings, id, Wiring(told.shard, told.meeting, [Connection(told.steps)]))
    transports = own_transports(id, loaded.memory, settings)
    orders = ShardServer(transports, await Frames.on(socket.socket(fileno=told.orders)))
    host.settle_memory()
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(orders.run())
        # A step that is stuck here is stuck on rank 0 too, and is watched there.
        copies = {"a copy": transports.copier}
        tasks.create_task(watch_for_wedging(copies, settings.options.watchdog_timeout))
        lifetime.report(Started("", id, loans=[loaded.loan]))
        await asyncio.to_thread(follow, loaded.model, loaded.group)


if __name__ == "__main__":
    run_child(main, RankSettings)
