"""POST /v1/chat/completions."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from tasuki_gateway.answer import Answer
from tasuki_gateway.apis import openai
from tasuki_gateway.apis.interface import Api
from tasuki_gateway.apis.tools import read_tools
from tasuki_gateway.ask import MOST_MESSAGES, Ask, Chat, PastCall, Rivals, Role, Turn
from tasuki_gateway.deltas import CallPart, Logprob, Said
from tasuki_gateway.errors import BadField
from tasuki_gateway.fields import Json, parse


class _Function(Struct):
    name: str
    arguments: str | Json | None = None
    input: str | None = None


class _Call(Struct):
    id: str | None = None
    function: _Function | None = None
    custom: _Function | None = None


class _Message(Struct):
    role: Role
    content: str | list[openai.Part] | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    function_call: Any = None


class _Fields(Struct):
    messages: Annotated[list[_Message], Meta(min_length=1, max_length=MOST_MESSAGES)]
    logprobs: bool = False
    top_logprobs: Rivals = 0
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = {}
    continue_final_message: bool = False
    add_generation_prompt: bool = True


def read(body: Json) -> Ask:
    options = openai.read_options(body, echo=(False,), add_special_tokens=(False,))
    fields = parse(body, _Fields)
    if fields.top_logprobs and not fields.logprobs:
        raise BadField("top_logprobs", "needs `logprobs` to be true")
    chat = Chat(
        [_turn(message, f"messages[{index}]") for index, message in enumerate(fields.messages)],
        *read_tools(body, skip_hosted=False),
        variables=openai.thinking_variables(fields.reasoning_effort) | fields.chat_template_kwargs,
        continued=fields.continue_final_message,
        add_generation_prompt=fields.add_generation_prompt,
    )
    logprobs = fields.top_logprobs if fields.logprobs else None
    return Ask(options, chat, "messages", openai.read_shape(body), logprobs)


def _turn(message: _Message, param: str) -> Turn:
    if message.function_call:
        raise BadField(f"{param}.function_call", "is not supported: use tool_calls")
    content = openai.text_of(message.content, f"{param}.content")
    if message.role != "assistant":
        if message.content is None:
            raise BadField(f"{param}.content", "is required")
        return Turn(message.role, content, call_id=message.tool_call_id or "")
    listed = enumerate(message.tool_calls or ())
    calls = tuple(_past_call(call, f"{param}.tool_calls[{index}]") for index, call in listed)
    reasoning = message.reasoning if isinstance(message.reasoning, str) else ""
    return Turn(message.role, content, message.reasoning_content or reasoning, calls)


def _past_call(call: _Call, param: str) -> PastCall:
    if call.custom:
        return PastCall(call.id or "", call.custom.name, {"input": call.custom.input or ""})
    if not call.function:
        raise BadField(f"{param}.function", "is required")
    return PastCall(call.id or "", call.function.name, call.function.arguments or {})


class ChatReplies(openai.Choices):
    ID_PREFIX, WHOLE, CHUNK = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, answer: Answer, ask: Ask, body: Json) -> None:
        super().__init__(answer, body, ask.logprobs is not None)
        self._opened: set[int] = set()

    def _content(self, index: int, said: Said, whole: bool) -> Json:
        content: Json = {"content": said.text} if said.text else {}
        if said.reasoning:
            content["reasoning_content"] = said.reasoning
        if said.calls:
            content["tool_calls"] = [_call_body(part, whole) for part in said.calls]
        # With the first text and not before, or benchmarks would time an empty chunk.
        if index not in self._opened:
            self._opened.add(index)
            content = {"role": "assistant", "content": None if said.calls else ""} | content
        return (
            {"message": content | {"refusal": None, "annotations": []}}
            if whole
            else {"delta": content}
        )

    def _logprobs_body(self, index: int, logprobs: list[Logprob]) -> Json:
        return {"content": list(map(openai.logprob_body, logprobs)), "refusal": None}


def _call_body(part: CallPart, whole: bool) -> Json:
    """Clients join the strings of a call's chunks, so its id and name are sent once."""
    call = part.call
    kind, key = ("custom", "input") if call.tool.custom else ("function", "arguments")
    body: Json = {} if whole else {"index": call.index}
    if part.opens:
        return body | {
            "id": call.id,
            "type": kind,
            kind: {"name": call.tool.name, key: part.arguments},
        }
    return body | {kind: {key: part.arguments}}


API = Api(read, ChatReplies, openai.error_body)
