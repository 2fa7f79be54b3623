"""Reading large requests, which holds the GIL far longer for many small values than for text."""

from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

from tasuki.lane import Lane

Result = TypeVar("Result")

BYTES_FOR_EACH_VALUE = 16  # of the largest body
INLINE_VALUES = 4_000  # a few milliseconds' worth


class Reading:
    """A large request waits only for its key's others of about that size."""

    def __init__(self) -> None:
        self._lanes = defaultdict[int, Lane](lambda: Lane(threads_for_a_key=1, rests=True))

    async def run(self, tenant: str, values: int, read: Callable[[], Result]) -> Result:
        if values <= INLINE_VALUES:
            return read()
        return await self._lanes[values.bit_length() // 2].run(tenant, read)
