"""Keeps in touch with every worker that is listed, and with any that still answers."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable

from tasuki.settings import Registration

FIRST_RETRY_S, LONGEST_RETRY_S = 0.1, 2.0


class Roster:
    """The lists are hints. A worker is dropped only once it is both unlisted and out of reach."""

    def __init__(
        self,
        follow: Callable[[Registration], Awaitable[None]],
        forget: Callable[[Registration], object],
    ) -> None:
        """`follow` returns when the worker has been lost, or could not be reached."""
        self._follow = follow
        self._forget = forget
        self._lists: dict[str, set[Registration]] = {}
        self._followed: set[Registration] = set()
        self._changed = asyncio.Event()

    def update(self, origin: str, workers: Iterable[Registration]) -> None:
        self._lists[origin] = set(workers)
        self._changed.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while await self._changed.wait():
                self._changed.clear()
                for worker in set().union(*self._lists.values()) - self._followed:
                    self._followed.add(worker)
                    tasks.create_task(self._keep(worker))

    async def _keep(self, worker: Registration) -> None:
        pause = FIRST_RETRY_S
        while any(worker in listed for listed in self._lists.values()):
            await self._follow(worker)
            await asyncio.sleep(pause)
            pause = min(2 * pause, LONGEST_RETRY_S)
        self._followed.remove(worker)
        self._forget(worker)
