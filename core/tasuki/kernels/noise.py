"""The randomness of sampling, defined once so that every set of kernels draws the same token.

Each candidate waits an exponentially distributed time, divided by its probability, and the first
to arrive wins. Its wait is output number `token` of a SplitMix64 stream that is keyed by seed and
position. So a small change to the logits changes the winner only in a near tie.
"""

import hashlib
import struct
from typing import TypeVar

from torch import Tensor

from tasuki.kernels.interface import Draw

Words = TypeVar("Words", int, Tensor)  # 64 bits wide: an int only inside compiled code


def _signed(word: int) -> int:
    return word - (1 << 64)


# SplitMix64, in the signed form that both torch and numba multiply with wrap-around.
STRIDE = _signed(0x9E3779B97F4A7C15)
ROUNDS = ((30, _signed(0xBF58476D1CE4E5B9)), (27, _signed(0x94D049BB133111EB)))
UNIFORM_BITS = 31


def stream_key(draw: Draw) -> int:
    message = struct.pack("<qq", draw.sampling.seed, draw.position)
    return int.from_bytes(hashlib.blake2b(message, digest_size=8).digest(), "little", signed=True)


def uniform_bits(key: Words, token: Words) -> Words:
    """A number below 2 ** UNIFORM_BITS. The masks turn arithmetic shifts into logical ones."""
    word = key + token * STRIDE
    for shift, multiplier in ROUNDS:
        word = (word ^ ((word >> shift) & ((1 << (64 - shift)) - 1))) * multiplier
    return (word >> (64 - UNIFORM_BITS)) & ((1 << UNIFORM_BITS) - 1)
