"""Tokens to text as they arrive, holding back only what cannot be sent yet."""

import codecs
from bisect import bisect_left
from collections.abc import Sequence


class TextWriter:
    """Holds half a character until it is whole, and a stop string's start until it misses."""

    def __init__(self, stops: Sequence[str], prompt_tail: bytes, trim_space: bool) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._decoder.decode(prompt_tail)  # a prompt of token ids may end inside a character
        self._stops = sorted(stops)
        self._trim_space = trim_space
        self._held = ""
        self.stopped: str | None = None  # the stop string

    def write(self, token: bytes, *, last: bool, may_stop: bool = True) -> str:
        """The text that is now certain. Once `stopped` is set, that is all of it."""
        text = self._held + self._decoder.decode(token, last)
        if self._trim_space and text:
            text, self._trim_space = text.removeprefix(" "), False
        if not (self._stops and may_stop):
            return text
        if matches := [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            end, self.stopped = min(matches)
            return text[:end]
        certain = len(text)
        if not last:
            certain = next((at for at in range(certain) if self._may_stop(text[at:])), certain)
        self._held = text[certain:]
        return text[:certain]

    def _may_stop(self, tail: str) -> bool:
        index = bisect_left(self._stops, tail)
        return index < len(self._stops) and self._stops[index].startswith(tail)
