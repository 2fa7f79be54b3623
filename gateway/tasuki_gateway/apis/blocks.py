"""For the APIs whose answer is a list of blocks, each of which opens, grows and closes."""

from abc import ABC, abstractmethod

from tasuki_gateway.deltas import Delta, Ending, Kind, Piece, Summary
from tasuki_gateway.fields import Json


class Blocks(ABC):
    """The whole reply is what its events have built, so that the two cannot differ."""

    def __init__(self) -> None:
        self._events: list[Json] = []
        self._started = False
        self._open: Delta | None = None  # the first of the open block
        self._texts: list[str] = []
        self._reply: Json = {}

    def whole(self, piece: Piece) -> Json:
        self.events(piece)
        return self._reply

    def events(self, piece: Piece) -> list[Json]:
        if not self._started:
            self._started = True
            self._start()
        for delta in piece.deltas:
            if delta.ending:
                assert piece.summary
                self._close_block(delta.ending)
                self._finish(delta.ending, piece.summary)
                continue
            if not delta.text and delta.kind is not Kind.CALL:
                continue
            if not self._open or delta.kind is Kind.CALL or not _continues(self._open, delta):
                self._close_block(None)
                self._open, self._texts = delta, []
                self._begin(delta)
            if delta.text:
                self._texts.append(delta.text)
                self._grow(self._open, delta)
        return self._take_events()

    def _take_events(self) -> list[Json]:
        events, self._events = self._events, []
        return events

    def _close_block(self, ending: Ending | None) -> None:
        if self._open:
            self._close(self._open, "".join(self._texts), ending)
        self._open = None

    @abstractmethod
    def _start(self) -> None: ...

    @abstractmethod
    def _begin(self, first: Delta) -> None: ...

    @abstractmethod
    def _grow(self, first: Delta, delta: Delta) -> None: ...

    @abstractmethod
    def _close(self, first: Delta, text: str, ending: Ending | None) -> None:
        """`ending` is set for the last block."""

    @abstractmethod
    def _finish(self, ending: Ending, summary: Summary) -> None: ...


def _continues(first: Delta, delta: Delta) -> bool:
    return delta.kind in (first.kind, Kind.ARGUMENTS)
