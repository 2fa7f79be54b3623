"""How many workers of each role there are, and on which devices."""

import subprocess
import sys
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

from tasuki.errors import StartupError
from tasuki.settings import EngineOptions, Placement, Role, Split

DRIVER_FILES = Path("/dev/nvidiactl"), Path("/dev/dxg")  # Linux's, and WSL's
GPUS_FOR_EACH_PREFILL = 3  # in chat, writing an answer takes more of a GPU than reading its prompt
# On a shared GPU. Decode keeps pages for a whole answer, and prefill only while it is at work.
MEMORY_WEIGHTS = {Role.DECODE: 5, Role.PREFILL: 1}


@dataclass(frozen=True)
class Wishes:
    """The operator's. None and () leave it to us."""

    device: str = "auto"
    prefill: int | None = None
    decode: int | None = None
    prefill_devices: tuple[int, ...] = ()
    decode_devices: tuple[int, ...] = ()


def choose_workers(wishes: Wishes, options: EngineOptions) -> list[tuple[Role, Placement]]:
    """For this machine."""
    if options.split is Split.ALWAYS and wishes.prefill == 0:
        raise StartupError("--split always needs a prefill worker, but --prefill is 0")
    return place_workers(wishes, 0 if wishes.device == "cpu" else count_gpus())


def has_gpu_driver() -> bool:
    return any(file.exists() for file in DRIVER_FILES)


def count_gpus() -> int:
    """Those that torch can use. It is asked in another process, and only if there is a driver."""
    if not has_gpu_driver():
        return 0
    ask = "import torch; print(torch.cuda.device_count())"
    answer = subprocess.run([sys.executable, "-P", "-c", ask], capture_output=True, text=True)
    return int(answer.stdout.split()[-1]) if answer.returncode == 0 else 0


def place_workers(wishes: Wishes, gpus: int) -> list[tuple[Role, Placement]]:
    """In the order in which those that share a GPU must start: decode first."""
    named = wishes.prefill_devices + wishes.decode_devices
    if named and wishes.device not in ("auto", "cuda"):
        raise StartupError(f"--device {wishes.device} cannot be given with a list of devices")
    if named and max(named) >= gpus:
        raise StartupError(f"there is no GPU {max(named)}: torch can use {gpus} on this machine")
    if gpus and wishes.device in ("auto", "cuda"):
        workers = [(role, f"cuda:{gpu}") for role, gpu in _spread(wishes, gpus)]
    else:
        device = "cpu" if wishes.device == "auto" else wishes.device
        prefill = 1 if wishes.prefill is None else wishes.prefill
        workers = [(Role.DECODE, device)] * (wishes.decode or 1) + [
            (Role.PREFILL, device)
        ] * prefill
    return [(role, _placement(workers[index:])) for index, (role, _) in enumerate(workers)]


def _spread(wishes: Wishes, gpus: int) -> list[tuple[Role, int]]:
    """A role with no count takes the GPUs that the other leaves, or shares if there are none."""
    prefill = len(wishes.prefill_devices) or None if wishes.prefill is None else wishes.prefill
    decode = wishes.decode or len(wishes.decode_devices) or None
    unnamed = [
        gpu for gpu in range(gpus) if gpu not in wishes.prefill_devices + wishes.decode_devices
    ]
    if prefill is None:
        left = len(unnamed) if wishes.decode_devices else gpus - (decode or 0)
        prefill = max(1, left if decode else gpus // GPUS_FOR_EACH_PREFILL)
    decode = decode or max(1, len(unnamed) if wishes.prefill_devices else gpus - prefill)
    others = cycle(unnamed or range(gpus))
    placed = {}
    for role, count, named in (
        (Role.PREFILL, prefill, wishes.prefill_devices),
        (Role.DECODE, decode, wishes.decode_devices),
    ):
        source = cycle(named) if named else others
        placed[role] = [(role, next(source)) for _ in range(count)]
    return placed[Role.DECODE] + placed[Role.PREFILL]


def _placement(remaining: list[tuple[Role, str]]) -> Placement:
    """For the first of these."""
    role, device = remaining[0]
    if not device.startswith("cuda"):
        return Placement(device)
    sharing = [MEMORY_WEIGHTS[other] for other, where in remaining if where == device]
    return Placement(device, MEMORY_WEIGHTS[role] / sum(sharing), followers=len(sharing) - 1)
