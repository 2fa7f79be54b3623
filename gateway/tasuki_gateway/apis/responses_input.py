"""The body of POST /v1/responses, as an ask. Nothing is stored, so it has the whole history."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tasuki_gateway.apis import openai
from tasuki_gateway.apis.tools import read_tools
from tasuki_gateway.ask import (
    MOST_MESSAGES,
    Ask,
    Chat,
    PastCall,
    Rivals,
    TokenCount,
    Turn,
    qualified,
)
from tasuki_gateway.errors import BadField
from tasuki_gateway.fields import Json, parse

CALLS = "function_call", "custom_tool_call"
RESULTS = "function_call_output", "custom_tool_call_output"


class Reasoning(Struct):
    effort: str | None = None


class Fields(Struct):
    model: Annotated[str, Meta(min_length=1)]
    input: str | Annotated[list[Any], Meta(min_length=1, max_length=MOST_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: TokenCount | None = None
    text: Json = {}
    reasoning: Reasoning | None = None
    include: list[str] = []
    top_logprobs: Rivals | None = None
    chat_template_kwargs: Json = {}


class _Item(Struct):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[openai.Part] | None = None
    summary: list[openai.Part] = []
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: str | Json = ""
    input: str = ""
    output: str | list[openai.Part] | None = None


def read(body: Json) -> Ask:
    options = openai.read_options(
        body, n=(1,), previous_response_id=(), conversation=(), prompt=(), background=(False,)
    )
    fields = parse(body, Fields)
    options.max_tokens = fields.max_output_tokens or options.max_tokens
    turns = [Turn("system", openai.text_of(fields.instructions, "instructions"))] * bool(
        fields.instructions
    )
    if isinstance(fields.input, str):
        turns.append(Turn("user", openai.text_of(fields.input, "input")))
    else:
        items = (_turn(item, f"input[{index}]") for index, item in enumerate(fields.input))
        turns += _joined(filter(None, items))
    if not turns:
        raise BadField("input", "has no message")
    variables = openai.thinking_variables(fields.reasoning.effort if fields.reasoning else None)
    chat = Chat(turns, *read_tools(body, skip_hosted=True), variables | fields.chat_template_kwargs)
    shape = openai.read_shape(body, openai.read_format(fields.text.get("format"), "text.format"))
    scored = fields.top_logprobs or "message.output_text.logprobs" in fields.include
    return Ask(options, chat, "input", shape, fields.top_logprobs or 0 if scored else None)


def _turn(given: Any, param: str) -> Turn | None:
    item = parse(given, _Item, param)
    if item.type == "reasoning":
        parts = item.content if isinstance(item.content, list) and item.content else item.summary
        return Turn("assistant", "", "\n".join(x.text or "" for x in parts))
    if item.type in CALLS:
        if not item.name:
            raise BadField(f"{param}.name", "is required")
        arguments = item.arguments if item.type == "function_call" else {"input": item.input}
        call = PastCall(item.call_id, qualified(item.name, item.namespace), arguments)
        return Turn("assistant", "", calls=(call,))
    if item.type in RESULTS:
        return Turn("tool", openai.text_of(item.output, f"{param}.output"), call_id=item.call_id)
    if item.type == "message":
        if not item.role:
            raise BadField(f"{param}.role", "is required")
        return Turn(item.role, openai.text_of(item.content, f"{param}.content"))
    if item.type.endswith(("_call", "_output")):  # of hosted tools, which are left out
        return None
    raise BadField(f"{param}.type", "is not supported: send the item itself")


def _joined(turns: Iterable[Turn]) -> Iterator[Turn]:
    """An assistant's reasoning, text and calls are items in a row, and one turn."""
    for role, group in groupby(turns, lambda turn: turn.role):
        if role != "assistant":
            yield from group
        elif row := [x for x in group if x.content or x.reasoning or x.calls]:
            content = "\n\n".join(x.content for x in row if x.content)
            reasoning = "\n\n".join(x.reasoning for x in row if x.reasoning)
            yield Turn(role, content, reasoning, tuple(call for x in row for call in x.calls))
