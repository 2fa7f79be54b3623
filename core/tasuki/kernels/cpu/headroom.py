"""KV memory that is mapped before it is needed.

The first use of a page of memory is a fault, and in a virtual machine those can add a tenth to a
prompt's time. Mapping the whole cache at the start would take memory that may never be used.
"""

import mmap

from torch import Tensor

from tasuki.kernels.cpu.tile import PAGE_SIZE
from tasuki.kernels.interface import Batch

FIRST_TOKENS, FIRST_BYTES = 2048, 24 << 20  # whichever is less
GROWTH = 6  # it grows with the memory in use, up to this many times its first size
BYTES_AT_A_TIME = 256 << 10  # well under a millisecond, for which a request may have to wait


class Headroom:
    """It counts on the pool, which hands out pages that have never been used in order."""

    def __init__(self, pages: Tensor) -> None:
        self._memory = pages.flatten()
        self._page_bytes = pages.shape[1]
        self._first = min(FIRST_TOKENS // PAGE_SIZE * self._page_bytes, FIRST_BYTES)
        self._used = self._mapped = 0

    @property
    def short(self) -> bool:
        wanted = min(self._first + self._used, GROWTH * self._first)
        return self._mapped < min(self._used + wanted, len(self._memory))

    def note(self, batch: Batch) -> None:
        self._used = max(self._used, (int(batch.slots.max()) // PAGE_SIZE + 1) * self._page_bytes)

    def extend(self) -> None:
        """Reading is enough, and is safe whoever else is using the pages."""
        start = max(self._mapped, self._used)
        self._mapped = start + BYTES_AT_A_TIME
        self._memory[start : self._mapped : mmap.PAGESIZE].sum()
