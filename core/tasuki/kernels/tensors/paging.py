"""Where keys, values and their scales lie in a page."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tasuki.kernels.interface import AttentionShape


class Pages(NamedTuple):
    """One layer's views of the pool."""

    keys: Tensor  # [pages, page size, kv heads, head dim]
    values: Tensor
    scales: Tensor | None = None  # of an 8-bit cache: [pages, 2, page size, kv heads] float32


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
        """`pool` is [pages, page_bytes] uint8."""
        end = self._heads.numel() * self.shape.head_dim * self.dtype.itemsize
        cells = pool[:, :end].view(self.dtype).unflatten(1, (*self._heads, -1))
        layers = [Pages(layer[:, 0], layer[:, 1]) for layer in cells.unbind(1)]
        if not self.scaled:
            return layers
        scales = pool[:, end:].view(torch.float32).unflatten(1, self._heads).unbind(1)
        return [layer._replace(scales=each) for layer, each in zip(layers, scales, strict=True)]

    @property
    def _heads(self) -> torch.Size:
        return torch.Size((self.shape.layers, 2, self.page_size, self.shape.kv_heads))
