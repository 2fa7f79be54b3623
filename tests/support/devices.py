"""The GPU if there is one, and otherwise the CPU with Triton's interpreter."""

import pytest
import torch

from tasuki.kernels import reference
from tasuki.kernels.cuda.choice import own_kernels
from tasuki.kernels.cuda.language import describe_gpu
from tasuki.kernels.tensors.kernels import Formats, TensorKernels
from tasuki.kernels.tensors.operations import Operations
from tasuki.kernels.tensors.stream import CudaStream, PlainStream

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if HAS_GPU else "cpu")
# The interpreter's bfloat16 arithmetic is wrong.
DTYPES = [torch.bfloat16, torch.float16] if HAS_GPU else [torch.float32, torch.float16]
GPU = describe_gpu(DEVICE)
KERNELS = own_kernels(GPU)

needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")


def triton_kernels(shape, dtype=torch.float32, graphs=False, **formats):
    stream = CudaStream(DEVICE) if HAS_GPU else PlainStream(DEVICE)
    return TensorKernels(
        shape, Formats(dtype, **formats), 16, Operations("triton", True, **KERNELS), stream, graphs
    )


def padded_kernels(shape, graphs):
    """The fastest kernels here that can run a padded batch."""
    if HAS_GPU:
        return triton_kernels(shape, graphs=graphs)
    stream = PlainStream(DEVICE)
    return TensorKernels(shape, Formats(torch.float32), 16, reference.OPERATIONS, stream, graphs)
