"""Memory that workers on one machine share, as they do their weights on a CPU."""

import mmap
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tasuki import host
from tasuki.doctor.findings import Failure, Finding, Verdict


@asynccontextmanager
async def write(label: str) -> AsyncIterator[None]:
    try:
        file = host.shared_file(label)
        os.write(file, label.encode())
    except OSError as error:
        raise Failure(
            f"an anonymous file cannot be made: {error}",
            "Allow memfd_create in the container's seccomp profile.",
        ) from None
    yield
    os.close(file)


def read(label: str) -> list[Finding]:
    """In another process, while the first holds the file."""
    with os.fdopen(host.shared_file(label), "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size and mmap.mmap(file.fileno(), size).read() == label.encode():
            detail = "two processes can share it, whatever the size of /dev/shm"
            return [Finding("shared memory", Verdict.OK, detail)]
    detail = "one process cannot open another's, so CPU workers would each copy the weights"
    remedy = "Mount /proc, and let a user's processes read each other's /proc/PID/fd."
    return [Finding("shared memory", Verdict.WARNING, detail, remedy)]
