"""From a model's folder and the operator's options to an engine that is warm and ready."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from tasuki.engine import devices
from tasuki.engine.blueprint import Blueprint, Chosen
from tasuki.engine.collectives import Group, Wiring
from tasuki.engine.drafting import Drafter, DraftLimits
from tasuki.engine.lockstep import Leader
from tasuki.engine.loop import Engine
from tasuki.engine.runner import Runner
from tasuki.errors import StartupError
from tasuki.kernels.interface import Kernels, Model
from tasuki.kernels.pages import PageMemory
from tasuki.model.decoder import Decoder
from tasuki.model.inventory import active_parameters
from tasuki.model.memory import CachePlan
from tasuki.model.spec import ModelSpec
from tasuki.request import Request
from tasuki.scheduling.cache import KvCache
from tasuki.scheduling.guessing import Guesser, Guessing
from tasuki.scheduling.lookup import LARGEST_VOCABULARY, Lookup
from tasuki.scheduling.names import cache_identity
from tasuki.scheduling.pace import Pace, added_time
from tasuki.scheduling.scheduler import Scheduler
from tasuki.scheduling.sequence import Sequence
from tasuki.scheduling.steps import Limits
from tasuki.settings import Loan, WorkerSettings


@dataclass(frozen=True)
class LoadedEngine:
    engine: Engine
    kernels: Kernels
    memory: PageMemory
    limits: Limits
    cache_identity: bytes
    loan: Loan | None


@dataclass(frozen=True)
class LoadedRank:
    model: Model
    group: Group
    memory: PageMemory
    loan: Loan | None


def build_engine(settings: WorkerSettings, boot_id: str, wiring: Wiring | None) -> LoadedEngine:
    """With `wiring`, this is rank 0 of several."""
    with _within_memory(settings):
        blueprint = Blueprint(settings, shard=wiring.shard) if wiring else Blueprint(settings)
        return _build(blueprint, boot_id, Group(wiring, blueprint.device) if wiring else None)


def build_rank(settings: WorkerSettings, boot_id: str, wiring: Wiring) -> LoadedRank:
    """Any other rank. Rank 0 warms it up."""
    with _within_memory(settings):
        blueprint = Blueprint(settings, shard=wiring.shard)
        model, group = blueprint.model, Group(wiring, blueprint.device)
        (decoder,), plan = _load(blueprint, group)
        memory, bound = _bind(blueprint, plan, model, decoder, boot_id, group)
        loan = devices.lend_weights(settings, model.kernels, model.identity)
        return LoadedRank(bound, group, memory, loan)


@contextmanager
def _within_memory(settings: WorkerSettings) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise StartupError(f"too little memory is free on {settings.placement.device}") from None


def _build(blueprint: Blueprint, boot_id: str, group: Group | None) -> LoadedEngine:
    model, steps, kernels = blueprint.model, blueprint.steps, blueprint.model.kernels
    decoders, plan = _load(blueprint, group)
    limits = Limits(plan.context, model.spec.vocab_size, *steps[:3])

    def start(chosen: Chosen, decoder: Decoder, owner: str) -> tuple[PageMemory, Runner, Pace]:
        ranks = group if chosen is model else None  # a draft is whole
        memory, bound = _bind(blueprint, plan, chosen, decoder, owner, ranks)
        runner = Runner(Leader(bound, ranks) if ranks else bound, kernels.page_size)
        scratch = KvCache(plan.pages, blueprint.groups(chosen), b"")
        return memory, runner, _warm_up(runner, chosen.spec, scratch, limits)

    memory, runner, pace = start(model, decoders[0], boot_id)
    identity = cache_identity(model.identity, f"{kernels.page_format}/{model.shard.of}")
    cache = KvCache(plan.pages, blueprint.groups(model), identity)
    guesser: Guesser | None = Lookup() if limits.vocabulary <= LARGEST_VOCABULARY else None
    if draft := blueprint.draft:
        _, drafts_runner, drafts_pace = start(draft, decoders[1], f"draft-of-{boot_id}")
        vocabulary = min(limits.vocabulary, draft.spec.vocab_size)
        catching_up = min(4 * steps.smallest_chunk, steps.prompt_tokens)
        drafts_limits = DraftLimits(kernels.page_size, vocabulary, catching_up)
        guesser = Drafter(drafts_runner, drafts_limits, drafts_pace.step_s)
    guessing = None
    if guesser and steps.guesses:
        active, sparse = active_parameters(model.spec)
        rows = min(steps.guesses, cache.groups.most_guesses(plan.pages))
        guessing = Guessing(guesser, rows, limits.context, cache, pace, sparse / active)
    engine = Engine(Scheduler(cache, limits, pace, guessing), runner)
    loan = devices.lend_weights(blueprint.settings, kernels, model.identity)
    return LoadedEngine(engine, kernels, memory, limits, identity, loan)


def _load(blueprint: Blueprint, group: Group | None) -> tuple[list[Decoder], CachePlan]:
    """A GPU says when the weights do not fit, and what is left. The host would only kill us."""
    device, placement = blueprint.device, blueprint.settings.placement
    plan = None if device.type == "cuda" else blueprint.plan_on_host()
    decoders = [each.load() for each in blueprint.models]
    plan = plan or blueprint.plan_on_gpu(devices.free_gpu_memory(device), placement)
    return decoders, group.agree(plan, blueprint.model.kernels.description) if group else plan


def _bind(
    blueprint: Blueprint,
    plan: CachePlan,
    chosen: Chosen,
    decoder: Decoder,
    owner: str,
    group: Group | None,
) -> tuple[PageMemory, Model]:
    """Ranks have the same capacity, and so capture the same graphs in the same order."""
    kernels, capacity = chosen.kernels, blueprint.capacity(chosen, plan.context)
    memory = PageMemory.allocate(plan.pages, kernels.page_bytes, kernels.device, owner)
    reduce = group.reduce if group else None
    return memory, kernels.bind(decoder.forward, memory.pages, capacity, reduce)


def _warm_up(runner: Runner, spec: ModelSpec, cache: KvCache, limits: Limits) -> Pace:
    """Touches all the code and weights, and takes the first measure of the pace."""

    def time_step(tokens: int) -> float:
        # Tokens differ, so that they take different experts.
        prompt = tuple(number % spec.vocab_size for number in range(tokens))
        sequence = Sequence("", Request("", prompt, 1), 0, [b""])
        cache.reserve(sequence)
        cache.grow(sequence, tokens)
        began = time.monotonic()
        runner.launch((sequence.plan_to(tokens),)).sampled.read()
        cache.release(sequence)
        return time.monotonic() - began

    tokens = min(2 * limits.smallest_chunk, limits.prompt_tokens, limits.context - 1)
    step_s, prompt_s = (min(time_step(count) for _ in range(2)) for count in (1, tokens))
    runner.rest()
    # A token's products with the weights, against those with one earlier position.
    attention = sum(2 * x.num_attention_heads * x.head_dim for x in spec.attentions if not x.window)
    doubling = active_parameters(spec)[0] / max(attention, 1)
    return Pace(step_s, added_time(prompt_s, step_s) / tokens, doubling)
