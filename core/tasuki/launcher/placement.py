"""How many workers of each role there are, and on which devices."""

import re
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path

from tasuki.errors import StartupError
from tasuki.settings import EngineOptions, Placement, Role, Split

DRIVER_FILES = Path("/dev/nvidiactl"), Path("/dev/dxg")  # Linux's, and WSL's
GPUS_FOR_EACH_PREFILL = 3  # in chat, writing an answer takes more of a GPU than reading its prompt
# On a shared GPU. Decode keeps pages for a whole answer, and prefill only while it is at work.
MEMORY_WEIGHTS = {Role.DECODE: 5, Role.PREFILL: 1}

Devices = tuple[str, ...]  # of one worker, by rank
Places = list[tuple[Role, Placement]]


@dataclass(frozen=True)
class Wishes:
    """The operator's. None and () leave it to us."""

    device: str = "auto"
    prefill: int | None = None
    decode: int | None = None
    prefill_devices: tuple[int, ...] = ()
    decode_devices: tuple[int, ...] = ()


def choose_workers(wishes: Wishes, options: EngineOptions) -> Places:
    """For this machine."""
    if options.split is Split.ALWAYS and wishes.prefill == 0:
        raise StartupError("--split always needs a prefill worker, but --prefill is 0")
    gpus = 0 if wishes.device == "cpu" else count_gpus()
    return place_workers(wishes, gpus, options.tensor_parallel)


def has_gpu_driver() -> bool:
    return any(file.exists() for file in DRIVER_FILES)


def count_gpus() -> int:
    """Those that torch can use. It is asked in another process, and only if there is a driver."""
    if not has_gpu_driver():
        return 0
    ask = "import torch; print(torch.cuda.device_count())"
    answer = subprocess.run([sys.executable, "-P", "-c", ask], capture_output=True, text=True)
    return int(answer.stdout.split()[-1]) if answer.returncode == 0 else 0


def place_alone(device: str, ranks: int) -> Placement:
    """For a worker that is started by itself."""
    gpus = count_gpus() if device == "auto" or (ranks > 1 and device != "cpu") else 0
    if device == "auto":
        device = "cuda:0" if gpus else "cpu"
    return _on(_devices_from(device, ranks, gpus))


def place_workers(wishes: Wishes, gpus: int, ranks: int = 1) -> Places:
    """In the order in which those that share a GPU must start: decode first."""
    named = wishes.prefill_devices + wishes.decode_devices
    if named and wishes.device not in ("auto", "cuda"):
        raise StartupError(f"--device {wishes.device} cannot be given with a list of devices")
    if named and max(named) >= gpus:
        raise StartupError(f"there is no GPU {max(named)}: torch can use {gpus} on this machine")
    if gpus and wishes.device in ("auto", "cuda"):
        workers = _spread(wishes, gpus, ranks)
    else:
        devices = _devices_from("cpu" if wishes.device == "auto" else wishes.device, ranks, gpus)
        prefill = 1 if wishes.prefill is None else wishes.prefill
        workers = [(Role.DECODE, devices)] * (wishes.decode or 1)
        workers += [(Role.PREFILL, devices)] * prefill
    return [(role, _placement(workers[index:])) for index, (role, _) in enumerate(workers)]


def _devices_from(first: str, ranks: int, gpus: int) -> Devices:
    """Ranks share the CPU, and otherwise take the GPUs that follow the first."""
    if ranks == 1 or first == "cpu":
        return (first,) * ranks
    if not (gpu := re.fullmatch("cuda(?::([0-9]+))?", first)):
        raise StartupError(f"--tensor-parallel runs on cpu or cuda, and not on --device {first}")
    start = int(gpu[1] or 0)
    if start + ranks > gpus:
        raise StartupError(
            f"--tensor-parallel {ranks} needs GPUs {start} to {start + ranks - 1}, "
            f"and torch can use {gpus} on this machine"
        )
    return _grouped(range(start, start + ranks), ranks)[0]


def _grouped(gpus: Sequence[int], ranks: int) -> list[Devices]:
    """For as many workers as they are enough for."""
    names = [f"cuda:{gpu}" for gpu in gpus]
    return [tuple(names[end - ranks : end]) for end in range(ranks, len(names) + 1, ranks)]


def _named_groups(wishes: Wishes, ranks: int) -> tuple[list[Devices], list[Devices]]:
    """Prefill's, and decode's. Workers that share a GPU share its weights, so it has one shard."""
    if len(wishes.prefill_devices) % ranks or len(wishes.decode_devices) % ranks:
        raise StartupError(
            f"with --tensor-parallel {ranks}, a list of devices needs {ranks} GPUs for each worker"
        )
    prefill, decode = (_grouped(x, ranks) for x in (wishes.prefill_devices, wishes.decode_devices))
    uses = Counter(device for group in dict.fromkeys(prefill + decode) for device in group)
    if reused := [device for device, count in uses.items() if count > 1]:
        raise StartupError(
            f"{reused[0]} is named for two ranks: each needs a GPU of its own, and workers can "
            "share only the same GPUs in the same order"
        )
    return prefill, decode


def _spread(wishes: Wishes, gpus: int, ranks: int) -> list[tuple[Role, Devices]]:
    """A role with no count takes the GPUs that the other leaves, or shares if there are none."""
    _devices_from("cuda", ranks, gpus)  # there must be enough for one worker
    for_prefill, for_decode = _named_groups(wishes, ranks)
    named = wishes.prefill_devices + wishes.decode_devices
    unnamed = _grouped([gpu for gpu in range(gpus) if gpu not in named], ranks)
    every = sorted({*for_prefill, *for_decode, *unnamed})
    prefill = len(for_prefill) or None if wishes.prefill is None else wishes.prefill
    decode = wishes.decode or len(for_decode) or None
    if prefill is None:
        left = len(unnamed) if for_decode else len(every) - (decode or 0)
        prefill = max(1, left if decode else len(every) // GPUS_FOR_EACH_PREFILL)
    decode = decode or max(1, len(unnamed) if for_prefill else len(every) - prefill)
    others = cycle(unnamed or every)
    placed = {}
    for role, count, own in (
        (Role.PREFILL, prefill, for_prefill),
        (Role.DECODE, decode, for_decode),
    ):
        source = cycle(own) if own else others
        placed[role] = [(role, next(source)) for _ in range(count)]
    return placed[Role.DECODE] + placed[Role.PREFILL]


def _placement(remaining: list[tuple[Role, Devices]]) -> Placement:
    """For the first of these."""
    role, devices = remaining[0]
    if not devices[0].startswith("cuda"):
        return _on(devices)
    sharing = [MEMORY_WEIGHTS[other] for other, where in remaining if where == devices]
    return _on(devices, MEMORY_WEIGHTS[role] / sum(sharing), followers=len(sharing) - 1)


def _on(devices: Devices, share: float = 1.0, followers: int = 0) -> Placement:
    first, *others = (Placement(device, share, followers) for device in devices)
    return replace(first, other_ranks=tuple(others))
