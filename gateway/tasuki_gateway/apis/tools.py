"""Tools and the choice among them, as OpenAI's two APIs write them.

Chat completions put the fields of each under its type's name, and Responses has them flat.
"""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tasuki_gateway.ask import MOST_TOOLS, Calling, Tool, ToolChoice, ToolName, qualified
from tasuki_gateway.errors import BadField
from tasuki_gateway.fields import Json, check_json, parse

Listed = Annotated[list[Any], Meta(max_length=MOST_TOOLS)]


class _Fields(Struct):
    tools: Listed = []
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: bool = True


class _Typed(Struct):
    type: str = "function"


class _Definition(Struct):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False
    format: Json | None = None
    tools: Listed = []
    namespace: str | None = None


class _Allowed(Struct):
    tools: Listed
    mode: Literal["auto", "required"] = "auto"


def read_tools(body: Json, skip_hosted: bool) -> tuple[list[Tool], ToolChoice]:
    fields = parse(body, _Fields)
    tools = list(islice(_tools(fields.tools, "tools", None, skip_hosted), MOST_TOOLS + 1))
    if isinstance(fields.tool_choice, str):
        return tools, ToolChoice(Calling(fields.tool_choice), None, fields.parallel_tool_calls)
    kind, inner, param = _unwrap(fields.tool_choice, "tool_choice")
    if kind != "allowed_tools":
        return tools, ToolChoice.forcing(_name(fields.tool_choice, "tool_choice"))
    allowed = parse(inner, _Allowed, param)
    names = tuple(_name(each, f"{param}.tools[{at}]") for at, each in enumerate(allowed.tools))
    return tools, ToolChoice(Calling(allowed.mode), names, fields.parallel_tool_calls)


def _tools(
    listed: list[Any], within: str, namespace: str | None, skip_hosted: bool
) -> Iterator[Tool]:
    for index, given in enumerate(listed):
        kind, inner, param = _unwrap(given, f"{within}[{index}]")
        if kind == "function":
            own = parse(inner, _Definition, param)
            yield Tool(own.name, own.description, own.parameters, own.strict, namespace=namespace)
        elif kind == "custom":
            own = parse(inner, _Definition, param)
            yield Tool.taking_text(own.name, _with_format(own, param), namespace)
        elif kind == "namespace" and not namespace:
            own = parse(inner, _Definition, param)
            yield from _tools(own.tools, f"{param}.tools", own.name, skip_hosted)
        elif not skip_hosted:
            raise BadField(f"{within}[{index}].type", "must be function or custom")


def _with_format(custom: _Definition, param: str) -> str | None:
    """The model is shown a custom tool's grammar, but is not held to it."""
    if not custom.format or custom.format.get("type") == "text":
        return custom.description
    check_json(custom.format, f"{param}.format")
    grammar = json.dumps(custom.format.get("grammar", custom.format), ensure_ascii=False)
    return f"{custom.description or ''}\nThe input must follow this grammar: {grammar}".lstrip()


def _name(given: Any, within: str) -> str:
    kind, inner, param = _unwrap(given, within)
    if kind not in ("function", "custom"):
        raise BadField(f"{within}.type", "must be function or custom")
    named = parse(inner, _Definition, param)
    return qualified(named.name, named.namespace)


def _unwrap(given: Any, param: str) -> tuple[str, Any, str]:
    """Its type, its fields, and where those are."""
    kind = parse(given, _Typed, param).type
    nested = isinstance(given.get(kind), dict) and kind.isascii()
    return (kind, given[kind], f"{param}.{kind}") if nested else (kind, given, param)
