"""The kernels and the cache that one device's workers would get. No weights are loaded."""

from collections.abc import Iterator, Mapping
from typing import Any

from structlog.testing import capture_logs

from tasuki.doctor.findings import Failure, Finding, Verdict, remedied
from tasuki.doctor.messages import Fit
from tasuki.engine import devices
from tasuki.engine.blueprint import Blueprint
from tasuki.model.memory import CachePlan
from tasuki.settings import Role, WorkerSettings
from tasuki.sizes import format_size

KERNELS_REMEDY = (
    "Leave out --kernels, --block-size, --quantize and --kv-dtype, or try --kernels reference."
)
MEMORY_REMEDY = (
    "Free some memory, or choose a smaller model, --max-model-len or --kv-cache-size. "
    "--prefill 0 runs one worker fewer."
)


def try_device(name: str) -> None:
    with remedied("Choose another --device. A GPU needs its driver and a CUDA build of torch."):
        devices.open_device(name)


def examine(workers: list[WorkerSettings]) -> Fit:
    """`workers` share a device, and start in this order."""
    try:
        with remedied(KERNELS_REMEDY), capture_logs() as logs:
            one_of_each = {worker.role: worker for worker in workers}
            roles = {role: Blueprint(x, with_weights=False) for role, x in one_of_each.items()}
    except Failure as failure:
        return Fit(
            None, [failure.of("kernels"), Finding("memory", Verdict.SKIPPED, "needs kernels")]
        )
    kernels = roles[workers[0].role].model.kernels
    findings = [Finding("kernels", Verdict.OK, f"{kernels.description} on {kernels.device}")]
    findings += dict.fromkeys(_passed_over(x) for x in logs if x["log_level"] == "warning")
    try:
        with remedied(MEMORY_REMEDY):
            findings += _judge_memory(workers, roles)
    except Failure as failure:
        findings.append(failure.of("memory"))
    return Fit(kernels.page_bytes, findings)


def _judge_memory(workers: list[WorkerSettings], roles: dict[Role, Blueprint]) -> list[Finding]:
    first = roles[workers[0].role]
    if first.device.type == "cuda":
        free = devices.free_gpu_memory(first.device)
        plans = list(_on_a_gpu(workers, roles, free))
    else:
        free, plans = first.settings.host.memory, [roles[x.role].plan_on_host() for x in workers]
    fits = f"the weights are {format_size(first.weight_bytes)}, and {format_size(free)} is free"
    caches = (_cache(roles[x.role], plan) for x, plan in zip(workers, plans, strict=True))
    return [Finding("memory", Verdict.OK, f"{fits} on {first.device}"), *dict.fromkeys(caches)]


def _on_a_gpu(
    workers: list[WorkerSettings], roles: dict[Role, Blueprint], free: int
) -> Iterator[CachePlan]:
    """Each worker finds what those before it have left. They share the weights."""
    first = roles[workers[0].role]
    if first.weight_bytes >= free:
        raise Failure(
            f"too little memory: the weights need {format_size(first.weight_bytes)}, "
            f"and {format_size(free)} is free on {first.device}",
            "The whole model must fit on each GPU: free this one, or choose a smaller model.",
        )
    free -= first.weight_bytes
    for worker in workers:
        blueprint = roles[worker.role]
        plan = blueprint.plan_on_gpu(free, worker.placement)
        free -= blueprint.gpu_working_memory + plan.pages * blueprint.page_bytes
        yield plan


def _cache(blueprint: Blueprint, plan: CachePlan) -> Finding:
    worker, model = blueprint.settings, blueprint.model
    size, tokens = plan.pages * blueprint.page_bytes, plan.pages * model.kernels.page_size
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
