"""OpenAI's shapes: bodies to asks, and answers to bodies."""

import time
from dataclasses import asdict, dataclass
from typing import Any, TypeAlias

from msgspec import Struct

from tasuki_gateway.answer import Ending, Job, Piece
from tasuki_gateway.ask import ChatAsk, CompletionAsk, TokenCount, parse
from tasuki_gateway.errors import ApiError, BadField
from tasuki_gateway.served_model import ServedModel

Json: TypeAlias = dict[str, Any]

COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions

# Options that would change the answer, with the values of each that would not. Any other field
# that we do not know is a hint, and is ignored.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "prompt_logprobs": (),
    "logit_bias": ({},),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
    "min_tokens": (0,),
    "stop_token_ids": ([],),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "repeat_penalty": (1,),
    "typical_p": (1,),
    "mirostat": (0,),
    "bad_words": ([],),
    "allowed_token_ids": (),
    "structured_outputs": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "grammar": ("",),
    "json_schema": (),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
}


class StreamOptions(Struct):
    include_usage: bool | None = None


class Delivery(Struct):
    stream: bool = False
    stream_options: StreamOptions | None = None


class _NewerLimit(Struct):
    max_completion_tokens: TokenCount | None = None


def read_chat(body: Json) -> ChatAsk:
    _refuse_unsupported(body, add_special_tokens=(False,))
    ask = parse(body, ChatAsk)
    ask.max_tokens = parse(body, _NewerLimit).max_completion_tokens or ask.max_tokens
    return ask


def read_completion(body: Json) -> CompletionAsk:
    _refuse_unsupported(body, add_special_tokens=(True,))
    match body.get("prompt"):
        case [str() | list() as only]:
            body = body | {"prompt": only}
        case [str() | list(), *_]:
            raise BadField("prompt", "several prompts in one request are not supported")
    ask = parse(body, CompletionAsk)
    limit = parse(body, _NewerLimit).max_completion_tokens
    ask.max_tokens = limit or ask.max_tokens or COMPLETION_TOKENS
    return ask


def _refuse_unsupported(body: Json, **more: tuple[Any, ...]) -> None:
    for name, harmless in (UNSUPPORTED | more).items():
        value = body.get(name)
        # Types are compared too: `logprobs: 0` asks for something, though 0 == False.
        if value is not None and not any(value == x and type(value) is type(x) for x in harmless):
            raise BadField(name, "is not supported")


@dataclass
class Replies:
    """The bodies of one answer."""

    head: Json
    chat: bool
    include_usage: bool
    role_sent: bool = False

    @staticmethod
    def of(job: Job, chat: bool, delivery: Delivery) -> "Replies":
        kind = "chat.completion.chunk" if delivery.stream else "chat.completion"
        head = {
            "id": ("chatcmpl-" if chat else "cmpl-") + job.arrival.id,
            "object": kind if chat else "text_completion",
            "created": int(time.time()),
            "model": job.model,
        }
        options = delivery.stream_options
        return Replies(head, chat, bool(options and options.include_usage))

    def whole(self, text: str, ending: Ending) -> Json:
        content = (
            {"message": {"role": "assistant", "content": text}} if self.chat else {"text": text}
        )
        return self._with_choice(content, ending) | _usage(ending) | _timings(ending)

    def chunks(self, piece: Piece) -> list[Json]:
        """The last chunk of all has the timings."""
        chunks = [self._chunk(piece.text, None)] if piece.text else []
        if ending := piece.ending:
            chunks.append(self._chunk("", ending))
            if self.include_usage:
                chunks.append(self.head | {"choices": []} | _usage(ending))
            chunks[-1] |= _timings(ending)
        return chunks

    def _chunk(self, text: str, ending: Ending | None) -> Json:
        if not self.chat:
            return self._with_choice({"text": text}, ending)
        delta = {"content": text} if text else {}
        # With the first text and not before, or benchmarks would time an empty chunk.
        if not self.role_sent:
            delta, self.role_sent = {"role": "assistant", "content": text}, True
        return self._with_choice({"delta": delta}, ending)

    def _with_choice(self, content: Json, ending: Ending | None) -> Json:
        finish = ending.finish if ending else None
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": finish}
        return {**self.head, "choices": [choice]}


def _usage(ending: Ending) -> Json:
    usage = ending.usage
    return {
        "usage": {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
    }


def _timings(ending: Ending) -> Json:
    return {"timings": asdict(ending.timings)}


def model_body(model: ServedModel, name: str) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": model.loaded,
        "owned_by": "tasuki",
        "max_model_len": model.context,
    }


def error_body(error: ApiError) -> Json:
    detail = {"message": str(error), "type": error.type, "param": error.param, "code": error.code}
    return {"error": detail}
