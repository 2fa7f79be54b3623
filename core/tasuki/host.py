"""What this machine, or this container, lets us use."""

import ctypes
import gc
import math
import os
import resource
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
PR_SET_PDEATHSIG = 1


def usable_cores() -> int:
    """Physical cores, less any that an affinity mask or a CPU quota rules out."""
    allowed = len(os.sched_getaffinity(0))
    limits = [allowed, psutil.cpu_count(logical=False) or allowed]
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


def settle_memory() -> None:
    """For when loading is done. A full collection would otherwise walk all that was loaded, in the
    middle of a stream, and glibc would keep what the compiler and the parsers have freed."""
    gc.collect()
    gc.freeze()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def allow_many_connections() -> None:
    """Each takes a descriptor, and the usual soft limit is only 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def end_with_parent(signal: int) -> None:
    """For a child to call before it becomes another program."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal)


def anonymous_file(label: str) -> int:
    """A file that processes can share, and that vanishes with the last of them.

    It has no name to leave behind, and does not count against the size of /dev/shm.
    """
    return os.memfd_create(f"tasuki-{label}")


def shared_file(label: str) -> int:
    """The anonymous file with this label that any process of this user has open, or a new one."""
    with _one_at_a_time(label):
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):  # it has exited, or is not ours to look at
                if process.stat().st_uid == os.getuid() and (file := _open_in(process, label)):
                    return file
        return anonymous_file(label)


def _open_in(process: Path, label: str) -> int | None:
    for link in (process / "fd").iterdir():
        with suppress(FileNotFoundError):
            if str(link.readlink()) == f"/memfd:tasuki-{label} (deleted)":
                return os.open(link, os.O_RDWR)
    return None


@contextmanager
def _one_at_a_time(label: str) -> Iterator[None]:
    """An abstract socket is a lock that leaves nothing behind. Going on without it wastes memory
    at worst, so the wait is short."""
    with socket.socket(socket.AF_UNIX) as lock:
        for _ in range(200):
            with suppress(OSError):
                lock.bind(f"\0tasuki-{os.getuid()}-{label}")
                break
            time.sleep(0.01)
        yield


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
