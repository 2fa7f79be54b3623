"""Packed weights in memory that the workers of a machine share: the first to arrive packs them."""

import contextlib
import fcntl
import math
import mmap
import os
import sys
from collections.abc import Mapping
from itertools import accumulate

import torch
from torch import Tensor

from tasuki.errors import StartupError
from tasuki.kernels.cpu.linear import pack, packed_shape
from tasuki.kernels.interface import StoredMatrix

HUGE_PAGE = 2 << 20
MADV_COLLAPSE = 25  # Linux 6.1; Python has no name for it


def packed_bytes(matrix: StoredMatrix) -> int:
    size = math.prod(packed_shape(matrix.outputs, matrix.inputs)) * matrix.dtype.itemsize
    return size + -size % 64


def map_weights(
    file: int, identity: bytes, matrices: Mapping[str, StoredMatrix]
) -> dict[str, Tensor]:
    """The file holds the matrices in order, and after them `identity`, which is written last."""
    *offsets, end = accumulate(map(packed_bytes, matrices.values()), initial=0)
    size = end + len(identity) + -(end + len(identity)) % HUGE_PAGE
    fcntl.lockf(file, fcntl.LOCK_EX)
    try:
        if os.fstat(file).st_size == 0:
            os.ftruncate(file, size)
        found = os.pread(file, len(identity), end)
        if os.fstat(file).st_size != size or found not in (identity, bytes(len(identity))):
            raise StartupError("the model's files have changed since the server started: restart it")
        memory = mmap.mmap(file, size)
        packed = {}
        for (name, matrix), offset in zip(matrices.items(), offsets, strict=True):
            shape = packed_shape(matrix.outputs, matrix.inputs)
            flat = torch.frombuffer(memory, dtype=matrix.dtype, count=math.prod(shape), offset=offset)
            packed[name] = flat.view(shape)
            if found != identity:
                pack(matrix.read(), packed[name])
        os.pwrite(file, identity, end)
        if sys.platform == "linux":
            # Every step reads all the weights, and huge pages spare it the page-table walks.
            with contextlib.suppress(OSError):
                memory.madvise(MADV_COLLAPSE)
        return packed
    finally:
        fcntl.lockf(file, fcntl.LOCK_UN)
