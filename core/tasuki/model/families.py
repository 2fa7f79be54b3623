"""How each architecture differs from Llama, and what its config.json may leave unsaid."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from tasuki.errors import StartupError

Config: TypeAlias = dict[str, Any]
FULL, WINDOW, DELTA = "full_attention", "sliding_attention", "linear_attention"


@dataclass(frozen=True)
class Traits:
    qkv_bias: bool = False
    head_norms: bool = False  # of queries and keys
    value_norm: bool = False
    gated_attention: bool = False  # q_proj also gives a gate for each head's output
    norm_offset: float = 0.0  # added to the weights of norms
    sandwich_norms: bool = False  # a block's output is normed too
    scaled_embedding: bool = False
    layer_scalars: bool = False
    partial_rotary: bool = False


@dataclass(frozen=True)
class Family:
    architecture: str
    defaults: Config
    traits: Traits = Traits()
    # Where the config has no `layer_types`: from the config and a layer's index.
    layer_type: Callable[[Config, int], str] = lambda config, index: FULL
    renamed: dict[str, str] = field(default_factory=dict)  # our name for a field, and its own


def _windows_if_set(config: Config, index: int) -> str:
    return WINDOW if config.get("sliding_window") else FULL


def _late_windows(config: Config, index: int) -> str:
    late = config.get("use_sliding_window") and index >= config.get("max_window_layers", 28)
    return _windows_if_set(config, index) if late else FULL


def _full_every(period: str, usual: int, otherwise: str) -> Callable[[Config, int], str]:
    return lambda config, index: otherwise if (index + 1) % config.get(period, usual) else FULL


_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096}
_EXPERTS = {"num_experts": "num_local_experts"}
_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
_QWEN_3_5 = Family(
    "Qwen3_5ForCausalLM",
    _QWEN | {"head_dim": 256, "partial_rotary_factor": 0.25, "norm_topk_prob": True},
    Traits(head_norms=True, gated_attention=True, norm_offset=1, partial_rotary=True),
    _full_every("full_attention_interval", 4, DELTA),
)
# Published Gemma configs leave out every value that is the default.
_GEMMA = {
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_act": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
_GEMMA_3 = Family(
    "Gemma3ForCausalLM",
    _GEMMA | {"sliding_window": 4096, "query_pre_attn_scalar": 256},
    Traits(head_norms=True, norm_offset=1, sandwich_norms=True, scaled_embedding=True),
    _full_every("sliding_window_pattern", 6, WINDOW),
    {"hidden_act": "hidden_activation"},
)
_PROPORTIONAL = {"rope_type": "proportional", "partial_rotary_factor": 0.25}
_GEMMA_4 = Family(
    "Gemma4ForCausalLM",
    _GEMMA
    | {"vocab_size": 262_144, "sliding_window": 512, "query_pre_attn_scalar": 1}
    | {"global_head_dim": 512, "hidden_size_per_layer_input": 256, "norm_topk_prob": True}
    | {"rope_parameters": {FULL: _PROPORTIONAL, WINDOW: {}}, "enable_moe_block": False},
    replace(_GEMMA_3.traits, norm_offset=0, value_norm=True, layer_scalars=True),
    _GEMMA_3.layer_type,
    _GEMMA_3.renamed | {"num_experts_per_tok": "top_k_experts"},
)

# By the `model_type` of the text model.
FAMILIES = {
    "llama": Family("LlamaForCausalLM", {"max_position_embeddings": 2048}),
    "mistral": Family("MistralForCausalLM", _MISTRAL, layer_type=_windows_if_set),
    "ministral": Family("MinistralForCausalLM", _MISTRAL, layer_type=_windows_if_set),
    "qwen2": Family("Qwen2ForCausalLM", _QWEN, Traits(qkv_bias=True), _late_windows),
    "qwen3": Family(
        "Qwen3ForCausalLM", _QWEN | {"head_dim": 128}, Traits(head_norms=True), _late_windows
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        _QWEN,
        Traits(head_norms=True),
        lambda config, index: _late_windows(config | {"max_window_layers": 0}, index),
        _EXPERTS,
    ),
    "qwen3_5_text": _QWEN_3_5,
    "qwen3_5_moe_text": replace(_QWEN_3_5, architecture="Qwen3_5MoeForCausalLM", renamed=_EXPERTS),
    "gemma3_text": _GEMMA_3,
    "gemma4_text": _GEMMA_4,
    "gemma4_unified_text": replace(
        _GEMMA_4,
        architecture="Gemma4UnifiedForCausalLM",
        defaults=_GEMMA_4.defaults
        | {"hidden_size_per_layer_input": 0, "sliding_window": 1024}
        | {"max_position_embeddings": 262_144},
    ),
}


def find_family(config: Config) -> Family:
    """A multimodal checkpoint's is that of its text model."""
    kind = config.get("model_type", "(not named)")
    named = config.get("architectures") or kind
    name = named[0] if isinstance(named, list) else named
    if name.endswith("ForConditionalGeneration"):
        name, wanted = f"{name} with a text model of type {kind}", (kind, f"{kind}_text")
    else:
        wanted = name, f"{name}_text"
    for model_type, family in FAMILIES.items():
        if model_type in wanted or family.architecture in wanted:
            return family
    known = ", ".join(family.architecture for family in FAMILIES.values())
    raise StartupError(f"architecture {name} is not supported; these are: {known}")
