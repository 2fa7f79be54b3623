"""The decoder's equations, for every family and every set of kernels."""

from dataclasses import dataclass

from tasuki.kernels.interface import Linear, Norm, Ops, Rotary, Rows


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    head_norms: tuple[Norm, Norm] | None
    attention_out: Linear
    mlp_norm: Norm
    gate_up: Linear
    down: Linear


@dataclass(frozen=True)
class Decoder:
    embedding: Linear
    rotary: Rotary
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Linear

    def forward(self, ops: Ops[Rows]) -> Rows:
        """Fills the batch's slots in the KV cache, and returns the logits of its picked rows."""
        x, residual = ops.embed(self.embedding), None
        rotation = ops.rotation(self.rotary)
        for index, layer in enumerate(self.layers):
            x, residual = ops.add_norm(x, residual, layer.attention_norm)
            queries = ops.rotate_store(ops.linear(x, layer.qkv), rotation, layer.head_norms, index)
            x = ops.attend(queries, index)
            if layer is self.layers[-1]:  # the cache is complete, and other rows feed nothing more
                x, residual = ops.pick(x), ops.pick(residual)
            x, residual = ops.add_norm(ops.linear(x, layer.attention_out), residual, layer.mlp_norm)
            x = ops.linear(ops.gate(ops.linear(x, layer.gate_up)), layer.down)
        x, _ = ops.add_norm(x, residual, self.final_norm)
        return ops.linear(x, self.head)
