"""All that is decided about an engine before any weights are loaded: its kernels and its sizes."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from tasuki.engine import devices
from tasuki.kernels.interface import CacheShape, Capacity, Kernels
from tasuki.model.caching import plan_caching
from tasuki.model.checkpoint import Checkpoint, RandomWeights, Weights
from tasuki.model.decoder import Decoder
from tasuki.model.memory import Allowance, CachePlan, gpu_allowance, host_allowance, plan_cache
from tasuki.model.spec import ModelSpec, read_spec
from tasuki.model.weights import WHOLE, load_decoder, stored_matrices
from tasuki.scheduling.groups import Groups
from tasuki.scheduling.guessing import LONGEST_GUESS
from tasuki.settings import NO_SPECULATION, KernelChoice, Placement, Role, Shard, WorkerSettings


class StepSizes(NamedTuple):
    sequences: int
    prompt_tokens: int
    smallest_chunk: int
    guesses: int


# A step has enough prompt tokens to use the hardware fully, and no more, so that others can cut in.
HOST_STEPS = StepSizes(sequences=64, prompt_tokens=256, smallest_chunk=16, guesses=32)
GPU_STEPS = StepSizes(sequences=256, prompt_tokens=4096, smallest_chunk=256, guesses=128)


@dataclass(frozen=True)
class Chosen:
    """A model, and the kernels that are to run it."""

    spec: ModelSpec
    weights: Weights
    identity: bytes  # of the weights as they will be kept
    kernels: Kernels
    shard: Shard
    cache: CacheShape

    def load(self) -> Decoder:
        return load_decoder(self.spec, self.weights, self.kernels, self.shard)

    @property
    def weight_bytes(self) -> int:
        return sum(
            map(
                self.kernels.placed_bytes,
                stored_matrices(self.spec, self.weights, self.shard).values(),
            )
        )


class Blueprint:
    def __init__(
        self, settings: WorkerSettings, with_weights: bool = True, shard: Shard = WHOLE
    ) -> None:
        """Without weights only config.json is read, and nothing can be built."""
        self.settings, options = settings, settings.options
        self.device = devices.open_device(settings.placement.device)
        self._with_weights = with_weights
        usual = GPU_STEPS if self.device.type == "cuda" else HOST_STEPS
        guesses = settings.role is Role.DECODE and options.speculate != NO_SPECULATION
        self.steps = usual._replace(
            sequences=options.max_num_seqs or usual.sequences,
            prompt_tokens=options.max_num_batched_tokens or usual.prompt_tokens,
            guesses=usual.guesses * guesses,
        )
        self.model = self._choose(settings.folder, shard, beside=None)
        self.draft = None
        if guesses and options.draft and not shard.rank:
            self.draft = self._choose(options.draft, WHOLE, beside=self.model.kernels)
        self.models = [self.model, *filter(None, [self.draft])]

    @property
    def weight_bytes(self) -> int:
        return sum(each.weight_bytes for each in self.models)

    @property
    def page_bytes(self) -> int:
        return sum(each.kernels.page_bytes for each in self.models)

    @property
    def gpu_working_memory(self) -> int:
        return devices.GPU_OVERHEAD + sum(
            devices.step_memory(each.spec, self.capacity(each, 0), each.weights.dtype)
            for each in self.models
        )

    def groups(self, chosen: Chosen) -> Groups:
        cache, kernels = chosen.cache, chosen.kernels
        return Groups(
            page_size=kernels.page_size,
            windows=tuple(group.window for group in cache.groups),
            state_pages=cache.delta.pages(kernels.page_bytes) if cache.delta else 0,
            horizon=max(self.steps.prompt_tokens, LONGEST_GUESS + 1),
        )

    def capacity(self, chosen: Chosen, context: int) -> Capacity:
        """A sequence's table may have one page more than its context, for the token to come. A
        draft has two rows for each stream that it guesses for."""
        steps = self.steps
        rows = steps.sequences + steps.guesses if chosen is self.model else 2 * steps.guesses
        room = context + chosen.kernels.page_size
        return Capacity(steps.prompt_tokens + rows, rows, room, chosen.spec.vocab_size)

    def plan_on_host(self) -> CachePlan:
        host, options = self.settings.host, self.settings.options
        shared = self.device.type == "cpu" and options.kernels is KernelChoice.AUTO
        weights = self.weight_bytes * (self.model.shard.of if shared else host.workers)
        return self._plan(host_allowance(host.memory, weights, host.workers))

    def plan_on_gpu(self, free: int, placement: Placement) -> CachePlan:
        """`free` is what the weights have left."""
        return self._plan(gpu_allowance(free, self.gpu_working_memory, placement))

    def _plan(self, allowance: Allowance) -> CachePlan:
        settings, options = self.settings, self.settings.options
        context = options.max_model_len or self.model.spec.context_length
        if settings.role is Role.PREFILL:  # a prompt that is too long for it is computed by decode
            options = replace(options, max_model_len=None)
        return plan_cache(
            options, context, allowance, self.page_bytes, self.groups(self.model).most_pages
        )

    def _choose(self, name: str, shard: Shard, beside: Kernels | None) -> Chosen:
        folder, options = Path(name), self.settings.options
        spec = read_spec(folder)
        weights: Weights
        if self._with_weights and not options.random_weights:
            weights = Checkpoint(folder, spec)
        else:
            device = self.device if self._with_weights else torch.device("meta")
            weights = RandomWeights(folder, spec, device)
        identity = hashlib.sha256(weights.identity + (options.quantize or "").encode()).digest()
        own = hashlib.sha256(identity + repr(shard).encode()).digest() if shard.of > 1 else identity
        cache = plan_caching(spec, shard).shape
        wanted = devices.Wanted(self.settings, self.device, spec, cache, weights.dtype, own, beside)
        return Chosen(spec, weights, identity, devices.choose_kernels(wanted), shard, cache)
