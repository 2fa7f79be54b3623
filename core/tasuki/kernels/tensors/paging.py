"""Where keys, values and their scales lie in a page."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tasuki.kernels.interface import AttentionShape, CacheShape, DeltaShape, Store


class Pages(NamedTuple):
    """One layer's views of the pool."""

    keys: Tensor  # [pages, page size, kv heads, head dim]
    values: Tensor
    scales: Tensor | None = None  # of an 8-bit cache: [pages, 2, page size, kv heads] float32
    window: int = 0


class Cells(NamedTuple):
    """One recurrent layer's view of the pool."""

    pool: Tensor  # [pages, floats in a page]
    shape: DeltaShape
    first: int  # its first head's cell, among all of a state's


@dataclass(frozen=True)
class PageLayout:
    """Layers are inside pages, and scales after them, so that a page is one contiguous copy."""

    shape: AttentionShape
    page_size: int
    dtype: torch.dtype

    @property
    def scaled(self) -> bool:
        return self.dtype.itemsize == 1

    @property
    def page_bytes(self) -> int:
        return self._heads.numel() * (self.shape.head_dim * self.dtype.itemsize + 4 * self.scaled)

    def layers(self, pool: Tensor) -> list[Pages]:
        """`pool` is [pages, page_bytes or more] uint8."""
        end = self._heads.numel() * self.shape.head_dim * self.dtype.itemsize
        cells = pool[:, :end].view(self.dtype).unflatten(1, (*self._heads, -1))
        layers = [
            Pages(layer[:, 0], layer[:, 1], None, self.shape.window) for layer in cells.unbind(1)
        ]
        if not self.scaled:
            return layers
        scales = (
            pool[:, end : self.page_bytes].view(torch.float32).unflatten(1, self._heads).unbind(1)
        )
        return [layer._replace(scales=each) for layer, each in zip(layers, scales, strict=True)]

    @property
    def _heads(self) -> torch.Size:
        return torch.Size((self.shape.layers, 2, self.page_size, self.shape.kv_heads))


class Pool:
    """Every layer's view."""

    def __init__(
        self, memory: Tensor, shape: CacheShape, page_size: int, dtype: torch.dtype
    ) -> None:
        self.shape, self.page_size = shape, page_size
        self.pages = {
            Store(group, layer): pages
            for group, each in enumerate(shape.groups)
            for layer, pages in enumerate(PageLayout(each, page_size, dtype).layers(memory))
        }
        self.cells, self.state_pages = [], 0
        if delta := shape.delta:
            floats, self.state_pages = memory.view(torch.float32), delta.pages(memory.shape[1])
            self.cells = [Cells(floats, delta, n * delta.value_heads) for n in range(delta.layers)]
