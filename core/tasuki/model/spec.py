"""What config.json says about a decoder, with anything that we cannot run refused by name."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from tasuki.errors import StartupError
from tasuki.model import fp8
from tasuki.model.files import CONFIG, read_json

Count = Annotated[int, msgspec.Meta(gt=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]


@dataclass(frozen=True)
class Family:
    """How an architecture differs from Llama, and what its config may leave unsaid."""

    defaults: dict[str, Any]
    qkv_bias: bool = False
    head_norms: bool = False


FAMILIES = {
    "LlamaForCausalLM": Family({"max_position_embeddings": 2048}),
    "Qwen2ForCausalLM": Family({"max_position_embeddings": 32768}, qkv_bias=True),
    "Qwen3ForCausalLM": Family(
        {"max_position_embeddings": 32768, "head_dim": 128}, head_norms=True
    ),
}

# Each kind of RoPE, with the parameters that it cannot do without.
ROPE_TYPES = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
}


class Rope(msgspec.Struct, frozen=True):
    original_max_position_embeddings: Count
    factor: Positive
    rope_type: str = "default"
    rope_theta: Positive = 10_000.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0


class ModelSpec(msgspec.Struct, frozen=True):
    """The names are those of config.json."""

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count
    head_dim: Count
    max_position_embeddings: Count
    rope: Rope
    qkv_bias: bool
    head_norms: bool
    fp8_block: tuple[int, int] | None  # of an FP8 checkpoint: what shares a scale, or (0, 0)
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    rms_norm_eps: Positive = 1e-6

    @property
    def context_length(self) -> int:
        """YaRN is often switched on without raising max_position_embeddings to match."""
        stretched = self.rope.original_max_position_embeddings * self.rope.factor
        return max(self.max_position_embeddings, int(stretched) * (self.rope.rope_type == "yarn"))

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that the checkpoint must hold."""
        hidden, inner = self.hidden_size, self.intermediate_size
        queries = self.num_attention_heads * self.head_dim
        keys = self.num_key_value_heads * self.head_dim
        qkv_bias = self.qkv_bias or self.attention_bias
        layer: dict[str, tuple[int, ...]] = {
            "input_layernorm.weight": (hidden,),
            "post_attention_layernorm.weight": (hidden,),
        }
        for name, outputs, inputs, bias in (
            ("self_attn.q_proj", queries, hidden, qkv_bias),
            ("self_attn.k_proj", keys, hidden, qkv_bias),
            ("self_attn.v_proj", keys, hidden, qkv_bias),
            ("self_attn.o_proj", hidden, queries, self.attention_bias and not self.qkv_bias),
            ("mlp.gate_proj", inner, hidden, self.mlp_bias),
            ("mlp.up_proj", inner, hidden, self.mlp_bias),
            ("mlp.down_proj", hidden, inner, self.mlp_bias),
        ):
            layer[f"{name}.weight"] = (outputs, inputs)
            if bias:
                layer[f"{name}.bias"] = (outputs,)
        if self.head_norms:
            layer["self_attn.q_norm.weight"] = layer["self_attn.k_norm.weight"] = (self.head_dim,)
        shapes = {
            f"model.layers.{index}.{name}": shape
            for index in range(self.num_hidden_layers)
            for name, shape in layer.items()
        }
        shapes["model.embed_tokens.weight"] = (self.vocab_size, hidden)
        shapes["model.norm.weight"] = (hidden,)
        if not self.tie_word_embeddings:
            shapes["lm_head.weight"] = (self.vocab_size, hidden)
        return shapes

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.tensor_shapes().values()))


def read_config(folder: Path) -> dict[str, Any]:
    """config.json without its nulls. Where the text model is nested, its own values win."""
    config = read_json(folder / CONFIG)
    nested = config.get("text_config")
    return _stated(config) | (_stated(nested) if isinstance(nested, dict) else {})


def read_spec(folder: Path) -> ModelSpec:
    config = read_config(folder)
    try:
        family = _family(config)
        config = family.defaults | config
        basics = msgspec.convert(config, _Basics)
        _refuse_unsupported(config)
        quantization = config.get("quantization_config")
        derived = {
            "num_key_value_heads": basics.num_attention_heads,
            "head_dim": basics.hidden_size // basics.num_attention_heads,
        }
        fixed = {
            "rope": _rope(config, basics.max_position_embeddings),
            "qkv_bias": family.qkv_bias,
            "head_norms": family.head_norms,
            "fp8_block": fp8.read_block(quantization) if quantization else None,
        }
        spec = msgspec.convert(derived | config | fixed, ModelSpec)
    except (msgspec.ValidationError, TypeError, AttributeError) as error:
        raise StartupError(f"{folder / CONFIG} is not valid: {error}") from None
    if spec.num_attention_heads % spec.num_key_value_heads or spec.head_dim % 2:
        raise StartupError(
            f"{folder / CONFIG} is not valid: num_key_value_heads must divide "
            "num_attention_heads, and head_dim must be even"
        )
    return spec


class _Basics(msgspec.Struct):
    """The fields that are used before the rest are checked."""

    hidden_size: Count
    num_attention_heads: Count
    num_hidden_layers: Count
    max_position_embeddings: Count
    max_window_layers: int = 0


def _stated(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _family(config: dict[str, Any]) -> Family:
    named = config.get("architectures") or config.get("model_type", "(not named)")
    name = named[0] if isinstance(named, list) else named
    for architecture, family in FAMILIES.items():
        if name in (architecture, architecture.removesuffix("ForCausalLM").lower()):
            return family
    raise StartupError(f"architecture {name} is not supported; these are: {', '.join(FAMILIES)}")


def _refuse_unsupported(config: dict[str, Any]) -> None:
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise StartupError(f"activation {activation} is not supported")
    if others := set(config.get("layer_types", ())) - {"full_attention"}:
        raise StartupError(f"layers of type {', '.join(sorted(others))} are not supported")
    windowed = config.get("max_window_layers", 28) < config.get("num_hidden_layers", 0)
    if config.get("use_sliding_window") and windowed and "layer_types" not in config:
        raise StartupError("layers of type sliding_attention are not supported")


def _rope(config: dict[str, Any], longest: int) -> dict[str, Any]:
    """Reads both spellings: rope_theta beside rope_scaling, and rope_parameters."""
    stated = config.get("rope_scaling") or config.get("rope_parameters") or {}
    stated = _stated(stated.get("full_attention", stated))
    kind = stated.get("rope_type", stated.get("type", "default"))
    if kind not in ROPE_TYPES:
        raise StartupError(f"RoPE type {kind} is not supported; these are: {', '.join(ROPE_TYPES)}")
    if missing := [name for name in ROPE_TYPES[kind] if name not in stated]:
        raise StartupError(f"RoPE type {kind} needs {', '.join(missing)} in {CONFIG}")
    if (config | stated).get("partial_rotary_factor", 1) != 1:
        raise StartupError("partial_rotary_factor is not supported")
    original = "original_max_position_embeddings"
    trained = config.get(original) or stated.get(original) or longest
    # A rope_scaling that was added by hand to a newer config must not lose the theta beside it.
    theta = (config | config.get("rope_parameters", {})).get("rope_theta", 10_000.0)
    defaults = {"rope_theta": theta, "factor": longest / trained}
    return defaults | stated | {"rope_type": kind, original: trained}
