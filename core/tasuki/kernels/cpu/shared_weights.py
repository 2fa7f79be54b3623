"""Packed weights in memory that the workers of a machine share: the first to arrive packs them."""

import fcntl
import math
import mmap
import os
from collections.abc import Mapping
from itertools import accumulate

import torch
from torch import Tensor

from tasuki.errors import StartupError
from tasuki.kernels.cpu.linear import pack, packed_shape
from tasuki.kernels.interface import StoredMatrix

CACHE_LINE = 64


def packed_bytes(matrix: StoredMatrix) -> int:
    size = math.prod(packed_shape(matrix.outputs, matrix.inputs)) * matrix.dtype.itemsize
    return size + -size % CACHE_LINE


def map_weights(
    file: int, identity: bytes, matrices: Mapping[str, StoredMatrix]
) -> dict[str, Tensor]:
    """The file holds the matrices in order, and after them `identity`, which is written last."""
    *offsets, end = accumulate(map(packed_bytes, matrices.values()), initial=0)
    size = end + len(identity)
    fcntl.lockf(file, fcntl.LOCK_EX)
    try:
        if os.fstat(file).st_size == 0:
            os.ftruncate(file, size)
        found = os.pread(file, len(identity), end)
        if os.fstat(file).st_size != size or found not in (identity, bytes(len(identity))):
            raise StartupError(
                "the model's files have changed since the server started: restart it"
            )
        memory = mmap.mmap(file, size)
        packed = {}
        for (name, matrix), offset in zip(matrices.items(), offsets, strict=True):
            shape = packed_shape(matrix.outputs, matrix.inputs)
            flat = torch.frombuffer(
                memory, dtype=matrix.dtype, count=math.prod(shape), offset=offset
            )
            packed[name] = flat.view(shape)
            if found != identity:
                pack(matrix.read(), packed[name])
        os.pwrite(file, identity, end)
        return packed
    finally:
        fcntl.lockf(file, fcntl.LOCK_UN)
