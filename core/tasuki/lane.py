"""Threads for one kind of slow work, of which no API key can take all."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")


class Lane:
    """A key's work waits behind its own. The caller bounds how much of it there is."""

    def __init__(self, threads_for_a_key: int, rests: bool = False) -> None:
        """It `rests` after work that holds the GIL, for as long as that computed."""
        self._rests = rests
        self._pool = ThreadPoolExecutor(2 * threads_for_a_key, "lane")
        self._turns = defaultdict[str, asyncio.Semaphore](
            lambda: asyncio.Semaphore(threads_for_a_key)
        )

    async def run(self, tenant: str, work: Callable[[], Result]) -> Result:
        """Work that has begun keeps its turn to the end, even if the caller has left."""

        rest_s = 0.0

        def timed() -> Result:
            nonlocal rest_s
            began = time.thread_time()
            try:
                return work()
            finally:
                rest_s = self._rests * (time.thread_time() - began)

        def end(done: asyncio.Future[Result]) -> None:
            loop.call_later(rest_s, self._turns[tenant].release)
            done.exception()  # or asyncio would log one that nobody awaits, with a user's text

        await self._turns[tenant].acquire()
        loop = asyncio.get_running_loop()
        running = loop.run_in_executor(self._pool, timed)
        running.add_done_callback(end)
        await asyncio.wait([running])
        return running.result()


class LanesBySize:
    """Work waits only behind work that is within four times its size."""

    def __init__(self, threads_for_a_key: int, rests: bool = False) -> None:
        self._lanes = defaultdict[int, Lane](lambda: Lane(threads_for_a_key, rests))

    def of(self, size: int) -> Lane:
        return self._lanes[size.bit_length() // 2]
