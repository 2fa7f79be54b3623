"""Tells an answer's reasoning, text and tool calls apart, as it is written."""

import secrets
from dataclasses import dataclass
from typing import NamedTuple

from tasuki_gateway.ask import Tool, as_arguments
from tasuki_gateway.deltas import Call, Kind
from tasuki_gateway.text.call_formats import CallFormat
from tasuki_gateway.text.reader import Ended, Mismatch, Reader, Reading

SPACE = " \t\r\n"


class Thinking(NamedTuple):
    opener: str
    closer: str
    begun: bool = False  # by the prompt


@dataclass(frozen=True)
class Markup:
    """What an answer may have beside text."""

    thinking: Thinking | None = None
    format: CallFormat | None = None
    tools: tuple[Tool, ...] = ()
    parallel: bool = True
    held: bool = False  # a grammar has the calls
    guided: bool = False  # and all else but the reasoning


Part = tuple[Kind, str, Call | None]


class _Enough(Exception):
    """The one call that was allowed is complete."""


class Parser:
    def __init__(self, markup: Markup) -> None:
        self.kind = Kind.TEXT  # of what is being read, outside calls
        self.calls = 0  # that are complete
        self.open_call: Call | None = None
        self.done = False
        self._markup = markup
        self._tools = {tool.full_name: tool for tool in markup.tools}
        self._reader = Reader()
        self._parts: list[Part] = []
        self._wrapped: list[str] = []  # a custom tool's arguments, which are unwrapped at their end
        self._begun = 0
        self._cut_off = False
        self._reading = self._read()

    def feed(self, text: str, last: bool = False, cut_off: bool = False) -> list[Part]:
        """What is now certain. If it is `cut_off`, the start of a call is not shown as text."""
        self._reader.unread += text
        self._reader.ended, self._cut_off = last, cut_off
        try:
            next(self._reading)
        except (StopIteration, _Enough):
            self.done = True
        parts, self._parts = self._parts, []
        return parts

    @property
    def held(self) -> bool:
        return self._markup.held and self.kind is Kind.TEXT

    def knows(self, name: str) -> bool:
        return name in self._tools

    def begin_call(self, name: str) -> Tool:
        if not name:
            raise Mismatch
        tool, self._wrapped = self._tools.get(name) or Tool(name), []
        self.open_call = Call(self._begun, f"call_{secrets.token_hex(12)}", tool)
        self._begun += 1
        self._parts.append((Kind.CALL, "", self.open_call))
        self._reader.taken = None  # it can no longer turn out to be text
        return tool

    def add_arguments(self, text: str) -> None:
        if self.open_call and self.open_call.tool.custom:
            self._wrapped.append(text)
        elif text:
            self._parts.append((Kind.ARGUMENTS, text, self.open_call))

    def end_call(self) -> None:
        if held := "".join(self._wrapped):
            text = as_arguments(held).get("input")
            self._parts.append(
                (Kind.ARGUMENTS, text if isinstance(text, str) else held, self.open_call)
            )
        self.calls, self.open_call = self.calls + 1, None
        if not self._markup.parallel:
            raise _Enough

    def _emit(self, text: str) -> None:
        if text:
            self._parts.append((self.kind, text, None))

    def _read(self) -> Reading[None]:
        reader, thinking, format = self._reader, self._markup.thinking, self._markup.format
        openers = format.openers if format else ()
        try:
            if thinking and (thinking.begun or (yield from self._opens_with(thinking.opener))):
                self.kind = Kind.REASONING
                if not thinking.begun:
                    yield from reader.accept(thinking.opener)
                yield from reader.skip_space()
                yield from self._read_until(thinking.closer, () if self._markup.guided else openers)
                self.kind = Kind.TEXT
                yield from reader.skip_space()
            if format and not openers and (yield from self._opens_with("{")):
                yield from self._read_calls(format, "{")
            yield from self._read_until(None, openers)
        except Ended:
            # All that can be left is whitespace and the start of a marker.
            rest = reader.unread
            if not (self._cut_off and len(rest.strip()) > (not self._markup.guided)):
                self._emit(rest.rstrip() if self.kind is Kind.REASONING else rest)

    def _opens_with(self, literal: str) -> Reading[bool]:
        """After any whitespace. Nothing is taken."""
        reader = self._reader
        while len(start := reader.unread.lstrip()) < len(literal) and literal.startswith(start):
            yield from reader.more()
        return start.startswith(literal)

    def _read_until(self, closer: str | None, openers: tuple[str, ...]) -> Reading[None]:
        reader, markers = self._reader, (*openers, closer) if closer else openers
        while (
            marker := (yield from reader.until(markers, self._emit, SPACE * bool(markers)))
        ) != closer:
            assert self._markup.format
            yield from self._read_calls(self._markup.format, marker)
        yield from reader.accept(marker)

    def _read_calls(self, format: CallFormat, opener: str) -> Reading[None]:
        """What only looked like a call is text after all. What is left of a broken one is too."""
        reader = self._reader
        taken = reader.taken = []
        try:
            yield from format.read(reader, self)
        except (Mismatch, Ended) as stopped:
            if isinstance(stopped, Ended) and (self._cut_off or reader.taken is None):
                reader.unread = ""
            elif reader.taken is not None:
                reader.unread, reader.taken = "".join(taken) + reader.unread, None
                self._emit(reader.take(reader.unread.index(opener) + len(opener)))
                return
            else:
                yield from reader.accept(format.closer)
        reader.taken = None
        yield from reader.skip_space()
