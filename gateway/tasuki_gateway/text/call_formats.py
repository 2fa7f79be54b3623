"""The ways in which models write tool calls: how each is recognised, read and forced."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from tasuki_gateway.ask import Tool
from tasuki_gateway.fields import Json
from tasuki_gateway.text import gemma_values, schemas
from tasuki_gateway.text.reader import LONGEST_NAME, Mismatch, Reader, Reading

ARGUMENT_KEYS = "arguments", "parameters"


class Calls(Protocol):
    """Where calls go as they are read."""

    @property
    def held(self) -> bool:
        """To a grammar."""

    def knows(self, name: str) -> bool: ...

    def begin_call(self, name: str) -> Tool: ...

    def add_arguments(self, text: str) -> None: ...

    def end_call(self) -> None: ...


@dataclass(frozen=True)
class CallFormat:
    shown: str  # a pattern for how a template writes a call to `probe`
    read: Callable[[Reader, Calls], Reading[None]]  # from an opener
    openers: tuple[str, ...]  # none, if a call can only be the whole answer
    # A forced answer is the first opener, `before`, calls with `between` them, and `after`.
    call: tuple[str, str]  # around the arguments, with NAME for the tool's
    between: str | None  # None, if there can only be one
    before: str = ""
    after: str = ""
    closer: str = "</tool_call>"  # which is no part of the text, even after a broken call
    notation: Literal["json", "xml", "gemma"] = "json"  # of the arguments
    short_ids: bool = False  # its templates insist on nine letters or digits


def _read_object(reader: Reader, calls: Calls, bare: bool = False) -> Reading[None]:
    """{"name": ..., "arguments": ...}. With no tag around it, it may be an ordinary answer."""
    name, early, has_arguments = None, list[str](), False
    yield from reader.expect("{")
    while not (name and has_arguments):
        if (yield from reader.accept("}")):
            if not name or bare:
                raise Mismatch
            calls.begin_call(name)
            calls.add_arguments("{}")
            calls.end_call()
            return
        key = yield from _read_key(reader)
        if key == "name":
            name = yield from _read_string(reader)
            if bare and not calls.knows(name):
                raise Mismatch
        elif key in ARGUMENT_KEYS and name:
            calls.begin_call(name)
            yield from _read_arguments(reader, calls.add_arguments)
            break
        elif key in ARGUMENT_KEYS:
            has_arguments = True
            yield from _read_arguments(reader, early.append)
        elif bare and key != "type":
            raise Mismatch
        else:
            yield from reader.json_value(len)
    else:
        calls.begin_call(name)
        calls.add_arguments("".join(early))
    calls.end_call()
    while not (yield from reader.accept("}")):
        yield from _read_key(reader)
        yield from reader.json_value(len)


def _read_key(reader: Reader) -> Reading[str]:
    yield from reader.accept(",")
    key = yield from _read_string(reader)
    yield from reader.expect(":")
    return key


def _read_string(reader: Reader) -> Reading[str]:
    yield from reader.expect('"')
    text, _ = yield from reader.word(['"'], LONGEST_NAME)
    return text


def _read_arguments(reader: Reader, emit: Callable[[str], object]) -> Reading[None]:
    """Some models write them as a string that has JSON in it."""
    yield from reader.skip_space()
    if not reader.unread.startswith('"'):
        yield from reader.json_value(emit)
        return
    pieces: list[str] = []
    yield from reader.json_value(pieces.append)
    try:
        emit(json.loads("".join(pieces), strict=False).encode(errors="replace").decode() or "{}")
    except ValueError:
        raise Mismatch from None


def _read_hermes(reader: Reader, calls: Calls) -> Reading[None]:
    yield from reader.expect("<tool_call>")
    yield from _read_object(reader, calls)
    yield from reader.expect("</tool_call>")


def _read_llama(reader: Reader, calls: Calls) -> Reading[None]:
    yield from _read_object(reader, calls, bare=True)
    while (yield from reader.accept(";")) or (yield from reader.sees("{")):
        yield from _read_object(reader, calls, bare=True)


def _read_mistral(reader: Reader, calls: Calls) -> Reading[None]:
    """A list of objects, or in later models NAME[ARGS]{...}."""
    yield from reader.expect("[TOOL_CALLS]")
    if (yield from reader.accept("[")):
        yield from _read_object(reader, calls)
        while (yield from reader.accept(",")):
            yield from _read_object(reader, calls)
        yield from reader.expect("]")
        return
    name, marker = yield from reader.word(["[ARGS]", "[CALL_ID]"], LONGEST_NAME)
    if marker == "[CALL_ID]":
        yield from reader.word(["[ARGS]"], LONGEST_NAME)
    calls.begin_call(name)
    yield from _read_arguments(reader, calls.add_arguments)
    calls.end_call()


def _read_xml(reader: Reader, calls: Calls) -> Reading[None]:
    """Models sometimes leave out the outer tag, or put two functions in one."""
    yield from reader.accept("<tool_call>")
    yield from reader.expect("<function=")
    while True:
        name, _ = yield from reader.word([">"], LONGEST_NAME)
        root, separator = calls.begin_call(name).parameters, ""
        forms = schemas.forms(root)
        calls.add_arguments("{")
        while (yield from reader.accept("<parameter=")):
            key, _ = yield from reader.word([">"], LONGEST_NAME)
            calls.add_arguments(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            yield from _read_parameter(reader, calls, schemas.parameter(forms, key), root)
            separator = ", "
        yield from reader.expect("</function>")
        calls.add_arguments("}")
        calls.end_call()
        if not (yield from reader.accept("<function=")):
            break
    if reader.unread:
        yield from reader.expect("</tool_call>")


def _read_parameter(reader: Reader, calls: Calls, schema: Any, root: Json | None) -> Reading[None]:
    """One newline on each side is the format's, and the rest is the value's."""
    closers = "\n</parameter>", "</parameter>"
    reader.take((yield from reader.sees("\n")))
    if schemas.is_bare_text(schema):
        closer = yield from reader.as_json_string(closers, calls.add_arguments)
    elif calls.held:  # the grammar has it as JSON
        yield from reader.json_value(calls.add_arguments)
        closer = yield from reader.until(closers, len)
    else:
        pieces: list[str] = []
        closer = yield from reader.until(closers, pieces.append)
        calls.add_arguments(schemas.typed("".join(pieces), schema, root))
    reader.take(len(closer))


def _read_gemma(reader: Reader, calls: Calls) -> Reading[None]:
    yield from reader.expect("<|tool_call>")
    yield from reader.expect("call:")
    name, _ = yield from reader.word(["{"], LONGEST_NAME)
    root = calls.begin_call(name).parameters
    forms = schemas.forms(root)

    def typed(text: str, key: str | None) -> str:
        """A grammar would have had a string quoted."""
        schema = None if calls.held or key is None else schemas.parameter(forms, key)
        return schemas.typed(text, schema, root)

    yield from gemma_values.read_members(reader, calls.add_arguments, typed)
    calls.end_call()
    yield from reader.expect("<tool_call|>")


HERMES = CallFormat(
    shown=r'<tool_call>\s*\{\s*"name":\s*"probe"',
    read=_read_hermes,
    openers=("<tool_call>",),
    call=('\n{"name": "NAME", "arguments": ', "}\n</tool_call>"),
    between="\n<tool_call>",
)
QWEN_XML = CallFormat(
    shown=r"<tool_call>\s*<function=probe>\s*<parameter=",
    read=_read_xml,
    openers=("<tool_call>", "<function="),
    call=("\n<function=NAME>\n", "</function>\n</tool_call>"),
    between="\n<tool_call>",
    notation="xml",
)
MISTRAL_LIST = CallFormat(
    shown=r'\[TOOL_CALLS\]\s*\[\s*\{\s*"name":\s*"probe"',
    read=_read_mistral,
    openers=("[TOOL_CALLS]",),
    call=('{"name": "NAME", "arguments": ', "}"),
    between=", ",
    before="[",
    after="]",
    short_ids=True,
)
MISTRAL = CallFormat(
    shown=r"\[TOOL_CALLS\]probe\[(ARGS|CALL_ID)\]",
    read=_read_mistral,
    openers=("[TOOL_CALLS]",),
    call=("NAME[ARGS]", ""),
    between="[TOOL_CALLS]",
    short_ids=True,
)
LLAMA_3 = CallFormat(
    shown=r'\{"name": "probe", "parameters": \{\s*"key"',
    read=_read_llama,
    openers=(),
    call=('{"name": "NAME", "parameters": ', "}"),
    between=None,
)
GEMMA_4 = CallFormat(
    shown=r'<\|tool_call>call:probe\{key:<\|"\|>',
    read=_read_gemma,
    openers=("<|tool_call>",),
    call=("call:NAME", "<tool_call|>"),
    between="<|tool_call>",
    closer="<tool_call|>",
    notation="gemma",
)
FORMATS = HERMES, QWEN_XML, MISTRAL_LIST, MISTRAL, LLAMA_3, GEMMA_4
