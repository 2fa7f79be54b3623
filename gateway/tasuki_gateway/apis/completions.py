"""POST /v1/completions."""

from collections import Counter
from typing import Annotated

from msgspec import Meta, Struct

from tasuki_gateway.answer import Answer
from tasuki_gateway.apis import openai
from tasuki_gateway.apis.interface import Api
from tasuki_gateway.ask import MOST_CHOICES, Ask, Prompt, Rivals
from tasuki_gateway.deltas import Logprob, Said
from tasuki_gateway.fields import Json, parse

USUAL_LIMIT = 16  # OpenAI's


class _Fields(Struct):
    logprobs: Rivals | bool = False
    echo: bool = False
    add_special_tokens: bool = True


class _One(Struct):
    prompt: Prompt


class _Several(Struct):
    prompt: Annotated[list[Prompt], Meta(max_length=MOST_CHOICES)]


def read(body: Json, usual_limit: int | None = USUAL_LIMIT) -> Ask:
    fields = parse(body, _Fields)
    # The prompt alone is scored by asking for no tokens.
    echo_only = fields.echo and type(body.get("max_tokens")) is int and body["max_tokens"] == 0
    options = openai.read_options(
        body | {"max_tokens": 1} if echo_only else body,
        tools=([],),
        tool_choice=("none", "auto"),
        top_logprobs=(0,),
        chat_template_kwargs=({},),
    )
    options.max_tokens = options.max_tokens or (
        usual_limit and max(usual_limit, options.min_tokens)
    )
    match body.get("prompt"):
        case [str() | list(), *_]:
            prompts = parse(body, _Several).prompt
        case _:
            prompts = [parse(body, _One).prompt]
    return Ask(
        options,
        prompts,
        "prompt",
        openai.read_shape(body),
        logprobs=None if fields.logprobs is False else int(fields.logprobs),
        echo=fields.echo,
        echo_only=echo_only,
        add_special_tokens=fields.add_special_tokens,
    )


class CompletionReplies(openai.Choices):
    ID_PREFIX, WHOLE, CHUNK = "cmpl-", "text_completion", "text_completion"

    def __init__(self, answer: Answer, ask: Ask, body: Json) -> None:
        super().__init__(answer, body, ask.logprobs is not None)
        self._offsets: Counter[int] = Counter()

    def _content(self, index: int, said: Said, whole: bool) -> Json:
        return {"text": said.text}

    def _logprobs_body(self, index: int, logprobs: list[Logprob]) -> Json:
        offsets = []
        for each in logprobs:
            offsets.append(self._offsets[index])
            # A character counts with the token that has its first byte.
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in each.spelling)
        return {
            "tokens": [each.text for each in logprobs],
            "token_logprobs": [each.value for each in logprobs],
            "top_logprobs": [
                None if each.value is None else {x.text: x.value for x in (*each.rivals, each)}
                for each in logprobs
            ],
            "text_offset": offsets,
        }


API = Api(read, CompletionReplies, openai.error_body)
