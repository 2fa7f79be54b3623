"""What the doctor and its probes say to each other."""

from dataclasses import dataclass

from msgspec import Raw, Struct

from tasuki.doctor.findings import Finding
from tasuki.launcher.placement import Wishes
from tasuki.settings import ClusterOptions, EngineOptions, Tls, TransportChoice


class Question(Struct):
    check: str  # MODULE.FUNCTION, within `checks`
    subject: Raw


class Answer(Struct, tag=True):
    content: Raw


class Refusal(Struct, tag=True):
    detail: str
    remedy: str
    crashed: bool = False


@dataclass(frozen=True)
class Setup:
    """As `serve` would be given it."""

    model: str
    wishes: Wishes
    engine: EngineOptions
    cluster: ClusterOptions


@dataclass(frozen=True)
class ModelFound:
    folder: str
    engine: EngineOptions  # with any draft's folder
    findings: list[Finding]


@dataclass(frozen=True)
class Fit:
    page_bytes: int | None
    findings: list[Finding]


@dataclass(frozen=True)
class Pool:
    """One end of a trial link."""

    device: str
    pages: int
    page_bytes: int
    transport: TransportChoice
    secret: str
    tls: Tls | None


class Offer(Struct, tag=True):
    address: str
    identity: bytes  # a serialized Identity


@dataclass(frozen=True)
class Pull:
    into: Pool
    offer: Offer


class Moved(Struct, tag=True):
    transport: TransportChoice
    why: str
    bytes_a_second: float


class NoLink(Struct, tag=True):
    why: str
