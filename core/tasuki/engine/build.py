"""From a model's folder and the operator's options to an engine that is warm and ready."""

import time
from dataclasses import dataclass
from pathlib import Path

import torch

from tasuki.engine.loop import Engine
from tasuki.engine.runner import Runner
from tasuki.errors import StartupError
from tasuki.kernels.interface import Capacity, Kernels
from tasuki.kernels.pages import PageMemory
from tasuki.kernels.reference import ReferenceKernels
from tasuki.model.checkpoint import Checkpoint
from tasuki.model.files import weights_identity
from tasuki.model.memory import CachePlan, plan_cache, spare_memory
from tasuki.model.spec import ModelSpec, read_spec
from tasuki.model.weights import attention_shape, load_decoder, stored_matrices
from tasuki.request import Request
from tasuki.scheduling.cache import KvCache
from tasuki.scheduling.names import cache_identity
from tasuki.scheduling.pace import Pace
from tasuki.scheduling.scheduler import Limits, Scheduler
from tasuki.scheduling.sequence import Chunk, Sequence
from tasuki.settings import KernelChoice, WorkerSettings

# Prompt tokens in a step: the fewest that use the hardware fully, so that others can cut in.
CPU_STEP_TOKENS, ACCELERATOR_STEP_TOKENS = 192, 2048
WARM_UP_TOKENS = 32


@dataclass(frozen=True)
class LoadedEngine:
    engine: Engine
    kernels: Kernels
    memory: PageMemory
    limits: Limits
    cache_identity: bytes


def build_engine(settings: WorkerSettings, boot_id: str) -> LoadedEngine:
    folder, options = Path(settings.folder), settings.options
    spec = read_spec(folder)
    checkpoint = Checkpoint(folder, spec)
    weights_id = weights_identity(folder)
    kernels = _choose_kernels(settings, spec, checkpoint.dtype, weights_id)
    on_host = kernels.device.type == "cpu"
    plan = _plan_cache(settings, spec, checkpoint, kernels)
    step_tokens = CPU_STEP_TOKENS if on_host else ACCELERATOR_STEP_TOKENS
    limits = Limits(
        context=plan.context,
        vocabulary=spec.vocab_size,
        sequences=options.max_num_seqs,
        prompt_tokens=options.max_num_batched_tokens or step_tokens,
    )
    try:
        decoder = load_decoder(spec, checkpoint, kernels)
        memory = PageMemory.allocate(plan.pages, kernels.page_bytes, kernels.device, boot_id)
    except torch.OutOfMemoryError:
        raise StartupError(f"too little memory is free on {kernels.device}") from None
    # A sequence's table may have one page more than its context, for the token to come.
    capacity = Capacity(
        limits.prompt_tokens + limits.sequences, limits.sequences, plan.context + kernels.page_size
    )
    runner = Runner(kernels.bind(decoder.forward, memory.pages, capacity), kernels.page_size)
    identity = cache_identity(weights_id, kernels.page_format)
    cache = KvCache(plan.pages, kernels.page_size, identity)
    scheduler = Scheduler(cache, limits, _warm_up(runner, spec, cache, limits))
    return LoadedEngine(Engine(scheduler, runner), kernels, memory, limits, identity)


def _choose_kernels(
    settings: WorkerSettings, spec: ModelSpec, dtype: torch.dtype, weights_id: bytes
) -> Kernels:
    seat, shape = settings.seat, attention_shape(spec)
    device = _open_device(settings.options.device)
    if device.type != "cpu":
        return ReferenceKernels(shape, device, dtype)
    if settings.options.kernels is KernelChoice.REFERENCE:
        torch.set_num_threads(max(1, seat.cores // seat.workers))
        return ReferenceKernels(shape, device, torch.float32)
    # Imported here, so that a worker on another device never loads the compiler.
    from tasuki.kernels.cpu.cores import CoreBoard
    from tasuki.kernels.cpu.kernels import CpuKernels

    torch.set_num_threads(1)  # the cores belong to our own threads
    return CpuKernels(shape, CoreBoard(seat, settings.role), seat.weights_file, weights_id)


def _open_device(name: str) -> torch.device:
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise StartupError(f"--device {name} cannot be used: {reason}") from None
    return probe.device


def _plan_cache(
    settings: WorkerSettings, spec: ModelSpec, checkpoint: Checkpoint, kernels: Kernels
) -> CachePlan:
    seat, device = settings.seat, kernels.device
    weights = sum(map(kernels.placed_bytes, stored_matrices(spec, checkpoint).values()))
    copies = 1 if kernels.shares_weights else seat.workers
    # The total, since what is free depends on how far the other workers have got with loading.
    available = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else seat.memory
    return plan_cache(
        settings.options,
        spec.context_length,
        spare_memory(available, weights * copies, seat.workers),
        kernels.page_bytes,
        kernels.page_size,
        on_host=device.type != "cuda",
    )


def _warm_up(runner: Runner, spec: ModelSpec, cache: KvCache, limits: Limits) -> Pace:
    """Touches all the code and weights, and takes the first measure of the pace."""

    def time_step(tokens: int) -> float:
        sequence = Sequence("", Request("", (0,) * tokens, 1), 0, 0, [])
        sequence.pages = list(range(cache.pages_for(tokens)))
        began = time.monotonic()
        runner.run((Chunk(sequence, 0, tokens),))
        return time.monotonic() - began

    tokens = min(WARM_UP_TOKENS, limits.prompt_tokens, limits.context)
    step_s, prompt_s = (min(time_step(count) for _ in range(2)) for count in (1, tokens))
    runner.rest()
    # A token's products with the weights, against those with one earlier position.
    attention = 2 * spec.num_hidden_layers * spec.num_attention_heads * spec.head_dim
    return Pace(step_s, prompt_s / tokens, doubling_position=spec.parameters / attention)
