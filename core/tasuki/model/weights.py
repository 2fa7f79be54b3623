"""From a checkpoint's tensors to a decoder, with products of the same input merged."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce

import torch
from torch import Tensor

from tasuki.kernels.interface import AttentionShape, Kernels, Linear, Norm, StoredMatrix
from tasuki.model.checkpoint import EMBEDDING, HEAD, Weights
from tasuki.model.decoder import Decoder, Layer
from tasuki.model.rope import rotary
from tasuki.model.spec import ModelSpec

LAYER_PRODUCTS = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attention_out": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}


def attention_shape(spec: ModelSpec) -> AttentionShape:
    return AttentionShape(
        spec.num_hidden_layers, spec.num_attention_heads, spec.num_key_value_heads, spec.head_dim
    )


def stored_matrices(spec: ModelSpec, weights: Weights) -> dict[str, StoredMatrix]:
    return {
        product: _matrix(weights, [f"{module}.weight" for module in modules])
        for product, modules in _products(spec, weights).items()
    }


def load_decoder(spec: ModelSpec, weights: Weights, kernels: Kernels) -> Decoder:
    products = _products(spec, weights)
    placed = kernels.place_matrices(stored_matrices(spec, weights))

    def linear(product: str) -> Linear:
        biases = [f"{module}.bias" for module in products[product]]
        bias = (
            kernels.place_vector(_joined(weights.read, biases))
            if biases[0] in weights.tensors
            else None
        )
        return replace(placed[product], bias=bias)

    def norm(module: str) -> Norm:
        weight = weights.read(f"model.{module}.weight")
        return Norm(kernels.place_vector(weight), spec.rms_norm_eps)

    def layer(name: str) -> Layer:
        head_norms = None
        if spec.head_norms:
            head_norms = norm(f"{name}.self_attn.q_norm"), norm(f"{name}.self_attn.k_norm")
        return Layer(
            attention_norm=norm(f"{name}.input_layernorm"),
            mlp_norm=norm(f"{name}.post_attention_layernorm"),
            head_norms=head_norms,
            **{product: linear(f"{name}.{product}") for product in LAYER_PRODUCTS},
        )

    return Decoder(
        embedding=linear("embedding"),
        rotary=rotary(spec.rope, spec.head_dim, kernels.device),
        layers=tuple(layer(f"layers.{index}") for index in range(spec.num_hidden_layers)),
        final_norm=norm("norm"),
        head=linear("head" if "head" in products else "embedding"),
    )


def _products(spec: ModelSpec, weights: Weights) -> dict[str, list[str]]:
    """Each matrix that the decoder uses, and the checkpoint's modules that make it up."""
    products = {
        f"layers.{index}.{product}": [f"model.layers.{index}.{module}" for module in modules]
        for index in range(spec.num_hidden_layers)
        for product, modules in LAYER_PRODUCTS.items()
    }
    products["embedding"] = ["model.embed_tokens"]
    if HEAD in weights.tensors:
        products["head"] = ["lm_head"]
    return products


def _matrix(weights: Weights, names: list[str]) -> StoredMatrix:
    shapes, dtypes = zip(*(weights.tensors[name] for name in names), strict=True)
    return StoredMatrix(
        outputs=sum(shape[0] for shape in shapes),
        inputs=shapes[0][1],
        dtype=reduce(torch.promote_types, dtypes),
        read=partial(_joined, weights.read, names),
        of_vocabulary=names[0] in (EMBEDDING, HEAD),
        read_scales=(
            partial(_joined, weights.read_scales, names)
            if weights.scaled_by_row >= set(names)
            else None
        ),
    )


def _joined(read: Callable[[str], Tensor], names: list[str]) -> Tensor:
    tensors = list(map(read, names))
    return torch.cat(tensors) if len(tensors) > 1 else tensors[0]
