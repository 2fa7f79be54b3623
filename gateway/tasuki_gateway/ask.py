"""What a client asks for, whichever API it came by, and the limits on that."""

import json
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, Any, Literal, TypeAlias

from msgspec import Meta, Struct

from tasuki.request import MOST_RIVALS
from tasuki_gateway.errors import BadField
from tasuki_gateway.fields import Json, check_json

MOST_MESSAGES = 10_000
MOST_TOOLS = 1_024
LARGEST_N, MOST_CHOICES = 128, 512  # for one prompt, and for all of a request's
MOST_STOPS, LONGEST_STOP = 64, 1_000
MOST_TOKEN_IDS = 1_024  # in logit_bias, and in stop_token_ids

Penalty = Annotated[float, Meta(ge=-2, le=2)]
Probability = Annotated[float, Meta(ge=0, le=1)]
Stop = Annotated[str, Meta(max_length=LONGEST_STOP)]
Stops = Annotated[list[Stop], Meta(max_length=MOST_STOPS)]
TokenCount = Annotated[int, Meta(ge=1)]
Rivals = Annotated[int, Meta(ge=0, le=MOST_RIVALS)]
ToolName = Annotated[str, Meta(pattern=r"^[\w.:/-]{1,256}\Z")]
Role = Literal["system", "developer", "user", "assistant", "tool"]
Prompt: TypeAlias = str | list[int]


class SamplingChoices(Struct):
    """None takes the default."""

    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Probability | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    min_p: Probability | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None

    def stated(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in SamplingChoices.__struct_fields__}
        return {name: value for name, value in values.items() if value is not None}


class Options(SamplingChoices, kw_only=True):
    """The fields that every API takes, under these names unless it has its own."""

    model: str = ""
    max_tokens: TokenCount | None = None
    min_tokens: Annotated[int, Meta(ge=0, lt=2**31)] = 0
    n: Annotated[int, Meta(ge=1, le=LARGEST_N)] = 1
    seed: int | None = None
    stop: Stop | Stops = []
    stop_token_ids: Annotated[list[int], Meta(max_length=MOST_TOKEN_IDS)] = []
    logit_bias: Annotated[
        dict[int, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=MOST_TOKEN_IDS)
    ] = {}
    ignore_eos: bool = False
    priority: int = 0

    @property
    def batch(self) -> bool:
        """As in vLLM, a greater number is served later."""
        return self.priority > 0

    @property
    def stops(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop]


@dataclass(frozen=True)
class Shape:
    """What an answer must be."""

    kind: Literal["json", "regex", "choice"]
    value: Any  # a schema, a pattern or a list of texts
    param: str


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False
    custom: bool = False  # the client takes plain text, which the model gives as `input`
    namespace: str | None = None

    @staticmethod
    def taking_text(name: str, description: str | None, namespace: str | None = None) -> "Tool":
        schema = {
            "type": "object",
            "properties": {"input": {"type": "string"}},
            "required": ["input"],
        }
        return Tool(name, description, schema, custom=True, namespace=namespace)

    @property
    def full_name(self) -> str:
        """As the model knows it."""
        return qualified(self.name, self.namespace)

    def described(self) -> Json:
        """In the form that templates take."""
        facts = {
            "name": self.full_name,
            "description": self.description,
            "parameters": self.parameters,
        }
        return {"type": "function", "function": {k: x for k, x in facts.items() if x is not None}}


def qualified(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class Calling(StrEnum):
    AUTO = "auto"
    NONE = "none"
    REQUIRED = "required"


@dataclass(frozen=True)
class ToolChoice:
    mode: Calling = Calling.AUTO
    among: tuple[str, ...] | None = None  # the names that may be called, if not all
    parallel: bool = True

    @staticmethod
    def forcing(name: str) -> "ToolChoice":
        return ToolChoice(Calling.REQUIRED, (name,), parallel=False)


@dataclass(frozen=True)
class PastCall:
    id: str
    name: str
    arguments: Json | str  # text is JSON, or was meant to be


def parse_arguments(text: str) -> Json | None:
    try:
        check_json(parsed := json.loads(text.strip() or "{}"), "", largest=1 << 30)
    except (ValueError, RecursionError, BadField):
        return None
    return parsed if isinstance(parsed, dict) else None


def as_arguments(arguments: Json | str) -> Json:
    """A call that was cut off, or badly written, must not make every later turn fail."""
    parsed = parse_arguments(arguments) if isinstance(arguments, str) else arguments
    return {"arguments": arguments} if parsed is None else parsed


@dataclass(frozen=True)
class Turn:
    role: str
    content: str
    reasoning: str = ""
    calls: tuple[PastCall, ...] = ()
    call_id: str = ""  # that a tool's turn answers


@dataclass(frozen=True)
class Chat:
    turns: list[Turn]
    tools: list[Tool] = field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    variables: Json = field(default_factory=dict)  # for the template
    continued: bool = False  # the answer goes on from the end of the last turn
    add_generation_prompt: bool = True

    def __post_init__(self) -> None:
        names, choice = {tool.full_name for tool in self.tools}, self.tool_choice
        if len(self.tools) > MOST_TOOLS:
            raise BadField("tools", f"there may be at most {MOST_TOOLS}")
        if len(names) < len(self.tools):
            raise BadField("tools", "two have the same name")
        if not names.issuperset(choice.among or ()):
            raise BadField("tool_choice", "names a tool that is not among `tools`")
        if self.forces_call and not self.callable_tools:
            raise BadField("tool_choice", "requires a call, but there is no tool to call")
        if self.continued and (self.turns[-1].role != "assistant" or self.turns[-1].calls):
            raise BadField("continue_final_message", "the last message must be an assistant's text")

    @property
    def forces_call(self) -> bool:
        return self.tool_choice.mode is Calling.REQUIRED

    @property
    def callable_tools(self) -> list[Tool]:
        among, none = self.tool_choice.among, self.tool_choice.mode is Calling.NONE
        return [] if none else [x for x in self.tools if among is None or x.full_name in among]


@dataclass(frozen=True)
class Ask:
    options: Options
    input: Chat | list[Prompt]
    param: str  # the field that had the input
    shape: Shape | None = None
    logprobs: int | None = None
    echo: bool = False
    echo_only: bool = False  # no token is to be written
    add_special_tokens: bool = True  # to a prompt that is text

    def __post_init__(self) -> None:
        if self.choices > MOST_CHOICES:
            raise BadField(self.param, f"with n, there may be at most {MOST_CHOICES} choices")
        if self.options.min_tokens > (self.options.max_tokens or self.options.min_tokens):
            raise BadField("min_tokens", "is more than max_tokens")

    @property
    def choices(self) -> int:
        return self.options.n * (1 if isinstance(self.input, Chat) else len(self.input))
