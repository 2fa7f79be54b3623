"""An ask's input as tokens, with what the answer to it may have."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from tasuki_gateway.ask import Ask, Chat, PastCall, Prompt, Turn, as_arguments
from tasuki_gateway.errors import BadField
from tasuki_gateway.fields import check_json, check_unicode
from tasuki_gateway.text.chat import ChatTemplate
from tasuki_gateway.text.isolation import Recipe
from tasuki_gateway.text.parser import Markup
from tasuki_gateway.text.vocabulary import Vocabulary

LARGEST_VARIABLES = 16 << 10  # bytes of chat_template_kwargs
FRAMING = 50  # what a turn, or an item of a list, costs to render beside its text, in characters
A_TOOL, A_CALL = 1000, 500  # as much, for a usual one with all that is in it
UNMEASURED = 1 << 16  # for a request with parts that are too costly to measure


@dataclass(frozen=True)
class Prompted:
    prompts: list[list[int]]
    markup: Markup | None = None  # if the answer needs parsing


@dataclass(frozen=True)
class Prompter:
    vocabulary: Vocabulary | None
    template: ChatTemplate | None
    bos: str | None

    def tokenize(self, ask: Ask) -> Prompted:
        if isinstance(ask.input, Chat):
            return self._chat(ask, ask.input)
        return Prompted([self._prompt(ask, prompt) for prompt in ask.input])

    def _prompt(self, ask: Ask, prompt: Prompt) -> list[int]:
        if not isinstance(prompt, str):
            return prompt
        if self.vocabulary is None:
            raise BadField(ask.param, "this model has no tokenizer: send token ids")
        # A client that renders the chat template itself has already written the BOS.
        bare = ask.add_special_tokens and not (self.bos and prompt.startswith(self.bos))
        return self.vocabulary.encode(check_unicode(prompt, ask.param), add_special_tokens=bare)

    def _chat(self, ask: Ask, chat: Chat) -> Prompted:
        template, vocabulary = self.template, self.vocabulary
        if template is None or vocabulary is None:
            raise BadField(ask.param, "this model has no chat template: send a prompt instead")
        if chat.continued and (ask.shape or chat.forces_call):
            raise BadField(
                ask.param, "an answer that is continued cannot have a shape or a forced call"
            )
        plain, tools = vocabulary.as_plain_text, chat.callable_tools
        described = [tool.described() for tool in chat.tools]
        check_json(described, "tools")
        check_json(chat.variables, "chat_template_kwargs", LARGEST_VARIABLES)
        turns, variables = [_plain_turn(x, plain, ask.param) for x in chat.turns], chat.variables
        begun = turns.pop().content if chat.continued else ""
        if chat.continued:
            variables = variables | {"enable_thinking": False}
        opens = chat.continued or chat.add_generation_prompt
        text = template.render(
            turns,
            _within(described, plain) if tools else [],
            _within(variables, plain),
            opens,
            ask.param,
        )
        # The template writes every special token that the model expects, BOS included.
        tokens = vocabulary.encode(check_unicode(text + begun, ask.param), add_special_tokens=False)
        thinking = None if chat.continued else template.thinking_after(text)
        if not (tools or thinking):
            return Prompted([tokens])
        format, parallel = template.call_format if tools else None, chat.tool_choice.parallel
        guided = bool(ask.shape) or chat.forces_call
        return Prompted(
            [tokens], Markup(thinking, format, tuple(tools), parallel, is_guided(ask), guided)
        )


def is_guided(ask: Ask) -> bool:
    """A model that is free to call any tool in any way needs no grammar, and is spared its cost."""
    chat = ask.input
    if ask.shape or not isinstance(chat, Chat):
        return bool(ask.shape)
    tools = chat.callable_tools
    return (
        chat.forces_call or any(tool.strict for tool in tools) or 0 < len(tools) < len(chat.tools)
    )


def recipe_of(ask: Ask, markup: Markup | None) -> Recipe | None:
    if ask.shape:
        check_json(ask.shape.value, ask.shape.param)
    forced = isinstance(ask.input, Chat) and ask.input.forces_call
    return Recipe.of(ask.shape, markup or Markup(), forced) if is_guided(ask) else None


def characters_of(ask: Ask) -> int:
    """Of its longest prompt, at the least."""
    if isinstance(ask.input, Chat):
        return sum(len(turn.content) for turn in ask.input.turns)
    return max(len(prompt) if isinstance(prompt, str) else 0 for prompt in ask.input)


def effort_of(ask: Ask) -> int:
    """Of preparing it, as characters to tokenize."""
    if not isinstance(chat := ask.input, Chat):
        text = sum(FRAMING + len(x) // (1 if isinstance(x, str) else 4) for x in chat)
        return text + UNMEASURED * bool(ask.shape)
    text = sum(FRAMING + len(turn.content) + len(turn.reasoning) for turn in chat.turns)
    parts = A_TOOL * len(chat.tools) + A_CALL * sum(len(turn.calls) for turn in chat.turns)
    return text + parts + UNMEASURED * bool(ask.shape or parts)


def _plain_turn(turn: Turn, plain: Callable[[str], str], param: str) -> Turn:
    def plain_call(call: PastCall) -> PastCall:
        check_json(arguments := as_arguments(call.arguments), param, largest=1 << 30)
        return PastCall(
            plain(check_unicode(call.id, param)), plain(call.name), _within(arguments, plain)
        )

    if not (turn.reasoning or turn.calls or turn.call_id):
        return Turn(turn.role, plain(turn.content))
    return replace(
        turn,
        content=plain(turn.content),
        reasoning=plain(turn.reasoning),
        calls=tuple(map(plain_call, turn.calls)),
        call_id=plain(check_unicode(turn.call_id, param)),
    )


def _within(value: Any, change: Callable[[str], str]) -> Any:
    """With every string in it changed."""
    if isinstance(value, dict):
        return {change(key): _within(each, change) for key, each in value.items()}
    if isinstance(value, list):
        return [_within(each, change) for each in value]
    return change(value) if isinstance(value, str) else value
