"""Writing keys and values to their pages.

Within a page each layer and head has its keys and then its values, as 16-bit integers with a scale
for each token. They are laid out so that both of attention's products are `multiply_tile`:

    keys    [head dim / 2 + 1, PAGE_SIZE] words, in `fixed_point`'s form for weights
    scales  [PAGE_SIZE] float32, of the values
    values  [PAGE_SIZE / 2, head dim] words, each of which has two tokens' integers
"""

from tasuki.kernels.cpu.fixed_point import WEIGHT_NORM, fix_run, pairs_in
from tasuki.kernels.cpu.native import (
    Array,
    Pointer,
    advance,
    at,
    compiled,
    floats_at,
    shorts_at,
)
from tasuki.kernels.cpu.program import Part, share
from tasuki.kernels.cpu.rowwise import rms_norm
from tasuki.kernels.cpu.tile import PAGE_SIZE

ANY_NORM = 1 << 30  # values are summed across tokens, so attention bounds its weights instead
VALUE_ALIGNMENT = 32  # the widest PANEL, so that pages are the same on every processor


def value_width(head_dim: int) -> int:
    return head_dim + -head_dim % VALUE_ALIGNMENT


def key_bytes(head_dim: int) -> int:
    """Of one layer and head in one page, with the values' scales as one more row."""
    return PAGE_SIZE * (pairs_in(head_dim) + 2) * 4


def value_bytes(head_dim: int) -> int:
    return PAGE_SIZE * value_width(head_dim) * 2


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
    scratch: Array,
) -> None:
    """Queries are rotated where they lie. The norms may be empty."""
    kv_heads, dim = keys.shape[1], rotation.shape[1]
    words, shorts = at(scratch, part.thread), shorts_at(at(scratch, part.thread))
    heads = qkv.shape[1] // dim - 2 * kv_heads
    for row in share(part, len(qkv)):
        for head in range(heads + kv_heads):
            vector = at(qkv, row, head * dim)
            if len(query_norm):
                rms_norm(vector, query_norm if head < heads else key_norm, epsilon, vector)
            _rotate(vector, at(rotation, row), dim // 2)
        page, offset = divmod(slots[row], PAGE_SIZE)
        for head in range(kv_heads):
            key, column = at(qkv, row, (heads + head) * dim), at(keys, page, head, 0, offset)
            key_scale = fix_run(key, dim, WEIGHT_NORM, shorts)
            for i in range(dim // 2):
                column[i * PAGE_SIZE] = words[i]
            value_scale = fix_run(advance(key, kv_heads * dim), dim, ANY_NORM, shorts)
            stored = shorts_at(at(values, page, head, offset // 2))
            for i in range(dim):
                stored[2 * i + offset % 2] = shorts[i]
            scales = floats_at(advance(column, dim // 2 * PAGE_SIZE))
            scales[0], scales[PAGE_SIZE] = key_scale, value_scale


@compiled
def _rotate(vector: Pointer, rotation: Pointer, half: int) -> None:
    for i in range(half):
        low, high, cos, sin = vector[i], vector[half + i], rotation[i], rotation[half + i]
        vector[i], vector[half + i] = low * cos - high * sin, high * cos + low * sin
