"""For each operation, the best kernel that agrees with the reference on this very device."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import structlog

from tasuki.kernels import reference
from tasuki.kernels.cuda import attention, eight_bit, experts, recurrence, rowwise, sampling
from tasuki.kernels.cuda.flash import Flash
from tasuki.kernels.cuda.language import Gpu
from tasuki.kernels.cuda.trials import Trials
from tasuki.kernels.tensors.operations import Operations

log = structlog.get_logger()

TRITON, REFERENCE = "triton", "reference"


def own_kernels(gpu: Gpu) -> dict[str, Any]:
    """By their names in `Operations`, which are also those of their trials."""
    return {
        "linear": partial(reference.linear, to_fp8=eight_bit.quantize),
        "attend_streams": partial(attention.attend, gpu),
        "attend_mixed": partial(attention.attend, gpu),
        "attend_prompts": partial(attention.attend, gpu),
        "add_norm": rowwise.add_norm,
        "rotate_store": rowwise.rotate_store,
        "recur": partial(recurrence.recur, gpu),
        "experts": partial(experts.experts, gpu),
        "gate": rowwise.gate,
        "sample": sampling.sample,
    }


def choose_operations(gpu: Gpu, flashes: Sequence[Flash], trials: Trials) -> Operations:
    """So a library or a GPU that nobody has tried can make the server slow, but not wrong."""
    preferred = {
        "attend_prompts": {flash.name: flash.prompts for flash in flashes},
        "attend_streams": {flash.name: flash.streams for flash in flashes if flash.streams},
    }
    makers, chosen = {}, {}
    for name, own in own_kernels(gpu).items():
        candidates = preferred.get(name, {}) | {TRITON: own}
        passing = (maker for maker in candidates if _passes(trials, name, maker, candidates[maker]))
        makers[name] = next(passing, REFERENCE)
        chosen[name] = candidates.get(makers[name], getattr(reference.OPERATIONS, name))
    exceptions = [f"{name} by {maker}" for name, maker in makers.items() if maker != TRITON]
    return Operations(
        description=", ".join([TRITON, *exceptions]),
        capturable=all(maker != REFERENCE for name, maker in makers.items() if name != "sample"),
        **chosen,
    )


def _passes(trials: Trials, operation: str, maker: str, kernel: Any) -> bool:
    try:
        getattr(trials, operation)(kernel)
    except Exception as error:  # a compiler or a library may raise anything
        why = f"{type(error).__name__}: {error}"[-500:]
        log.warning("kernel not used", operation=operation, kernel=maker, why=why)
        return False
    return True
