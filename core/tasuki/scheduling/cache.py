"""A sequence's pages: finding them, reserving them, naming them and giving them back."""

from array import array
from collections.abc import Iterable, Iterator

from tasuki.scheduling.groups import NO_PAGE, Groups
from tasuki.scheduling.names import root_name
from tasuki.scheduling.pool import Name, PagePool
from tasuki.scheduling.sequence import Chunk, Sequence, Table
from tasuki.scheduling.states import States

# A chat's next turn may lack the last few tokens of this one's prompt, which open its reasoning.
PROMPTS_TAIL = 8


class KvCache:
    """The one place that knows which positions a sequence can resume from."""

    def __init__(self, pages: int, groups: Groups, identity: bytes) -> None:
        self.pool = PagePool(pages)
        self.groups, self.page_size = groups, groups.page_size
        self.states = States(self.pool, groups)
        self._identity = identity

    def root(self, tenant: str) -> bytes:
        return root_name(self._identity, tenant)

    def cached_tokens(self, sequence: Sequence) -> int:
        return self._resumable(sequence, sequence.reusable)[0]

    def wanted(self, sequence: Sequence, start: int) -> int:
        """Pages for its known tokens and the next, beside those that it would resume from."""
        groups, end = self.groups, len(sequence.tokens) + 1
        return sum(groups.most_to_add(x, start, end) for x in groups.windows) + groups.state_pages

    def reserve(self, sequence: Sequence, others: Iterable[Sequence] = ()) -> bool:
        """If that leaves the others room to go on. Windows `grow` later."""
        start, shared = self._resumable(sequence, sequence.reusable)
        self._adopt(sequence, start)
        if self.wanted(sequence, start) + sum(map(self._owed, others)) > self.pool.free:
            self.release(sequence)
            return False
        if not self.groups.windows[0]:
            self._extend(sequence.tables[0], len(sequence.tokens) + 1)
        sequence.state = self.states.allocate()
        # Others will resume where it does, where it parts from them, and at its prompt's end.
        near_the_end = max(sequence.request.asked - PROMPTS_TAIL, 0)
        sequence.anchors = {start, shared, near_the_end - near_the_end % self.page_size}
        sequence.skip_to(start)
        return True

    def pin(self, sequence: Sequence) -> int:
        """Give it those of its pages that are cached, and no others. Returns where they end."""
        end = self._resumable(sequence, len(sequence.tokens))[0]
        end *= self.groups.plain or end == len(sequence.tokens)  # a peer has made room for no other
        self._adopt(sequence, end)
        return end

    def grow(self, sequence: Sequence, length: int) -> bool:
        """Make sure that its next step has slots, of those for so many tokens."""
        if self.groups.windows[-1]:
            length = min(length, sequence.planned + self.groups.horizon)
        if length <= len(sequence.tables[-1]) * self.page_size:
            return True
        count = self.groups.pages_for(length)
        if sum(max(count - len(table), 0) for table in sequence.tables) > self.pool.free:
            return False
        for table in sequence.tables:
            self._extend(table, length)
        return True

    def plan(self, sequence: Sequence, end: int) -> Chunk:
        self.states.keep_if_wanted(sequence, end)
        return sequence.plan_to(end)

    def make_room_to_fetch(self, sequence: Sequence, end: int) -> None:
        """Straight after `reserve`. What it would have resumed from is of no use at `end`."""
        self._pass_windows(sequence, end)
        for window, table in zip(self.groups.windows, sequence.tables, strict=True):
            table.extend([NO_PAGE] * (self.groups.first_seen(window, end) - len(table)))
            self._extend(table, end)
        self.pool.release(sequence.borrowed)
        sequence.borrowed = ()
        sequence.anchors.add(end)

    def parcel(self, sequence: Sequence, first_page: int, end: int) -> tuple[int, ...]:
        """What a peer that can resume at that page needs to resume at `end`. Only pages of full
        attention can be sent early, and they come first."""
        groups, pages = self.groups, list[int]()
        for window, table in zip(groups.windows, sequence.tables, strict=True):
            pages += table[max(first_page, groups.first_seen(window, end)) : groups.pages_for(end)]
        return *pages, *(sequence.borrowed or sequence.state)

    def final_pages(self, sequence: Sequence, first_page: int) -> Table:
        """The start of its parcel: the pages that it has finished, and will keep."""
        full = 0 if self.groups.windows[0] else sequence.computed // self.page_size
        return sequence.tables[0][first_page:full]

    def catch_up(self, sequence: Sequence) -> None:
        """Swap in pages that others have computed since it reserved its own."""
        first, table = sequence.computed // self.page_size, sequence.tables[0]
        wanted = range(first, sequence.reusable // self.page_size * self.groups.plain)
        if found := array("i", self._find(sequence, 0, wanted)):
            replaced = slice(first, first + len(found))
            self.pool.retain(found)
            self.pool.release(table[replaced])
            table[replaced] = found
            sequence.skip_to(replaced.stop * self.page_size)

    def names_in_flight(self, sequence: Sequence) -> list[bytes]:
        """Of the pages that steps in flight will fill, if another could catch up with those."""
        end = min(sequence.planned, len(sequence.tokens)) * self.groups.plain
        indices = range(sequence.computed // self.page_size, end // self.page_size)
        return [sequence.name(index, self.page_size) for index in indices]

    def next_name(self, sequence: Sequence) -> bytes | None:
        """Of the page that it would compute next, if another's copy of that would do."""
        index = sequence.planned // self.page_size
        reusable = (index + 1) * self.page_size <= sequence.reusable
        return sequence.name(index, self.page_size) if reusable else None

    def publish(self, sequence: Sequence, start: int) -> None:
        """Name the pages that have filled since `start`, and let go of those that it has passed."""
        for index in range(start // self.page_size, sequence.computed // self.page_size):
            for group, table in enumerate(sequence.tables):
                if table[index] != NO_PAGE:
                    self.pool.publish(table[index], self._name(sequence, group, index))
        if self.groups.windows[-1]:
            self._pass_windows(sequence, sequence.computed)

    def release(self, sequence: Sequence) -> None:
        for table in sequence.tables:
            self.pool.release(_held(table[sequence.found :]), sequence.duplicated)
            self.pool.release(_held(table[: sequence.found]))
        self.pool.release([*sequence.state, *sequence.borrowed])
        sequence.tables, sequence.state, sequence.borrowed = [], (), ()
        sequence.computed = sequence.planned = 0

    def _owed(self, sequence: Sequence) -> int:
        """A page to spare in each group, or all that a window has yet to take for a prompt."""
        groups, end, owed = self.groups, len(sequence.tokens) + 1, 0
        for window, table in zip(groups.windows, sequence.tables, strict=True):
            first = max(groups.first_seen(window, sequence.computed), sequence.found)
            most = groups.most_to_add(window, first * self.page_size, end)
            owed += max(first + most - len(table), 1)
        return owed

    def _resumable(self, sequence: Sequence, most: int) -> tuple[int, int]:
        """The last position at which every group has what it needs, and the last for the first."""
        count, windows = most // self.page_size, self.groups.windows
        if not windows[0]:
            count = sum(1 for _ in self._find(sequence, 0, range(count)))
        shared = count * self.page_size
        while count and (lower := self._next_to_try(sequence, count)) < count:
            count = lower
        return count * self.page_size, 0 if windows[0] else shared

    def _next_to_try(self, sequence: Sequence, count: int) -> int:
        """`count` itself, if it can resume after that many pages."""
        for group, window in enumerate(self.groups.windows):
            first = self.groups.first_seen(window, count * self.page_size) if window else count
            if (end := first + len(list(self._find(sequence, group, range(first, count))))) < count:
                return end
        return count - (self.states.find(sequence, count * self.page_size) is None)

    def _adopt(self, sequence: Sequence, position: int) -> None:
        sequence.found, sequence.tables = position // self.page_size, []
        for group, window in enumerate(self.groups.windows):
            first = self.groups.first_seen(window, position)
            found = list(self._find(sequence, group, range(first, sequence.found)))
            self.pool.retain(found)
            sequence.tables.append(array("i", [NO_PAGE] * first + found))
        sequence.borrowed = self.states.find(sequence, position) or ()
        self.pool.retain(sequence.borrowed)

    def _extend(self, table: Table, length: int) -> None:
        table.extend(self.pool.allocate(self.groups.pages_for(length) - len(table)))

    def _pass_windows(self, sequence: Sequence, position: int) -> None:
        """They stay cached, but go first unless they are needed to resume at an anchor."""
        for window, table in zip(self.groups.windows, sequence.tables, strict=True):
            for index in reversed(range(min(self.groups.first_seen(window, position), len(table)))):
                if table[index] == NO_PAGE:
                    break
                reach = range(index * self.page_size + 1, (index + 1) * self.page_size + window)
                self.pool.release([table[index]], not any(x in reach for x in sequence.anchors))
                table[index] = NO_PAGE

    def _find(self, sequence: Sequence, group: int, indices: range) -> Iterator[int]:
        """For as long as they are cached."""
        for index in indices:
            if (page := self.pool.find(self._name(sequence, group, index))) is None:
                return
            yield page

    def _name(self, sequence: Sequence, group: int, index: int) -> Name:
        name = sequence.name(index, self.page_size)
        return (name, group) if group else name


def _held(table: Table) -> list[int]:
    return [page for page in table if page != NO_PAGE]
