"""The kernels and the cache that one device's workers would get. No weights are loaded."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from structlog.testing import capture_logs

from tasuki.doctor.findings import Failure, Finding, Verdict, remedied
from tasuki.doctor.messages import Fit
from tasuki.engine import devices
from tasuki.engine.blueprint import Blueprint
from tasuki.engine.collectives import backend_for
from tasuki.launcher.preflight import check_kernel_options
from tasuki.model.memory import CachePlan
from tasuki.settings import Placement, Role, Shard, WorkerSettings
from tasuki.sizes import format_size

KERNELS_REMEDY = (
    "Leave out --kernels, --block-size, --quantize and --kv-dtype, or try --kernels reference."
)
MEMORY_REMEDY = (
    "Free some memory, or choose a smaller model, --max-model-len or --kv-cache-size. "
    "--prefill 0 runs one worker fewer."
)


def try_devices(names: list[str]) -> None:
    """One worker's."""
    with remedied("Choose another --device. A GPU needs its driver and a CUDA build of torch."):
        first, *others = map(devices.open_device, names)
    if others:
        with remedied("Install one of torch's own builds, or leave out --tensor-parallel."):
            backend_for(first)


def examine(workers: list[WorkerSettings]) -> Fit:
    """`workers` share their devices, and start in this order."""
    count = len(workers[0].placement.ranks)
    try:
        with remedied(KERNELS_REMEDY), capture_logs() as logs:
            check_kernel_options(workers[0].options, workers[0].placement.device)
            ranks = [_blueprints(workers, Shard(rank, count)) for rank in range(count)]
    except Failure as failure:
        return Fit(
            None, [failure.of("kernels"), Finding("memory", Verdict.SKIPPED, "needs kernels")]
        )
    kernels = ranks[0][0].model.kernels
    findings = [Finding("kernels", Verdict.OK, f"{kernels.description} on {kernels.device}")]
    findings += dict.fromkeys(_passed_over(x) for x in logs if x["log_level"] == "warning")
    try:
        with remedied(MEMORY_REMEDY):
            findings += _judge_memory(workers, ranks)
    except Failure as failure:
        findings.append(failure.of("memory"))
    return Fit(kernels.page_bytes, findings)


def _blueprints(workers: list[WorkerSettings], shard: Shard) -> list[Blueprint]:
    """For that rank of each worker. Those of one role have the same."""
    one_of_each = {x.role: replace(x, placement=x.placement.ranks[shard.rank]) for x in workers}
    roles = {role: Blueprint(x, with_weights=False, shard=shard) for role, x in one_of_each.items()}
    return [roles[worker.role] for worker in workers]


def _judge_memory(workers: list[WorkerSettings], ranks: list[list[Blueprint]]) -> list[Finding]:
    findings, plans = [], []
    for rank, blueprints in enumerate(ranks):
        first = blueprints[0]
        if first.device.type == "cuda":
            free = devices.free_gpu_memory(first.device)
            places = [worker.placement.ranks[rank] for worker in workers]
            plans.append(list(_on_a_gpu(places, blueprints, free)))
        else:
            free = first.settings.host.memory
            plans.append([each.plan_on_host() for each in blueprints])
        whose = f"rank {rank}'s" if len(ranks) > 1 else "the"
        fits = f"{whose} weights are {format_size(first.weight_bytes)}, and {format_size(free)}"
        findings.append(Finding("memory", Verdict.OK, f"{fits} is free on {first.device}"))
    caches = map(_cache, zip(*ranks, strict=True), map(min, zip(*plans, strict=True)))
    return [*findings, *dict.fromkeys(caches)]


def _on_a_gpu(
    places: list[Placement], blueprints: list[Blueprint], free: int
) -> Iterator[CachePlan]:
    """Each worker finds what those before it have left. They share the weights."""
    first = blueprints[0]
    if first.weight_bytes >= free:
        raise Failure(
            f"too little memory: the weights need {format_size(first.weight_bytes)}, "
            f"and {format_size(free)} is free on {first.device}",
            "Free this GPU, divide the model with --tensor-parallel, or choose a smaller one.",
        )
    free -= first.weight_bytes
    for placement, blueprint in zip(places, blueprints, strict=True):
        plan = blueprint.plan_on_gpu(free, placement)
        free -= blueprint.gpu_working_memory + plan.pages * blueprint.page_bytes
        yield plan


def _cache(ranks: Sequence[Blueprint], plan: CachePlan) -> Finding:
    worker, model = ranks[0].settings, ranks[0].model
    size = plan.pages * sum(rank.page_bytes for rank in ranks)
    tokens = plan.pages * model.kernels.page_size
    detail = f"cache of {format_size(size)} ({tokens:,} tokens), context of {plan.context:,}"
    cramped = plan.context < (worker.options.max_model_len or model.spec.context_length)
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
