"""Writing keys and values to their pages.

Within a page each layer and head has its keys and then its values, as integers with a scale for
each token. A word is two of them, or a scale: 32 bits, or 16 for an 8-bit cache, whose scales are
bfloat16. They are laid out so that both of attention's products are `multiply_tile`:

    keys    [head dim / 2 + 1, PAGE_SIZE] words, in `fixed_point`'s form for weights
    scales  [PAGE_SIZE] of the values
    values  [PAGE_SIZE / 2, head dim] words, each of which has two tokens' integers
"""

from numpy import float32

from tasuki.kernels.cpu import eight_bit
from tasuki.kernels.cpu.fixed_point import LARGEST, WEIGHT_NORM, pairs_in, scale_for
from tasuki.kernels.cpu.native import (
    Array,
    Pointer,
    advance,
    at,
    compiled,
    halves_at,
    load_scale,
    store_scale,
    to_short,
)
from tasuki.kernels.cpu.program import Part, share
from tasuki.kernels.cpu.rowwise import rms_norm
from tasuki.kernels.cpu.tile import PAGE_SIZE
from tasuki.kernels.interface import AttentionShape

ANY_NORM = 1 << 30  # values are summed across tokens, so attention bounds its weights instead
VALUE_ALIGNMENT = 32  # the widest PANEL, so that pages are the same on every processor


def value_width(head_dim: int) -> int:
    return head_dim + -head_dim % VALUE_ALIGNMENT


def key_words(head_dim: int) -> int:
    """Of one layer and head in one page, with the values' scales as one more row."""
    return PAGE_SIZE * (pairs_in(head_dim) + 2)


def value_words(head_dim: int) -> int:
    return PAGE_SIZE // 2 * value_width(head_dim)


def page_words(shape: AttentionShape) -> int:
    return shape.layers * shape.kv_heads * (key_words(shape.head_dim) + value_words(shape.head_dim))


@compiled
def rotate_store(
    part: Part,
    qkv: Array,
    rotation: Array,
    heads: int,
    query_norm: Array,
    key_norm: Array,
    value_norm: Array,
    epsilon: float,
    slots: Array,
    keys: Array,
    values: Array,
    scratch: Array,
) -> None:
    """Queries are rotated where they lie. The norms may be empty. `scratch` is of words."""
    dim = rotation.shape[1]
    kv_heads = (qkv.shape[1] // dim - heads) // 2
    words, codes = at(scratch, part.thread), halves_at(at(scratch, part.thread))
    largest = LARGEST if keys.itemsize == 4 else eight_bit.LARGEST
    for row in share(part, len(qkv)):
        for head in range(heads + kv_heads):
            vector = at(qkv, row, head * dim)
            if len(query_norm):
                rms_norm(vector, query_norm if head < heads else key_norm, epsilon, vector)
            _rotate(vector, at(rotation, row), dim // 2)
        page, offset = divmod(slots[row], PAGE_SIZE)
        for head in range(kv_heads):
            key, column = at(qkv, row, (heads + head) * dim), at(keys, page, head, 0, offset)
            scales = advance(column, dim // 2 * PAGE_SIZE)
            _encode(key, dim, WEIGHT_NORM, largest, codes, scales)
            for i in range(dim // 2):
                column[i * PAGE_SIZE] = words[i]
            value = advance(key, kv_heads * dim)
            if len(value_norm):
                rms_norm(value, value_norm, epsilon, value)
            _encode(value, dim, ANY_NORM, largest, codes, advance(scales, PAGE_SIZE))
            stored = halves_at(at(values, page, head, offset // 2))
            for i in range(dim):
                stored[2 * i + offset % 2] = codes[i]


@compiled
def _encode(
    vector: Pointer, dim: int, norm: int, largest: int, codes: Pointer, scale: Pointer
) -> None:
    store_scale(scale, scale_for(vector, dim, norm, largest))
    inverse = float32(1) / load_scale(scale)
    for i in range(dim):
        codes[i] = to_short(vector[i] * inverse)


@compiled
def _rotate(vector: Pointer, rotation: Pointer, half: int) -> None:
    for i in range(half):
        low, high, cos, sin = vector[i], vector[half + i], rotation[i], rotation[half + i]
        vector[i], vector[half + i] = low * cos - high * sin, high * cos + low * sin
