"""From the fields of a body to typed values, with errors that name the field."""

import json
import re
from itertools import accumulate
from typing import Any, TypeAlias, TypeVar

import msgspec

from tasuki_gateway.errors import BadField

Json: TypeAlias = dict[str, Any]
Parsed = TypeVar("Parsed", bound=msgspec.Struct)

DEEPEST = 64
LARGEST_JSON = 1 << 20  # bytes of a schema, or of all the tools together

_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"')
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def parse(fields: Any, shape: type[Parsed], within: str = "") -> Parsed:
    """Unknown fields are ignored, and a null is the same as leaving the field out."""
    if not isinstance(fields, dict):
        raise BadField(within, "must be an object")
    stated = {
        x: _whole_if_it_is(fields[x]) for x in shape.__struct_fields__ if fields.get(x) is not None
    }
    try:
        return msgspec.convert(stated, shape, str_keys=True)
    except msgspec.ValidationError as error:
        raise _bad_field(str(error), within) from None
    except UnicodeEncodeError:  # in a key or a role, and msgspec does not say where
        for name, value in stated.items():
            check_json(value, f"{within}.{name}".lstrip("."), largest=1 << 30)
        raise


def refuse_unsupported(body: Json, harmless: dict[str, tuple[Any, ...]]) -> None:
    """For options that would change the answer, given the values of each that would not."""
    for name in harmless.keys() & body.keys():
        value = body[name]
        # Types are compared too: `logprobs: 0` asks for something, though 0 == False.
        if value is not None and not any(
            value == x and type(value) is type(x) for x in harmless[name]
        ):
            raise BadField(name, "is not supported")


_HALF = "has half of a surrogate pair, which is not text"


def check_unicode(text: str, param: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadField(param, _HALF) from None
    return text


def check_json(value: Any, param: str, largest: int = LARGEST_JSON) -> None:
    """For a value of any shape, which templates and grammars will walk."""
    try:
        encoded = json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except UnicodeEncodeError:
        raise BadField(param, _HALF) from None
    except ValueError:
        raise BadField(param, "has a number that is not finite") from None
    except RecursionError:
        encoded = b"[" * (DEEPEST + 1)
    if len(encoded) > largest:
        raise BadField(param, f"is {len(encoded)} bytes of JSON, and the limit is {largest}")
    if encoded.count(b"{") + encoded.count(b"[") > DEEPEST:
        brackets = _STRING.sub(b"", encoded).translate(None, _NOT_BRACKETS)
        if max(accumulate(1 if each in b"[{" else -1 for each in brackets), default=0) > DEEPEST:
            raise BadField(param, f"is nested more than {DEEPEST} deep")


def load_json(text: str | bytes | bytearray, param: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadField(param, "is not valid JSON", str(error)) from None


def _whole_if_it_is(value: Any) -> Any:
    """JSON has one kind of number, and some clients write 4 as 4.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _bad_field(complaint: str, within: str) -> BadField:
    """msgspec says, for example: Expected `int` >= 1 - at `$.max_tokens`."""
    found = re.fullmatch(r"(.*) - at (?:`key` in )?`\$(.*)`", complaint, re.DOTALL)
    problem, path = found.groups() if found else (complaint, "")
    if missing := re.fullmatch(r"Object missing required field `(\w+)`", problem):
        problem, path = "Is required", f"{path}.{missing[1]}"
    if problem.startswith(("Invalid enum value", "Invalid value")):  # which it would quote
        problem = "Is not one of the values that this field can have"
    param = (within + path.removesuffix("[...]")).lstrip(".") or "body"
    return BadField(param, problem[0].lower() + problem[1:])
