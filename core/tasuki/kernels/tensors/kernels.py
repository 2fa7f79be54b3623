"""Where weights and pages lie, for a model on tensors."""

from collections.abc import Callable, Mapping
from itertools import accumulate

import torch
from torch import Tensor

from tasuki.kernels.interface import AttentionShape, Capacity, Forward, Model, StoredMatrix
from tasuki.kernels.tensors.model import TensorModel
from tasuki.kernels.tensors.operations import Operations, Pages
from tasuki.kernels.tensors.stream import Stream

ALIGNMENT = 256  # bytes: what cuBLAS's fastest kernels ask of a matrix


def page_shape(shape: AttentionShape, page_size: int) -> torch.Size:
    """Layers are inside pages, so that a page is one contiguous copy."""
    return torch.Size((shape.layers, 2, page_size, shape.kv_heads, shape.head_dim))


class TensorKernels:
    def __init__(
        self,
        shape: AttentionShape,
        dtype: torch.dtype,
        page_size: int,
        operations: Operations,
        stream: Stream,
        graphs: bool,
        borrow: Callable[[], Tensor | None] = lambda: None,
    ) -> None:
        """`borrow` may supply the block of weights that another worker has placed."""
        self.device = stream.device
        self.page_size = page_size
        self.page_format = f"token-major/{page_size}/{dtype}"
        self.description = operations.description + (", with graphs" if graphs else "")
        self._page_shape = page_shape(shape, page_size)
        self.page_bytes = self._page_shape.numel() * dtype.itemsize
        self.weights = torch.empty(0, dtype=torch.uint8)  # one block, so that it can be lent
        self._dtype = dtype
        self._operations = operations
        self._stream = stream
        self._graphs = graphs
        self._borrow = borrow

    def placed_bytes(self, matrix: StoredMatrix) -> int:
        size = matrix.outputs * matrix.inputs * self._dtype.itemsize
        return size + -size % ALIGNMENT

    def place_matrices(self, matrices: Mapping[str, StoredMatrix]) -> dict[str, Tensor]:
        *offsets, size = accumulate(map(self.placed_bytes, matrices.values()), initial=0)
        borrowed = self._borrow()
        self.weights = (
            torch.empty(size, dtype=torch.uint8, device=self.device)
            if borrowed is None
            else borrowed
        )
        placed = {}
        for (name, matrix), offset in zip(matrices.items(), offsets, strict=True):
            flat = self.weights[offset:].view(self._dtype)[: matrix.outputs * matrix.inputs]
            placed[name] = flat.view(matrix.outputs, matrix.inputs)
            if borrowed is None:
                placed[name].copy_(matrix.read())
        return placed

    def place_vector(self, vector: Tensor) -> Tensor:
        return vector.to(self.device, self._dtype, copy=True)

    def bind(self, forward: Forward, pages: Tensor, capacity: Capacity) -> Model:
        pool = pages.view(self._dtype).view(-1, *self._page_shape)
        layers = [Pages(*layer.unbind(1)) for layer in pool.unbind(1)]
        return TensorModel(forward, self._operations, self._stream, layers, capacity, self._graphs)
