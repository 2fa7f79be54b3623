"""The decoder's equations, for every family and every set of kernels."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from tasuki.kernels.interface import (
    Activation,
    DeltaRule,
    Experts,
    HeadNorms,
    Linear,
    Norm,
    Ops,
    Rotary,
    Rows,
    Store,
)


@dataclass(frozen=True)
class Attention:
    qkv: Linear  # only queries, if it reads another layer's store
    head_norms: HeadNorms | None
    rotary: Rotary
    store: Store
    gate: Linear | None

    def mix(self, ops: Ops[Rows], x: Rows, rotation: Callable[[Rotary], Rows]) -> Rows:
        qkv = ops.linear(x, self.qkv)
        queries = ops.rotate_store(qkv, rotation(self.rotary), self.head_norms, self.store)
        mixed = ops.attend(queries, self.store)
        return ops.gate(ops.linear(x, self.gate), Activation.SIGMOID, mixed) if self.gate else mixed


@dataclass(frozen=True)
class DeltaNet:
    projection: Linear
    rule: DeltaRule
    store: Store

    def mix(self, ops: Ops[Rows], x: Rows, rotation: object) -> Rows:
        return ops.recur(ops.linear(x, self.projection), self.rule, self.store)


@dataclass(frozen=True)
class Dense:
    gate_up: Linear
    activation: Activation
    down: Linear

    def feed(self, ops: Ops[Rows], x: Rows, residual: object) -> Rows:
        return ops.linear(ops.gate(ops.linear(x, self.gate_up), self.activation), self.down)


@dataclass(frozen=True)
class Mixture:
    router: Linear
    experts: Experts
    shared: tuple[Dense, Linear] | None  # an expert that every token takes, and its gate

    def feed(self, ops: Ops[Rows], x: Rows, residual: Rows) -> Rows:
        chosen = ops.experts(x, ops.linear(x, self.router), self.experts)
        if not self.shared:
            return chosen
        expert, gate = self.shared
        shared = ops.gate(ops.linear(x, gate), Activation.SIGMOID, expert.feed(ops, x, residual))
        return ops.combine(chosen, 1, shared, 1)


@dataclass(frozen=True)
class DenseAndMixture:
    """Side by side, each with norms of its own."""

    dense: Dense
    after_dense: Norm
    router_norm: Norm
    router: Linear
    experts_norm: Norm
    experts: Experts
    after_experts: Norm

    def feed(self, ops: Ops[Rows], x: Rows, residual: Rows) -> Rows:
        dense = _normed(ops, self.dense.feed(ops, x, residual), self.after_dense)
        scores = ops.linear(_normed(ops, residual, self.router_norm), self.router)
        chosen = ops.experts(_normed(ops, residual, self.experts_norm), scores, self.experts)
        return ops.combine(dense, 1, _normed(ops, chosen, self.after_experts), 1)


@dataclass(frozen=True)
class OwnInput:
    """A layer's own embedding of each token, which enters after its other blocks."""

    table: Linear
    projection: Linear
    norm: Norm
    gate: Linear
    activation: Activation
    out: Linear
    after: Norm

    def look_up(self, ops: Ops[Rows], embedded: Rows) -> Rows:
        projected = _normed(ops, ops.linear(embedded, self.projection), self.norm)
        scale = self.projection.outputs**0.5
        return ops.combine(projected, 0.5**0.5, ops.embed(self.table), scale * 0.5**0.5)

    def feed(self, ops: Ops[Rows], residual: Rows, looked_up: Rows) -> Rows:
        gated = ops.gate(ops.linear(residual, self.gate), self.activation, looked_up)
        return _normed(ops, ops.linear(gated, self.out), self.after)


@dataclass(frozen=True)
class Layer:
    mixer_norm: Norm
    mixer: Attention | DeltaNet
    mixer_out: Linear
    after_mixer: Norm | None
    mlp_norm: Norm
    mlp: Dense | Mixture | DenseAndMixture
    after_mlp: Norm | None
    own_input: OwnInput | None
    scale: float  # of its output


@dataclass(frozen=True)
class Decoder:
    embedding: Linear
    embedding_scale: float
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Linear
    logit_cap: float | None

    def forward(self, ops: Ops[Rows]) -> Rows:
        """Fills the batch's places in the cache, and returns the logits of its picked rows.

        Between blocks the hidden state is `x` plus `residual`, which the next norm adds.
        """
        rotation, embedded = functools.cache(ops.rotation), ops.embed(self.embedding)
        if self.embedding_scale != 1:
            embedded = ops.combine(embedded, self.embedding_scale, embedded, 0)
        x, residual = embedded, None
        for layer in self.layers:
            # After the last mixer the cache is complete, and other rows feed nothing more.
            kept = ops.pick if layer is self.layers[-1] else _all
            x, total = ops.add_norm(x, residual, layer.mixer_norm)
            x = ops.linear(kept(layer.mixer.mix(ops, x, rotation)), layer.mixer_out)
            x, total = ops.add_norm(_normed(ops, x, layer.after_mixer), kept(total), layer.mlp_norm)
            x, residual = _normed(ops, layer.mlp.feed(ops, x, total), layer.after_mlp), total
            if own := layer.own_input:
                residual = total = ops.combine(x, 1, total, 1)
                x = own.feed(ops, total, kept(own.look_up(ops, embedded)))
            if layer.scale != 1:
                x, residual = ops.combine(x, layer.scale, total, layer.scale), None
        logits = ops.linear(ops.add_norm(x, residual, self.final_norm)[0], self.head)
        return ops.cap(logits, self.logit_cap) if self.logit_cap else logits


def _normed(ops: Ops[Rows], x: Rows, norm: Norm | None) -> Rows:
    return ops.add_norm(x, None, norm)[0] if norm else x


def _all(rows: Rows) -> Rows:
    return rows
