"""A queue that is read in batches, since sending a message costs far more than its content."""

import asyncio
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Mailbox(Generic[Item]):
    """Adding never waits. The one reader takes all that came while it was busy."""

    def __init__(self) -> None:
        self._items: list[Item] = []
        self._filled = asyncio.Event()

    def __len__(self) -> int:
        return len(self._items)

    def add(self, item: Item) -> None:
        self._items.append(item)
        self._filled.set()

    def wake(self) -> None:
        """The reader's next take does not wait, though it may give nothing."""
        self._filled.set()

    async def take(self, most: int) -> list[Item]:
        await self._filled.wait()
        taken, self._items = self._items[:most], self._items[most:]
        if not self._items:
            self._filled.clear()
        return taken
