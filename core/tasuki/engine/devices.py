"""The kernels for a worker's device, and how much of its memory the KV cache may have."""

import os
from dataclasses import dataclass
from functools import partial

import structlog
import torch
from torch import Tensor

from tasuki import host
from tasuki.errors import StartupError
from tasuki.kernels import reference
from tasuki.kernels.cuda import ipc
from tasuki.kernels.interface import CacheShape, Capacity, Kernels
from tasuki.kernels.tensors.eight_bit import FP8
from tasuki.kernels.tensors.kernels import Formats, TensorKernels
from tasuki.kernels.tensors.operations import LONGEST_GRAPH, Operations
from tasuki.kernels.tensors.stream import CudaStream, PlainStream
from tasuki.model.spec import ModelSpec
from tasuki.settings import CPU_PAGE_SIZE, EightBit, KernelChoice, Loan, WorkerSettings

log = structlog.get_logger()

GPU_PAGE_SIZE = 128  # lets flash-attn 3 and 4 load a page with one bulk copy
FIRST_WITH_FP8 = 8, 9  # Ada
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


@dataclass(frozen=True)
class Wanted:
    """What a set of kernels is for."""

    settings: WorkerSettings
    device: torch.device
    spec: ModelSpec
    cache: CacheShape
    dtype: torch.dtype
    weights_id: bytes
    beside: Kernels | None = None  # for a draft: the model's own, whose page size and cores it has


def choose_kernels(wanted: Wanted) -> Kernels:
    """Each compiler is imported only by a worker that needs it."""
    settings, device, options = wanted.settings, wanted.device, wanted.settings.options
    on_host, on_gpu = device.type == "cpu", device.type == "cuda"
    if on_host and options.kernels is KernelChoice.AUTO:
        return _cpu_kernels(wanted)
    torch.set_num_threads(max(1, host.usable_cores() // settings.host.workers))
    formats, shape = _formats(wanted), wanted.cache
    page_size = wanted.beside.page_size if wanted.beside else options.block_size
    if options.kernels is KernelChoice.TRITON or (on_gpu and options.kernels is KernelChoice.AUTO):
        operations, page_size = _gpu_operations(wanted, formats, page_size)
    else:
        operations, page_size = reference.OPERATIONS, page_size or CPU_PAGE_SIZE
    stream = CudaStream(device) if on_gpu else PlainStream(device)
    graphs = operations.capturable and not options.enforce_eager
    loan = None if wanted.beside else settings.placement.loan
    borrow = partial(_borrow, loan, device, wanted.weights_id)
    return TensorKernels(shape, formats, page_size, operations, stream, graphs, borrow)


def _cpu_kernels(wanted: Wanted) -> Kernels:
    from tasuki.kernels.cpu.cores import CoreBoard
    from tasuki.kernels.cpu.kernels import CpuKernels

    options, beside = wanted.settings.options, wanted.beside
    torch.set_num_threads(1)  # the cores belong to our own threads
    role = wanted.settings.role
    board = beside.board if isinstance(beside, CpuKernels) else CoreBoard.of_this_host(role)
    narrow = bool(options.quantize), bool(options.kv_dtype)
    return CpuKernels(wanted.cache, board, wanted.weights_id, *narrow)


def _formats(wanted: Wanted) -> Formats:
    options, device = wanted.settings.options, wanted.device
    on_gpu = device.type == "cuda"
    has_fp8 = on_gpu and torch.cuda.get_device_capability(device) >= FIRST_WITH_FP8
    if on_gpu and not has_fp8 and EightBit.FP8 in (options.quantize, options.kv_dtype):
        raise StartupError(f"{device} has no fp8: leave out --quantize, and use --kv-dtype int8")
    return Formats(
        dtype=torch.float32 if device.type == "cpu" else wanted.dtype,
        cache={EightBit.INT8: torch.int8, EightBit.FP8: FP8, None: None}[options.kv_dtype],
        quantizes=bool(options.quantize),
        keeps_fp8=has_fp8 and wanted.spec.fp8_block == (0, 0),
    )


def _gpu_operations(
    wanted: Wanted, formats: Formats, page_size: int | None
) -> tuple[Operations, int]:
    spec, device = wanted.spec, wanted.device
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise StartupError("--kernels triton needs an NVIDIA GPU")
    try:
        from tasuki.kernels.cuda import choice, flash, language, trials
    except ImportError as error:
        raise StartupError(f"Triton cannot be loaded ({error}): try --kernels reference") from None
    # flash-attn has no place for a scale for each token, and reads past what it masks.
    with_flash = (
        wanted.settings.options.kernels is KernelChoice.AUTO
        and not formats.cache
        and spec.remembers_all
    )
    flashes = list(flash.installed()) if with_flash else []
    page_size = page_size or (flashes[0].page_size if flashes else GPU_PAGE_SIZE)
    sparse = any(layer.experts for layer in spec.layers)
    widths = trials.Widths(
        spec.hidden_size, _widest_mlp(spec), spec.vocab_size, spec.traits.head_norms, sparse
    )
    checks = trials.Trials(wanted.cache, widths, page_size, formats, device)
    return choice.choose_operations(language.describe_gpu(device), flashes, checks), page_size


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


def step_memory(spec: ModelSpec, capacity: Capacity, dtype: torch.dtype) -> int:
    """What one model needs on a GPU, beside weights and pages."""
    heads = max(
        (x.num_attention_heads + x.num_key_value_heads) * x.head_dim for x in spec.attentions
    )
    chosen = max(layer.experts.num_experts_per_tok if layer.experts else 0 for layer in spec.layers)
    row = 3 * _widest_mlp(spec) + (6 + 3 * chosen) * spec.hidden_size + 2 * heads
    tokens = capacity.tokens + min(capacity.tokens, LONGEST_GRAPH)  # graphs have their own
    activations = 2 * tokens * row * dtype.itemsize  # twice, for the allocator's gaps
    logits = 4 * capacity.sequences * spec.vocab_size * 4  # the buffer, and up to three in passing
    return activations + logits


def _widest_mlp(spec: ModelSpec) -> int:
    """What one token passes through, its experts together."""
    sparse = filter(None, (layer.experts for layer in spec.layers))
    widths = (each.moe_intermediate_size * each.num_experts_per_tok for each in sparse)
    return max([*widths, *(layer.dense_width for layer in spec.layers)])
