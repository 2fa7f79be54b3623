"""One step of the decoder on tensors."""

import torch
from torch import Tensor
from torch.nn import functional

from tasuki.kernels.interface import (
    Activation,
    DeltaRule,
    Experts,
    HeadNorms,
    Linear,
    Norm,
    Reduce,
    Rotary,
    Store,
)
from tasuki.kernels.tensors.inputs import Inputs
from tasuki.kernels.tensors.operations import LONGEST_GRAPH, Operations
from tasuki.kernels.tensors.paging import Pool


class TensorOps:
    def __init__(
        self, operations: Operations, pool: Pool, inputs: Inputs, reduce: Reduce | None
    ) -> None:
        self._operations = operations
        self._pool = pool
        self._inputs = inputs
        self._reduce = reduce

    def embed(self, table: Linear) -> Tensor:
        return table.weight.index_select(0, self._inputs.tokens)

    def rotation(self, rotary: Rotary) -> Tensor:
        angles = self._inputs.positions[:, None] * rotary.frequencies
        return (torch.stack((angles.cos(), angles.sin()), dim=1) * rotary.scales).flatten(1)

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        return self._operations.linear(x, layer)

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        return self._operations.add_norm(x, residual, norm)

    def rotate_store(
        self, qkv: Tensor, rotation: Tensor, norms: HeadNorms | None, store: Store
    ) -> Tensor:
        shape = self._pool.shape.groups[store.group]
        slots = (
            self._inputs.slots[store.group] if qkv.shape[1] > shape.heads * shape.head_dim else None
        )
        return self._operations.rotate_store(qkv, rotation, norms, slots, self._pool.pages[store])

    def attend(self, queries: Tensor, store: Store) -> Tensor:
        spans, attend = self._inputs.spans[store.group], self._operations.attend_prompts
        if spans.longest_query == 1:
            attend = self._operations.attend_streams
        elif spans.longest_query <= LONGEST_GRAPH:
            attend = self._operations.attend_mixed
        return attend(queries, self._pool.pages[store], spans).flatten(1)

    def recur(self, x: Tensor, rule: DeltaRule, store: Store) -> Tensor:
        return self._operations.recur(x, rule, self._pool.cells[store.layer], self._inputs.runs)

    def gate(self, gates: Tensor, activation: Activation, ups: Tensor | None = None) -> Tensor:
        if ups is None:
            gates, ups = gates.chunk(2, dim=-1)
        return self._operations.gate(gates.expand_as(ups), activation, ups)

    def experts(self, x: Tensor, scores: Tensor, experts: Experts) -> Tensor:
        return self._operations.experts(x, scores, experts)

    def combine(self, x: Tensor, x_scale: float, y: Tensor, y_scale: float) -> Tensor:
        return torch.add(x if x_scale == 1 else x * x_scale, y, alpha=y_scale)

    def cap(self, x: Tensor, limit: float) -> Tensor:
        return (x.float() / limit).tanh_().mul_(limit)

    def pick(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._inputs.picks)

    def columns(self, x: Tensor, start: int, width: int) -> Tensor:
        return x.narrow(1, start, width)

    def spread(self, x: Tensor, start: int, width: int) -> Tensor:
        return functional.pad(x, (start, width - start - x.shape[1]))

    def reduce(self, x: Tensor) -> Tensor:
        assert self._reduce
        self._reduce(x)
        return x
