"""The grammar of an answer: its reasoning, and then its calls or its shape."""

import functools
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from llguidance import regex_to_lark

from tasuki.model.grammars import BadGrammar, Grammars
from tasuki_gateway.ask import Shape, Tool
from tasuki_gateway.errors import BadField
from tasuki_gateway.fields import Json, check_json
from tasuki_gateway.text import schemas
from tasuki_gateway.text.call_formats import CallFormat
from tasuki_gateway.text.parser import Markup

ANY_TEXT = "/(?s:.*)/"
# Between JSON's tokens: a space, or a new line with its indent. More would let a model loop there.
WHITESPACE = r"\x20|\x0A[\x20\x09]{0,24}"
LONGEST_COMPLAINT = 200
LARGEST = 8 << 20  # the XML format repeats a schema for each parameter that refers to it


def answer_grammar(shape: Shape | None, markup: Markup, tools: Sequence[Tool], forced: bool) -> str:
    """`tools` are those that may be called. Raises if a client's part of it is not valid."""
    try:
        return _grammar(shape, markup, tools, forced)
    except BadField:
        if not markup.format:
            raise
        return _grammar(shape, markup, [_within_reach(x, markup.format) for x in tools], forced)


def _within_reach(tool: Tool, format: CallFormat) -> Tool:
    """One that is not strict loses its patterns and bounds, if a grammar cannot have them."""
    try:
        _grammar(None, Markup(format=format), [tool], forced=True)
    except BadField:
        if not tool.strict:
            return replace(
                tool, parameters=schemas.rewritten(tool.parameters, schemas.without_limits)
            )
    return tool


def _grammar(shape: Shape | None, markup: Markup, tools: Sequence[Tool], forced: bool) -> str:
    rules, ways = _Rules(), []
    if shape and not (tools and forced):
        ways.append(rules.shape(shape))
        _check(rules.text(ways[0]), shape.param)
    if tools and markup.format:
        ways += rules.calls(markup.format, tools, markup.parallel, free=not (forced or shape))
    start = f"({' | '.join(ways)})"
    if thinking := markup.thinking:
        thought = rules.add(f"{ANY_TEXT} {_literal(thinking.closer)}", lazy=True) + r' ("\n\n")?'
        if not thinking.begun:
            thought = f"({_literal(thinking.opener)} {thought})?"
        start = f"{thought} {start}"
    _check(rules.text(start), "tools" if tools or not shape else shape.param)
    return rules.text(start)


class _Rules:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._size = 0

    def text(self, start: str) -> str:
        return "\n".join((f"start: {start}", *self._lines))

    def add(self, body: str, lazy: bool = False) -> str:
        name, self._size = f"rule_{len(self._lines)}", self._size + len(body)
        if self._size > LARGEST:
            raise BadField("tools", f"their grammar would be over {LARGEST} bytes")
        self._lines.append(f"{name}{'[lazy]' * lazy}: {body}")
        return name

    def shape(self, shape: Shape) -> str:
        check_json(shape.value, shape.param)
        if shape.kind == "json":
            return self._json(shape.value, lenient=False)
        if shape.kind == "regex":
            return self.add(f"/{regex_to_lark(shape.value)}/")
        return self._one_of(shape.value)

    def calls(
        self, format: CallFormat, tools: Sequence[Tool], parallel: bool, free: bool
    ) -> list[str]:
        """If it is `free`, the model may write any text before its calls, or in their place."""
        call = self.add(" | ".join(self._call(format, tool) for tool in tools))
        more = f"({_literal(format.between)} {call})*" if parallel and format.between else ""
        calls = f"{_literal(format.before)} {call} {more} {_literal(format.after)}"
        if not format.openers:
            return [calls, r"/[^{\s](?s:.*)/"] if free else [calls]
        opener = _literal(format.openers[0])
        if free:
            return [f"{self.add(f'{ANY_TEXT} {opener}', lazy=True)} {calls}", ANY_TEXT]
        return [f"{opener} {calls}"]

    def _call(self, format: CallFormat, tool: Tool) -> str:
        schema, lenient = schemas.closed(tool.parameters), not tool.strict
        arguments = self._parameters(schema, lenient) if format.xml else self._json(schema, lenient)
        before, after = format.call
        return f"{_literal(before.replace('NAME', tool.full_name))} {arguments} {_literal(after)}"

    def _parameters(self, root: Json, lenient: bool) -> str:
        forms, ways = schemas.forms(root), []
        for form in forms:
            parameters = []
            for key in (*form.properties, *sorted(form.required - form.properties.keys())):
                own, opener = form.properties.get(key, {}), _literal(f"<parameter={key}>\n")
                if not schemas.is_bare_text(schemas.parameter(forms, key)):
                    value = self._json(schemas.standing_alone(own, root), lenient)
                    value += " " + _literal("\n</parameter>")
                elif isinstance(own.get("enum"), list):
                    value = self._one_of([f"{each}\n</parameter>" for each in own["enum"]])
                else:
                    value = self.add(f"{ANY_TEXT} {_literal('</parameter>')}", lazy=True)
                parameters.append(f'({opener} {value} "\\n"){"" if key in form.required else "?"}')
            ways.append(" ".join(parameters) or '""')
        return f"({' | '.join(ways)})"

    def _json(self, schema: Any, lenient: bool) -> str:
        options = {"x-guidance": {"whitespace_pattern": WHITESPACE, "lenient": lenient}}
        whole = schema if isinstance(schema, dict) else {"allOf": [schema]}
        return self.add(
            f"%json {json.dumps(schemas.rewritten(whole, schemas.without_remarks) | options)}"
        )

    def _one_of(self, texts: Sequence[str]) -> str:
        """As one terminal, since each literal in a rule would be a branch of its own."""
        name = f"CHOICE_{len(self._lines)}"
        self._lines.append(f"{name}: {' | '.join(map(_literal, texts))}")
        return name


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""


@functools.cache
def _checker() -> Grammars:
    return Grammars.of_bytes()


@functools.lru_cache(32)
def _check(grammar: str, param: str) -> None:
    try:
        _checker().compile(grammar)
    except BadGrammar as error:
        # Its lines that quote the grammar begin with a number or a bar.
        lines = (
            line.strip() for line in str(error).splitlines() if not re.match(r"\s*\d*\s*\|", line)
        )
        reason = re.sub(r"at \d+\(\d+\): ", "", " ".join(lines))[:LONGEST_COMPLAINT]
        raise BadField(param, f"cannot be followed: {reason}") from None
