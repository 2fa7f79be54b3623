"""Where weights and pages lie, for a model on tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from tasuki.kernels.interface import (
    CacheShape,
    Capacity,
    Forward,
    Linear,
    Model,
    Reduce,
    StoredMatrix,
)
from tasuki.kernels.tensors.eight_bit import FP8, quantize
from tasuki.kernels.tensors.model import TensorModel
from tasuki.kernels.tensors.operations import Operations
from tasuki.kernels.tensors.paging import PageLayout, Pool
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
        return wanted and whole_tiles and not (matrix.of_vocabulary or matrix.delicate)


class TensorKernels:
    def __init__(
        self,
        shape: CacheShape,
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
        self._shape, self._cached_as = shape, formats.cache or formats.dtype
        self.page_format = f"token-major/{page_size}/{self._cached_as}"
        self.page_bytes = shape.page_bytes(
            lambda x: PageLayout(x, page_size, self._cached_as).page_bytes
        )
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
        fp8 = self._formats.is_fp8(matrix)
        row = matrix.inputs + 4 if fp8 else matrix.inputs * self._formats.dtype.itemsize
        size = matrix.stack * matrix.outputs * row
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
        return vector.to(self.device, torch.float32, copy=True)

    def place_bias(self, bias: Tensor) -> Tensor:
        return bias.to(self.device, self._formats.dtype, copy=True)

    def bind(
        self, forward: Forward, pages: Tensor, capacity: Capacity, reduce: Reduce | None = None
    ) -> Model:
        pool = Pool(pages, self._shape, self.page_size, self._cached_as)
        return TensorModel(
            forward, self._operations, self._stream, pool, capacity, self._graphs, reduce
        )

    def _view(self, memory: Tensor, matrix: StoredMatrix) -> Linear:
        rows, fp8 = matrix.stack * matrix.outputs, self._formats.is_fp8(matrix)
        cells = rows * matrix.inputs
        weight = memory.view(FP8 if fp8 else self._formats.dtype)[:cells].view(rows, -1)
        scales = memory[cells:].view(torch.float32)[:rows].view(matrix.stack, -1) if fp8 else None
        return Linear(weight, matrix.outputs, matrix.inputs, scales=scales)

    def _fill(self, layer: Linear, matrix: StoredMatrix) -> None:
        """With its own scales, a matrix that was FP8 gets back exactly the numbers that it had."""
        for number, target in enumerate(layer.weight.chunk(matrix.stack)):
            weight = matrix.read(number)
            if layer.scales is not None:
                own = matrix.read_scales(number).to(self.device) if matrix.read_scales else None
                weight, scales = quantize(weight.to(self.device), FP8, own)
                layer.scales[number] = scales[:, 0]
            target.copy_(weight)
