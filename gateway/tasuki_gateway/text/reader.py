"""Reading text that has not all come yet.

Each method is a generator, which yields when it needs more. So a parser is written as if it had the
whole text, and cannot depend on how that was cut up.
"""

import json
import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias, TypeVar

Result = TypeVar("Result")
Reading: TypeAlias = Generator[None, None, Result]
Emit: TypeAlias = Callable[[str], object]

LONGEST_NAME = 520
_SCALAR = re.compile(r"[\w.+-]*")
_IN_STRING, _OUTSIDE = re.compile(r'["\\]'), re.compile(r'["\[\]{}<]')


class Ended(Exception):
    """The text has ended, and more was needed."""


class Mismatch(Exception):
    """The text is not in the form that was expected."""


class Reader:
    def __init__(self) -> None:
        self.unread = ""
        self.ended = False
        self.taken: list[str] | None = None  # if set, it collects all that is read

    def take(self, count: int) -> str:
        text, self.unread = self.unread[:count], self.unread[count:]
        if self.taken is not None:
            self.taken.append(text)
        return text

    def more(self) -> Reading[None]:
        if self.ended:
            raise Ended
        yield

    def sees(self, literal: str) -> Reading[bool]:
        while len(self.unread) < len(literal) and literal.startswith(self.unread):
            if self.ended and not self.unread:
                return False
            yield from self.more()
        return self.unread.startswith(literal)

    def skip_space(self) -> Reading[None]:
        while not self.unread.strip() and not self.ended:
            yield
        self.take(len(self.unread) - len(self.unread.lstrip()))

    def accept(self, literal: str) -> Reading[bool]:
        """After any whitespace."""
        yield from self.skip_space()
        found = yield from self.sees(literal)
        self.take(len(literal) * found)
        return found

    def expect(self, literal: str) -> Reading[None]:
        if not (yield from self.accept(literal)):
            raise Mismatch if self.unread else Ended

    def until(self, markers: Sequence[str], emit: Emit, padding: str = "") -> Reading[str]:
        """Emits up to the first marker, which it gives but does not take. Nor does it take the
        `padding` characters before that."""
        while True:
            found = [(at, marker) for marker in markers if (at := self.unread.find(marker)) >= 0]
            end, marker = min(found) if found else (self._start_of_one(markers), "")
            emit(self.take(len(self.unread[:end].rstrip(padding))))
            if marker:
                return marker
            yield from self.more()

    def as_json_string(self, markers: Sequence[str], emit: Emit) -> Reading[str]:
        """Like `until`, with the text quoted and escaped."""
        emit('"')
        marker = yield from self.until(
            markers, lambda text: emit(json.dumps(text, ensure_ascii=False)[1:-1])
        )
        emit('"')
        return marker

    def word(self, markers: Sequence[str], longest: int) -> Reading[tuple[str, str]]:
        """A short text on one line, and the marker after it, which is taken too."""
        pattern = re.compile(f"(.{{0,{longest}}}?)({'|'.join(map(re.escape, markers))})")
        while not (found := pattern.match(self.unread)):
            if "\n" in self.unread or len(self.unread) > longest + max(map(len, markers)):
                raise Mismatch
            yield from self.more()
        self.take(found.end())
        return found[1].strip(), found[2]

    def json_value(self, emit: Emit) -> Reading[None]:
        """It follows only strings and brackets. A tag outside a string is a mismatch."""
        yield from self.skip_space()
        if not self.unread.startswith(("{", "[", '"')):
            while (scalar := _SCALAR.match(self.unread)) and scalar.end() == len(self.unread):
                yield from self.more()
            emit(self.take(scalar.end() if scalar else 0))
            return
        depth, quoted = 0, False
        while True:
            found = (_IN_STRING if quoted else _OUTSIDE).search(self.unread)
            if not found or (found[0] == "\\" and found.end() == len(self.unread)):
                emit(self.take(found.start() if found else len(self.unread)))
                yield from self.more()
                continue
            if found[0] == "<":
                emit(self.take(found.start()))
                raise Mismatch
            emit(self.take(found.end() + (found[0] == "\\")))
            quoted ^= found[0] == '"'
            depth += (found[0] in "[{") - (found[0] in "]}")
            if not (depth or quoted):
                return

    def _start_of_one(self, markers: Sequence[str]) -> int:
        """Where the text ends in what may become a marker, or else its length."""
        text = self.unread
        starts = range(max(len(text) - max(map(len, markers), default=0), 0), len(text))
        return next(
            (at for at in starts if any(x.startswith(text[at:]) for x in markers)), len(text)
        )
