"""The body of POST /v1/responses, as an ask. Nothing is stored, so it has the whole history."""

from dataclasses import replace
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
        for index, item in enumerate(fields.input):
            _add_item(turns, parse(item, _Item, f"input[{index}]"), f"input[{index}]")
    if not turns:
        raise BadField("input", "has no message")
    variables = openai.thinking_variables(fields.reasoning.effort if fields.reasoning else None)
    chat = Chat(turns, *read_tools(body, skip_hosted=True), variables | fields.chat_template_kwargs)
    shape = openai.read_shape(body, openai.read_format(fields.text.get("format"), "text.format"))
    scored = fields.top_logprobs or "message.output_text.logprobs" in fields.include
    return Ask(options, chat, "input", shape, fields.top_logprobs or 0 if scored else None)


def _add_item(turns: list[Turn], item: _Item, param: str) -> None:
    """An assistant's reasoning, text and calls are items in a row, and one turn."""
    if item.type == "reasoning":
        parts = item.content if isinstance(item.content, list) and item.content else item.summary
        _add_to_assistant(turns, Turn("assistant", "", "\n".join(x.text or "" for x in parts)))
    elif item.type in CALLS:
        if not item.name:
            raise BadField(f"{param}.name", "is required")
        arguments = item.arguments if item.type == "function_call" else {"input": item.input}
        call = PastCall(item.call_id, qualified(item.name, item.namespace), arguments)
        _add_to_assistant(turns, Turn("assistant", "", calls=(call,)))
    elif item.type in RESULTS:
        turns.append(
            Turn("tool", openai.text_of(item.output, f"{param}.output"), call_id=item.call_id)
        )
    elif item.type == "message":
        if not item.role:
            raise BadField(f"{param}.role", "is required")
        turn = Turn(item.role, openai.text_of(item.content, f"{param}.content"))
        if item.role == "assistant":
            _add_to_assistant(turns, turn)
        else:
            turns.append(turn)
    elif not item.type.endswith(("_call", "_output")):  # of hosted tools, which are left out
        raise BadField(f"{param}.type", "is not supported: send the item itself")


def _add_to_assistant(turns: list[Turn], more: Turn) -> None:
    if not (turns and turns[-1].role == "assistant"):
        turns += [more] if more.content or more.reasoning or more.calls else []
        return
    last = turns[-1]
    turns[-1] = replace(
        last,
        content="\n\n".join(filter(None, (last.content, more.content))),
        reasoning="\n\n".join(filter(None, (last.reasoning, more.reasoning))),
        calls=last.calls + more.calls,
    )
