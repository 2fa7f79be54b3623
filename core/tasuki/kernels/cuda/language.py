"""How kernels are declared and launched.

From Hopper on, a kernel starts while the one before it is still running, which hides the gaps
between a step's hundreds of kernels. So every program calls `take_turn` before it writes, returns,
or reads what another kernel wrote. Before that it may read weights and the step's inputs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, cast

import torch
import triton
import triton.language as tl  # noqa: F401 - the interpreter looks for it beside each function
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

SMALLEST_BLOCK = 16  # of a tensor-core product

inlined = cast(Callable[[Callable[..., Any]], Any], triton.jit)  # a function that kernels call


class Kernel:
    """Launched as kernel[grid](...)."""

    def __init__(self, function: Callable[..., None], varying: tuple[str, ...]) -> None:
        self._compiled = triton.jit(function, do_not_specialize=varying)

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., object]:
        return partial(self._compiled[grid], launch_pdl=_launches_overlap())


def kernel(*varying: str) -> Callable[[Callable[..., None]], Kernel]:
    """Name the integers that vary, or a new value could stall a step to compile again."""
    return partial(Kernel, varying=varying)


@triton.constexpr_function  # type: ignore[untyped-decorator]
def is_hopper_or_later() -> bool:
    return bool(cuda_capability_geq(9))


_launches_overlap = cache(is_hopper_or_later)


@inlined
def take_turn() -> None:
    """Lets the next kernel start, and waits for all earlier ones to end."""
    if is_hopper_or_later():
        gdc_launch_dependents()
        gdc_wait()


@dataclass(frozen=True)
class Gpu:
    processors: int
    shared_memory: int  # bytes that one program may have


def describe_gpu(device: torch.device) -> Gpu:
    if device.type != "cuda":  # Triton's interpreter: small enough that every form of launch occurs
        return Gpu(processors=3, shared_memory=1 << 20)
    properties: Any = torch.cuda.get_device_properties(device)
    return Gpu(properties.multi_processor_count, properties.shared_memory_per_block_optin)


def power_of_two(size: int) -> int:
    """Blocks have such sizes, and masks cover the rest."""
    return 1 << (size - 1).bit_length()


def warps_for(row: int) -> int:
    return min(max(row // 512, 1), 16)
