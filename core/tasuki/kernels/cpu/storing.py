"""Writing keys and values to their pages.

Within a page each layer and head has its keys, [head dim, PAGE_SIZE], and then its values,
[PAGE_SIZE, head dim], in float16. Keys are transposed so that both of attention's products are
`multiply_tile`.
"""

from tasuki.kernels.cpu.native import Array, Pointer, advance, at, compiled, to_half
from tasuki.kernels.cpu.program import Part, share
from tasuki.kernels.cpu.rowwise import rms_norm
from tasuki.kernels.cpu.tile import PAGE_SIZE

VALUE_ALIGNMENT = 32  # the widest PANEL, so that pages are the same on every processor


def value_width(head_dim: int) -> int:
    return head_dim + -head_dim % VALUE_ALIGNMENT


@compiled
def rotate_store(
    part: Part,
    qkv: Array,
    rotation: Array,
    query_norm: Array,
    key_norm: Array,
    epsilon: float,
    slots: Array,
    keys: Array,
    values: Array,
) -> None:
    """Queries are rotated where they lie. The norms may be empty."""
    kv_heads, dim = keys.shape[1], keys.shape[2]
    heads = qkv.shape[1] // dim - 2 * kv_heads
    for row in share(part, len(qkv)):
        for head in range(heads + kv_heads):
            vector = at(qkv, row, head * dim)
            if len(query_norm):
                rms_norm(vector, query_norm if head < heads else key_norm, epsilon, vector)
            _rotate(vector, at(rotation, row), dim // 2)
        page, offset = divmod(slots[row], PAGE_SIZE)
        for head in range(kv_heads):
            key, stored_key = at(qkv, row, (heads + head) * dim), at(keys, page, head, 0, offset)
            value, stored_value = advance(key, kv_heads * dim), at(values, page, head, offset)
            for i in range(dim):
                stored_key[i * PAGE_SIZE] = to_half(key[i])
            for i in range(dim):
                stored_value[i] = to_half(value[i])


@compiled
def _rotate(vector: Pointer, rotation: Pointer, half: int) -> None:
    for i in range(half):
        low, high, cos, sin = vector[i], vector[half + i], rotation[i], rotation[half + i]
        vector[i], vector[half + i] = low * cos - high * sin, high * cos + low * sin
