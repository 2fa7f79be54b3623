"""Reading large requests, which holds the GIL far longer for many small values than for text."""

from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from tasuki.lane import LanesBySize
from tasuki_gateway.errors import Overloaded

Result = TypeVar("Result")

BYTES_FOR_EACH_VALUE = 16  # of the largest body
INLINE_VALUES = 4_000  # a few milliseconds' worth
MOST_UNREAD = 512 << 20  # bytes of one key's requests, which admission has not yet seen


class Reading:
    def __init__(self) -> None:
        self._lanes = LanesBySize(threads_for_a_key=1, rests=True)
        self._unread = Counter[str]()

    async def run(self, tenant: str, size: int, values: int, read: Callable[[], Result]) -> Result:
        if values <= INLINE_VALUES:
            return read()
        if self._unread[tenant] + size > MOST_UNREAD:
            raise Overloaded("too many large requests are waiting to be read: try again shortly")
        self._unread[tenant] += size
        try:
            return await self._lanes.of(values).run(tenant, read)
        finally:
            self._unread[tenant] -= size
