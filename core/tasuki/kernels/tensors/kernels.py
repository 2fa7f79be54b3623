"""Where weights and pages lie, for a model on tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from tasuki.kernels.interface import AttentionShape, Capacity, Forward, Linear, Model, StoredMatrix
from tasuki.kernels.tensors.eight_bit import FP8, quantize
from tasuki.kernels.tensors.model import TensorModel
from tasuki.kernels.tensors.operations import Operations
from tasuki.kernels.tensors.paging import PageLayout
from tasuki.kernels.tensors.stream import Stream

FP8_TILE = 16
ALIGNMENT = 256  # bytes: what cuBLAS's fastest kernels ask of a matrix


@dataclass(frozen=True)
class Formats:
    dtype: torch.dtype  # of activations, and of whatever is not 8-bit
    cache: torch.dtype | None = None  # if it is 8-bit
    quantizes: bool = False  # weights are made FP8
    keeps_fp8: bool = False  # those that were stored so stay so

    @property
    def multiplies_fp8(self) -> bool:
        return self.quantizes or self.keeps_fp8

    def is_fp8(self, matrix: StoredMatrix) -> bool:
        wanted = self.quantizes or (self.keeps_fp8 and matrix.read_scales is not None)
        whole_tiles = not (matrix.outputs % FP8_TILE or matrix.inputs % FP8_TILE)
        return wanted and whole_tiles and not matrix.of_vocabulary


class TensorKernels:
    def __init__(
        self,
        shape: AttentionShape,
        formats: Formats,
        page_size: int,
        operations: Operations,
        stream: Stream,
        graphs: bool,
        borrow: Callable[[], Tensor | None] = lambda: None,
    ) -> None:
        """`borrow` may supply the block of weights that another worker has placed."""
        self.device = stream.device
        self.page_size = page_size
        self._layout = PageLayout(shape, page_size, formats.cache or formats.dtype)
        self.page_format = f"token-major/{page_size}/{self._layout.dtype}"
        self.page_bytes = self._layout.page_bytes
        notes = {
            "fp8 weights": formats.multiplies_fp8,
            "fp8 cache" if formats.cache == FP8 else "int8 cache": formats.cache,
            "with graphs": graphs,
        }
        self.description = ", ".join([operations.description, *filter(notes.get, notes)])
        self.weights = torch.empty(0, dtype=torch.uint8)  # one block, so that it can be lent
        self._formats = formats
        self._operations = operations
        self._stream = stream
        self._graphs = graphs
        self._borrow = borrow

    def placed_bytes(self, matrix: StoredMatrix) -> int:
        cells = matrix.outputs * matrix.inputs
        fp8 = self._formats.is_fp8(matrix)
        size = cells + 4 * matrix.outputs if fp8 else cells * self._formats.dtype.itemsize
        return size + -size % ALIGNMENT

    def place_matrices(self, matrices: Mapping[str, StoredMatrix]) -> dict[str, Linear]:
        *offsets, size = accumulate(map(self.placed_bytes, matrices.values()), initial=0)
        borrowed = self._borrow()
        self.weights = (
            torch.empty(size, dtype=torch.uint8, device=self.device)
            if borrowed is None
            else borrowed
        )
        placed = {}
        for (name, matrix), offset in zip(matrices.items(), offsets, strict=True):
            placed[name] = self._view(self.weights[offset:], matrix)
            if borrowed is None:
                self._fill(placed[name], matrix)
        return placed

    def place_vector(self, vector: Tensor) -> Tensor:
        return vector.to(self.device, self._formats.dtype, copy=True)

    def bind(self, forward: Forward, pages: Tensor, capacity: Capacity) -> Model:
        layers = self._layout.layers(pages)
        return TensorModel(forward, self._operations, self._stream, layers, capacity, self._graphs)

    def _view(self, memory: Tensor, matrix: StoredMatrix) -> Linear:
        shape, fp8 = (matrix.outputs, matrix.inputs), self._formats.is_fp8(matrix)
        cells = matrix.outputs * matrix.inputs
        weight = memory.view(FP8 if fp8 else self._formats.dtype)[:cells].view(shape)
        scales = memory[cells:].view(torch.float32)[None, : matrix.outputs] if fp8 else None
        return Linear(weight, *shape, scales=scales)

    def _fill(self, layer: Linear, matrix: StoredMatrix) -> None:
        """With its own scales, a matrix that was FP8 gets back exactly the numbers that it had."""
        weight = matrix.read()
        if layer.scales is not None:
            own = matrix.read_scales().to(self.device) if matrix.read_scales else None
            weight, scales = quantize(weight.to(self.device), FP8, own)
            layer.scales.copy_(scales.T)
        layer.weight.copy_(weight)
