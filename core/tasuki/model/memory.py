"""Fitting the KV cache, and so the context limit, into the memory that there is."""

from dataclasses import dataclass

from tasuki.errors import StartupError
from tasuki.settings import EngineOptions
from tasuki.sizes import format_size

WORKER_OVERHEAD = 400 << 20  # Python, torch, compiled code and a step's activations
CACHE_SHARE = 0.7  # of what the weights leave; the rest is for the gateway and the machine
HOST_CACHE_SIZE = 2 << 30  # a CPU's memory is not ours alone: take more only for one full context
SMALLEST_CONTEXT = 64


@dataclass(frozen=True)
class CachePlan:
    pages: int
    context: int


def spare_memory(available: int, weights: int, workers: int) -> int:
    """What each worker has left for its KV cache."""
    needed = weights + workers * WORKER_OVERHEAD
    if needed >= available:
        raise StartupError(
            f"too little memory: the weights and {workers} worker(s) need {format_size(needed)}, "
            f"and {format_size(available)} is available"
        )
    return (available - needed) // workers


def plan_cache(
    options: EngineOptions,
    model_context: int,
    spare: int,
    page_bytes: int,
    page_size: int,
    on_host: bool,
) -> CachePlan:
    wanted = options.max_model_len or model_context
    wanted_bytes = -(-wanted // page_size) * page_bytes
    size = options.kv_cache_size
    if size is None:
        size = int(spare * CACHE_SHARE)
        if on_host:
            size = min(size, max(HOST_CACHE_SIZE, wanted_bytes))
    elif size > spare:
        raise StartupError(
            f"too little memory: --kv-cache-size is {format_size(size)}, "
            f"and each worker has {format_size(spare)} to spare"
        )
    pages = size // page_bytes
    context = min(wanted, pages * page_size)
    least = options.max_model_len or min(wanted, SMALLEST_CONTEXT)
    if context < least:
        raise StartupError(
            f"too little memory: a KV cache of {format_size(size)} holds {context} tokens, and a "
            f"context of {least} needs {format_size(-(-least // page_size) * page_bytes)}. "
            "See --kv-cache-size and --max-model-len"
        )
    return CachePlan(pages, context)
