"""The GPUs, their driver, and whether each can reach the others' memory."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path

import torch

from tasuki.doctor.findings import Finding, Verdict
from tasuki.launcher.placement import Wishes, has_gpu_driver
from tasuki.sizes import format_size

DRIVER_VERSION = Path("/proc/driver/nvidia/version")
AMPERE = 8
MOST_PAIRS_NAMED = 6


def examine(wishes: Wishes) -> list[Finding]:
    if not has_gpu_driver():
        return [Finding("gpus", Verdict.ABSENT, "none: this machine has no NVIDIA driver")]
    if wishes.device == "cpu":
        return [Finding("gpus", Verdict.ABSENT, "not used, since --device is cpu")]
    if not torch.cuda.is_available():
        return [Finding("gpus", Verdict.WARNING, *_why_none())]
    count = torch.cuda.device_count()
    return [Finding("driver", Verdict.OK, _driver_version()), *_cards(count), *_peer_access(count)]


def _driver_version() -> str:
    text = DRIVER_VERSION.read_text() if DRIVER_VERSION.exists() else ""
    found = re.search(r" (\d{3}\.[\d.]+) ", text)
    return f"NVIDIA {found[1] if found else 'of an unknown version'}"


def _why_none() -> tuple[str, str]:
    """With its remedy."""
    lead = "there is an NVIDIA driver, but"
    if not torch.version.cuda:
        return f"{lead} torch {torch.__version__} has no CUDA", "Install a CUDA build of torch."
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        return f"{lead} CUDA_VISIBLE_DEVICES={visible} hides every GPU", "Unset that variable."
    return (
        f"{lead} torch finds no GPU: the driver is {_driver_version()}",
        f"Check that nvidia-smi lists one, and that the driver supports CUDA {torch.version.cuda}. "
        "A container must be given its GPUs.",
    )


def _cards(count: int) -> Iterator[Finding]:
    alike: defaultdict[tuple[str, int], list[str]] = defaultdict(list)
    for gpu in range(count):
        card = torch.cuda.get_device_properties(gpu)
        kind = f"{card.name}, {format_size(card.total_memory)}, sm_{card.major}{card.minor}"
        alike[kind, card.major].append(str(gpu))
    for (kind, generation), gpus in alike.items():
        detail = f"{', '.join(gpus)}: {kind}"
        if generation >= AMPERE:
            yield Finding("gpus", Verdict.OK, detail)
        else:
            remedy = "Hide it with CUDA_VISIBLE_DEVICES, or use --kernels reference."
            yield Finding("gpus", Verdict.WARNING, f"{detail}. The kernels need sm_80", remedy)


def _peer_access(count: int) -> Iterator[Finding]:
    reaches = torch.cuda.can_device_access_peer
    pairs = list(combinations(range(count), 2))
    apart = [f"{a} and {b}" for a, b in pairs if not (reaches(a, b) and reaches(b, a))]
    if apart:
        named = "; ".join(apart[:MOST_PAIRS_NAMED]) + "; ..." * (len(apart) > MOST_PAIRS_NAMED)
        yield Finding(
            "peer access",
            Verdict.WARNING,
            f"missing for {len(apart)} of {len(pairs)} pairs: {named}",
            "Choose GPUs that have it with --prefill-devices and --decode-devices "
            "(`nvidia-smi topo -p2p r` shows them), or hand off nothing with --prefill 0.",
        )
    elif pairs:
        yield Finding("peer access", Verdict.OK, "between every two GPUs")
