"""What the launcher tells each process that it starts."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import ClassVar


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
    GRPC = "grpc"


class KernelChoice(StrEnum):
    AUTO = "auto"
    TRITON = "triton"
    REFERENCE = "reference"


@dataclass(frozen=True)
class Seat:
    """A worker's place among those that share a machine."""

    BOARD_BYTES: ClassVar = 8  # each seat's word on the board, which is 0 while it is idle

    number: int
    workers: int
    cores: int  # for all of them together
    memory: int  # bytes that were available to all of them, before any started
    board_file: int  # an inherited descriptor: who is using the cores
    weights_file: int  # an inherited descriptor: the packed weights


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
class Placement:
    """Workers on one GPU start in turn, so that each finds how much memory is really free."""

    device: str = "cpu"
    share: float = 1.0  # of the spare memory that it finds on its GPU
    followers: int = 0  # workers that start after it there
    loan: Loan | None = None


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


@dataclass(frozen=True)
class WorkerSettings:
    role: Role
    name: str
    model: str
    folder: str
    seat: Seat
    placement: Placement
    options: EngineOptions
    secret: str = field(repr=False)


@dataclass(frozen=True)
class GatewayOptions:
    served_model_names: tuple[str, ...] = ()
    sampling_defaults: dict[str, float] = field(default_factory=dict)
    sse_keep_alive: float = 15.0


@dataclass(frozen=True)
class GatewaySettings:
    http_socket: int  # an inherited descriptor, already listening
    grpc_address: str
    workers: int  # how many to wait for before saying that the server is ready
    options: GatewayOptions
    secret: str = field(repr=False)
