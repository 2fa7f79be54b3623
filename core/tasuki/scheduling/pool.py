"""Which KV pages are in use, and which of the others are worth keeping."""

from collections import OrderedDict
from collections.abc import Sequence


class PagePool:
    """Pages are counted by reference. A named page stays findable until its memory is needed."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._references = [0] * total
        self._blank = list(reversed(range(total)))  # a stack, so that touched memory is reused
        # Unused but named, oldest first. Those that another worker keeps too are evicted first.
        self._duplicates: OrderedDict[int, None] = OrderedDict()
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._pages: dict[bytes, int] = {}
        self._names: dict[int, bytes] = {}
        self._changes: dict[bytes, bool] = {}  # a gain and a loss cancel out, which bounds it

    @property
    def free(self) -> int:
        return len(self._blank) + self.cached

    @property
    def cached(self) -> int:
        return len(self._cached) + len(self._duplicates)

    def find(self, name: bytes) -> int | None:
        return self._pages.get(name)

    def take_changes(self, from_scratch: bool) -> dict[bytes, bool]:
        """Whether each name has been gained or lost since the last call, or else every name."""
        changes, self._changes = self._changes, {}
        return dict.fromkeys(self._pages, True) if from_scratch else changes

    def allocate(self, count: int) -> list[int]:
        """Pages that only the caller may write. It has checked that enough are `free`."""
        pages = [self._blank.pop() if self._blank else self._evict() for _ in range(count)]
        self.retain(pages)
        return pages

    def retain(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._cached.pop(page, None)
            self._duplicates.pop(page, None)
            self._references[page] += 1

    def release(self, pages: Sequence[int], duplicated: bool = False) -> None:
        kept = self._duplicates if duplicated else self._cached
        # Last first: a page is of no use without those before it, so it is evicted before them.
        for page in reversed(pages):
            assert self._references[page] > 0, f"page {page} was released twice"
            self._references[page] -= 1
            if self._references[page] == 0:
                if page in self._names:
                    kept[page] = None
                else:
                    self._blank.append(page)

    def publish(self, page: int, name: bytes) -> None:
        """Let others find a page that is full and will not be written again."""
        if name not in self._pages:
            self._pages[name], self._names[page] = page, name
            self._note(name, True)

    def _evict(self) -> int:
        page, _ = (self._duplicates or self._cached).popitem(last=False)
        name = self._names.pop(page)
        del self._pages[name]
        self._note(name, False)
        return page

    def _note(self, name: bytes, present: bool) -> None:
        if self._changes.pop(name, None) is None:
            self._changes[name] = present
