"""What this machine, or this container, lets us use."""

import math
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """Physical cores, less any that an affinity mask or a CPU quota rules out."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for group in _control_groups("cpu"):
        match _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                limits.append(max(1, math.floor(quota / period)))
    return min(limits)


def available_memory() -> int:
    """Bytes that can still be taken without swapping or meeting a container's limit."""
    limits = [psutil.virtual_memory().available]
    for group in _control_groups("memory"):
        for limit in _numbers(group, "memory.max", "memory.limit_in_bytes"):
            words = (group / "memory.stat").read_text().split()
            usage = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            # File pages are left out: the kernel gives them up on demand.
            held = usage.get("anon", usage.get("total_rss", 0)) + usage.get("shmem", 0)
            limits.append(limit - held)
    return min(limits)


def anonymous_file(label: str) -> int:
    """A file that processes can share, and that vanishes with the last of them.

    It has no name to leave behind, and does not count against the size of /dev/shm.
    """
    if hasattr(os, "memfd_create"):
        return os.memfd_create(f"tasuki-{label}")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors, in either version of cgroups."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (CGROUPS / controllers / group for group in (own, *own.parents))


def _numbers(group: Path, *names: str) -> list[int]:
    """The limits in whichever of the files exist. "max" and -1 mean none, and are dropped."""
    files = [group / name for name in names if (group / name).exists()]
    return [int(word) for file in files for word in file.read_text().split() if word.isdigit()]
