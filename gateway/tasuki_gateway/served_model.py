"""The model as the gateway knows it, and the making of an ask into a request for workers."""

import asyncio
import secrets
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from tasuki.errors import StartupError
from tasuki.request import Request, Sampling
from tasuki.settings import GatewayOptions
from tasuki.wire.v1 import worker_pb2 as pb
from tasuki_gateway.ask import (
    Ask,
    ChatAsk,
    CompletionAsk,
    SamplingChoices,
    check_unicode,
    message_text,
    parse,
)
from tasuki_gateway.errors import BadField, ContextExceeded
from tasuki_gateway.text.chat import ChatTemplate, Turn
from tasuki_gateway.text.vocabulary import Numbers, Vocabulary
from tasuki_gateway.text.writer import TextWriter

INLINE_CHARACTERS = 4_000  # about a millisecond's tokenizing; more would delay other streams
TURN_CHARACTERS = 50  # what a turn costs to render, beside its content


class ServedModel:
    def __init__(
        self, description: pb.ModelDescription, worker: pb.Identity, options: GatewayOptions
    ) -> None:
        self.names = tuple(worker.model_names)
        self.context = worker.max_model_len
        self.loaded = int(time.time())
        self.sampling_defaults = sampling_defaults(description, options)
        special = dict(description.special_tokens)
        self._bos, eos = special.get("bos_token"), set[int | None](description.eos_tokens)
        self._tokenizer = self.template = None
        if description.HasField("tokenizer"):
            self._tokenizer = Vocabulary(description.tokenizer, description.vocabulary)
            eos.add(self._tokenizer.id_of(special.get("eos_token", "")))
        self.vocabulary = self._tokenizer or Numbers(description.vocabulary)
        if description.HasField("chat_template"):
            self.template = ChatTemplate(description.chat_template, special)
        self._eos = frozenset(token for token in eos if token is not None)

    async def make_request(self, id: str, ask: ChatAsk | CompletionAsk, tenant: str) -> Request:
        param = "messages" if isinstance(ask, ChatAsk) else "prompt"
        prompt = await (self._chat_tokens(ask) if isinstance(ask, ChatAsk) else self._tokens(ask))
        if not prompt:
            raise BadField(param, "must not be empty")
        if len(prompt) >= self.context:
            raise ContextExceeded(param, self.context, str(len(prompt)))
        if min(prompt) < 0 or max(prompt) >= self.vocabulary.size:
            raise BadField(param, f"token ids must be from 0 to {self.vocabulary.size - 1}")
        room = self.context - len(prompt)
        return Request(
            id=id,
            prompt=tuple(prompt),
            max_tokens=min(ask.max_tokens or room, room),
            sampling=self._sampling(ask),
            stop_tokens=frozenset() if ask.ignore_eos else self._eos,
            tenant=tenant,
            batch=ask.batch,
        )

    def make_writer(self, ask: Ask, request: Request) -> TextWriter:
        tail = b"".join(self.vocabulary.token_bytes[token] for token in request.prompt[-3:])
        trim_space = isinstance(ask, ChatAsk) and self.vocabulary.pads_first_word
        return TextWriter(ask.stops, tail, trim_space)

    async def _chat_tokens(self, ask: ChatAsk) -> list[int]:
        template, tokenizer = self.template, self._tokenizer
        if template is None or tokenizer is None:
            raise BadField("messages", "this model has no chat template: send a prompt instead")
        turns = [
            Turn(message.role, message_text(message, f"messages[{index}]"))
            for index, message in enumerate(ask.messages)
        ]

        def tokenize() -> list[int]:
            plain = [Turn(role, tokenizer.as_plain_text(text)) for role, text in turns]
            # The template writes every special token that the model expects, BOS included.
            return tokenizer.encode(template.render(plain), add_special_tokens=False)

        characters = sum(len(turn.content) for turn in turns)
        return await self._tokenize(tokenize, "messages", characters, len(turns) * TURN_CHARACTERS)

    async def _tokens(self, ask: CompletionAsk) -> list[int]:
        if not isinstance(ask.prompt, str):
            return ask.prompt
        if self._tokenizer is None:
            raise BadField("prompt", "this model has no tokenizer: send token ids")
        text = check_unicode(ask.prompt, "prompt")
        # A client that renders the chat template itself has already written the BOS.
        bare = not (self._bos and text.startswith(self._bos))
        tokenize = partial(self._tokenizer.encode, text, add_special_tokens=bare)
        return await self._tokenize(tokenize, "prompt", len(text), 0)

    async def _tokenize(
        self, tokenize: Callable[[], list[int]], param: str, characters: int, framing: int
    ) -> list[int]:
        if (
            self._tokenizer
            and (fewest := self._tokenizer.fewest_tokens(characters)) >= self.context
        ):
            raise ContextExceeded(param, self.context, f"at least {fewest}")
        if characters + framing <= INLINE_CHARACTERS:
            return tokenize()
        return await asyncio.to_thread(tokenize)

    def _sampling(self, ask: Ask) -> Sampling:
        chosen = self.sampling_defaults | ask.stated()
        chosen["top_k"] = max(chosen["top_k"], 0)
        seed = secrets.randbits(64) if ask.seed is None else ask.seed
        return Sampling(**chosen, seed=(seed + 2**63) % 2**64 - 2**63)


def sampling_defaults(description: pb.ModelDescription, options: GatewayOptions) -> dict[str, Any]:
    """The operator's, then the model's, then neutral ones."""
    known = SamplingChoices.__struct_fields__
    defaults = {name: value for name, value in asdict(Sampling()).items() if name in known}
    for origin, values in (
        ("generation_config.json", dict(description.sampling_defaults)),
        ("--override-generation-config", options.sampling_defaults),
    ):
        if unknown := values.keys() - known:
            raise StartupError(f"{origin} has {min(unknown)}, but can set only {', '.join(known)}")
        defaults |= {name: int(x) if x.is_integer() else x for name, x in values.items()}
    try:
        return parse(defaults, SamplingChoices).stated()
    except BadField as error:
        raise StartupError(
            f"a sampling default is not valid ({error}). They come from generation_config.json, "
            "unless --override-generation-config gives others"
        ) from None
