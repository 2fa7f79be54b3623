"""Tools and past calls, rewritten for a template that cannot take them as they are."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tasuki_gateway.ask import Turn
from tasuki_gateway.fields import Json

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
    waiting: list[Turn] = []
    for turn in turns:
        if turn.role != "tool":
            yield from waiting
            waiting = [Turn("assistant", "", calls=(call,)) for call in turn.calls[1:]]
        elif asking := next((x for x in waiting if x.calls[0].id == turn.call_id != ""), None):
            waiting.remove(asking)
            yield asking
        yield replace(turn, calls=turn.calls[:1])
    yield from waiting


def with_short_ids(turn: Turn) -> Turn:
    def short(id: str) -> str:
        return id if len(id) == 9 else hashlib.sha256(id.encode()).hexdigest()[:9]

    calls = tuple(replace(call, id=short(call.id)) for call in turn.calls)
    return replace(turn, calls=calls, call_id=short(turn.call_id) if turn.role == "tool" else "")


def _json(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)
