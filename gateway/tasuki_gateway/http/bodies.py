"""A request's body as JSON, within limits."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request

from tasuki_gateway.errors import BadField, BodyTooLarge, ClientGone
from tasuki_gateway.fields import Json, load_json
from tasuki_gateway.gateway import Gateway
from tasuki_gateway.reading import BYTES_FOR_EACH_VALUE

Result = TypeVar("Result")

BODY_WAIT_S = 120
TEXT_TO_A_VALUE = 256  # bytes. A string can hold JSON whose commas are escaped


async def read_json(request: Request, gateway: Gateway, read: Callable[[Json], Result]) -> Result:
    content = await read_bytes(request, limit := gateway.largest_body)
    brackets, commas = content.count(b"{") + content.count(b"["), content.count(b",")
    if brackets > (most := limit // BYTES_FOR_EACH_VALUE):
        raise BodyTooLarge(f"body: the limit is {most} opening brackets", "body")

    def parse() -> Result:
        if commas > most:
            why = f"is too large: a body may have {most} commas"
            raise BadField(_largest_field(content), why)
        if not isinstance(body := load_json(content, "body"), dict):
            raise BadField("body", "must be a JSON object")
        return read(body)

    values = brackets + commas + len(content) // TEXT_TO_A_VALUE
    return await gateway.reading.run(request.scope["tenant"], len(content), values, parse)


async def read_bytes(request: Request, limit: int) -> bytearray:
    content = bytearray()
    try:
        async with asyncio.timeout(BODY_WAIT_S):
            async for chunk in request.stream():
                content += chunk
                if len(content) > limit:
                    raise BodyTooLarge(f"body: the limit is {limit} bytes", "body")
    except ClientDisconnect:
        raise ClientGone from None
    except TimeoutError:
        raise BadField("body", f"was not complete after {BODY_WAIT_S} s") from None
    return content


def _largest_field(body: bytearray) -> str:
    """Its name, found without parsing any value."""
    try:
        fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
    except (ValueError, RecursionError):
        return "body"
    name = max(fields, key=lambda each: len(fields[each]))
    return name if name.isidentifier() and len(name) < 64 else "body"
