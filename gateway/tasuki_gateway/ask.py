"""What a client asks for, whichever front it came by, and the one validator of it."""

import json
import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from tasuki_gateway.errors import BadField

Shape = TypeVar("Shape", bound=Struct)

MOST_MESSAGES = 10_000
MOST_STOPS = 64
LONGEST_STOP = 1_000

Penalty = Annotated[float, Meta(ge=-2, le=2)]
Probability = Annotated[float, Meta(ge=0, le=1)]
Stop = Annotated[str, Meta(max_length=LONGEST_STOP)]
TokenCount = Annotated[int, Meta(ge=1)]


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


class Ask(SamplingChoices, kw_only=True):
    model: str = ""
    max_tokens: TokenCount | None = None
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=MOST_STOPS)] = []
    ignore_eos: bool = False
    priority: int = 0

    @property
    def batch(self) -> bool:
        """As in vLLM, a greater number is served later."""
        return self.priority > 0

    @property
    def stops(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop]


class TextPart(Struct):
    type: str
    text: str | None = None


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    tool_calls: list[Any] | None = None


class ChatAsk(Ask, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=MOST_MESSAGES)]


class CompletionAsk(Ask, kw_only=True):
    prompt: str | list[int]


def parse(fields: dict[str, Any], shape: type[Shape]) -> Shape:
    """Unknown fields are ignored, and a null is the same as leaving the field out."""
    stated = {
        name: fields[name] for name in shape.__struct_fields__ if fields.get(name) is not None
    }
    try:
        return msgspec.convert(stated, shape)
    except msgspec.ValidationError as error:
        raise _bad_field(str(error)) from None
    except UnicodeEncodeError:  # in a key or a role, and msgspec does not say where
        for name, value in stated.items():
            check_unicode(json.dumps(value, ensure_ascii=False), name)
        raise


def check_unicode(text: str, param: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadField(param, "has half of a surrogate pair, which is not text") from None
    return text


def message_text(message: Message, param: str) -> str:
    if message.tool_calls:
        raise BadField(f"{param}.tool_calls", "tool calls are not supported")
    content, param = message.content, f"{param}.content"
    if content is None and message.role != "assistant":
        raise BadField(param, "is required")
    if isinstance(content, list):
        for index, part in enumerate(content):
            if part.type != "text":
                raise BadField(f"{param}[{index}].type", "this model takes only `text` parts")
            if part.text is None:
                raise BadField(f"{param}[{index}].text", "is required")
        content = "\n".join(part.text or "" for part in content)
    return check_unicode(content or "", param)


def _bad_field(complaint: str) -> BadField:
    """msgspec says, for example: Expected `int` >= 1 - at `$.max_tokens`."""
    problem, located, path = complaint.rpartition(" - at `$.")
    if not located:
        problem, path = complaint, ""
    path = path.removesuffix("`")
    if missing := re.fullmatch(r"Object missing required field `(\w+)`", problem):
        return BadField(f"{path}.{missing[1]}".lstrip("."), "is required")
    if problem.startswith("Invalid enum value"):
        problem = "Must be system, developer, user, assistant or tool"
    return BadField(path or "body", problem[0].lower() + problem[1:])
