"""One step of the decoder on tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tasuki.kernels.interface import Linear, Norm, Rotary
from tasuki.kernels.tensors.inputs import Inputs
from tasuki.kernels.tensors.operations import Operations
from tasuki.kernels.tensors.paging import Pages


class TensorOps:
    def __init__(self, operations: Operations, layers: Sequence[Pages], inputs: Inputs) -> None:
        self._operations = operations
        self._layers = layers
        self._inputs = inputs

    def embed(self, table: Linear) -> Tensor:
        return table.weight.index_select(0, self._inputs.tokens)

    def rotation(self, rotary: Rotary) -> Tensor:
        angles = self._inputs.positions[:, None] * rotary.frequencies
        return torch.cat((angles.cos(), angles.sin()), dim=-1) * rotary.scale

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
        self, qkv: Tensor, rotation: Tensor, head_norms: tuple[Norm, Norm] | None, layer: int
    ) -> Tensor:
        slots, pages = self._inputs.slots, self._layers[layer]
        return self._operations.rotate_store(qkv, rotation, head_norms, slots, pages)

    def attend(self, queries: Tensor, layer: int) -> Tensor:
        streams, prompts, pages = self._inputs.streams, self._inputs.prompts, self._layers[layer]
        boundary = len(streams.lengths) if streams else 0
        parts = []
        if streams:
            parts.append(self._operations.attend_streams(queries[:boundary], pages, streams))
        if prompts:
            parts.append(self._operations.attend_prompts(queries[boundary:], pages, prompts))
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).flatten(1)

    def gate(self, gate_up: Tensor) -> Tensor:
        return self._operations.gate(gate_up)

    def pick(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._inputs.picks)
