"""The kernels for a worker's device, and how much of its memory the KV cache may have."""

import os
from functools import partial

import structlog
import torch
from torch import Tensor

from tasuki import host
from tasuki.errors import StartupError
from tasuki.kernels import reference
from tasuki.kernels.cuda import ipc
from tasuki.kernels.interface import Capacity, Kernels
from tasuki.kernels.tensors.kernels import TensorKernels
from tasuki.kernels.tensors.operations import Operations
from tasuki.kernels.tensors.stream import CudaStream, PlainStream
from tasuki.model.spec import ModelSpec
from tasuki.model.weights import attention_shape
from tasuki.settings import KernelChoice, Loan, Role, WorkerSettings

log = structlog.get_logger()

HOST_PAGE_SIZE = 16
GPU_PAGE_SIZE = 128  # lets flash-attn 3 and 4 load a page with one bulk copy
GPU_OVERHEAD = 3 << 29  # a worker's CUDA context, cuBLAS's workspaces and the graphs


def open_device(name: str) -> torch.device:
    for variable in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        value = os.environ.get(variable, "").replace(" ", "")
        for setting in ("expandable_segments:True", "backend:cudaMallocAsync"):
            if name.startswith("cuda") and setting in value:
                raise StartupError(
                    f"remove {setting} from {variable}: such memory cannot be shared"
                )
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0].partition(". ")[0]
        raise StartupError(f"--device {name} cannot be used: {reason}") from None
    return probe.device


def choose_kernels(
    settings: WorkerSettings,
    device: torch.device,
    spec: ModelSpec,
    dtype: torch.dtype,
    weights_id: bytes,
) -> Kernels:
    """Each compiler is imported only by a worker that needs it."""
    options, shape = settings.options, attention_shape(spec)
    on_host, on_gpu = device.type == "cpu", device.type == "cuda"
    torch.set_num_threads(max(1, host.usable_cores() // settings.host.workers))
    if on_host and options.kernels is KernelChoice.AUTO:
        from tasuki.kernels.cpu.cores import CoreBoard
        from tasuki.kernels.cpu.kernels import CpuKernels

        if options.block_size not in (None, CpuKernels.page_size):
            raise StartupError(f"the CPU kernels need --block-size {CpuKernels.page_size}")
        torch.set_num_threads(1)  # the cores belong to our own threads
        return CpuKernels(shape, CoreBoard.of_this_host(settings.role), weights_id)

    stream = CudaStream(device) if on_gpu else PlainStream(device)
    dtype = torch.float32 if on_host else dtype
    operations, page_size = reference.OPERATIONS, options.block_size or HOST_PAGE_SIZE
    if options.kernels is KernelChoice.TRITON or (on_gpu and options.kernels is KernelChoice.AUTO):
        operations, page_size = _gpu_operations(settings, device, spec, dtype)
    graphs = operations.capturable and settings.role is Role.DECODE and not options.enforce_eager
    borrow = partial(_borrow, settings.placement.loan, device, weights_id)
    return TensorKernels(shape, dtype, page_size, operations, stream, graphs, borrow)


def _gpu_operations(
    settings: WorkerSettings, device: torch.device, spec: ModelSpec, dtype: torch.dtype
) -> tuple[Operations, int]:
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise StartupError("--kernels triton needs an NVIDIA GPU")
    try:
        from tasuki.kernels.cuda import attention, choice, flash, trials
    except ImportError as error:
        raise StartupError(f"Triton cannot be loaded ({error}): try --kernels reference") from None
    options = settings.options
    flashes = list(flash.installed()) if options.kernels is KernelChoice.AUTO else []
    page_size = options.block_size or (flashes[0].page_size if flashes else GPU_PAGE_SIZE)
    widths = trials.Widths(
        spec.hidden_size, spec.intermediate_size, spec.vocab_size, spec.head_norms
    )
    checks = trials.Trials(attention_shape(spec), widths, page_size, dtype, device)
    return choice.choose_operations(attention.describe_gpu(device), flashes, checks), page_size


def _borrow(loan: Loan | None, device: torch.device, weights_id: bytes) -> Tensor | None:
    if loan is None:
        return None
    if loan.weights_id != weights_id:
        raise StartupError("the model's files have changed since the server started: restart it")
    try:
        return ipc.Mapping(ipc.Context(device), loan.memory).as_tensor()
    except (ipc.DriverError, RuntimeError) as error:
        log.warning("loading a second copy of the weights", why=str(error))
        return None


def lend_weights(settings: WorkerSettings, kernels: Kernels, weights_id: bytes) -> Loan | None:
    """For the workers that start after this one on its GPU."""
    placement = settings.placement
    if placement.loan or not placement.followers or not isinstance(kernels, TensorKernels):
        return placement.loan
    torch.cuda.synchronize(kernels.device)
    try:
        return Loan(ipc.Context(kernels.device).export(kernels.weights), weights_id)
    except ipc.DriverError as error:
        log.warning("the weights cannot be shared", why=str(error))
        return None


def free_gpu_memory(device: torch.device) -> int:
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def gpu_working_memory(spec: ModelSpec, capacity: Capacity, dtype: torch.dtype) -> int:
    """What one worker needs beside weights and pages."""
    heads = spec.num_attention_heads + spec.num_key_value_heads
    row = 3 * spec.intermediate_size + 6 * spec.hidden_size + 2 * heads * spec.head_dim
    activations = 2 * capacity.tokens * row * dtype.itemsize  # twice, for the allocator's gaps
    logits = 4 * capacity.sequences * spec.vocab_size * 4  # the buffer, and up to three in passing
    return GPU_OVERHEAD + activations + logits
