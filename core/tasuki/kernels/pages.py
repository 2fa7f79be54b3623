"""The memory of the KV cache, which kernels compute in and transports copy."""

import mmap
import os
from dataclasses import dataclass

import torch
from torch import Tensor

from tasuki.host import anonymous_file


@dataclass(frozen=True)
class PageMemory:
    """One zeroed block, in which each page is contiguous and so is one copy."""

    pages: Tensor  # [pages, page bytes] uint8
    file: int | None  # on the host, the anonymous file behind it, which a peer may open

    @staticmethod
    def allocate(count: int, page_bytes: int, device: torch.device, label: str) -> "PageMemory":
        if device.type != "cpu":
            return PageMemory(
                torch.zeros(count, page_bytes, dtype=torch.uint8, device=device), None
            )
        file = anonymous_file(label)
        os.ftruncate(file, count * page_bytes)
        memory = torch.frombuffer(mmap.mmap(file, count * page_bytes), dtype=torch.uint8)
        return PageMemory(memory.view(count, page_bytes), file)
