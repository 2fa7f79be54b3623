"""Which KV pages are in use, and which of the others are worth keeping."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import TypeAlias

# The directory hears only of the first kind, which is for the first group of layers.
Name: TypeAlias = bytes | tuple[bytes, int]


class PagePool:
    """Pages are counted by reference. A named page stays findable until its memory is needed."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._references = [0] * total
        self._blank = list(reversed(range(total)))  # a stack, so that touched memory is reused
        # Unused but named, oldest first. The first to go are those that another worker keeps too,
        # and those that a sequence only passed through.
        self._expendable: OrderedDict[int, None] = OrderedDict()
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._pages: dict[Name, int] = {}
        self._names: dict[int, Name] = {}
        self._changes: dict[bytes, bool] = {}  # a gain and a loss cancel out, which bounds it

    @property
    def free(self) -> int:
        return len(self._blank) + self.cached

    @property
    def cached(self) -> int:
        return len(self._cached) + len(self._expendable)

    def find(self, name: Name) -> int | None:
        return self._pages.get(name)

    def take_changes(self, from_scratch: bool) -> dict[bytes, bool]:
        """Whether each name has been gained or lost since the last call, or else every name."""
        changes, self._changes = self._changes, {}
        return {x: True for x in self._pages if isinstance(x, bytes)} if from_scratch else changes

    def allocate(self, count: int) -> list[int]:
        """Pages that only the caller may write. It has checked that enough are `free`."""
        pages = [self._blank.pop() if self._blank else self._evict() for _ in range(count)]
        self.retain(pages)
        return pages

    def retain(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._cached.pop(page, None)
            self._expendable.pop(page, None)
            self._references[page] += 1

    def release(self, pages: Sequence[int], evicted_first: bool = False) -> None:
        kept = self._expendable if evicted_first else self._cached
        # Last first: a page is of no use without those before it, so it is evicted before them.
        for page in reversed(pages):
            assert self._references[page] > 0, f"page {page} was released twice"
            self._references[page] -= 1
            if self._references[page] == 0:
                if page in self._names:
                    kept[page] = None
                else:
                    self._blank.append(page)

    def publish(self, page: int, name: Name) -> None:
        """Let others find a page that is full and will not be written again."""
        if name not in self._pages:
            self._pages[name], self._names[page] = page, name
            self._note(name, True)

    def forget(self, name: Name) -> None:
        """Unless it is in use."""
        if (page := self.find(name)) is not None and not self._references[page]:
            self.retain([page])
            self._unname(page)
            self.release([page])

    def _evict(self) -> int:
        page, _ = (self._expendable or self._cached).popitem(last=False)
        self._unname(page)
        return page

    def _unname(self, page: int) -> None:
        name = self._names.pop(page)
        del self._pages[name]
        self._note(name, False)

    def _note(self, name: Name, present: bool) -> None:
        if isinstance(name, bytes) and self._changes.pop(name, None) is None:
            self._changes[name] = present
