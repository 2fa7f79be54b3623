"""What a model's layers keep of a sequence. Each group of layers has pages of its own."""

import sys
from dataclasses import dataclass

NO_PAGE = -1  # in a table, where the window has passed
LEAST_BETWEEN_SNAPSHOTS = 256
GUESSES_SHARE = 1 / 8  # of the pool


@dataclass(frozen=True)
class Groups:
    page_size: int
    windows: tuple[int, ...] = (0,)  # positions that a token sees, or 0 for all. A 0 comes first.
    state_pages: int = 0  # of recurrent state, which cannot rewind and so is kept as snapshots
    horizon: int = 0  # the most positions that a step computes of one sequence

    @property
    def plain(self) -> bool:
        """A sequence can resume after any full page."""
        return self.windows == (0,) and not self.state_pages

    @property
    def between_snapshots(self) -> int:
        """So that a prompt's snapshots take about four times the memory of its keys and values."""
        tokens = max(LEAST_BETWEEN_SNAPSHOTS, self.state_pages * self.page_size // 4)
        return max(
            1 << (tokens - 1).bit_length(), 1 << (self.horizon.bit_length() - 1), self.page_size
        )

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def first_seen(self, window: int, position: int) -> int:
        """The index of the first page that a token at this position reads."""
        return max(position - window + 1, 0) // self.page_size if window else 0

    def most_to_add(self, window: int, start: int, end: int) -> int:
        """At any one time, while computing these positions with two steps in flight."""
        every = self.pages_for(end) - start // self.page_size
        return min(every, self.pages_for(window + 2 * self.horizon) + 1) if window else every

    def most_guesses(self, pool: int) -> int:
        """In one step. Each takes a whole state, at the cost of what is cached."""
        return int(GUESSES_SHARE * pool / self.state_pages) if self.state_pages else sys.maxsize

    def most_pages(self, tokens: int) -> int:
        """That a sequence of this length may need, with those that it resumes from."""
        every, seen = self.pages_for(tokens), (self.pages_for(x) + 1 for x in self.windows)
        added = (self.most_to_add(window, 0, tokens) for window in self.windows)
        return (
            sum(min(every, sum(each)) for each in zip(seen, added, strict=True))
            + 2 * self.state_pages
        )
