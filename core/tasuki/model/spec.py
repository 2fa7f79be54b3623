"""What config.json says about a decoder, with anything that we cannot run refused by name."""

from pathlib import Path
from typing import Annotated, Any

import msgspec

from tasuki.errors import StartupError
from tasuki.model import fp8
from tasuki.model.families import DELTA, FULL, WINDOW, Config, Family, Traits, find_family
from tasuki.model.files import CONFIG, read_json

Count = Annotated[int, msgspec.Meta(gt=0)]
Amount = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]

MOST_LAYERS = 1024
DELTA_TAPS = 4  # of the convolution
ACTIVATIONS = {"silu": "SILU", "swish": "SILU", "gelu_pytorch_tanh": "GELU"}
# Each kind of RoPE, with the parameters that it cannot do without.
ROPE_TYPES = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
    "proportional": (),
}


class Rope(msgspec.Struct, frozen=True):
    original_max_position_embeddings: Count
    factor: Positive
    rope_type: str = "default"
    rope_theta: Positive = 10_000.0
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0

    def turned(self, head_dim: int) -> int:
        """How many of a head's first dimensions are paired off and rotated."""
        whole = self.rope_type == "proportional"  # which stills some pairs instead
        return head_dim if whole else int(head_dim * self.partial_rotary_factor)


class AttentionSpec(msgspec.Struct, frozen=True):
    num_attention_heads: Count
    num_key_value_heads: Count
    head_dim: Count
    rope: Rope
    window: Amount  # positions that a token sees, its own included, or 0 for all
    source: int  # the layer whose keys and values it reads: usually itself
    keys_are_values: bool


class DeltaSpec(msgspec.Struct, frozen=True, rename=lambda name: f"linear_{name}"):
    """Gated DeltaNet."""

    num_key_heads: Count = 16
    num_value_heads: Count = 32
    key_head_dim: Count = 128
    value_head_dim: Count = 128


class ExpertsSpec(msgspec.Struct, frozen=True):
    num_experts: Count
    num_experts_per_tok: Count
    moe_intermediate_size: Count
    norm_topk_prob: bool = False
    shared_expert_intermediate_size: Amount = 0


class LayerSpec(msgspec.Struct, frozen=True):
    mixer: AttentionSpec | DeltaSpec
    dense_width: int  # 0 if it has only experts
    experts: ExpertsSpec | None


class _Fields(msgspec.Struct, frozen=True, kw_only=True):
    """The names are those of config.json."""

    vocab_size: Count
    hidden_size: Count
    num_hidden_layers: Annotated[int, msgspec.Meta(gt=0, le=MOST_LAYERS)]
    num_attention_heads: Count
    max_position_embeddings: Count
    hidden_act: str = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    rms_norm_eps: Positive = 1e-6
    query_pre_attn_scalar: Positive | None = None  # in place of the head's size, to scale scores
    final_logit_softcapping: Positive | None = None
    hidden_size_per_layer_input: Amount = 0
    num_kv_shared_layers: Amount = 0


class ModelSpec(_Fields, frozen=True, kw_only=True):
    traits: Traits
    layers: tuple[LayerSpec, ...]
    fp8_block: tuple[int, int] | None  # of an FP8 checkpoint: what shares a scale, or (0, 0)

    @property
    def attentions(self) -> list[AttentionSpec]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionSpec)]

    @property
    def context_length(self) -> int:
        """YaRN is often switched on without raising max_position_embeddings to match."""
        ropes = (each.rope for each in self.attentions if each.rope.rope_type == "yarn")
        stretched = (int(rope.original_max_position_embeddings * rope.factor) for rope in ropes)
        return max([self.max_position_embeddings, *stretched])

    @property
    def remembers_all(self) -> bool:
        """Every layer has full attention."""
        return sum(not each.window for each in self.attentions) == len(self.layers)


def read_config(folder: Path) -> Config:
    """config.json without its nulls. Where the text model is nested, its own values win."""
    config = read_json(folder / CONFIG)
    nested = config.get("text_config")
    return _stated(config) | (_stated(nested) if isinstance(nested, dict) else {})


def read_spec(folder: Path) -> ModelSpec:
    config = read_config(folder)
    try:
        family = find_family(config)
        renamed = {ours: config[own] for ours, own in family.renamed.items() if own in config}
        config = family.defaults | config | renamed
        fields = msgspec.convert(config, _Fields)
        _refuse_unsupported(config)
        kinds = _layer_types(config, family, fields.num_hidden_layers)
        return ModelSpec(
            **msgspec.structs.asdict(fields),
            traits=family.traits,
            layers=tuple(_layer(config, family, kinds, index) for index in range(len(kinds))),
            fp8_block=fp8.read_block(config),
        )
    except (
        msgspec.ValidationError,
        ValueError,
        TypeError,
        AttributeError,
        ArithmeticError,
    ) as error:
        raise StartupError(f"{folder / CONFIG} is not valid: {error}") from None


def _stated(values: Config) -> Config:
    """A null window is none at all, and not the default one."""
    no_window = {"sliding_window": 0} if "sliding_window" in values else {}
    return no_window | {name: value for name, value in values.items() if value is not None}


def _refuse_unsupported(config: Config) -> None:
    if (activation := config.get("hidden_act", "silu")) not in ACTIVATIONS:
        raise StartupError(f"activation {activation!r} is not supported")
    for name, harmless in (
        ("attn_logit_softcapping", ()),
        ("use_bidirectional_attention", (False, "vision")),
        ("linear_conv_kernel_dim", (DELTA_TAPS,)),
        ("vocab_size_per_layer_input", (0, config["vocab_size"])),
        ("attn_output_gate", (True,)),
        ("output_gate_type", ("silu", "swish")),
    ):
        if name in config and config[name] not in harmless:
            raise StartupError(f"{name} of {config[name]} is not supported")


def _layer_types(config: Config, family: Family, count: int) -> list[str]:
    kinds = config.get("layer_types") or [family.layer_type(config, n) for n in range(count)]
    possible = {FULL, DELTA if family.traits.gated_attention else WINDOW}
    if others := set(kinds) - possible:
        raise StartupError(f"layers of type {', '.join(sorted(others))} are not supported")
    if len(kinds) != count or set(kinds) == {DELTA}:
        raise ValueError("layer_types must have num_hidden_layers entries, and some attention")
    return [*kinds[:-1], FULL] if family.traits.value_norm else kinds  # as transformers insists


def _layer(config: Config, family: Family, kinds: list[str], index: int) -> LayerSpec:
    mixer: AttentionSpec | DeltaSpec
    if kinds[index] == DELTA:
        mixer = msgspec.convert(config, DeltaSpec)
        if mixer.num_value_heads % mixer.num_key_heads:
            raise ValueError("linear_num_key_heads must divide linear_num_value_heads")
    else:
        mixer = _attention(config | _overrides(config, kinds[index], index), family, kinds, index)
    sparse = (
        config.get("enable_moe_block", config.get("num_experts"))
        and index not in config.get("mlp_only_layers", ())
        and (index + 1) % config.get("decoder_sparse_step", 1) == 0
    )
    experts = msgspec.convert(config, ExpertsSpec) if sparse else None
    if experts and experts.num_experts_per_tok > experts.num_experts:
        raise ValueError("num_experts_per_tok is more than num_experts")
    if experts and not config.get("enable_moe_block"):  # which puts them beside a dense block
        return LayerSpec(mixer, 0, experts)
    borrows = isinstance(mixer, AttentionSpec) and mixer.source != index
    doubled = borrows and config.get("use_double_wide_mlp", False)
    return LayerSpec(mixer, msgspec.convert(config, _Dense).intermediate_size << doubled, experts)


class _Dense(msgspec.Struct):
    intermediate_size: Count


def _overrides(config: Config, kind: str, index: int) -> Config:
    """Reads both spellings of a head size that differs by layer."""
    if "per_layer_config" in config:
        by_layer = {int(key): each for key, each in config["per_layer_config"].items()}
        if others := by_layer.get(index, {}).keys() - {"head_dim", "num_key_value_heads"}:
            raise StartupError(f"{min(others)} in per_layer_config is not supported")
        return dict(by_layer.get(index, {}))
    if kind != FULL or "global_head_dim" not in config:
        return {}
    heads = config.get("num_global_key_value_heads") if config.get("attention_k_eq_v") else None
    return _stated({"head_dim": config["global_head_dim"], "num_key_value_heads": heads})


def _attention(config: Config, family: Family, kinds: list[str], index: int) -> AttentionSpec:
    kind, heads = kinds[index], config["num_attention_heads"]
    storing = kinds[: max(len(kinds) - config.get("num_kv_shared_layers", 0), 0)]
    if kind not in storing:
        raise ValueError("num_kv_shared_layers leaves no layer to share from")
    last_alike = len(storing) - 1 - storing[::-1].index(kind)
    derived = {"num_key_value_heads": heads, "head_dim": config["hidden_size"] // heads}
    fixed = {
        "rope": _rope(config, kind),
        "window": config.get("sliding_window", 0) if kind == WINDOW else 0,
        "source": min(index, last_alike),
        "keys_are_values": kind == FULL and config.get("attention_k_eq_v", False),
    }
    spec = msgspec.convert(derived | config | fixed, AttentionSpec)
    turned = spec.rope.turned(spec.head_dim)
    if turned < spec.head_dim and not family.traits.partial_rotary:
        raise StartupError("partial_rotary_factor is not supported")
    if heads % spec.num_key_value_heads or spec.head_dim % 2 or turned % 2:
        raise ValueError(
            "num_key_value_heads must divide num_attention_heads, and head_dim must be even"
        )
    if kind == WINDOW and not spec.window:
        raise ValueError(f"layers of type {WINDOW} need a sliding_window")
    return spec


def _rope(config: Config, kind: str) -> dict[str, Any]:
    """Reads both spellings: rope_theta beside rope_scaling, and rope_parameters."""
    given: list[Config] = [config.get(name) or {} for name in ("rope_parameters", "rope_scaling")]
    newer, older = (_stated(each.get(kind) or each) for each in given)
    if kind == WINDOW and "rope_local_base_freq" in config:  # Gemma stretches only full attention
        config, older = config | {"rope_theta": config["rope_local_base_freq"]}, {}
    stated = older or newer
    name = stated.get("rope_type", stated.get("type", "default"))
    if name not in ROPE_TYPES:
        raise StartupError(f"RoPE type {name} is not supported; these are: {', '.join(ROPE_TYPES)}")
    if missing := [each for each in ROPE_TYPES[name] if each not in stated]:
        raise StartupError(f"RoPE type {name} needs {', '.join(missing)} in {CONFIG}")
    original, longest = "original_max_position_embeddings", config["max_position_embeddings"]
    trained = config.get(original) or stated.get(original) or longest
    # A rope_scaling that was added by hand to a newer config must not lose the values beside it.
    beside = {x: (config | newer).get(x) for x in ("rope_theta", "partial_rotary_factor")}
    defaults = _stated(beside) | {"factor": longest / trained}
    return defaults | stated | {"rope_type": name, original: trained}
