"""Fitting the KV cache, and so the context limit, into the memory that there is."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass

from tasuki.errors import StartupError
from tasuki.settings import EngineOptions, Placement
from tasuki.sizes import format_size

WORKER_OVERHEAD = 400 << 20  # Python, torch, compiled code and a step's activations
HOST_SHARE = 0.7  # of what the weights leave; the rest is for the gateway and the machine
HOST_CACHE_SIZE = 2 << 30  # a CPU's memory is not ours alone: take more only for one full context
SMALLEST_CONTEXT = 64


@dataclass(frozen=True)
class Allowance:
    """Bytes for one worker's cache."""

    usual: int
    for_a_context: int  # the most to take unasked, if a full context needs more than `usual`
    if_asked: int


@dataclass(frozen=True, order=True)
class CachePlan:
    pages: int
    context: int


def host_allowance(available: int, weights: int, workers: int) -> Allowance:
    needed = weights + workers * WORKER_OVERHEAD
    if needed >= available:
        raise StartupError(
            f"too little memory: the weights and {workers} worker(s) need {format_size(needed)}, "
            f"and {format_size(available)} is available"
        )
    spare = (available - needed) // workers
    share = int(spare * HOST_SHARE)
    return Allowance(min(share, HOST_CACHE_SIZE), share, spare)


def gpu_allowance(free: int, working: int, placement: Placement) -> Allowance:
    """`free` is what the weights have left, and `working` what each worker needs for its steps."""
    workers = 1 + placement.followers
    spare = free - workers * working
    if spare <= 0:
        raise StartupError(
            f"too little memory: the weights leave {format_size(free)} free on {placement.device}, "
            f"and {workers} worker(s) need {format_size(workers * working)} before any KV cache"
        )
    share = int(spare * placement.share)
    return Allowance(share, share, spare // workers)


def plan_cache(
    options: EngineOptions,
    model_context: int,
    allowance: Allowance,
    page_bytes: int,
    pages_for: Callable[[int], int],
) -> CachePlan:
    """`pages_for` is the most that a sequence of some length needs."""

    def bytes_for(tokens: int) -> int:
        return pages_for(tokens) * page_bytes

    wanted, size = options.max_model_len or model_context, options.kv_cache_size
    if size is None:
        size = max(allowance.usual, min(bytes_for(wanted), allowance.for_a_context))
    elif size > allowance.if_asked:
        raise StartupError(
            f"too little memory: --kv-cache-size is {format_size(size)}, "
            f"and each worker has {format_size(allowance.if_asked)} to spare"
        )
    pages = size // page_bytes
    context = bisect_right(range(1, wanted + 1), pages, key=pages_for)
    least = options.max_model_len or min(wanted, SMALLEST_CONTEXT)
    if context < least:
        raise StartupError(
            f"too little memory: a KV cache of {format_size(size)} holds {context} tokens, and a "
            f"context of {least} needs {format_size(bytes_for(least))}. "
            "See --kv-cache-size and --max-model-len"
        )
    return CachePlan(pages, context)
