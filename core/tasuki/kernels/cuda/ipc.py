"""One process's GPU memory, opened by another, through the CUDA driver."""

import ctypes
import importlib
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from tasuki.settings import GpuHandle

HANDLE_BYTES = 64


class DriverError(OSError):
    pass


def _driver() -> Any:
    """cuda-bindings comes with torch's CUDA builds."""
    try:
        return importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        raise DriverError(f"cuda-bindings cannot be loaded: {error}") from None


def _call(name: str, *arguments: object) -> list[Any]:
    status, *results = getattr(_driver(), name)(*arguments)
    if status:
        raise DriverError(f"{name} gave {status.name}")
    return list(results)


class Context:
    """The context that torch uses on a GPU. The driver's calls need it, on whichever thread."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        (gpu,) = _call("cuDeviceGet", device.index)
        (self._context,) = _call("cuDevicePrimaryCtxRetain", gpu)

    def call(self, name: str, *arguments: object) -> list[Any]:
        _call("cuCtxSetCurrent", self._context)
        return _call(name, *arguments)

    def export(self, block: Tensor) -> GpuHandle:
        """A handle covers a whole allocation, of which torch may have given `block` only a part."""
        base, _ = self.call("cuMemGetAddressRange", block.data_ptr())
        (handle,) = self.call("cuIpcGetMemHandle", base)
        content = ctypes.string_at(handle.getPtr(), HANDLE_BYTES)
        return GpuHandle(content, block.data_ptr() - int(base), block.nbytes)


class Mapping:
    """Another process's block. If that is on another GPU, the two must have peer access."""

    def __init__(self, context: Context, exported: GpuHandle) -> None:
        driver = _driver()
        handle = driver.CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), exported.handle.ljust(HANDLE_BYTES), HANDLE_BYTES)
        flags = int(driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
        (self._base,) = context.call("cuIpcOpenMemHandle", handle, flags)
        self._context = context
        self._address = int(self._base) + exported.offset
        self._size = exported.size
        # Of its own, and not blocked by the default stream, so that copies run beside steps.
        flags = int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        (self._stream,) = context.call("cuStreamCreate", flags)

    def copy(self, runs: Sequence[tuple[int, Tensor]]) -> None:
        """Fill each tensor from its offset. However it ends, no copy is still running."""
        try:
            for offset, target in runs:
                if not 0 <= offset <= self._size - target.nbytes:
                    raise DriverError("the peer has no such memory")
                source = self._address + offset
                self._context.call(
                    "cuMemcpyAsync", target.data_ptr(), source, target.nbytes, self._stream
                )
        finally:
            self._context.call("cuStreamSynchronize", self._stream)

    def as_tensor(self) -> Tensor:
        """The block itself, if it is on our own GPU. It must then never be closed."""
        layout = {"shape": (self._size,), "typestr": "|u1", "data": (self._address, False)}
        described = SimpleNamespace(__cuda_array_interface__=layout | {"version": 2})
        return torch.as_tensor(described, device=self._context.device)

    def close(self) -> None:
        self._context.call("cuStreamDestroy", self._stream)
        self._context.call("cuIpcCloseMemHandle", self._base)
