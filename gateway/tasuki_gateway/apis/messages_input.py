"""The body of Anthropic's POST /v1/messages, as an ask."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tasuki_gateway.apis import openai
from tasuki_gateway.apis.tools import Listed
from tasuki_gateway.ask import (
    MOST_MESSAGES,
    Ask,
    Calling,
    Chat,
    PastCall,
    Stops,
    Tool,
    ToolChoice,
    ToolName,
    Turn,
)
from tasuki_gateway.errors import BadField
from tasuki_gateway.fields import Json, parse

# Claude Code begins its system prompt with this line. It differs each time, spoiling the cache.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
HOSTED = "web_search", "web_fetch", "code_execution", "tool_search"
MODES = {"auto": Calling.AUTO, "none": Calling.NONE, "any": Calling.REQUIRED}


class _Block(Struct):
    type: str
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    content: Any = None
    is_error: bool | None = None


class _Result(Struct):
    content: str | list[openai.Part] | None = None


class _Message(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | Annotated[list[_Block], Meta(max_length=MOST_MESSAGES)]


class _Tool(Struct):
    name: ToolName
    type: str = "custom"
    description: str | None = None
    input_schema: Json | None = None
    strict: bool = False


class _ToolChoice(Struct):
    type: Literal["auto", "none", "any", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: str


class _Fields(Struct):
    messages: Annotated[list[_Message], Meta(min_length=1, max_length=MOST_MESSAGES)]
    system: str | list[openai.Part] = ""
    stop_sequences: Stops = []
    tools: Listed = []
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: Json = {}
    chat_template_kwargs: Json = {}


def read(body: Json) -> Ask:
    ask = read_uncapped(body)
    if not ask.options.max_tokens:
        raise BadField("max_tokens", "is required")
    return ask


def read_uncapped(body: Json) -> Ask:
    """As count_tokens takes it."""
    options = openai.read_options(body, n=(1,), mcp_servers=([],), container=())
    fields = parse(body, _Fields)
    options.stop = fields.stop_sequences or options.stop
    system = BILLING_LINE.sub("", openai.text_of(fields.system, "system"))
    turns = [Turn("system", system)] if system else []
    for index, message in enumerate(fields.messages):
        turns += _turns(message, f"messages[{index}].content")
        if len(turns) > MOST_MESSAGES + 1:
            raise BadField("messages", f"with tool results, there may be at most {MOST_MESSAGES}")
    thinks = bool(fields.thinking and fields.thinking.type != "disabled")
    chat = Chat(
        turns,
        list(_tools(fields.tools)),
        _tool_choice(fields.tool_choice),
        variables={"enable_thinking": thinks} | fields.chat_template_kwargs,
        continued=turns[-1].role == "assistant" and not turns[-1].calls,
    )
    shape = openai.read_format(fields.output_config.get("format"), "output_config.format")
    shape = shape or openai.read_format(body.get("output_format"), "output_format")
    return Ask(options, chat, "messages", openai.read_shape(body, shape))


def _turns(message: _Message, within: str) -> Iterator[Turn]:
    """The results in a user's message are turns of their own, before its text."""
    blocks = (
        [_Block("text", message.content)] if isinstance(message.content, str) else message.content
    )
    texts, thoughts, calls, results = [], [], [], 0
    for index, block in enumerate(blocks):
        param = f"{within}[{index}]"
        if block.type == "text":
            texts.append(openai.text_of(block.text, param))
        elif block.type in ("thinking", "redacted_thinking"):
            thoughts.append(block.thinking or "")
        elif block.type == "tool_use" and message.role == "assistant":
            if not (block.name and isinstance(block.input, dict | None)):
                raise BadField(param, "needs a `name`, and an object as its `input`")
            calls.append(PastCall(block.id or "", block.name, block.input or {}))
        elif block.type == "tool_result":
            content = parse({"content": block.content}, _Result, param).content
            if isinstance(content, list):
                content = [part for part in content if part.type != "tool_reference"]
            text, results = openai.text_of(content, f"{param}.content"), results + 1
            yield Turn(
                "tool", "Error: " * bool(block.is_error) + text, call_id=block.tool_use_id or ""
            )
        elif block.type != "server_tool_use" and not block.type.startswith(HOSTED):
            raise BadField(f"{param}.type", "this model takes only text, thinking and tools")
    if texts or calls or not results:
        yield Turn(message.role, "\n".join(texts), "\n".join(filter(None, thoughts)), tuple(calls))


def _tools(listed: list[Any]) -> Iterator[Tool]:
    for index, given in enumerate(listed):
        tool = parse(given, _Tool, f"tools[{index}]")
        if tool.type == "custom":
            yield Tool(tool.name, tool.description, tool.input_schema, tool.strict)
        elif not tool.type.startswith(HOSTED):
            raise BadField(f"tools[{index}].type", "is not supported: give an `input_schema`")


def _tool_choice(choice: _ToolChoice | None) -> ToolChoice:
    if not choice:
        return ToolChoice()
    if choice.type == "tool":
        return ToolChoice.forcing(choice.name or "")
    return ToolChoice(MODES[choice.type], parallel=not choice.disable_parallel_tool_use)
