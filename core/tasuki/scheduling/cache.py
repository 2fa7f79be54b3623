"""A sequence's pages: finding them, reserving them, naming them and giving them back."""

from tasuki.scheduling.names import page_names, root_name
from tasuki.scheduling.pool import PagePool
from tasuki.scheduling.sequence import Sequence


class KvCache:
    """The one place that knows which positions a sequence can resume from."""

    def __init__(self, pages: int, page_size: int, identity: bytes) -> None:
        self.pool = PagePool(pages)
        self.page_size = page_size
        self._identity = identity

    def root(self, tenant: str) -> bytes:
        return root_name(self._identity, tenant)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def cached_tokens(self, sequence: Sequence) -> int:
        return len(self._find(sequence, 0, sequence.reusable)) * self.page_size

    def reserve(self, sequence: Sequence, spare: int) -> bool:
        """Give it pages for its known tokens and the next, if `spare` would still be free."""
        found = self._find(sequence, 0, sequence.reusable)
        self.pool.retain(found)
        fresh = self.pages_for(len(sequence.tokens) + 1) - len(found)
        if fresh + spare > self.pool.free:
            self.pool.release(found)
            return False
        sequence.pages, sequence.found = found + self.pool.allocate(fresh), len(found)
        sequence.skip_to(len(found) * self.page_size)
        return True

    def pin(self, sequence: Sequence) -> None:
        """Give it those of its pages that are cached, and no others."""
        sequence.pages = self._find(sequence, 0, len(sequence.tokens))
        sequence.found = len(sequence.pages)
        self.pool.retain(sequence.pages)

    def grow(self, sequence: Sequence, length: int) -> bool:
        """Make sure that the last of so many tokens has a slot, as the others do."""
        if length > len(sequence.pages) * self.page_size:
            if not self.pool.free:
                return False
            sequence.pages += self.pool.allocate(1)
        return True

    def catch_up(self, sequence: Sequence) -> None:
        """Swap in pages that others have computed since it reserved its own."""
        first = sequence.computed // self.page_size
        if found := self._find(sequence, first, sequence.reusable):
            replaced = slice(first, first + len(found))
            self.pool.retain(found)
            self.pool.release(sequence.pages[replaced])
            sequence.pages[replaced] = found
            sequence.skip_to(replaced.stop * self.page_size)

    def names_in_flight(self, sequence: Sequence) -> list[bytes]:
        """Of the pages that steps in flight will fill."""
        end = min(sequence.planned, len(sequence.tokens))
        return self._names(sequence, sequence.computed, end)

    def next_name(self, sequence: Sequence) -> bytes | None:
        """Of the page that it would compute next, if another's copy of that would do."""
        index = sequence.planned // self.page_size
        reusable = (index + 1) * self.page_size <= sequence.reusable
        return self._name(sequence, index) if reusable else None

    def publish(self, sequence: Sequence, start: int) -> None:
        """Name the pages that have filled since `start` tokens were computed."""
        names = self._names(sequence, start, sequence.computed)
        for index, name in enumerate(names, start // self.page_size):
            self.pool.publish(sequence.pages[index], name)

    def release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages[sequence.found :], sequence.duplicated)
        self.pool.release(sequence.pages[: sequence.found])
        sequence.pages, sequence.computed, sequence.planned = [], 0, 0

    def _find(self, sequence: Sequence, first: int, tokens: int) -> list[int]:
        """The unbroken run of cached pages from index `first`, within `tokens` positions."""
        found = []
        for index in range(first, tokens // self.page_size):
            page = self.pool.find(self._name(sequence, index))
            if page is None:
                break
            found.append(page)
        return found

    def _names(self, sequence: Sequence, start: int, end: int) -> list[bytes]:
        indices = range(start // self.page_size, end // self.page_size)
        return [self._name(sequence, index) for index in indices]

    def _name(self, sequence: Sequence, index: int) -> bytes:
        names = sequence.names
        if index + 1 >= len(names):
            unnamed = sequence.tokens[
                (len(names) - 1) * self.page_size : (index + 1) * self.page_size
            ]
            names.extend(page_names(names[-1], unnamed, self.page_size))
        return names[index + 1]
