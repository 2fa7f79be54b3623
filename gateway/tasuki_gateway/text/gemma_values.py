"""Reads Gemma's notation as JSON. Its keys are bare, and its strings have no escapes."""

import json
from collections.abc import Callable

from tasuki_gateway.text.reader import LONGEST_NAME, Emit, Mismatch, Reader, Reading

QUOTE = '<|"|>'
CLOSERS = {"{": "}", "[": "]"}


def read_members(
    reader: Reader, emit: Emit, typed: Callable[[str, str | None], str]
) -> Reading[None]:
    """From after an object's brace. JSON may stand for any part of it. `typed` makes JSON of a
    bare value, given its key if that is the outermost object's."""
    emit("{")
    closers, separator = ["}"], ""  # a stack, since the depth is the model's to choose
    while closers:
        yield from reader.accept(",")
        if (yield from reader.accept(closers[-1])):
            emit(closers.pop())
            separator = ", "
            continue
        key = (yield from _read_key(reader)) if closers[-1] == "}" else None
        emit(separator if key is None else f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
        yield from reader.skip_space()
        separator = ", "
        if reader.unread[:1] in CLOSERS:
            emit(opener := reader.take(1))
            closers.append(CLOSERS[opener])
            separator = ""
        elif not (yield from _read_string(reader, emit)):
            emit(typed((yield from _read_bare(reader)), None if closers[1:] else key))


def _read_key(reader: Reader) -> Reading[str]:
    pieces: list[str] = []
    if not (yield from _read_string(reader, pieces.append)):
        key, marker = yield from reader.word([":", "}", "<"], LONGEST_NAME)
        if marker != ":":
            raise Mismatch
        return key
    yield from reader.expect(":")
    try:
        return str(json.loads("".join(pieces), strict=False)).encode(errors="replace").decode()
    except ValueError:
        raise Mismatch from None


def _read_string(reader: Reader, emit: Emit) -> Reading[bool]:
    """If one is next. Models sometimes use ordinary quotes."""
    if (yield from reader.sees('"')):
        yield from reader.json_value(emit)
        return True
    for quote in (QUOTE, "'"):
        if (yield from reader.accept(quote)):
            yield from reader.as_json_string([quote], emit)
            reader.take(len(quote))
            return True
    return False


def _read_bare(reader: Reader) -> Reading[str]:
    pieces: list[str] = []
    marker = yield from reader.until([",", "}", "]", "<"], pieces.append)
    if marker == "<" or not (text := "".join(pieces).strip()):
        raise Mismatch
    return text
