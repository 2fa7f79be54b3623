"""What OpenAI's APIs have in common, with vLLM's additions."""

import time
from abc import ABC, abstractmethod
from dataclasses import asdict
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from tasuki_gateway.answer import Answer
from tasuki_gateway.ask import Options, Shape, TokenCount
from tasuki_gateway.deltas import Logprob, Piece, Said, Summary, gather
from tasuki_gateway.errors import ApiError, BadField
from tasuki_gateway.fields import Json, check_unicode, load_json, parse, refuse_unsupported
from tasuki_gateway.served_model import ServedModel

ANY_OBJECT = {"type": "object"}

# Options that would change the answer, with the values of each that would not. Any other field
# that we do not know is a hint, and is ignored.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "suffix": ("",),
    "prompt_logprobs": (),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "repeat_penalty": (1,),
    "typical_p": (1,),
    "mirostat": (0,),
    "bad_words": ([],),
    "allowed_token_ids": (),
    "guided_grammar": (),
    "grammar": ("",),
    "chat_template": (),
}

Pattern = Annotated[str, Meta(min_length=1)]
Texts = Annotated[list[Pattern], Meta(min_length=1)]


class StreamOptions(Struct):
    include_usage: bool | None = None


class Delivery(Struct):
    stream: bool = False
    stream_options: StreamOptions | None = None


class Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json | None = None
    schema: Json | None = None


class _Structured(Struct):
    json: Json | str | None = None
    regex: Pattern | None = None
    choice: Texts | None = None
    json_object: bool = False


class _Guided(Struct):
    guided_json: Json | str | None = None
    json_schema: Json | str | None = None
    guided_regex: Pattern | None = None
    guided_choice: Texts | None = None


class _NewerLimit(Struct):
    max_completion_tokens: TokenCount | None = None


def read_options(body: Json, **unsupported: tuple[Any, ...]) -> Options:
    options = parse(body, Options)
    refuse_unsupported(body, UNSUPPORTED | {"best_of": (options.n,)} | unsupported)
    options.max_tokens = parse(body, _NewerLimit).max_completion_tokens or options.max_tokens
    return options


def read_shape(body: Json, own: Shape | None = None) -> Shape | None:
    """`own` is from a field that only one API has."""
    structured = body.get("structured_outputs") or {}
    given = parse(structured, _Structured, "structured_outputs")
    for name in ("grammar", "structural_tag"):
        if structured.get(name):
            raise BadField(f"structured_outputs.{name}", "is not supported")
    guided = parse(body, _Guided)
    candidates: dict[str, tuple[Literal["json", "regex", "choice"], Any]] = {
        "structured_outputs.json": ("json", given.json),
        "structured_outputs.json_object": ("json", ANY_OBJECT if given.json_object else None),
        "structured_outputs.regex": ("regex", given.regex),
        "structured_outputs.choice": ("choice", given.choice),
        "guided_json": ("json", guided.guided_json),
        "json_schema": ("json", guided.json_schema),
        "guided_regex": ("regex", guided.guided_regex),
        "guided_choice": ("choice", guided.guided_choice),
    }
    shapes = [
        Shape(kind, load_json(x, param) if kind == "json" and isinstance(x, str) else x, param)
        for param, (kind, x) in candidates.items()
        if x is not None
    ]
    shapes += filter(None, (own, read_format(body.get("response_format"), "response_format")))
    if len(shapes) > 1:
        raise BadField(shapes[1].param, f"cannot be given with {shapes[0].param}")
    return shapes[0] if shapes else None


def read_format(given: Any, param: str) -> Shape | None:
    """Chat completions have the schema one level deeper than the other APIs do."""
    if given is None or (format := parse(given, _Format, param)).type == "text":
        return None
    schema = format.json_schema.get("schema") if format.json_schema else format.schema
    if format.type == "json_schema" and not isinstance(schema, dict):
        raise BadField(param, "needs a `schema`, which must be an object")
    return Shape("json", ANY_OBJECT if schema is None else schema, param)


def text_of(content: str | list[Part] | None, param: str) -> str:
    if isinstance(content, list):
        for index, part in enumerate(content):
            if part.type not in ("text", "input_text", "output_text", "refusal"):
                raise BadField(f"{param}[{index}].type", "this model takes only text")
            if part.text is None and part.refusal is None:
                raise BadField(f"{param}[{index}].text", "is required")
        content = "\n".join(part.text or part.refusal or "" for part in content)
    return check_unicode(content or "", param)


def thinking_variables(effort: str | None) -> Json:
    return {"enable_thinking": effort != "none", "reasoning_effort": effort} if effort else {}


class Choices(ABC):
    """The replies of chat completions and of completions, which differ in what a choice holds."""

    ID_PREFIX = WHOLE = CHUNK = ""

    def __init__(self, answer: Answer, body: Json, logprobs: bool) -> None:
        delivery = parse(body, Delivery)
        self._head = {
            "id": self.ID_PREFIX + answer.arrival.id,
            "object": self.CHUNK if delivery.stream else self.WHOLE,
            "created": int(time.time()),
            "model": answer.model,
        }
        self._include_usage = bool(
            delivery.stream_options and delivery.stream_options.include_usage
        )
        self._logprobs = logprobs

    def whole(self, piece: Piece) -> Json:
        assert piece.summary
        # Each is encoded by itself, since that holds the GIL.
        made = (self._choice(*each, whole=True) for each in sorted(gather(piece.deltas).items()))
        choices = [msgspec.Raw(msgspec.json.encode(choice)) for choice in made]
        return self._head | {"choices": choices} | _usage(piece.summary) | _timings(piece.summary)

    def events(self, piece: Piece) -> list[Json]:
        """A choice's finish has a chunk of its own. The last chunk of all has the timings."""
        chunks = []
        for index, said in gather(piece.deltas).items():
            ending, said.ending = said.ending, None
            if said.text or said.reasoning or said.calls or said.logprobs:
                chunks.append({**self._head, "choices": [self._choice(index, said)]})
            if ending:
                chunks.append({**self._head, "choices": [self._choice(index, Said(ending=ending))]})
        if summary := piece.summary:
            if self._include_usage:
                chunks.append(self._head | {"choices": []} | _usage(summary))
            chunks[-1] |= _timings(summary)
        return chunks

    def failure(self, error: ApiError) -> list[Json]:
        return [error_body(error)]

    def _choice(self, index: int, said: Said, whole: bool = False) -> Json:
        wanted = self._logprobs and (whole or said.logprobs)
        return {
            "index": index,
            **self._content(index, said, whole),
            "logprobs": self._logprobs_body(index, said.logprobs) if wanted else None,
            "finish_reason": said.ending.finish if said.ending else None,
        }

    @abstractmethod
    def _content(self, index: int, said: Said, whole: bool) -> Json: ...

    @abstractmethod
    def _logprobs_body(self, index: int, logprobs: list[Logprob]) -> Json: ...


def logprob_body(logprob: Logprob) -> Json:
    def one(each: Logprob) -> Json:
        return {"token": each.text, "logprob": each.value, "bytes": list(each.spelling)}

    return one(logprob) | {"top_logprobs": list(map(one, logprob.rivals))}


def _usage(summary: Summary) -> Json:
    usage = summary.usage
    return {
        "usage": {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }
    }


def _timings(summary: Summary) -> Json:
    return {"timings": asdict(summary.timings)}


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
