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
    """One zeroed block, in which each page is contiguous and so is one copy."""

    pages: Tensor  # [pages, page bytes] uint8
    file: int | None = None  # on the host: the anonymous file behind it, named for its owner
    handle: GpuHandle | None = None  # on a GPU: the pages, and then their owner's signature

    @staticmethod
    def allocate(count: int, page_bytes: int, device: torch.device, owner: str) -> "PageMemory":
        size = count * page_bytes
        if device.type == "cpu":
            file = anonymous_file(owner)
            os.ftruncate(file, size)
            block = torch.frombuffer(mmap.mmap(file, size), dtype=torch.uint8)
            return PageMemory(block.view(count, page_bytes), file=file)
        signature = PageMemory.signature(owner)
        block = torch.zeros(size + len(signature), dtype=torch.uint8, device=device)
        block[size:].copy_(signature)
        handle = None
        if device.type == "cuda":
            try:
                handle = ipc.Context(device).export(block)
            except ipc.DriverError as error:
                log.warning("the pages cannot be shared", why=str(error))
        return PageMemory(block[:size].view(count, page_bytes), handle=handle)

    @staticmethod
    def signature(owner: str) -> Tensor:
        return torch.tensor(list(hashlib.sha256(owner.encode()).digest()), dtype=torch.uint8)
