"""Triton, as the type checker needs to see it."""

from collections.abc import Callable
from typing import Any, cast

import triton

# A kernel is launched as kernel[grid](...), which no annotation describes.
kernel = cast(Callable[[Callable[..., Any]], Any], triton.jit)


def unspecialised(*names: str) -> Callable[[Callable[..., Any]], Any]:
    """A kernel with integers that vary. Otherwise a new value could stall a step to recompile."""
    return cast(Callable[[Callable[..., Any]], Any], triton.jit(do_not_specialize=names))


def power_of_two(size: int) -> int:
    """Blocks have such sizes, and masks cover the rest."""
    return 1 << (size - 1).bit_length()


def warps_for(row: int) -> int:
    return min(max(row // 512, 1), 16)
