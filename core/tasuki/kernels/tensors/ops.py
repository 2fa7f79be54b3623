"""One step of the decoder on tensors."""

from dataclasses import replace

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
from tasuki.kernels.tensors.operations import Operations, Spans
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
        if layer.scales is None:
            return functional.linear(x, layer.weight, layer.bias)
        codes, scales = self._operations.quantize(x)
        kind = x.dtype if x.is_cpu else torch.bfloat16  # the one that every GPU and torch can give
        out = torch._scaled_mm(codes, layer.weight.T, scales, layer.scales, out_dtype=kind)
        return out.to(x.dtype) if layer.bias is None else out.to(x.dtype) + layer.bias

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
        streams, prompts, pages = (
            self._inputs.streams,
            self._inputs.prompts,
            self._pool.pages[store],
        )
        boundary, parts = len(streams.lengths) if streams else 0, []

        def of_group(spans: Spans) -> Spans:
            return replace(spans, page_table=spans.page_table[:, store.group])

        if streams:
            parts.append(
                self._operations.attend_streams(queries[:boundary], pages, of_group(streams))
            )
        if prompts:
            parts.append(
                self._operations.attend_prompts(queries[boundary:], pages, of_group(prompts))
            )
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).flatten(1)

    def recur(self, x: Tensor, rule: DeltaRule, store: Store) -> Tensor:
        return self._operations.recur(x, rule, self._pool.cells[store.layer], self._inputs.runs)

    def gate(self, gates: Tensor, activation: Activation, ups: Tensor | None = None) -> Tensor:
        if ups is None:
            gates, ups = gates.chunk(2, dim=-1)
        return self._operations.gate(gates.expand_as(ups), activation, ups)

    def experts(self, x: Tensor, scores: Tensor, experts: Experts) -> Tensor:
        weights, chosen = scores.softmax(1, dtype=torch.float32).topk(experts.chosen)
        if experts.renormalised:
            weights = weights / weights.sum(1, keepdim=True)
        ranked, order = chosen.flatten().sort()
        every = torch.arange(len(experts.scales), device=x.device)
        ends = torch.searchsorted(ranked, every, right=True, out_int32=True)
        inner = self._operations.multiply_grouped(x[order // experts.chosen], experts.gate_up, ends)
        results = self._operations.multiply_grouped(
            self.gate(inner, experts.activation), experts.down, ends
        )
        by_token = (
            torch.empty_like(results).index_copy_(0, order, results).unflatten(0, chosen.shape)
        )
        shares = (weights * experts.scales[chosen]).to(x.dtype)
        return torch.bmm(shares[:, None], by_token)[:, 0]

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
