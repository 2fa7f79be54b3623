"""A gRPC request's bytes as a message, within limits."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from tasuki_gateway.errors import ApiError, BadRequest, Unauthenticated
from tasuki_gateway.gateway import Gateway
from tasuki_gateway.reading import BYTES_FOR_EACH_VALUE, INLINE_VALUES

USUAL_VALUE_BYTES = 4
LARGEST_COUNTED = 1 << 20  # bytes, on the event loop
IDS_TO_A_VALUE = 16
LARGEST_STREAMED = 1 << 16  # only reflection takes a stream, of names
HOLD_JSON = {"json_schema", "parameters", "arguments", "chat_template_kwargs"}

_VARINT, _DELIMITED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}
_CONTINUING = bytes(range(128, 256))


class ReadMessages(grpc.aio.ServerInterceptor):
    """Left to grpc, bytes that are not a message would be UNKNOWN, with a traceback in the log."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        if not (handler := await continuation(handler_call_details)):
            return None
        kind = type(handler.request_deserializer(b""))
        if handler.request_streaming:
            return handler._replace(request_deserializer=partial(_or_empty, kind))
        style = "unary_stream" if handler.response_streaming else "unary_unary"

        async def reading(content: bytes, context: Any) -> Any:
            return await getattr(handler, style)(await self._read(kind, content, context), context)

        return handler._replace(request_deserializer=None, **{style: reading})

    async def _read(self, kind: Any, content: bytes, context: Any) -> Any:
        gateway, tenant = self._gateway, ""
        with suppress(Unauthenticated):  # a health check needs no key
            tenant = gateway.keys.tenant(dict(context.invocation_metadata()))
        parse = partial(parse_within, gateway.largest_body // BYTES_FOR_EACH_VALUE, kind, content)
        try:
            return await gateway.reading.run(tenant, len(content), values_in(kind, content), parse)
        except ApiError as error:
            await context.abort(error.grpc_status, str(error))


def values_in(kind: Any, content: bytes) -> int:
    """Roughly, at little cost. Text counts for next to nothing."""
    guess = len(content) // USUAL_VALUE_BYTES
    countable = guess > INLINE_VALUES and len(content) <= LARGEST_COUNTED
    with suppress(DecodeError):
        if countable and not _exceeds(INLINE_VALUES, kind, content):
            return INLINE_VALUES
    return guess


def parse_within(most: int, kind: Any, content: bytes) -> Any:
    """protobuf has no such limit, and would make gigabytes of a few million empty messages."""
    try:
        if len(content) > most and _exceeds(most, kind, content):
            raise BadRequest(f"the message is too large: it may have {most} values")
        return kind.FromString(content)
    except DecodeError:
        raise BadRequest("the message is not valid") from None


def _exceeds(most: int, kind: Any, content: bytes) -> bool:
    return any(x > most for x in accumulate(_counts(kind.DESCRIPTOR, content, 0, len(content))))


def _or_empty(kind: Any, content: bytes) -> Any:
    """Reflection answers an empty request with an error."""
    with suppress(DecodeError):
        if len(content) <= LARGEST_STREAMED:
            return kind.FromString(content)
    return kind()


def _counts(descriptor: Any, content: bytes, at: int, end: int) -> Iterator[int]:
    """The values in each field, at any depth. No message of ours can hold one of its own kind."""
    while at < end:
        tag, at = _varint(content, at)
        yield 1
        if tag & 7 == _VARINT:
            at = _varint(content, at)[1]
        elif tag & 7 == _DELIMITED:
            size, start = _varint(content, at)
            at, field = start + size, descriptor.fields_by_number.get(tag >> 3 & 0xFFFFFFF)
            if field and field.message_type:
                yield from _counts(field.message_type, content, start, at)
            elif field and field.name in HOLD_JSON:
                yield sum(content.count(mark, start, at) for mark in b",[{")
            elif field and field.type != field.TYPE_STRING:
                yield len(content[start:at].translate(None, _CONTINUING)) // IDS_TO_A_VALUE
        else:
            at += _FIXED_SIZES.get(tag & 7, 0)
    if at > end:
        raise DecodeError


def _varint(content: bytes, start: int) -> tuple[int, int]:
    """And where it ends."""
    value = 0
    for index, byte in enumerate(content[start : start + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, start + index + 1
    raise DecodeError
