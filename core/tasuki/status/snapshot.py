"""The parts of `/status` that are shown."""

from msgspec import Struct

from tasuki.settings import Role
from tasuki.transfer.interface import FIRST_CHOICE, NAMED_CHOICE


class Model(Struct):
    id: str
    max_model_len: int


class Link(Struct):
    peer: str
    transport: str | None
    reason: str | None
    failures: int

    @property
    def fell_back(self) -> bool:
        return bool(self.transport) and self.reason not in (FIRST_CHOICE, NAMED_CHOICE)


class Worker(Struct):
    id: str
    role: str
    model: str
    device: str
    draining: bool
    running: int
    waiting: int
    pages_in_use: int
    pages_cached: int
    pages_total: int
    last_step_s: float | None
    links: list[Link]

    @property
    def takes_requests(self) -> bool:
        return self.role == Role.DECODE and not self.draining


class Percentiles(Struct):
    p50: float | None
    p99: float | None
    count: int


class Latency(Struct):
    window_s: float
    first_token_ms: Percentiles
    token_gap_ms: Percentiles


class Snapshot(Struct):
    models: list[Model]
    workers: list[Worker]
    refused_workers: dict[str, str]
    silent_workers: list[str]
    redis: str | None
    latency: Latency

    @property
    def can_serve(self) -> bool:
        """Stricter than `/health`: the worker must also have answered just now."""
        return any(worker.takes_requests for worker in self.workers)
