"""Rows of 8-bit numbers, each with a float32 scale."""

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
LARGEST = {FP8: 448.0, torch.int8: 127.0}
SMALLEST_SCALE = 1e-30  # of a row of zeros


def quantize(
    rows: Tensor, dtype: torch.dtype = FP8, scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The codes, and the scales with a last dimension of 1."""
    wide, largest = rows.float(), LARGEST[dtype]
    if scales is None:
        scales = wide.abs().amax(-1, keepdim=True) / largest + SMALLEST_SCALE
    codes = (wide / scales).nan_to_num(0).clamp(-largest, largest)
    return (codes if dtype.is_floating_point else codes.round()).to(dtype), scales
