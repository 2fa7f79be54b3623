"""What each process is told when it starts."""

from dataclasses import dataclass, field
from enum import StrEnum

CPU_PAGE_SIZE = 16  # tokens


class Role(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"


class Split(StrEnum):
    AUTO = "auto"
    ALWAYS = "always"


class TransportChoice(StrEnum):
    AUTO = "auto"
    CUDA_IPC = "cuda-ipc"
    SHM = "shm"
    NIXL = "nixl"
    GRPC = "grpc"


class KernelChoice(StrEnum):
    AUTO = "auto"
    TRITON = "triton"
    REFERENCE = "reference"


class EightBit(StrEnum):
    INT8 = "int8"
    FP8 = "fp8"


NGRAM, NO_SPECULATION = "ngram", "off"


@dataclass(frozen=True)
class HostShare:
    workers: int  # that are started together, counting each of their ranks
    memory: int  # bytes that were available to all of them, before any started


@dataclass(frozen=True)
class GpuHandle:
    """Lets another process open a block of GPU memory."""

    handle: bytes  # of the allocation that the block is in
    offset: int
    size: int


@dataclass(frozen=True)
class Loan:
    """Weights that are already on a GPU. They last only as long as the worker that loaded them."""

    memory: GpuHandle
    weights_id: bytes


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    of: int = 1


@dataclass(frozen=True)
class Placement:
    """Workers on one GPU start in turn, so that each finds how much memory is really free."""

    device: str = "cpu"
    share: float = 1.0  # of the spare memory that it finds on its GPU
    followers: int = 0  # workers that start after it there
    loan: Loan | None = None
    other_ranks: tuple["Placement", ...] = ()

    @property
    def ranks(self) -> tuple["Placement", ...]:
        return self, *self.other_ranks


@dataclass(frozen=True)
class EngineOptions:
    """The operator's choices. None leaves one to the worker."""

    kernels: KernelChoice = KernelChoice.AUTO
    max_model_len: int | None = None
    kv_cache_size: int | None = None
    block_size: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    split: Split = Split.AUTO
    transport: TransportChoice = TransportChoice.AUTO
    enforce_eager: bool = False
    random_weights: bool = False
    watchdog_timeout: float = 30.0
    quantize: EightBit | None = None
    kv_dtype: EightBit | None = None
    speculate: str = NGRAM
    tensor_parallel: int = 1

    @property
    def draft(self) -> str | None:
        """A model's name, or its folder once that is known."""
        return None if self.speculate in (NGRAM, NO_SPECULATION) else self.speculate


@dataclass(frozen=True)
class Registration:
    """A worker, for as long as that one process lives."""

    id: str
    address: str


@dataclass(frozen=True)
class Tls:
    """The names of PEM files."""

    certificate: str
    key: str
    authority: str | None = None  # if set, the other end must have a certificate from it


@dataclass(frozen=True)
class ClusterOptions:
    redis: str | None = field(default=None, repr=False)
    secret: str = field(default="", repr=False)
    tls: Tls | None = None
    drain_timeout: float = 30.0
    metrics_port: int | None = None
    traces_endpoint: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Endpoint:
    host: str = "127.0.0.1"
    port: int = 0
    advertise: str | None = None


@dataclass(frozen=True)
class WorkerSettings:
    role: Role
    name: str
    model_names: tuple[str, ...]
    folder: str
    host: HostShare
    placement: Placement
    options: EngineOptions
    cluster: ClusterOptions
    endpoint: Endpoint = Endpoint()


@dataclass(frozen=True)
class GatewayOptions:
    served_model_names: tuple[str, ...] = ()
    sampling_defaults: dict[str, float] = field(default_factory=dict)
    sse_keep_alive: float = 15.0
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    tls: Tls | None = None
    max_queued: int | None = None
    max_queue_time: float = 60.0


@dataclass(frozen=True)
class GatewaySettings:
    http_socket: int  # a descriptor that is already listening
    grpc_address: str
    metrics_socket: int | None
    gateways: tuple[str, ...]  # if several share those ports: where they reach each other
    workers: int  # how many to wait for before saying that the server is ready
    options: GatewayOptions
    cluster: ClusterOptions
    number: int = 0  # among `gateways`
