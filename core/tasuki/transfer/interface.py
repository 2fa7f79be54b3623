"""What a transport provides, and the thread on which they copy."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Protocol, TypeVar

Result = TypeVar("Result")

# Why a link has its transport. Any other reason says what it fell back from.
FIRST_CHOICE, NAMED_CHOICE = "the fastest, and proved to work", "chosen by --transport"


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
        self.busy_since: float | None = None  # for the watchdog

    async def run(self, copy: Callable[[], Result]) -> Result:
        return await outcome(self._thread.submit(self._timed, copy))

    def _timed(self, copy: Callable[[], Result]) -> Result:
        self.busy_since = time.monotonic()
        try:
            return copy()
        finally:
            self.busy_since = None


async def outcome(job: Future[Result]) -> Result:
    """A copy that has begun cannot be stopped, so a cancellation waits for it."""
    try:
        return await asyncio.wrap_future(job)
    except asyncio.CancelledError:
        job.cancel()
        while not job.done():
            with suppress(asyncio.CancelledError, Exception):
                await asyncio.wrap_future(job)
        raise


def consecutive(theirs: Sequence[int], ours: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Runs of pages that are adjacent on both sides, and so are one copy."""
    start = 0
    for end in range(1, len(ours) + 1):
        if end == len(ours) or (theirs[end], ours[end]) != (theirs[end - 1] + 1, ours[end - 1] + 1):
            yield theirs[start], ours[start], end - start
            start = end
