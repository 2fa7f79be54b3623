"""The operations in plain torch: right on any device, and the oracle for the other kernels."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from tasuki.kernels import noise
from tasuki.kernels.interface import (
    AttentionShape,
    Batch,
    Capacity,
    Draw,
    Forward,
    Linear,
    Model,
    Norm,
    Rotary,
    StoredMatrix,
)

PAGE_SIZE = 16


class ReferenceKernels:
    page_size = PAGE_SIZE
    shares_weights = False

    def __init__(self, shape: AttentionShape, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self._shape = shape
        self._dtype = dtype
        self._page_shape = torch.Size((shape.layers, 2, PAGE_SIZE, shape.kv_heads, shape.head_dim))
        self.page_bytes = self._page_shape.numel() * dtype.itemsize
        self.page_format = f"token-major/{PAGE_SIZE}/{dtype}"

    def placed_bytes(self, matrix: StoredMatrix) -> int:
        return matrix.outputs * matrix.inputs * self._dtype.itemsize

    def place_matrices(self, matrices: Mapping[str, StoredMatrix]) -> dict[str, Tensor]:
        return {name: self.place_vector(matrix.read()) for name, matrix in matrices.items()}

    def place_vector(self, vector: Tensor) -> Tensor:
        return vector.to(self.device, self._dtype)

    def bind(self, forward: Forward, pages: Tensor, capacity: Capacity) -> Model:
        cache = pages.view(self._dtype).view(-1, *self._page_shape)
        return ReferenceModel(forward, self._shape, cache)


class ReferenceModel:
    def __init__(self, forward: Forward, shape: AttentionShape, cache: Tensor) -> None:
        self._forward = forward
        self._shape = shape
        self._cache = cache
        self._logits: Tensor = torch.empty(0)

    def forward(self, batch: Batch) -> Tensor:
        logits: Tensor = self._forward(ReferenceOps(self._shape, self._cache, batch))
        self._logits = logits.float()
        return self._logits

    def sample(self, draws: Sequence[Draw]) -> list[int | None]:
        return [_sample(row, draw) for row, draw in zip(self._logits, draws, strict=True)]

    def rest(self) -> None:
        """Torch's threads go to sleep by themselves."""


class ReferenceOps:
    def __init__(self, shape: AttentionShape, cache: Tensor, batch: Batch) -> None:
        self._shape = shape
        self._cache = cache  # [pages, layers, key or value, page size, kv heads, head dim]
        self._batch = batch
        self._tokens, self._positions, self._slots, self._page_table, self._picks = (
            torch.from_numpy(indices).to(cache.device, torch.long)
            for indices in (
                batch.tokens,
                batch.positions,
                batch.slots,
                batch.page_table,
                batch.picks,
            )
        )

    def embed(self, table: Linear) -> Tensor:
        return table.weight[self._tokens]

    def rotation(self, rotary: Rotary) -> Tensor:
        angles = self._positions[:, None].float() * rotary.frequencies.to(self._cache.device)
        return torch.cat((angles.cos(), angles.sin()), dim=-1) * rotary.scale

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        return functional.linear(x, layer.weight, layer.bias)

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        total = x if residual is None else x + residual
        return _rms_norm(total, norm), total

    def rotate_store(
        self, qkv: Tensor, rotation: Tensor, head_norms: tuple[Norm, Norm] | None, layer: int
    ) -> Tensor:
        shape = self._shape
        heads = qkv.unflatten(1, (-1, shape.head_dim))
        queries, keys, values = heads.split([shape.heads, shape.kv_heads, shape.kv_heads], dim=1)
        if head_norms:
            queries, keys = _rms_norm(queries, head_norms[0]), _rms_norm(keys, head_norms[1])
        pages, offsets = self._slots // PAGE_SIZE, self._slots % PAGE_SIZE
        self._cache[pages, layer, 0, offsets] = _rotate(keys, rotation)
        self._cache[pages, layer, 1, offsets] = values
        return _rotate(queries, rotation).flatten(1)

    def attend(self, queries: Tensor, layer: int) -> Tensor:
        heads = queries.unflatten(1, (-1, self._shape.head_dim))
        attended = []
        for sequence, (start, end) in enumerate(pairwise(self._batch.starts.tolist())):
            length = int(self._batch.positions[end - 1]) + 1
            pages = self._page_table[sequence, : -(-length // PAGE_SIZE)]
            keys, values = self._cache[pages, layer].transpose(0, 1).flatten(1, 2)[:, :length]
            visible = torch.arange(length, device=keys.device) <= self._positions[start:end, None]
            query, key, value = (x.transpose(0, 1)[None] for x in (heads[start:end], keys, values))
            mixed = functional.scaled_dot_product_attention(
                query, key, value, attn_mask=visible, enable_gqa=True
            )
            attended.append(mixed[0].transpose(0, 1).flatten(1))
        return torch.cat(attended)

    def gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return functional.silu(gate) * up

    def pick(self, x: Tensor) -> Tensor:
        return x[self._picks]


def _rms_norm(x: Tensor, norm: Norm) -> Tensor:
    wide = x.float()
    scaled = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.epsilon)
    return scaled.to(x.dtype) * norm.weight


def _rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    cos, sin = rotation[:, None].chunk(2, dim=-1)
    low, high = heads.chunk(2, dim=-1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1).to(heads.dtype)


def _sample(logits: Tensor, draw: Draw) -> int | None:
    sampling = draw.sampling
    if not logits.max().isfinite():
        return None
    if sampling.greedy:
        return int(logits.argmax())
    weights = ((logits - logits.max()) / sampling.temperature).exp()
    ranked = weights.sort(descending=True).values
    if 0 < sampling.top_k < len(ranked):
        ranked = ranked[ranked >= ranked[sampling.top_k - 1]]
    if sampling.top_p < 1:
        ranked = ranked[: int((ranked.cumsum(0) < sampling.top_p * ranked.sum()).sum()) + 1]
    kept = weights >= ranked[-1].clamp(min=sampling.min_p)
    key = torch.tensor(noise.stream_key(draw), device=logits.device)
    bits = noise.uniform_bits(key, torch.arange(len(logits), device=logits.device))
    waits = -torch.log1p(-(bits + 0.5) / 2**noise.UNIFORM_BITS)
    return int(torch.where(kept, weights / waits, -1).argmax())
