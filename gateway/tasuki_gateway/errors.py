"""The errors that a client sees. Each has one status on either front.

A message is logged, so it has only our own words. Whatever may repeat the request, such as another
library's complaint, is given as `quoting`, which only the client sees.
"""

import traceback

from grpc import StatusCode

LONGEST_QUOTE = 200


class ApiError(Exception):
    http_status = 500
    grpc_status = StatusCode.INTERNAL
    type = "server_error"
    code: str | None = None

    def __init__(self, message: str, param: str | None = None, quoting: str = "") -> None:
        quote = quoting[:LONGEST_QUOTE].encode(errors="replace").decode()
        super().__init__(f"{message}: {quote}" if quote else message)
        self.why = message
        self.param = param

    @property
    def cause(self) -> str:
        """One of `CAUSES`."""
        return self.code or ("invalid_request" if self.http_status < 500 else "internal")


class BadRequest(ApiError):
    http_status = 400
    grpc_status = StatusCode.INVALID_ARGUMENT
    type = "invalid_request_error"


class BadField(BadRequest):
    def __init__(self, param: str, problem: str, quoting: str = "") -> None:
        super().__init__(f"{param}: {problem}", param, quoting)
        self.parts = param, problem, quoting[:LONGEST_QUOTE]


class ContextExceeded(BadRequest):
    code = "context_length_exceeded"

    def __init__(self, param: str, limit: int, tokens: str) -> None:
        # LiteLLM and coding agents look for these phrases.
        super().__init__(
            f"{param}: the prompt is too long. This model's maximum context length is {limit} "
            f"tokens, the answer included, and the prompt has {tokens} tokens.",
            param,
        )


class BodyTooLarge(BadRequest):
    http_status = 413


class UnknownModel(BadField):
    http_status = 404
    grpc_status = StatusCode.NOT_FOUND
    code = "model_not_found"


class Unauthenticated(BadRequest):
    http_status = 401
    grpc_status = StatusCode.UNAUTHENTICATED
    code = "invalid_api_key"


class Overloaded(ApiError):
    http_status = 429
    grpc_status = StatusCode.RESOURCE_EXHAUSTED
    code = "overloaded"


class Unavailable(ApiError):
    http_status = 503
    grpc_status = StatusCode.UNAVAILABLE
    code = "unavailable"


class ClientGone(ApiError):
    grpc_status = StatusCode.CANCELLED
    code = "cancelled"

    def __init__(self, message: str = "the client left") -> None:
        super().__init__(message)


def stack_of(error: Exception) -> str:
    """For the log of a fault of our own: without its message, which could quote the request."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    return f"Traceback (most recent call last):\n{frames}{type(error).__name__}"


_CODED = ContextExceeded, UnknownModel, Unauthenticated, Overloaded, Unavailable, ClientGone
CAUSES = "invalid_request", "internal", *(each.code for each in _CODED)
