"""A conversation as the prompt that the model was trained on."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tasuki.errors import StartupError
from tasuki_gateway.errors import BadField


class Turn(NamedTuple):
    role: str
    content: str


class ChatTemplate:
    """Templates differ in the roles that they accept, and some drop the others in silence. So each
    is tried at load, and a turn that it would lose is given a role that it keeps."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        try:
            self._template = _sandbox().from_string(source, globals=dict(special_tokens))
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"the model's chat template is not valid: {error}") from None
        self._opens_with_system = self._keeps("system", "user")
        self._shows_user = self._opens_with_system or self._keeps("user")
        self._kept_later = {"user", "assistant"}
        self._kept_later |= {
            role for role in ("system", "tool") if self._keeps("user", "assistant", role, "user")
        }
        # Many templates print any role that they are given, though the model never saw this one.
        self._knows_developer = "developer" in source and self._keeps("developer", "user")

    def render(self, turns: Sequence[Turn]) -> str:
        try:
            prompt = self._render(self._adapt(turns))
        except Exception as error:  # a template is a program, and may raise anything
            raise BadField("messages", f"the model's chat template refused them: {error}") from None
        if not self._shows_user:
            raise BadField("messages", "the model's chat template leaves out what the user wrote")
        return prompt

    def _adapt(self, turns: Sequence[Turn]) -> list[Turn]:
        groups: list[tuple[str, list[str]]] = []
        recast_before = False
        for role, content in turns:
            if role == "developer" and not self._knows_developer:
                role = "system"
            opening = role == "system" and (not groups or groups[-1][0] == role) and len(groups) < 2
            kept = self._opens_with_system if opening else role in {*self._kept_later, "developer"}
            role = role if kept else "user"
            # Templates allow one opening system turn, and may insist that the others alternate.
            if groups and groups[-1][0] == role and (opening or recast_before or not kept):
                groups[-1][1].append(content)
            else:
                groups.append((role, [content]))
            recast_before = not kept
        return [Turn(role, "\n\n".join(texts)) for role, texts in groups]

    def _render(self, turns: Sequence[Turn]) -> str:
        return self._template.render(
            messages=[turn._asdict() for turn in turns],
            add_generation_prompt=True,
            tools=None,
            documents=None,
        )

    def _keeps(self, *roles: str) -> bool:
        turns = [Turn(role, f"probe-{index}") for index, role in enumerate(roles)]
        try:
            rendered = self._render(turns)
        except Exception:
            return False
        return all(turn.content in rendered for turn in turns)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012 - declared by Extension

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _sandbox() -> ImmutableSandboxedEnvironment:
    """The settings and helpers that template authors count on."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **layout)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    sandbox.filters["tojson"] = tojson
    sandbox.globals["raise_exception"] = raise_exception
    sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return sandbox
