"""Tools and past calls, rewritten for a template that cannot take them as they are."""

import hashlib
import json
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tasuki_gateway.ask import Turn
from tasuki_gateway.fields import Json
from tasuki_gateway.text import schemas

MOST_GROWTH, DEEPEST_SHOWN = 4, 6  # references to references would multiply without end
INSTRUCTIONS = """\
You can call these functions:
<tools>
{tools}
</tools>

To call one, reply in this form, once for each call:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


def in_plain_words(turns: Sequence[Turn], tools: Sequence[Json]) -> list[Turn]:
    """For a template with no tools, or with a format that we cannot read: the Hermes format."""
    plain: list[Turn] = []
    for turn in turns:
        calls = (_json({"name": call.name, "arguments": call.arguments}) for call in turn.calls)
        texts = turn.content, *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)
        plain.append(replace(turn, content="\n".join(filter(None, texts)), calls=()))
        if turn.role == "tool":
            plain[-1] = Turn("result", f"<tool_response>\n{turn.content}\n</tool_response>")
    if tools:
        described = "\n".join(_json(tool["function"]) for tool in tools)
        opening = (at for at, turn in enumerate(plain) if turn.role not in ("system", "developer"))
        plain.insert(
            next(opening, len(plain)), Turn("system", INSTRUCTIONS.format(tools=described))
        )
    return plain


def one_call_a_turn(turns: Sequence[Turn]) -> Iterator[Turn]:
    """Each later call of a turn goes just before its result."""
    waiting: dict[int, Turn] = {}
    places: dict[str, deque[int]] = {}  # in `waiting`, by id
    for turn in turns:
        if turn.role != "tool":
            yield from waiting.values()
            waiting, places = {}, {}
            for at, call in enumerate(turn.calls[1:]):
                waiting[at] = Turn("assistant", "", calls=(call,))
                places.setdefault(call.id, deque()).append(at)
        elif turn.call_id and (asking := places.get(turn.call_id)):
            yield waiting.pop(asking.popleft())
        yield replace(turn, calls=turn.calls[:1])
    yield from waiting.values()


def with_strays_recast(turns: Sequence[Turn]) -> Iterator[Turn]:
    """For a template that shows a result only straight after a turn with calls."""
    awaited = False
    for turn in turns:
        awaited = bool(turn.calls) or (awaited and turn.role == "tool")
        yield Turn("result", turn.content) if turn.role == "tool" and not awaited else turn


def spelt_out(tool: Json) -> Json:
    """For a template that knows only plain types, and would show nothing of a reference or of a
    value that may be null."""
    function = tool["function"]
    if not (root := function.get("parameters")):
        return tool
    room = MOST_GROWTH * len(_json(root))

    def plain(schema: Json, within: tuple[Any, ...] = ()) -> Json:
        nonlocal room
        own = {k: x for k, x in _nullable(schema).items() if k not in ("$defs", "definitions")}
        targets, reference = schemas.referred(own, root), own.pop("$ref", None)
        if not (targets and isinstance(targets[0], dict)):
            return own
        if room < 0 or reference in within or len(within) > DEEPEST_SHOWN:
            return {"type": targets[0].get("type", "object")} | own
        room -= len(_json(targets[0]))
        inlined: Json = schemas.rewritten(targets[0], partial(plain, within=(*within, reference)))
        return inlined | own

    parameters = {"type": "object"} | schemas.rewritten(root, plain)
    return tool | {"function": function | {"parameters": parameters}}


def _nullable(schema: Json) -> Json:
    """A choice between one type and null, as OpenAPI writes it."""
    for key, null in (("type", "null"), ("anyOf", {"type": "null"})):
        if isinstance(ways := schema.get(key), list) and len(ways) == 2 and ways.count(null) == 1:
            other = ways[1 - ways.index(null)]
            rest = {name: each for name, each in schema.items() if name != key}
            return (other if isinstance(other, dict) else {key: other}) | rest | {"nullable": True}
    return schema


def with_short_ids(turn: Turn) -> Turn:
    def short(id: str) -> str:
        return id if len(id) == 9 else hashlib.sha256(id.encode()).hexdigest()[:9]

    calls = tuple(replace(call, id=short(call.id)) for call in turn.calls)
    return replace(turn, calls=calls, call_id=short(turn.call_id) if turn.role == "tool" else "")


def _json(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)
