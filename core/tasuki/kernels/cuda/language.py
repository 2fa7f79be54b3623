"""Triton as the type checker needs to see it, and the sizes that its kernels go by."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

import torch
import triton

SMALLEST_BLOCK = 16  # of a tensor-core product

# A kernel is launched as kernel[grid](...), which no annotation describes.
Compiler: TypeAlias = Callable[[Callable[..., Any]], Any]

inlined = cast(Compiler, triton.jit)  # a function that kernels call


def kernel(*varying: str) -> Compiler:
    """Name the integers that vary, or a new value could stall a step to compile again."""
    return cast(Compiler, triton.jit(do_not_specialize=varying))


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
