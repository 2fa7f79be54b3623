"""The grammar of an answer: its reasoning, and then its calls or its shape."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from llguidance import regex_to_lark

from tasuki_gateway.ask import Shape, Tool
from tasuki_gateway.errors import BadField
from tasuki_gateway.fields import Json
from tasuki_gateway.text import schemas
from tasuki_gateway.text.call_formats import CallFormat
from tasuki_gateway.text.gemma_grammar import gemma_arguments
from tasuki_gateway.text.parser import Markup
from tasuki_gateway.text.rules import ANY_TEXT, Rules, check, literal

LONGEST_PATTERN = 10_000  # the memory to follow one can grow with the square of its length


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
    rules, ways = Rules(), []
    if shape and not (tools and forced):
        ways.append(_shape(rules, shape))
        check(rules.text(ways[0]), shape.param)
    if tools and markup.format:
        ways += _calls(rules, markup.format, tools, markup.parallel, free=not (forced or shape))
    start = f"({' | '.join(ways)})"
    if thinking := markup.thinking:
        thought = rules.add(f"{ANY_TEXT} {literal(thinking.closer)}", lazy=True) + r' ("\n\n")?'
        if not thinking.begun:
            thought = f"({literal(thinking.opener)} {thought})?"
        start = f"{thought} {start}"
    check(rules.text(start), "tools" if tools or not shape else shape.param)
    return rules.text(start)


def _shape(rules: Rules, shape: Shape) -> str:
    patterns = [shape.value] if shape.kind == "regex" else schemas.patterns(shape.value)
    _check_patterns(patterns, shape.param)
    if shape.kind == "json":
        return rules.json(shape.value, lenient=False)
    if shape.kind == "regex":
        return rules.add(f"/{regex_to_lark(shape.value)}/")
    return rules.one_of(shape.value)


def _check_patterns(patterns: Iterable[str], param: str) -> None:
    if max(map(len, patterns), default=0) > LONGEST_PATTERN:
        raise BadField(param, f"a pattern may have {LONGEST_PATTERN} characters")


def _calls(
    rules: Rules, format: CallFormat, tools: Sequence[Tool], parallel: bool, free: bool
) -> list[str]:
    """If it is `free`, the model may write any text before its calls, or in their place."""
    call = rules.add(" | ".join(_call(rules, format, tool) for tool in tools))
    more = f"({literal(format.between)} {call})*" if parallel and format.between else ""
    calls = f"{literal(format.before)} {call} {more} {literal(format.after)}"
    if not format.openers:
        return [calls, r"/[^{\s](?s:.*)/"] if free else [calls]
    opener = literal(format.openers[0])
    if free:
        return [f"{rules.add(f'{ANY_TEXT} {opener}', lazy=True)} {calls}", ANY_TEXT]
    return [f"{opener} {calls}"]


def _call(rules: Rules, format: CallFormat, tool: Tool) -> str:
    schema, lenient = schemas.closed(tool.parameters), not tool.strict
    _check_patterns(schemas.patterns(schema), "tools")
    write = {"json": Rules.json, "xml": _parameters, "gemma": gemma_arguments}[format.notation]
    arguments = write(rules, schema, lenient)
    before, after = format.call
    return f"{literal(before.replace('NAME', tool.full_name))} {arguments} {literal(after)}"


def _parameters(rules: Rules, root: Json, lenient: bool) -> str:
    forms, ways = schemas.forms(root), []
    for form in forms:
        parameters = []
        for key in (*form.properties, *sorted(form.required - form.properties.keys())):
            own, opener = form.properties.get(key, {}), literal(f"<parameter={key}>\n")
            if own is False and key not in form.required:
                continue
            if not schemas.is_bare_text(schemas.parameter(forms, key)):
                value = rules.json(schemas.standing_alone(own, root), lenient)
                value += " " + literal("\n</parameter>")
            elif isinstance(own.get("enum"), list):
                texts = (each for each in own["enum"] if isinstance(each, str))
                value = rules.one_of([f"{text}\n</parameter>" for text in texts])
            else:
                value = rules.add(f"{ANY_TEXT} {literal('</parameter>')}", lazy=True)
            parameters.append(f'({opener} {value} "\\n"){"" if key in form.required else "?"}')
        ways.append(" ".join(parameters) or '""')
    return f"({' | '.join(ways)})"
