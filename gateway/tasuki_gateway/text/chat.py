"""A conversation as the prompt that the model was trained on."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import jinja2

from tasuki.errors import StartupError
from tasuki_gateway.ask import PastCall, Tool, Turn
from tasuki_gateway.errors import BadField
from tasuki_gateway.fields import Json
from tasuki_gateway.text import tool_prompts
from tasuki_gateway.text.call_formats import FORMATS, HERMES, CallFormat
from tasuki_gateway.text.parser import Thinking
from tasuki_gateway.text.sandbox import sandbox

THINKING = (
    Thinking("<think>", "</think>"),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<|channel>thought", "<channel|>"),
)
OURS = {"chat_template", "messages", "tools", "documents", "add_generation_prompt", "tokenize"}
PROBE = Tool(
    "probe", "probe-description", {"type": "object", "properties": {"key": {"type": "string"}}}
)
FILLERS = {"user": "", "assistant": "OK."}  # Mistral's templates refuse an empty answer
ASKED = Turn("user", "probe")


class ChatTemplate:
    """Templates differ in what they accept, and some drop the rest in silence. So each is tried at
    load, and what it would lose is put in a form that it keeps."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        try:
            self._template = sandbox().from_string(source, globals=dict(special_tokens))
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"the model's chat template is not valid: {error}") from None
        self._opens_with_system = self._keeps("system", "user")
        # One puts the system turn into the last, but only if that is the user's.
        self._always_shows_system = self._keeps("system", "user", "assistant")
        self._shows_user = self._opens_with_system or self._keeps("user")
        self._kept_later = {"user", "assistant"}
        self._kept_later |= {
            role for role in ("system", "tool") if self._keeps("user", "assistant", role, "user")
        }
        self._alternates = not self._keeps("user", "user")
        self._turn_end = self._try([ASKED], None, opens=False).rpartition(ASKED.content)[2]
        # Many templates print any role that they are given, though the model never saw this one.
        self._knows_developer = "developer" in source and self._keeps("developer", "user")
        self._own_format = self._format_of(calls=1)
        self._parallel = bool(self._format_of(calls=2))
        self.call_format = self._own_format or HERMES
        self._thinking = next((each for each in THINKING if each.closer in source), None)

    def render(
        self,
        turns: Sequence[Turn],
        tools: Sequence[Json] = (),
        variables: Json | None = None,
        add_generation_prompt: bool = True,
        param: str = "messages",
    ) -> str:
        if reserved := (variables or {}).keys() & {*OURS, *self._template.globals}:
            raise BadField("chat_template_kwargs", f"may not set {min(reserved)}")
        kept = self._kept_later
        if tools or any(turn.calls for turn in turns):
            turns, kept = self._adapt_calls(turns, tools), kept | {"tool"}
        try:
            turns = self._adapt(turns, kept)
            turns = list(_alternating(turns)) if self._alternates else turns
            prompt = self._render(turns, self._shown(tools), add_generation_prompt, variables)
            if add_generation_prompt and turns and turns[-1].role == "tool":
                prompt = self._reopened(prompt, variables)
        except Exception as error:  # a template is a program, and may raise anything
            raise BadField(param, "the model's chat template refused them", str(error)) from None
        if not self._shows_user:
            raise BadField(param, "the model's chat template leaves out what the user wrote")
        return prompt

    def thinking_after(self, prompt: str) -> Thinking | None:
        """A prompt may begin the reasoning, or switch it off by ending it."""
        if not self._thinking or prompt[-99:].rstrip().endswith(self._thinking.closer):
            return None
        return self._thinking._replace(begun=prompt[-99:].rstrip().endswith(self._thinking.opener))

    def _shown(self, tools: Sequence[Json]) -> list[Json] | None:
        if not (tools and self._own_format):
            return None
        plain = self._own_format.notation == "gemma"
        return [tool_prompts.spelt_out(tool) if plain else tool for tool in tools]

    def _reopened(self, prompt: str, variables: Json | None) -> str:
        """Gemma 4's results are inside the model's turn, so its template opens no other. But it
        ends that turn if it has text beside its calls."""
        if not (self._turn_end.strip() and prompt.endswith(self._turn_end)):
            return prompt
        closed, opened = (self._render([ASKED], None, opens, variables) for opens in (False, True))
        opening = opened[len(closed) :] if opened.startswith(closed) else ""
        return prompt.removesuffix(opening) + opening

    def _adapt_calls(self, turns: Sequence[Turn], tools: Sequence[Json]) -> Sequence[Turn]:
        if not self._own_format:
            return tool_prompts.in_plain_words(turns, tools)
        if not self._parallel:
            turns = list(tool_prompts.one_call_a_turn(turns))
        if "tool" not in self._kept_later:
            turns = list(tool_prompts.with_strays_recast(turns))
        return (
            list(map(tool_prompts.with_short_ids, turns)) if self._own_format.short_ids else turns
        )

    def _adapt(self, turns: Sequence[Turn], kept_later: set[str]) -> list[Turn]:
        groups: list[list[Turn]] = []
        recast_before, ends_with_user = False, bool(turns) and turns[-1].role == "user"
        opens = self._opens_with_system and (ends_with_user or self._always_shows_system)
        for turn in turns:
            role = "system" if turn.role == "developer" and not self._knows_developer else turn.role
            before = groups[-1][0].role if groups else None
            opening = role == "system" and before in (None, role) and len(groups) < 2
            kept = opens if opening else role in kept_later or role == "developer"
            role = role if kept else "user"
            # Templates allow one opening system turn, and may insist that the others alternate.
            joins = opening or recast_before or not kept
            if self._alternates and before == role != "tool":
                joins = joins or not (turn.calls or groups[-1][0].calls)
            if before != role or not joins:
                groups.append([])
            groups[-1].append(turn if role == turn.role else Turn(role, turn.content))
            recast_before = not kept
        return [
            replace(group[0], content="\n\n".join(x.content for x in group))
            if group[1:]
            else group[0]
            for group in groups
        ]

    def _render(
        self,
        turns: Sequence[Turn],
        tools: list[Json] | None = None,
        add_generation_prompt: bool = True,
        variables: Json | None = None,
    ) -> str:
        ours = {"tools": tools, "documents": None, "add_generation_prompt": add_generation_prompt}
        return self._template.render((variables or {}) | ours | {"messages": _messages(turns)})

    def _keeps(self, *roles: str) -> bool:
        turns = [Turn(role, f"probe-{index}") for index, role in enumerate(roles)]
        rendered = self._try(turns, None)
        return all(turn.content in rendered for turn in turns)

    def _format_of(self, calls: int) -> CallFormat | None:
        """If the template shows the tools, that many calls, and their results."""
        made = tuple(
            PastCall(f"call0000{n}", PROBE.name, {"key": f"probe-{n}"}) for n in range(calls)
        )
        results = [Turn("tool", f"result-{call.id}", call_id=call.id) for call in made]
        turns = [ASKED, Turn("assistant", "", calls=made), *results]
        rendered = self._try(turns, [PROBE.described()])
        shown = "probe-description", f"probe-{calls - 1}", results[-1].content
        if not all(text in rendered for text in shown):
            return None
        return next((each for each in FORMATS if re.search(each.shown, rendered)), None)

    def _try(self, turns: Sequence[Turn], tools: list[Json] | None, opens: bool = True) -> str:
        try:
            return self._render(turns, tools, opens)
        except Exception:
            return ""


def _alternating(turns: Sequence[Turn]) -> Iterator[Turn]:
    """With a turn wherever one is missing. Calls and their results do not count."""
    expected = "user"
    for turn in turns:
        if turn.role in FILLERS and not turn.calls:
            if turn.role != expected:
                yield Turn(expected, FILLERS[expected])
            expected = "assistant" if turn.role == "user" else "user"
        yield turn


def _messages(turns: Sequence[Turn]) -> list[Json]:
    """Templates test for a key's presence, so one that is empty is left out."""
    messages, names = [], {call.id: call.name for turn in turns for call in turn.calls}
    for turn in turns:
        messages.append(message := dict[str, object](role=turn.role, content=turn.content))
        if turn.reasoning:
            message["reasoning_content"] = message["reasoning"] = turn.reasoning
        if turn.calls:
            message["tool_calls"] = [
                {
                    "id": x.id,
                    "type": "function",
                    "function": {"name": x.name, "arguments": x.arguments},
                }
                for x in turn.calls
            ]
        if turn.call_id:
            message |= {"tool_call_id": turn.call_id, "name": names.get(turn.call_id, "")}
    return messages
