"""The model as the gateway knows it, and the making of an ask into requests for workers."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from tasuki.host import usable_cores
from tasuki.lane import Lane
from tasuki.model.spellings import Spellings
from tasuki.request import Request
from tasuki.settings import GatewayOptions
from tasuki.wire.v1 import worker_pb2 as pb
from tasuki_gateway.ask import Ask, Chat
from tasuki_gateway.errors import BadField, ContextExceeded
from tasuki_gateway.prompts import (
    Prompted,
    Prompter,
    characters_of,
    effort_of,
    is_guided,
    recipe_of,
)
from tasuki_gateway.sampling import for_choice, sampling_defaults, sampling_of
from tasuki_gateway.text.chat import ChatTemplate
from tasuki_gateway.text.isolation import GrammarMaker, Recipe
from tasuki_gateway.text.parser import Markup, Parser
from tasuki_gateway.text.scribe import Scribe
from tasuki_gateway.text.vocabulary import Vocabulary, numbers
from tasuki_gateway.text.writer import TextWriter

Result = TypeVar("Result")

MOST_GRAMMAR_BYTES = 32 << 20
MOST_LOGPROBS = 2_500_000
INLINE_CHARACTERS = 4_000  # about a millisecond's tokenizing; more would delay other streams
HUGE_CHARACTERS = 500_000  # nearly half a second's, which usual prompts should not wait behind


@dataclass(frozen=True)
class Order:
    """One choice that is to be written."""

    request: Request
    scribe: Scribe
    echo: str | None = None  # the prompt's text, if the answer is to begin with it
    echo_only: bool = False


class ServedModel:
    def __init__(
        self, description: pb.ModelDescription, worker: pb.Identity, options: GatewayOptions
    ) -> None:
        self.names = tuple(worker.model_names)
        self.context = worker.max_model_len
        self.loaded = int(time.time())
        self.sampling_defaults = sampling_defaults(description, options)
        self.special_tokens = special = dict(description.special_tokens)
        self.template = self._vocabulary = None
        if description.HasField("tokenizer"):
            self._vocabulary = Vocabulary(description.tokenizer)
            self._spellings = Spellings.read(description.tokenizer, description.vocabulary)
        else:
            self._spellings = numbers(description.vocabulary)
        if description.HasField("chat_template"):
            self.template = ChatTemplate(description.chat_template, special)
        self._prompter = Prompter(self._vocabulary, self.template, special.get("bos_token"))
        self._grammars = GrammarMaker()
        cores = usable_cores()
        self._usual, self._huge = Lane(max(2, cores)), Lane(max(1, cores // 4))
        self._eos = self._spellings.endings(description.eos_tokens, special.get("eos_token"))

    async def make_orders(self, id: str, ask: Ask, tenant: str) -> list[list[Order]]:
        """For each prompt, its `n` choices."""
        fewest = self._vocabulary.fewest_tokens(characters_of(ask)) if self._vocabulary else 0
        if fewest >= self.context:
            raise ContextExceeded(ask.param, self.context, f"at least {fewest}")
        prompted, recipe = await self._run(tenant, effort_of(ask), partial(self._prepare, ask))
        grammar = await self._grammars.make(recipe, tenant) if recipe else ""
        effort = 100 * ask.choices + sum(map(len, prompted.prompts)) // (1 if ask.echo else 50)
        making = partial(self._make_orders, id, ask, tenant, prompted, grammar)
        return await self._run(tenant, effort, making)

    async def tokenize(self, ask: Ask, tenant: str) -> list[int]:
        """However long it is."""
        prompted = await self._run(tenant, effort_of(ask), partial(self._prompter.tokenize, ask))
        if len(prompted.prompts) > 1:
            raise BadField(ask.param, "must be one prompt")
        self._check_ids(prompted.prompts[0], ask.param)
        return prompted.prompts[0]

    async def detokenize(self, tokens: Collection[int], param: str, tenant: str) -> str:
        def spell() -> str:
            self._check_ids(listed := list(tokens), param)
            return self._text_of(listed)

        return await self._run(tenant, len(tokens), spell)

    async def _run(self, tenant: str, effort: int, work: Callable[[], Result]) -> Result:
        if effort <= INLINE_CHARACTERS:
            return work()
        return await (self._huge if effort > HUGE_CHARACTERS else self._usual).run(tenant, work)

    def _prepare(self, ask: Ask) -> tuple[Prompted, Recipe | None]:
        options = ask.options
        self._check_ids(options.stop_token_ids, "stop_token_ids")
        self._check_ids(options.logit_bias, "logit_bias")
        if is_guided(ask) and not (self._vocabulary and self._eos):
            param = ask.shape.param if ask.shape else "tools"
            raise BadField(param, "needs a model with a tokenizer and an end-of-sequence token")
        prompted = self._prompter.tokenize(ask)
        for prompt in prompted.prompts:
            self._check_prompt(prompt, ask.param)
        return prompted, recipe_of(ask, prompted.markup)

    def _make_orders(
        self, id: str, ask: Ask, tenant: str, prompted: Prompted, grammar: str
    ) -> list[list[Order]]:
        options = ask.options
        sampling = sampling_of(options, self.sampling_defaults)
        self._check_size(ask, prompted.prompts, grammar)
        # A grammar ends its answer by allowing nothing else.
        endings = () if options.ignore_eos and not grammar else self._eos

        def order(number: int, prompt: tuple[int, ...], choice: int, echo: str | None) -> Order:
            index, room = number * options.n + choice, self.context - len(prompt)
            request = Request(
                id=f"{id}-{index}" if index else id,
                prompt=prompt,
                max_tokens=min(options.max_tokens or room, room),
                sampling=for_choice(sampling, choice),
                stop_tokens=frozenset((*endings, *options.stop_token_ids)),
                tenant=tenant,
                batch=options.batch,
                min_tokens=options.min_tokens,
                logit_bias=biases,
                grammar=grammar,
                logprobs=ask.logprobs,
                scores_prompt=ask.echo and ask.logprobs is not None and not choice,
            )
            return Order(
                request, self._scribe(index, ask, prompt, prompted.markup), echo, ask.echo_only
            )

        biases, orders = tuple(options.logit_bias.items()), []
        for number, tokens in enumerate(map(tuple, prompted.prompts)):
            echo = self._echo(ask, number)
            orders.append([order(number, tokens, choice, echo) for choice in range(options.n)])
        return orders

    def _scribe(
        self, index: int, ask: Ask, prompt: tuple[int, ...], markup: Markup | None
    ) -> Scribe:
        spellings, chat = self._spellings, ask.input if isinstance(ask.input, Chat) else None
        tail = b"".join(spellings.pieces[token] for token in prompt[-3:])
        trim_space = bool(chat and not chat.continued and spellings.pads_first_word)
        writer = TextWriter(ask.options.stops, tail, trim_space)
        parser = Parser(markup) if markup else None
        return Scribe(index, spellings, writer, parser, ask.options.min_tokens, not chat)

    def _echo(self, ask: Ask, number: int) -> str | None:
        if not ask.echo or isinstance(ask.input, Chat):
            return None
        prompt = ask.input[number]
        return prompt if isinstance(prompt, str) else self._text_of(prompt)

    def _text_of(self, tokens: list[int]) -> str:
        text = b"".join([self._spellings.pieces[token] for token in tokens]).decode(
            errors="replace"
        )
        return text.removeprefix(" ") if self._spellings.pads_first_word else text

    def _check_prompt(self, prompt: list[int], param: str) -> None:
        if not prompt:
            raise BadField(param, "must not be empty")
        if len(prompt) >= self.context:
            raise ContextExceeded(param, self.context, str(len(prompt)))
        self._check_ids(prompt, param)

    def _check_size(self, ask: Ask, prompts: list[list[int]], grammar: str) -> None:
        """What each choice costs is within its own limits, but there may be many."""
        if ask.choices * len(grammar) > MOST_GRAMMAR_BYTES:
            raise BadField("n", "is too many choices for so large a grammar")
        if ask.logprobs is not None and ask.choices > 1:
            limit = ask.options.max_tokens or self.context
            tokens = sum(
                min(len(x) + limit, self.context) - len(x) * (not ask.echo) for x in prompts
            )
            if tokens * ask.options.n * (1 + ask.logprobs) > MOST_LOGPROBS:
                raise BadField(
                    "logprobs", f"could come to over {MOST_LOGPROBS} in all: ask for fewer"
                )

    def _check_ids(self, tokens: Collection[int], param: str) -> None:
        size = len(self._spellings.pieces)
        if tokens and (min(tokens) < 0 or max(tokens) >= size):
            raise BadField(param, f"token ids must be from 0 to {size - 1}")
