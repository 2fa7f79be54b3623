"""The checks in order. A failure hides only what cannot be told without it, and says so."""

import secrets
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby

from tasuki import host
from tasuki.doctor.findings import Failure, Finding, Verdict
from tasuki.doctor.links import MEASURED, Links
from tasuki.doctor.messages import Fit, ModelFound, Setup
from tasuki.doctor.probe import Probe
from tasuki.launcher.placement import Places
from tasuki.settings import HostShare, Placement, WorkerSettings

NO_DEVICE = "needs a worker on a usable device"


class Examination:
    def __init__(self, setup: Setup, probe: Probe, peer: Probe) -> None:
        self._setup = setup
        self._probe = probe
        self._peer = peer
        self._memory = host.available_memory()  # as `serve` finds it, before any process starts
        # What later checks need of earlier ones.
        self._folder: str | None = None
        self._places: Places = []
        self._devices: list[str] = []  # of each rank of each worker whose devices work
        self._page_bytes: int | None = None

    def findings(self) -> Iterator[Finding]:
        yield from self.model()
        (torch,) = _contained("torch", partial(self._ask, "library.examine", None))
        yield torch
        for name, step, needs_torch in (
            ("gpus", self.gpus, True),
            ("memory", self.fit, True),
            ("shared memory", self.shared_memory, False),
            ("redis", self.redis, False),
            ("transport", self.links, True),
        ):
            if needs_torch and torch.verdict is Verdict.FAILED:
                yield Finding(name, Verdict.SKIPPED, "needs torch")
            else:
                yield from step()

    def model(self) -> Iterator[Finding]:
        def check() -> list[Finding]:
            found: ModelFound = self._probe.ask("model.examine", self._setup, ModelFound)
            self._folder, self._setup = found.folder, replace(self._setup, engine=found.engine)
            return found.findings

        return _contained("model", check)

    def gpus(self) -> Iterator[Finding]:
        return _contained("gpus", partial(self._ask, "gpus.examine", self._setup.wishes))

    def fit(self) -> Iterator[Finding]:
        yield from _contained("workers", self._place)
        for devices in dict.fromkeys(_devices(where) for _, where in self._places):
            yield from _contained(devices[0], partial(self._fit_on, devices))
        if not (self._folder and self._devices):
            why = NO_DEVICE if self._folder else "needs a usable model"
            yield from (Finding(name, Verdict.SKIPPED, why) for name in ("kernels", "memory"))

    def shared_memory(self) -> Iterator[Finding]:
        def check() -> list[Finding]:
            label = f"doctor-{secrets.token_hex(8)}"
            self._peer.ask("sharing.write", label, None)
            return self._ask("sharing.read", label)

        return _contained("shared memory", check)

    def redis(self) -> Iterator[Finding]:
        return _contained("redis", partial(self._ask, "directory.examine", self._setup.cluster))

    def links(self) -> Iterator[Finding]:
        if not self._devices:
            yield Finding("transport", Verdict.SKIPPED, NO_DEVICE)
            return
        links = Links(self._setup, self._probe, self._peer, self._devices)
        yield from links.choices()
        for name in MEASURED:
            yield from _contained(name, partial(links.speed, name, self._page_bytes))

    def _place(self) -> list[Finding]:
        self._places = self._probe.ask("workers.place", self._setup, Places)
        roles = []
        for role, group in groupby(self._places, key=lambda place: place[0]):
            devices = ["+".join(_devices(where)) for _, where in group]
            roles.append(f"{len(devices)} {role} on {', '.join(dict.fromkeys(devices))}")
        return [Finding("workers", Verdict.OK, "; ".join(roles))]

    def _fit_on(self, devices: tuple[str, ...]) -> list[Finding]:
        self._probe.ask("fit.try_devices", devices, None)
        here = [(role, where) for role, where in self._places if _devices(where) == devices]
        self._devices += devices * len(here)
        if not self._folder:
            return []
        setup, share = self._setup, HostShare(len(self._places) * len(devices), self._memory)
        workers = [
            WorkerSettings(role, role, (), self._folder, share, where, setup.engine, setup.cluster)
            for role, where in here
        ]
        fit: Fit = self._probe.ask("fit.examine", workers, Fit)
        self._page_bytes = self._page_bytes or fit.page_bytes
        return fit.findings

    def _ask(self, check: str, subject: object) -> list[Finding]:
        findings: list[Finding] = self._probe.ask(check, subject, list[Finding])
        return findings


def _devices(worker: Placement) -> tuple[str, ...]:
    return tuple(rank.device for rank in worker.ranks)


def _contained(name: str, check: Callable[[], Iterable[Finding]]) -> Iterator[Finding]:
    try:
        yield from check()
    except Failure as failure:
        yield failure.of(name)
