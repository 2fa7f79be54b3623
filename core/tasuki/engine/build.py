"""From a model's folder and the operator's options to an engine that is warm and ready."""

import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from tasuki.engine import devices
from tasuki.engine.loop import Engine
from tasuki.engine.runner import Runner
from tasuki.errors import StartupError
from tasuki.kernels.interface import Capacity, Kernels
from tasuki.kernels.pages import PageMemory
from tasuki.model.checkpoint import Checkpoint, RandomWeights, Weights
from tasuki.model.decoder import Decoder
from tasuki.model.memory import CachePlan, gpu_allowance, host_allowance, plan_cache
from tasuki.model.spec import ModelSpec, read_spec
from tasuki.model.weights import load_decoder, stored_matrices
from tasuki.request import Request
from tasuki.scheduling.cache import KvCache
from tasuki.scheduling.names import cache_identity
from tasuki.scheduling.pace import Pace, added_time
from tasuki.scheduling.scheduler import Scheduler
from tasuki.scheduling.sequence import Sequence
from tasuki.scheduling.steps import Limits
from tasuki.settings import KernelChoice, Loan, Role, WorkerSettings


class StepSizes(NamedTuple):
    sequences: int
    prompt_tokens: int
    smallest_chunk: int


# A step has enough prompt tokens to use the hardware fully, and no more, so that others can cut in.
HOST_STEPS = StepSizes(sequences=64, prompt_tokens=256, smallest_chunk=16)
GPU_STEPS = StepSizes(sequences=256, prompt_tokens=4096, smallest_chunk=256)


@dataclass(frozen=True)
class LoadedEngine:
    engine: Engine
    kernels: Kernels
    memory: PageMemory
    limits: Limits
    cache_identity: bytes
    loan: Loan | None


def build_engine(settings: WorkerSettings, boot_id: str) -> LoadedEngine:
    try:
        return _build(settings, boot_id)
    except torch.OutOfMemoryError:
        raise StartupError(f"too little memory is free on {settings.placement.device}") from None


def _build(settings: WorkerSettings, boot_id: str) -> LoadedEngine:
    folder, options = Path(settings.folder), settings.options
    spec, device = read_spec(folder), devices.open_device(settings.placement.device)
    weights = (
        RandomWeights(folder, spec, device) if options.random_weights else Checkpoint(folder, spec)
    )
    kernels = devices.choose_kernels(settings, device, spec, weights.dtype, weights.identity)
    usual = GPU_STEPS if device.type == "cuda" else HOST_STEPS
    sequences = options.max_num_seqs or usual.sequences
    prompt_tokens = options.max_num_batched_tokens or usual.prompt_tokens
    capacity = Capacity(prompt_tokens + sequences, sequences, 0, spec.vocab_size)
    decoder, plan = _load(settings, spec, weights, kernels, capacity)
    limits = Limits(plan.context, spec.vocab_size, sequences, prompt_tokens, usual.smallest_chunk)

    memory = PageMemory.allocate(plan.pages, kernels.page_bytes, device, boot_id)
    # A sequence's table may have one page more than its context, for the token to come.
    capacity = replace(capacity, context=plan.context + kernels.page_size)
    runner = Runner(kernels.bind(decoder.forward, memory.pages, capacity), kernels.page_size)
    identity = cache_identity(weights.identity, kernels.page_format)
    cache = KvCache(plan.pages, kernels.page_size, identity)
    engine = Engine(Scheduler(cache, limits, _warm_up(runner, spec, cache, limits)), runner)
    loan = devices.lend_weights(settings, kernels, weights.identity)
    return LoadedEngine(engine, kernels, memory, limits, identity, loan)


def _load(
    settings: WorkerSettings,
    spec: ModelSpec,
    weights: Weights,
    kernels: Kernels,
    capacity: Capacity,
) -> tuple[Decoder, CachePlan]:
    """A GPU says when the weights do not fit, and what is left. The host would only kill us."""
    host, options, decoder = settings.host, settings.options, None
    if kernels.device.type == "cuda":
        decoder = load_decoder(spec, weights, kernels)
        working = devices.gpu_working_memory(spec, capacity, weights.dtype)
        allowance = gpu_allowance(
            devices.free_gpu_memory(kernels.device), working, settings.placement
        )
    else:
        size = sum(map(kernels.placed_bytes, stored_matrices(spec, weights).values()))
        shared = kernels.device.type == "cpu" and options.kernels is KernelChoice.AUTO
        allowance = host_allowance(
            host.memory, size * (1 if shared else host.workers), host.workers
        )
    context = options.max_model_len or spec.context_length
    if settings.role is Role.PREFILL:  # a prompt that is too long for it is computed by decode
        options = replace(options, max_model_len=None)
    plan = plan_cache(options, context, allowance, kernels.page_bytes, kernels.page_size)
    return decoder or load_decoder(spec, weights, kernels), plan


def _warm_up(runner: Runner, spec: ModelSpec, cache: KvCache, limits: Limits) -> Pace:
    """Touches all the code and weights, and takes the first measure of the pace."""

    def time_step(tokens: int) -> float:
        sequence = Sequence("", Request("", (0,) * tokens, 1), 0, [])
        sequence.pages = list(range(cache.pages_for(tokens)))
        began = time.monotonic()
        runner.launch((sequence.plan_to(tokens),)).sampled.read()
        return time.monotonic() - began

    tokens = min(2 * limits.smallest_chunk, limits.prompt_tokens, limits.context)
    step_s, prompt_s = (min(time_step(count) for _ in range(2)) for count in (1, tokens))
    runner.rest()
    # A token's products with the weights, against those with one earlier position.
    attention = 2 * spec.num_hidden_layers * spec.num_attention_heads * spec.head_dim
    return Pace(step_s, added_time(prompt_s, step_s) / tokens, spec.parameters / attention)
