"""What a transport provides, and the thread on which they all copy."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Protocol, TypeVar

Result = TypeVar("Result")


class Unusable(Exception):
    """Says why a transport cannot reach a peer."""


class Transport(Protocol):
    async def pull(self, theirs: Sequence[int], ours: Sequence[int]) -> None:
        """Copy pages. However it ends, cancellation included, nothing is written afterwards."""

    async def close(self) -> None: ...


class Copier:
    """One thread for bulk copies: more would only take cores from the engine."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "copies")

    async def run(self, copy: Callable[[], Result]) -> Result:
        """A copy that has begun cannot be stopped, so a cancellation waits for it."""
        job = self._thread.submit(copy)
        try:
            return await asyncio.wrap_future(job)
        except asyncio.CancelledError:
            job.cancel()
            while not job.done():
                with suppress(asyncio.CancelledError, Exception):
                    await asyncio.wrap_future(job)
            raise
