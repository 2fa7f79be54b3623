"""Which KV pages are in use, and which of the others are worth keeping."""

from collections import OrderedDict
from collections.abc import Sequence


class PagePool:
    """Pages are counted by reference. A named page stays findable until its memory is needed."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._references = [0] * total
        self._blank = list(reversed(range(total)))  # a stack, so that touched memory is reused
        self._cached: OrderedDict[int, None] = OrderedDict()  # unused but named, oldest first
        self._pages: dict[bytes, int] = {}
        self._names: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._cached)

    @property
    def cached(self) -> int:
        return len(self._cached)

    def find(self, name: bytes) -> int | None:
        return self._pages.get(name)

    def allocate(self, count: int) -> list[int]:
        """Pages that only the caller may write. It has checked that enough are `free`."""
        pages = [self._blank.pop() if self._blank else self._evict() for _ in range(count)]
        self.retain(pages)
        return pages

    def retain(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._cached.pop(page, None)
            self._references[page] += 1

    def release(self, pages: Sequence[int]) -> None:
        # Last first: a page is of no use without those before it, so it is evicted before them.
        for page in reversed(pages):
            assert self._references[page] > 0, f"page {page} was released twice"
            self._references[page] -= 1
            if self._references[page] == 0:
                if page in self._names:
                    self._cached[page] = None
                else:
                    self._blank.append(page)

    def publish(self, page: int, name: bytes) -> None:
        """Let others find a page that is full and will not be written again."""
        if self._pages.setdefault(name, page) == page:
            self._names[page] = name

    def _evict(self) -> int:
        page, _ = self._cached.popitem(last=False)
        del self._pages[self._names.pop(page)]
        return page
