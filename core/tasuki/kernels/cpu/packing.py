"""The forms that a weight matrix may be kept in: panels that are read once from end to end."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import ModuleType

import torch
from torch import Tensor

from tasuki.kernels.cpu import eight_bit, fixed_point, linear
from tasuki.kernels.cpu.tile import PANEL, TILE_ROWS
from tasuki.kernels.interface import StoredMatrix

PANELS_AT_A_TIME = 4  # so that the working copies stay in the cache


@dataclass(frozen=True)
class Packing:
    dtype: torch.dtype  # of its words, by which the kernels tell the forms apart
    words: Callable[[int], int]  # for a row of so many weights
    convert: Callable[[Tensor], Tensor]
    embed: Callable[..., None]
    # For weights that are integers: the kernel that makes their inputs so, and a row's words.
    fix_inputs: tuple[Callable[..., None], Callable[[int], int]] | None = None
    tile_rows: int = TILE_ROWS

    def shape(self, matrix: StoredMatrix) -> tuple[int, int, int]:
        return matrix.stack * -(-matrix.outputs // PANEL), self.words(matrix.inputs), PANEL

    def pack(self, weight: Tensor, panels: Tensor) -> None:
        """Copy [outputs, inputs] into `panels`, padding with zeros."""
        for rows, target in zip(
            weight.split(PANELS_AT_A_TIME * PANEL), panels.split(PANELS_AT_A_TIME), strict=True
        ):
            words = self.convert(torch.nn.functional.pad(rows, (0, 0, 0, -len(rows) % PANEL)))
            target.view(words.dtype).copy_(words.unflatten(0, (-1, PANEL)).transpose(1, 2))


def _as_it_is(dtype: torch.dtype) -> Packing:
    return Packing(dtype, lambda width: width, lambda rows: rows, linear.embed)


def _as_integers(dtype: torch.dtype, form: ModuleType) -> Packing:
    inputs = form.fix_inputs, form.input_words
    return Packing(dtype, form.weight_words, form.fix_weights, form.embed, inputs)


# Its blocks are so short that the sums between them must stay in registers too.
INT8 = replace(_as_integers(torch.uint32, eight_bit), tile_rows=-(-TILE_ROWS // 2))
FOR_STORED = {
    torch.bfloat16: _as_integers(torch.int32, fixed_point),
    torch.float16: _as_it_is(torch.uint16),  # numba has no 16-bit floats
    torch.float32: _as_it_is(torch.float32),
}
OF_PACKED = {packing.dtype: packing for packing in (INT8, *FOR_STORED.values())}
