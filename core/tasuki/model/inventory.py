"""Each matrix and vector that the decoder uses, and the parts of a checkpoint that it is made of.

Products of one input are merged, constants are folded into norms, and a rank takes only its share.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tasuki.model.sharding import divided, heads_of, scaled, width_of
from tasuki.model.spec import DELTA_TAPS, AttentionSpec, DeltaSpec, ExpertsSpec, ModelSpec
from tasuki.settings import Shard

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class Piece:
    """Some of one tensor. None is all of that dimension."""

    name: str
    shape: tuple[int, ...]
    rows: Sequence[int] | None = None
    columns: range | None = None

    @property
    def size(self) -> tuple[int, int]:
        rows, columns = self.rows or range(self.shape[0]), self.columns or range(self.shape[-1])
        return len(rows), len(columns)


@dataclass(frozen=True)
class Matrix:
    stack: tuple[tuple[Piece, ...], ...]  # for each expert, or just one: pieces, one below another
    partial: bool = False  # its products are to be summed over the ranks
    within: tuple[int, int] | None = None  # of a table: its first column, and how many there are
    delicate: bool = False  # it is never quantized


@dataclass(frozen=True)
class Vector:
    pieces: tuple[Piece, ...]
    offset: float = 0.0
    factor: float = 1.0


class Inventory:
    def __init__(self, spec: ModelSpec, shard: Shard, own_head: bool = False) -> None:
        self.matrices: dict[str, Matrix] = {}
        self.vectors: dict[str, Vector] = {}
        self.biases: dict[str, Vector] = {}  # by their matrix
        self.optional: set[str] = set()  # tensors that a checkpoint may have, and nothing reads
        self._spec, self._shard, self._hidden = spec, shard, spec.hidden_size
        self._table("embedding", Piece(EMBEDDING, (spec.vocab_size, self._hidden)))
        if own_head or not spec.tie_word_embeddings:
            self._table("head", Piece(HEAD, (spec.vocab_size, self._hidden)))
        self._norm("norm", "model.norm")
        for index in range(len(spec.layers)):
            self._layer(index, f"layers.{index}", f"model.layers.{index}")

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of every tensor that the checkpoint must hold."""
        runs = [pieces for matrix in self.matrices.values() for pieces in matrix.stack]
        runs += [vector.pieces for vector in (*self.vectors.values(), *self.biases.values())]
        return {piece.name: piece.shape for pieces in runs for piece in pieces}

    def _layer(self, index: int, ours: str, theirs: str) -> None:
        layer, traits = self._spec.layers[index], self._spec.traits
        self._norm(f"{ours}.mixer_norm", f"{theirs}.input_layernorm")
        if isinstance(layer.mixer, DeltaSpec):
            self._delta(ours, f"{theirs}.linear_attn", layer.mixer)
        else:
            self._attention(ours, f"{theirs}.self_attn", layer.mixer, layer.mixer.source == index)
        if traits.sandwich_norms:
            self._norm(f"{ours}.after_mixer", f"{theirs}.post_attention_layernorm")
            self._norm(f"{ours}.mlp_norm", f"{theirs}.pre_feedforward_layernorm")
            self._norm(f"{ours}.after_mlp", f"{theirs}.post_feedforward_layernorm")
        else:
            self._norm(f"{ours}.mlp_norm", f"{theirs}.post_attention_layernorm")
        if layer.dense_width:
            self._mlp(ours, [f"{theirs}.mlp"], layer.dense_width)
        if layer.experts:
            build = self._experts_beside if layer.dense_width else self._experts_alone
            build(ours, theirs, layer.experts)
        if self._spec.hidden_size_per_layer_input:
            self._own_input(index, ours, theirs)
        if traits.layer_scalars:
            self._vector(f"{ours}.scale", f"{theirs}.layer_scalar", 1)

    def _attention(self, ours: str, theirs: str, mixer: AttentionSpec, stores: bool) -> None:
        spec, traits, dim = self._spec, self._spec.traits, mixer.head_dim
        (heads, kv_heads), order = heads_of(mixer, self._shard), _rotary_order(mixer)
        stride, keys = dim * (1 + traits.gated_attention), mixer.num_key_value_heads * dim

        def rows(module: str, total: int, chosen: range, within: Sequence[int], step: int) -> Piece:
            indices = [head * step + each for head in chosen for each in within]
            return Piece(f"{theirs}.{module}.weight", (total, self._hidden), _simplest(indices))

        queries = mixer.num_attention_heads * stride
        pieces = [rows("q_proj", queries, heads, order, stride)]
        if stores:
            values = "k_proj" if mixer.keys_are_values else "v_proj"
            pieces += (
                rows("k_proj", keys, kv_heads, order, dim),
                rows(values, keys, kv_heads, range(dim), dim),
            )
        else:
            self.optional |= {f"{theirs}.{x}.weight" for x in ("k_proj", "v_proj", "k_norm")}
        biased = traits.qkv_bias or spec.attention_bias
        self._product(f"{ours}.mixer_in", pieces, biased)
        if traits.gated_attention:
            gates = rows("q_proj", queries, heads, range(dim, stride), stride)
            self._product(f"{ours}.mixer_gate", [gates], biased)
        shape = self._hidden, mixer.num_attention_heads * dim
        out = Piece(f"{theirs}.o_proj.weight", shape, columns=scaled(heads, dim))
        self._product(f"{ours}.mixer_out", [out], spec.attention_bias and not traits.qkv_bias)
        # Kernels divide scores by the root of the head's size.
        scale = math.sqrt(dim / (spec.query_pre_attn_scalar or dim))
        for name, factor in (("q_norm", scale), ("k_norm", 1))[: traits.head_norms * (1 + stores)]:
            piece = Piece(f"{theirs}.{name}.weight", (dim,), order)
            self.vectors[f"{ours}.{name}"] = Vector((piece,), traits.norm_offset, factor)

    def _delta(self, ours: str, theirs: str, mixer: DeltaSpec) -> None:
        key_heads, count = divided(mixer.num_key_heads, self._shard), mixer.num_value_heads
        heads = scaled(key_heads, count // mixer.num_key_heads)
        keys, values = mixer.num_key_heads * mixer.key_head_dim, count * mixer.value_head_dim
        own_keys, own_values = (
            scaled(key_heads, mixer.key_head_dim),
            scaled(heads, mixer.value_head_dim),
        )
        starts = zip((0, keys, 2 * keys), (own_keys, own_keys, own_values), strict=True)
        channels, total = [range(at + x.start, at + x.stop) for at, x in starts], 2 * keys + values
        parts = [("qkv", total, each) for each in channels]
        parts += ("z", values, own_values), ("b", count, heads), ("a", count, heads)
        pieces = [
            Piece(f"{theirs}.in_proj_{x}.weight", (n, self._hidden), rows) for x, n, rows in parts
        ]
        self._product(f"{ours}.mixer_in", pieces)
        out = Piece(f"{theirs}.out_proj.weight", (self._hidden, values), columns=own_values)
        self._product(f"{ours}.mixer_out", [out])
        taps = (Piece(f"{theirs}.conv1d.weight", (total, 1, DELTA_TAPS), x) for x in channels)
        self.vectors[f"{ours}.taps"] = Vector(tuple(taps))
        for name in ("A_log", "dt_bias"):
            self.vectors[f"{ours}.{name}"] = Vector((Piece(f"{theirs}.{name}", (count,), heads),))
        self._vector(f"{ours}.delta_norm", f"{theirs}.norm.weight", mixer.value_head_dim)

    def _mlp(self, ours: str, modules: list[str], width: int) -> None:
        """Each rank has a part of every expert, so that they all have the same to do."""
        own, hidden = width_of(width, self._shard), self._hidden
        ups = [
            [Piece(f"{x}.{y}_proj.weight", (width, hidden), own) for y in ("gate", "up")]
            for x in modules
        ]
        downs = [[Piece(f"{x}.down_proj.weight", (hidden, width), columns=own)] for x in modules]
        for name, stack in ((f"{ours}.gate_up", ups), (f"{ours}.down", downs)):
            self._product(name, stack[0], self._spec.mlp_bias)
            self.matrices[name] = replace(self.matrices[name], stack=tuple(map(tuple, stack)))

    def _experts(self, ours: str, theirs: str, router: str, experts: ExpertsSpec) -> None:
        self._whole(f"{ours}.router", router, experts.num_experts, self._hidden, delicate=True)
        modules = [f"{theirs}.experts.{number}" for number in range(experts.num_experts)]
        self._mlp(f"{ours}.experts", modules, experts.moe_intermediate_size)

    def _experts_alone(self, ours: str, theirs: str, experts: ExpertsSpec) -> None:
        self._experts(ours, f"{theirs}.mlp", f"{theirs}.mlp.gate", experts)
        if width := experts.shared_expert_intermediate_size:
            self._mlp(ours, [f"{theirs}.mlp.shared_expert"], width)
            gate = f"{theirs}.mlp.shared_expert_gate"
            self._whole(f"{ours}.shared_gate", gate, 1, self._hidden, delicate=True)

    def _experts_beside(self, ours: str, theirs: str, experts: ExpertsSpec) -> None:
        self._experts(ours, theirs, f"{theirs}.router.proj", experts)
        self._vector(
            f"{ours}.router_norm", f"{theirs}.router.scale", self._hidden, self._hidden**-0.5
        )
        self._vector(
            f"{ours}.expert_scales", f"{theirs}.router.per_expert_scale", experts.num_experts
        )
        self._norm(f"{ours}.after_dense", f"{theirs}.post_feedforward_layernorm_1")
        self._norm(f"{ours}.experts_norm", f"{theirs}.pre_feedforward_layernorm_2")
        self._norm(f"{ours}.after_experts", f"{theirs}.post_feedforward_layernorm_2")

    def _own_input(self, index: int, ours: str, theirs: str) -> None:
        spec, hidden, width = self._spec, self._hidden, self._spec.hidden_size_per_layer_input
        own, total = scaled(range(index, index + 1), width), width * len(spec.layers)
        table = Piece("model.embed_tokens_per_layer.weight", (spec.vocab_size, total), columns=own)
        self._table(f"{ours}.input_table", table)
        projection = Piece("model.per_layer_model_projection.weight", (total, hidden), own)
        self._product(f"{ours}.input_projection", [projection])
        self._vector("input_norm", "model.per_layer_projection_norm.weight", width)
        self._whole(f"{ours}.input_gate", f"{theirs}.per_layer_input_gate", width, hidden)
        self._whole(f"{ours}.input_out", f"{theirs}.per_layer_projection", hidden, width)
        self._norm(f"{ours}.after_input", f"{theirs}.post_per_layer_input_norm")

    def _table(self, ours: str, piece: Piece) -> None:
        columns = piece.columns or range(piece.shape[1])
        own = width_of(len(columns), self._shard)
        share = replace(piece, columns=columns[own.start : own.stop])
        self.matrices[ours] = Matrix(((share,),), partial=True, within=(own.start, len(columns)))

    def _product(self, ours: str, pieces: list[Piece], biased: bool = False) -> None:
        partial = pieces[0].columns is not None
        self.matrices[ours] = Matrix((tuple(pieces),), partial)
        if biased:
            own = (
                Piece(x.name.removesuffix("weight") + "bias", x.shape[:1], x.rows) for x in pieces
            )
            self.biases[ours] = Vector(tuple(own), factor=not (partial and self._shard.rank))

    def _whole(self, ours: str, module: str, *shape: int, delicate: bool = False) -> None:
        self.matrices[ours] = Matrix(((Piece(f"{module}.weight", shape),),), delicate=delicate)

    def _norm(self, ours: str, module: str) -> None:
        piece = Piece(f"{module}.weight", (self._hidden,))
        self.vectors[ours] = Vector((piece,), self._spec.traits.norm_offset)

    def _vector(self, ours: str, name: str, size: int, factor: float = 1.0) -> None:
        self.vectors[ours] = Vector((Piece(name, (size,)),), factor=factor)


def _rotary_order(mixer: AttentionSpec) -> list[int]:
    """Kernels pair each dimension of a head with the one half a head on. Queries and keys may be
    put in any one order, so those that do not turn become pairs with a frequency of 0."""
    dim, turned = mixer.head_dim, mixer.rope.turned(mixer.head_dim)
    middle = (dim + turned) // 2
    return [
        *range(turned // 2),
        *range(turned, middle),
        *range(turned // 2, turned),
        *range(middle, dim),
    ]


def _simplest(indices: list[int]) -> Sequence[int]:
    run = range(indices[0], indices[0] + len(indices))
    return run if indices == list(run) else indices


@functools.cache
def parameters(spec: ModelSpec) -> int:
    return sum(map(math.prod, Inventory(spec, Shard()).shapes().values()))


def active_parameters(spec: ModelSpec) -> tuple[int, int]:
    """Those that one token is multiplied by, and how many of them are its experts'."""
    matrices, dense = Inventory(spec, Shard(), own_head=True).matrices, 0
    for name, matrix in matrices.items():
        if len(matrix.stack) == 1 and (name == "head" or not matrix.within):
            dense += sum(math.prod(piece.size) for piece in matrix.stack[0])
    every = filter(None, (layer.experts for layer in spec.layers))
    sparse = sum(
        3 * spec.hidden_size * x.moe_intermediate_size * x.num_experts_per_tok for x in every
    )
    return dense + sparse, sparse
