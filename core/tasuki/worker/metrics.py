"""A worker's metrics. They are read from counts that it keeps anyway, so a step pays nothing."""

from collections import Counter
from collections.abc import Iterable
from functools import partial

from prometheus_client import PROCESS_COLLECTOR, ProcessCollector
from prometheus_client.core import Metric

from tasuki.monitoring.exposition import reading, render
from tasuki.wire.v1 import worker_pb2 as pb
from tasuki.worker.worker import Worker

ENGINE_WAIT_S = 1.0  # a stuck engine is when metrics are most needed


async def collect(worker: Worker, process: str) -> str:
    identity = worker.identity
    families = [*await _engine(worker), *_links(worker), *_processes(identity)]
    return render(families, process=process, role=identity.role, model=identity.model_names[0])


async def _engine(worker: Worker) -> list[Metric]:
    backlog_s, load = await worker.backlog_s(ENGINE_WAIT_S), worker.engine.load
    values = {
        "running_requests": ("Requests that have pages.", load.running),
        "waiting_requests": ("Requests that do not have pages yet.", load.waiting),
        "queue_seconds": ("Interactive prompts that are still to be computed.", backlog_s),
        "kv_usage_ratio": ("The share of pages in use.", load.pages_in_use / load.pages_total),
        "steps_total": ("Steps that the engine has run.", load.steps),
        "step_seconds_total": ("The time that they took.", worker.engine.busy_s),
        "computed_tokens_total": ("Tokens that they computed.", load.computed_tokens),
        "guesses_total": ("Of those, tokens that were guessed.", load.guesses),
        "right_guesses_total": ("Guesses that were kept.", load.right_guesses),
        "preemptions_total": ("Times that a request gave up its pages.", load.preemptions),
    }
    pages = {
        ("in_use",): load.pages_in_use,
        ("cached",): load.pages_cached,
        ("free",): load.pages_total - load.pages_in_use - load.pages_cached,
    }
    plain = [reading(name, meaning, {(): value}) for name, (meaning, value) in values.items()]
    return [*plain, reading("kv_pages", "Pages of the KV cache.", pages, "state")]


def _processes(worker: pb.Identity) -> Iterable[Metric]:
    """The memory and processor time of each rank."""
    if not worker.other_ranks:
        return PROCESS_COLLECTOR.collect()
    families: dict[str, Metric] = {}
    for rank in (worker, *worker.other_ranks):
        labels = {"rank": str(rank.rank), "pid": str(rank.pid)}
        for family in ProcessCollector(pid=partial(str, rank.pid), registry=None).collect():
            samples, family.samples = family.samples, []
            merged = families.setdefault(family.name, family)
            merged.samples += [each._replace(labels=labels) for each in samples]
    return families.values()


def _links(worker: Worker) -> list[Metric]:
    links, traffic = worker.links, worker.links.traffic.items()
    kinds = Counter((status.transport or "down",) for status in links.statuses.values())
    values: dict[str, tuple[str, dict[tuple[str], float]]] = {
        "links": ("Links to other workers.", {("down",): 0, **kinds}),
        "transfer_bytes_total": (
            "KV cache that was pulled from other workers.",
            {(name,): each.pages * worker.identity.page_bytes for name, each in traffic},
        ),
        "transfer_seconds_total": (
            "The time that those copies took.",
            {(name,): each.seconds for name, each in traffic},
        ),
        "transfer_failures_total": (
            "Handoffs that failed, and so were computed here.",
            {(name,): each.failures for name, each in traffic},
        ),
    }
    return [reading(name, meaning, each, "transport") for name, (meaning, each) in values.items()]
