"""What the ranks of one worker do together, on torch.distributed. All make the same calls in the
same order. On a GPU a call is only queued, behind the work before it."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

from tasuki.errors import StartupError
from tasuki.model.memory import CachePlan
from tasuki.settings import Shard

# Ranks load at different speeds, and it is for our own watchdog to say when one is stuck.
PATIENCE = timedelta(days=7)
OBITUARY_S = 5.0
TRIAL_FLOATS = 1 << 20  # enough for NCCL to take its buffers before the free memory is measured


@dataclass(frozen=True)
class Wiring:
    """How a rank reaches the others."""

    shard: Shard
    meeting: int  # an anonymous file, in which they find each other with no port
    steps: Sequence[Connection]  # rank 0 has one to each of the others. They carry only bytes


@contextmanager
def losing_ranks_quietly() -> Iterator[None]:
    """A rank's death is also an error here. This leaves time for the thread that is watching that
    rank to end the process, with the real reason."""
    try:
        yield
    except (RuntimeError, OSError, EOFError):
        time.sleep(OBITUARY_S)
        raise


@contextmanager
def _starting_patient_threads() -> Iterator[None]:
    """Threads that are started within never take a core from the one that woke them. When gloo's
    do, a small sum takes four times as long."""
    policy, parameters = os.sched_getscheduler(0), os.sched_getparam(0)
    if policy == os.SCHED_OTHER:
        os.sched_setscheduler(0, os.SCHED_BATCH, parameters)
    try:
        yield
    finally:
        os.sched_setscheduler(0, policy, parameters)


def backend_for(device: torch.device) -> str:
    name = "nccl" if device.type == "cuda" else "gloo"
    if not (dist.is_available() and dist.is_backend_available(name)):
        raise StartupError(f"--tensor-parallel needs {name}, which this build of torch lacks")
    return name


class Group:
    def __init__(self, wiring: Wiring, device: torch.device) -> None:
        """Waits for every rank."""
        self.shard, self.steps = wiring.shard, wiring.steps
        backend, (rank, ranks) = backend_for(device), (self.shard.rank, self.shard.of)
        # Left alone, both listen on the address of the machine's name, with no authentication.
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        self._store = dist.FileStore(f"/proc/self/fd/{wiring.meeting}", ranks)  # type: ignore[attr-defined]
        self._store.set_timeout(PATIENCE)
        self._nothing = torch.zeros(1, device=device)
        trial = torch.ones(TRIAL_FLOATS, device=device)
        try:
            with losing_ranks_quietly():
                gpu = device if device.type == "cuda" else None
                with nullcontext() if gpu else _starting_patient_threads():
                    dist.init_process_group(
                        backend, None, PATIENCE, ranks, rank, self._store, device_id=gpu
                    )
                dist.all_reduce(trial)
        except RuntimeError as error:
            reason = " ".join(str(error).split())
            raise StartupError(f"the ranks cannot reach each other: {reason}") from None
        if not trial.eq(ranks).all():  # some machines allow peer copies, and then deliver zeros
            raise StartupError(f"a trial sum over the ranks by {backend} came out wrong")

    def agree(self, plan: CachePlan, kernels: str) -> CachePlan:
        """The cache that every rank has room for. With other kernels, one might replay a padded
        graph where another does not, and their sums would not match."""
        self._store.set(f"plan-{self.shard.rank}", msgspec.json.encode((plan, kernels)).decode())
        offers = [
            msgspec.json.decode(self._store.get(f"plan-{rank}"), type=tuple[CachePlan, str])
            for rank in range(self.shard.of)
        ]
        if len(kinds := dict.fromkeys(kind for _, kind in offers)) > 1:
            raise StartupError(f"the ranks have different kernels: {' and '.join(kinds)}")
        return min(offer for offer, _ in offers)

    def reduce(self, tensor: Tensor) -> None:
        with losing_ranks_quietly():
            dist.all_reduce(tensor)

    def broadcast(self, tensor: Tensor) -> None:
        """From rank 0."""
        with losing_ranks_quietly():
            dist.broadcast(tensor, 0)

    def meet(self) -> None:
        """Later work waits for every rank's earlier work. On a GPU, the host does not."""
        self.reduce(self._nothing)
