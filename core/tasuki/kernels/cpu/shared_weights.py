"""Packed weights in memory that the workers of a machine share: the first to arrive packs them."""

import fcntl
import hashlib
import math
import mmap
import os
from collections.abc import Mapping
from itertools import accumulate, starmap

import torch

from tasuki import host
from tasuki.kernels.cpu.packing import Packing
from tasuki.kernels.cpu.program import source_digest
from tasuki.kernels.cpu.tile import PANEL
from tasuki.kernels.interface import Linear, StoredMatrix

CACHE_LINE = 64


def packed_bytes(matrix: StoredMatrix, packing: Packing) -> int:
    size = math.prod(packing.shape(matrix)) * packing.dtype.itemsize
    return size + -size % CACHE_LINE


def map_weights(
    identity: bytes, matrices: Mapping[str, tuple[StoredMatrix, Packing]]
) -> dict[str, Linear]:
    """The file holds the matrices in order, and then a byte that is set once they are all there."""
    *offsets, end = accumulate(starmap(packed_bytes, matrices.values()), initial=0)
    # Another release may be running here, which packs the same checkpoint in another way.
    label = hashlib.sha256(identity + source_digest("kernels") + source_digest("model")).hexdigest()
    file = host.shared_file(f"weights-{label[:32]}-{PANEL}-{end}")
    fcntl.flock(file, fcntl.LOCK_EX)
    try:
        os.ftruncate(file, end + 1)
        memory, packed = mmap.mmap(file, end + 1), {}
        for (name, (matrix, packing)), offset in zip(matrices.items(), offsets, strict=True):
            shape = packing.shape(matrix)
            flat = torch.frombuffer(
                memory, dtype=packing.dtype, count=math.prod(shape), offset=offset
            )
            packed[name] = Linear(flat.view(shape), matrix.outputs, matrix.inputs)
            if not memory[end]:
                for number, panels in enumerate(packed[name].weight.chunk(matrix.stack)):
                    packing.pack(matrix.read(number), panels)
        memory[end] = 1
        return packed
    finally:
        fcntl.flock(file, fcntl.LOCK_UN)
        os.close(file)  # the mapping has a descriptor of its own, by which others will find it
