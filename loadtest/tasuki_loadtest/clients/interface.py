"""What a client provides, and what it writes down."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from tasuki_loadtest.options import Api, Asking
from tasuki_loadtest.work.calls import Call, Messages
from tasuki_loadtest.work.prose import Spelling

SAMPLING = {"temperature": 0.7, "top_p": 0.95}


class Failure(Exception):
    """The server refused a request, or did not finish it."""


@dataclass(eq=False)
class Reply:
    """It is filled in as the answer comes. Times are in seconds, on the round's clock."""

    call: Call
    sent: float
    arrivals: list[float] = field(default_factory=list)  # of each event that has text
    ended: float = 0.0
    failure: str | None = None
    # As the server counts them, if it says.
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None


class Clock(Protocol):
    def now(self) -> float: ...


class Client(Protocol):
    async def find_model(self) -> str:
        """The one that was asked for, or else the server's first. It comes before any `send`."""

    async def send(self, reply: Reply, spelling: Spelling, clock: Clock) -> None:
        """Sends `reply.call`, and returns when the answer is whole."""

    async def aclose(self) -> None: ...


def prompt_of(call: Call, spelling: Spelling, asking: Asking) -> dict[str, Any]:
    """As the `prompt` or the `messages` of a request."""
    content: str | Messages | None = call.content
    if content is None:
        if spelling.sends_ids and asking.api is Api.COMPLETIONS:
            return {"prompt": call.tokens.tolist()}
        content = spelling.decode(call.tokens)
    if isinstance(content, str) and asking.api is Api.CHAT:
        content = [{"role": "user", "content": content}]
    return {"prompt" if isinstance(content, str) else "messages": content}


def options_of(call: Call, asking: Asking) -> dict[str, Any]:
    """The user's own fields come last, and a null among them removes one of ours."""
    ours = SAMPLING | {"max_tokens": call.max_tokens, "ignore_eos": call.ignore_eos or None}
    return ours | (asking.extra_body or {})
