"""Which heads and which widths each rank of a worker has."""

from tasuki.errors import StartupError
from tasuki.model.spec import AttentionSpec, DeltaSpec, ModelSpec
from tasuki.settings import Shard

UNIT = 32  # widths are divided at multiples of this where they can be, which keeps tiles whole


def divided(total: int, shard: Shard) -> range:
    return range(total * shard.rank // shard.of, total * (shard.rank + 1) // shard.of)


def width_of(total: int, shard: Shard) -> range:
    if total % UNIT or total < UNIT * shard.of:
        return divided(total, shard)
    return scaled(divided(total // UNIT, shard), UNIT)


def scaled(indices: range, size: int) -> range:
    return range(indices.start * size, indices.stop * size)


def heads_of(attention: AttentionSpec, shard: Shard) -> tuple[range, range]:
    """Query heads and KV heads. With more ranks than KV heads, several have a copy of one."""
    count = attention.num_key_value_heads
    group, copies = attention.num_attention_heads // count, shard.of // count
    if copies <= 1:
        return scaled(divided(count, shard), group), divided(count, shard)
    head, copy = divmod(shard.rank, copies)
    own = divided(group, Shard(copy, copies))
    return range(head * group + own.start, head * group + own.stop), range(head, head + 1)


def check_shardable(spec: ModelSpec, ranks: int) -> None:
    """Recurrent state is cut to the size of a page, which must then be the same on every rank."""
    deltas = [layer.mixer for layer in spec.layers if isinstance(layer.mixer, DeltaSpec)]
    problems = [f"{x.num_key_heads} linear heads" for x in deltas if x.num_key_heads % ranks]
    for each in spec.attentions:
        heads, count = each.num_attention_heads, each.num_key_value_heads
        uneven = ranks % count if ranks > count else deltas and count % ranks
        if uneven or ranks > heads:
            problems.append(f"{heads} heads in {count} groups")
    if problems:
        raise StartupError(f"--tensor-parallel {ranks} cannot divide this model's {problems[0]}")
