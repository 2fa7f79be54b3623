"""From a checkpoint's tensors to a decoder, as the inventory lists them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial, reduce

import torch
from torch import Tensor

from tasuki.kernels.interface import (
    Activation,
    DeltaRule,
    Experts,
    HeadNorms,
    Kernels,
    Linear,
    Norm,
    StoredMatrix,
)
from tasuki.model import decoder
from tasuki.model.caching import plan_caching
from tasuki.model.checkpoint import Weights
from tasuki.model.inventory import HEAD, Inventory, Matrix, Piece, Vector
from tasuki.model.rope import rotary
from tasuki.model.spec import ACTIVATIONS, AttentionSpec, ExpertsSpec, ModelSpec
from tasuki.settings import Shard

WHOLE = Shard()


def stored_matrices(
    spec: ModelSpec, weights: Weights, shard: Shard = WHOLE
) -> dict[str, StoredMatrix]:
    matrices = Inventory(spec, shard, HEAD in weights.tensors).matrices
    return {name: _stored(weights, matrix) for name, matrix in matrices.items()}


def load_decoder(
    spec: ModelSpec, weights: Weights, kernels: Kernels, shard: Shard = WHOLE
) -> decoder.Decoder:
    loader = _Loader(spec, weights, kernels, shard)
    return decoder.Decoder(
        embedding=loader.linear("embedding"),
        embedding_scale=spec.hidden_size**0.5 if spec.traits.scaled_embedding else 1,
        layers=tuple(map(loader.layer, range(len(spec.layers)))),
        final_norm=loader.norm("norm"),
        head=loader.linear_if_any("head") or loader.linear("embedding"),
        logit_cap=spec.final_logit_softcapping,
    )


class _Loader:
    def __init__(self, spec: ModelSpec, weights: Weights, kernels: Kernels, shard: Shard) -> None:
        self._spec, self._weights, self._kernels = spec, weights, kernels
        self._inventory = Inventory(spec, shard, HEAD in weights.tensors)
        self._placed = kernels.place_matrices(stored_matrices(spec, weights, shard))
        self._stores = plan_caching(spec, shard).stores
        self._activation = Activation[ACTIVATIONS[spec.hidden_act]]
        self._rotary = cache(partial(rotary, device=kernels.device))

    def linear(self, name: str) -> Linear:
        matrix, bias = self._inventory.matrices[name], self._inventory.biases.get(name)
        placed = self._kernels.place_bias(self._read(bias)) if bias else None
        return replace(
            self._placed[name], bias=placed, partial=matrix.partial, within=matrix.within
        )

    def linear_if_any(self, name: str) -> Linear | None:
        return self.linear(name) if name in self._placed else None

    def norm(self, name: str) -> Norm:
        return Norm(self._vector(name), self._spec.rms_norm_eps)

    def layer(self, index: int) -> decoder.Layer:
        name, spec = f"layers.{index}", self._spec.layers[index]
        scale = self._inventory.vectors.get(f"{name}.scale")
        return decoder.Layer(
            mixer_norm=self.norm(f"{name}.mixer_norm"),
            mixer=(
                self._attention(name, spec.mixer)
                if isinstance(spec.mixer, AttentionSpec)
                else self._delta(name, index)
            ),
            mixer_out=self.linear(f"{name}.mixer_out"),
            after_mixer=self._norm_if_any(f"{name}.after_mixer"),
            mlp_norm=self.norm(f"{name}.mlp_norm"),
            mlp=self._mixture(name, spec.experts) if spec.experts else self._dense(name),
            after_mlp=self._norm_if_any(f"{name}.after_mlp"),
            own_input=self._own_input(name) if self._spec.hidden_size_per_layer_input else None,
            scale=1 if scale is None or (read := self._read(scale)).is_meta else float(read),
        )

    def _attention(self, name: str, spec: AttentionSpec) -> decoder.Attention:
        norms = None
        if query := self._norm_if_any(f"{name}.q_norm"):
            key = self._norm_if_any(f"{name}.k_norm") or query
            norms = HeadNorms(query, key, self._spec.traits.value_norm)
        return decoder.Attention(
            qkv=self.linear(f"{name}.mixer_in"),
            head_norms=norms,
            rotary=self._rotary(spec.rope, spec.head_dim),
            store=self._stores[spec.source],
            gate=self.linear_if_any(f"{name}.mixer_gate"),
        )

    def _delta(self, name: str, index: int) -> decoder.DeltaNet:
        taps, logs, biases = (self._vector(f"{name}.{x}") for x in ("taps", "A_log", "dt_bias"))
        rule = DeltaRule(
            taps[:, 0].T.contiguous(), logs.exp(), biases, self.norm(f"{name}.delta_norm")
        )
        return decoder.DeltaNet(self.linear(f"{name}.mixer_in"), rule, self._stores[index])

    def _dense(self, name: str) -> decoder.Dense:
        gate_up, down = self.linear(f"{name}.gate_up"), self.linear(f"{name}.down")
        return decoder.Dense(gate_up, self._activation, down)

    def _mixture(self, name: str, spec: ExpertsSpec) -> decoder.Mixture | decoder.DenseAndMixture:
        router, stacked = self.linear(f"{name}.router"), self._dense(f"{name}.experts")
        beside = f"{name}.expert_scales" in self._inventory.vectors
        ones = self._kernels.place_vector(torch.ones(spec.num_experts))
        experts = Experts(
            *(stacked.gate_up, self._activation, stacked.down),
            chosen=spec.num_experts_per_tok,
            renormalised=spec.norm_topk_prob,
            scales=self._vector(f"{name}.expert_scales") if beside else ones,
        )
        if not beside:
            gate = self.linear_if_any(f"{name}.shared_gate")
            return decoder.Mixture(router, experts, (self._dense(name), gate) if gate else None)
        return decoder.DenseAndMixture(
            dense=self._dense(name),
            after_dense=self.norm(f"{name}.after_dense"),
            router_norm=self.norm(f"{name}.router_norm"),
            router=router,
            experts_norm=self.norm(f"{name}.experts_norm"),
            experts=experts,
            after_experts=self.norm(f"{name}.after_experts"),
        )

    def _own_input(self, name: str) -> decoder.OwnInput:
        # The projection is to be divided by the root of the hidden size, which only this can tell.
        epsilon = self._spec.rms_norm_eps * self._spec.hidden_size
        return decoder.OwnInput(
            table=self.linear(f"{name}.input_table"),
            projection=self.linear(f"{name}.input_projection"),
            norm=Norm(self._vector("input_norm"), epsilon),
            gate=self.linear(f"{name}.input_gate"),
            activation=self._activation,
            out=self.linear(f"{name}.input_out"),
            after=self.norm(f"{name}.after_input"),
        )

    def _norm_if_any(self, name: str) -> Norm | None:
        return self.norm(name) if name in self._inventory.vectors else None

    def _vector(self, name: str) -> Tensor:
        return self._kernels.place_vector(self._read(self._inventory.vectors[name]))

    def _read(self, vector: Vector) -> Tensor:
        return (_joined(self._weights.read, vector.pieces).float() + vector.offset) * vector.factor


def _stored(weights: Weights, matrix: Matrix) -> StoredMatrix:
    stack, first = matrix.stack, matrix.stack[0]
    names = {piece.name for pieces in stack for piece in pieces}

    def read_scales(number: int) -> Tensor:
        return _joined(weights.read_scales, [replace(x, columns=None) for x in stack[number]])

    return StoredMatrix(
        outputs=sum(piece.size[0] for piece in first),
        inputs=first[0].size[1],
        dtype=reduce(torch.promote_types, {weights.tensors[name][1] for name in names}),
        read=lambda number: _joined(weights.read, stack[number]),
        stack=len(stack),
        of_vocabulary=matrix.within is not None,
        delicate=matrix.delicate,
        read_scales=read_scales if weights.scaled_by_row >= names else None,
    )


def _joined(read: Callable[[str], Tensor], pieces: Sequence[Piece]) -> Tensor:
    """A run of rows or columns is a view of the file, of which no more is read than is used."""

    def part(piece: Piece) -> Tensor:
        tensor, rows = read(piece.name), piece.rows
        if piece.columns:
            tensor = tensor[:, piece.columns.start : piece.columns.stop]
        if isinstance(rows, range):
            return tensor[rows.start : rows.stop]
        return tensor[list(rows)] if rows else tensor

    return torch.cat(list(map(part, pieces))) if len(pieces) > 1 else part(pieces[0])
