"""How a model's layers are grouped in the KV cache, so that pages of one size serve them all."""

from collections import defaultdict
from dataclasses import dataclass

from tasuki.kernels.interface import AttentionShape, CacheShape, DeltaShape, Store
from tasuki.model.sharding import divided, heads_of
from tasuki.model.spec import DeltaSpec, ModelSpec
from tasuki.settings import Shard


@dataclass(frozen=True)
class Caching:
    shape: CacheShape
    stores: dict[int, Store]  # by the index of each layer that has its own


def plan_caching(spec: ModelSpec, shard: Shard) -> Caching:
    """Full attention comes first. No other group has more in a page than the first has."""
    alike: defaultdict[tuple[int, int, int], list[int]] = defaultdict(list)
    mixers, deltas = [layer.mixer for layer in spec.layers], {}
    attentions = {}
    for index, mixer in enumerate(mixers):
        if isinstance(mixer, DeltaSpec):
            deltas[index] = mixer
        elif mixer.source == index:
            attentions[index] = mixer
            alike[mixer.window, mixer.num_key_value_heads, mixer.head_dim].append(index)
    groups: list[AttentionShape] = []
    stores, room = {index: Store(0, number) for number, index in enumerate(deltas)}, 0
    for (window, kv_heads, dim), layers in sorted(alike.items()):
        room = room or len(layers) * kv_heads * dim
        count = -(-len(layers) // max(room // (kv_heads * dim), 1))
        heads = map(len, heads_of(attentions[layers[0]], shard))
        own = *heads, dim, window
        for members in (layers[start::count] for start in range(count)):
            stores |= {index: Store(len(groups), number) for number, index in enumerate(members)}
            groups.append(AttentionShape(len(members), *own))
    delta = _delta_shape(list(deltas.values()), shard) if deltas else None
    return Caching(CacheShape(tuple(groups), delta), stores)


def _delta_shape(layers: list[DeltaSpec], shard: Shard) -> DeltaShape:
    each = layers[0]
    key_heads = len(divided(each.num_key_heads, shard))
    value_heads = key_heads * each.num_value_heads // each.num_key_heads
    return DeltaShape(len(layers), key_heads, value_heads, each.key_head_dim, each.value_head_dim)
