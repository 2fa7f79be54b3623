"""What an API provides to the HTTP front."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from tasuki_gateway.answer import Answer
from tasuki_gateway.ask import Ask
from tasuki_gateway.deltas import Piece
from tasuki_gateway.errors import ApiError
from tasuki_gateway.fields import Json


class Replies(Protocol):
    """Of one answer."""

    def whole(self, piece: Piece) -> Json: ...

    def events(self, piece: Piece) -> list[Json]: ...

    def failure(self, error: ApiError) -> list[Json]:
        """The events that end a stream which has failed."""


@dataclass(frozen=True)
class Api:
    read: Callable[[Json], Ask]
    replies: Callable[[Answer, Ask, Json], Replies]
    error_body: Callable[[ApiError], Json]
    named_events: bool = False  # each has its type in an `event:` line, and there is no [DONE]
