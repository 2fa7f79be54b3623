"""The memory of the KV cache, which kernels compute in and transports copy."""

import hashlib
import mmap
import os
from dataclasses import dataclass

import structlog
import torch
from torch import Tensor

from tasuki.host import anonymous_file
from tasuki.kernels.cuda import ipc
from tasuki.settings import GpuHandle

log = structlog.get_logger()


@dataclass(frozen=True)
class PageMemory:
    """One zeroed block, in which each page is contiguous and so is one copy. After the pages is a
    signature of their owner, which a peer reads to prove that its link works."""

    block: Tensor  # uint8
    pages: Tensor  # [pages, page bytes]
    file: int | None = None  # on the host: the anonymous file behind it, named for its owner
    handle: GpuHandle | None = None  # on a GPU

    @staticmethod
    def allocate(count: int, page_bytes: int, device: torch.device, owner: str) -> "PageMemory":
        signature, file, handle = PageMemory.signature(owner), None, None
        size = count * page_bytes + len(signature)
        if device.type == "cpu":
            file = anonymous_file(owner)
            os.ftruncate(file, size)
            block = torch.frombuffer(mmap.mmap(file, size), dtype=torch.uint8)
        else:
            block = torch.zeros(size, dtype=torch.uint8, device=device)
        block[-len(signature) :].copy_(signature)
        if device.type == "cuda":
            try:
                handle = ipc.Context(device).export(block)
            except ipc.DriverError as error:
                log.warning("the pages cannot be shared", why=str(error))
        return PageMemory(block, block[: -len(signature)].view(count, page_bytes), file, handle)

    @staticmethod
    def signature(owner: str) -> Tensor:
        return torch.tensor(list(hashlib.sha256(owner.encode()).digest()), dtype=torch.uint8)
