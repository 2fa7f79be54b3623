"""The kernels and the cache that one device's workers would get. No weights are loaded."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from structlog.testing import capture_logs

from tasuki.doctor.findings import Failure, Finding, Verdict, remedied
from tasuki.doctor.messages import Fit
from tasuki.engine import devices
from tasuki.engine.build import GPU_STEPS
from tasuki.kernels.interface import Capacity, Kernels
from tasuki.model.checkpoint import RandomWeights
from tasuki.model.memory import Allowance, CachePlan, gpu_allowance, host_allowance, plan_cache
from tasuki.model.spec import ModelSpec, read_spec
from tasuki.model.weights import stored_matrices
from tasuki.settings import KernelChoice, Role, WorkerSettings
from tasuki.sizes import format_size

KERNELS_REMEDY = "Leave out --kernels and --block-size, or try --kernels reference."
MEMORY_REMEDY = (
    "Free some memory, or choose a smaller model, --max-model-len or --kv-cache-size. "
    "--prefill 0 runs one worker fewer."
)


@dataclass(frozen=True)
class Load:
    """A model, as a device's kernels would hold it."""

    spec: ModelSpec
    dtype: torch.dtype
    kernels: Kernels
    weight_bytes: int


def try_device(name: str) -> None:
    with remedied("Choose another --device. A GPU needs its driver and a CUDA build of torch."):
        devices.open_device(name)


def examine(workers: list[WorkerSettings]) -> Fit:
    """`workers` share a device, and start in this order."""
    first = workers[0]
    spec, device = read_spec(Path(first.folder)), devices.open_device(first.placement.device)
    weights = RandomWeights(Path(first.folder), spec, torch.device("meta"))
    try:
        with remedied(KERNELS_REMEDY), capture_logs() as logs:
            kernels = devices.choose_kernels(first, device, spec, weights.dtype, weights.identity)
    except Failure as failure:
        return Fit(
            None, [failure.of("kernels"), Finding("memory", Verdict.SKIPPED, "needs kernels")]
        )
    findings = [Finding("kernels", Verdict.OK, f"{kernels.description} on {device}")]
    findings += [_passed_over(entry) for entry in logs if entry["log_level"] == "warning"]
    size = sum(map(kernels.placed_bytes, stored_matrices(spec, weights).values()))
    try:
        with remedied(MEMORY_REMEDY):
            findings += judge_memory(workers, Load(spec, weights.dtype, kernels, size))
    except Failure as failure:
        findings.append(failure.of("memory"))
    return Fit(kernels.page_bytes, findings)


def judge_memory(workers: list[WorkerSettings], load: Load) -> list[Finding]:
    first, kernels = workers[0], load.kernels
    if kernels.device.type == "cuda":
        free = devices.free_gpu_memory(kernels.device)
        plans = list(_on_a_gpu(workers, load, free))
    else:
        free, plans = first.host.memory, _on_the_host(workers, load)
    fits = f"the weights are {format_size(load.weight_bytes)}, and {format_size(free)} is free"
    caches = (_cache(worker, plan, load) for worker, plan in zip(workers, plans, strict=True))
    return [Finding("memory", Verdict.OK, f"{fits} on {kernels.device}"), *dict.fromkeys(caches)]


def _on_the_host(workers: list[WorkerSettings], load: Load) -> list[CachePlan]:
    host, options = workers[0].host, workers[0].options
    shared = load.kernels.device.type == "cpu" and options.kernels is KernelChoice.AUTO
    weights = load.weight_bytes * (1 if shared else host.workers)
    allowance = host_allowance(host.memory, weights, host.workers)
    return [_plan(worker, load, allowance) for worker in workers]


def _on_a_gpu(workers: list[WorkerSettings], load: Load, free: int) -> Iterator[CachePlan]:
    """Each worker finds what those before it have left. They share the weights."""
    if load.weight_bytes >= free:
        raise Failure(
            f"too little memory: the weights need {format_size(load.weight_bytes)}, "
            f"and {format_size(free)} is free on {load.kernels.device}",
            "The whole model must fit on each GPU: free this one, or choose a smaller model.",
        )
    options = workers[0].options
    sequences = options.max_num_seqs or GPU_STEPS.sequences
    tokens = sequences + (options.max_num_batched_tokens or GPU_STEPS.prompt_tokens)
    capacity = Capacity(tokens, sequences, 0, load.spec.vocab_size)
    working = devices.gpu_working_memory(load.spec, capacity, load.dtype)
    free -= load.weight_bytes
    for worker in workers:
        plan = _plan(worker, load, gpu_allowance(free, working, worker.placement))
        free -= working + plan.pages * load.kernels.page_bytes
        yield plan


def _plan(worker: WorkerSettings, load: Load, allowance: Allowance) -> CachePlan:
    options, kernels = worker.options, load.kernels
    context = options.max_model_len or load.spec.context_length
    if worker.role is Role.PREFILL:
        options = replace(options, max_model_len=None)
    return plan_cache(options, context, allowance, kernels.page_bytes, kernels.page_size)


def _cache(worker: WorkerSettings, plan: CachePlan, load: Load) -> Finding:
    size, tokens = plan.pages * load.kernels.page_bytes, plan.pages * load.kernels.page_size
    detail = f"cache of {format_size(size)} ({tokens:,} tokens), context of {plan.context:,}"
    cramped = plan.context < (worker.options.max_model_len or load.spec.context_length)
    if cramped and worker.role is Role.DECODE:
        remedy = "For the model's whole context, give it more memory or a larger --kv-cache-size."
        return Finding(worker.role, Verdict.WARNING, detail, remedy)
    return Finding(worker.role, Verdict.OK, detail)


def _passed_over(entry: Mapping[str, Any]) -> Finding:
    what = " ".join(entry[name] for name in ("package", "kernel", "operation") if name in entry)
    return Finding(
        "kernels",
        Verdict.WARNING,
        f"{what or entry['event']} is passed over: {entry.get('why')}",
        "Install a build of it that matches this torch and this GPU. "
        "--kernels triton leaves out flash-attn.",
    )
