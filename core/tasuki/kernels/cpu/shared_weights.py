"""Packed weights in memory that the workers of a machine share: the first to arrive packs them."""

import fcntl
import math
import mmap
import os
from collections.abc import Mapping
from itertools import accumulate

import torch
from torch import Tensor

from tasuki import host
from tasuki.kernels.cpu.linear import PACKED_AS, pack, packed_shape
from tasuki.kernels.cpu.tile import PANEL
from tasuki.kernels.interface import StoredMatrix

CACHE_LINE = 64


def packed_bytes(matrix: StoredMatrix) -> int:
    size = math.prod(packed_shape(matrix)) * PACKED_AS[matrix.dtype].itemsize
    return size + -size % CACHE_LINE


def map_weights(identity: bytes, matrices: Mapping[str, StoredMatrix]) -> dict[str, Tensor]:
    """The file holds the matrices in order, and then a byte that is set once they are all there."""
    *offsets, end = accumulate(map(packed_bytes, matrices.values()), initial=0)
    file = host.shared_file(f"weights-{identity.hex()[:32]}-{PANEL}-{end}")
    fcntl.flock(file, fcntl.LOCK_EX)
    try:
        os.ftruncate(file, end + 1)
        memory, packed = mmap.mmap(file, end + 1), {}
        for (name, matrix), offset in zip(matrices.items(), offsets, strict=True):
            shape = packed_shape(matrix)
            flat = torch.frombuffer(
                memory, dtype=PACKED_AS[matrix.dtype], count=math.prod(shape), offset=offset
            )
            packed[name] = flat.view(shape)
            if not memory[end]:
                pack(matrix.read(), packed[name])
        memory[end] = 1
        return packed
    finally:
        fcntl.flock(file, fcntl.LOCK_UN)
        os.close(file)  # the mapping has a descriptor of its own, by which others will find it
