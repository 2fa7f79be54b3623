"""A device's queue of work: the few things that differ between CUDA and any other device."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor

from tasuki.kernels.interface import Sampled


def activate(device: torch.device) -> None:
    """Triton and UCX use the calling thread's current GPU, wherever their tensors are."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Never waits for the device, and `array` may be changed as soon as this returns."""
    host = torch.from_numpy(array)
    if device.type == "cuda":
        # Torch keeps the pinned copy from being reused until the device has read it.
        return host.pin_memory().to(device, non_blocking=True)
    return host.to(device, copy=True)


def download(tensor: Tensor) -> Callable[[], Tensor]:
    """Begins a copy to the host. The function waits for it, but not for later work."""
    if tensor.device.type != "cuda":
        return tensor.cpu
    return _pinned_copy(tensor)[1]


def _pinned_copy(tensor: Tensor) -> tuple[Callable[[], bool], Callable[[], Tensor]]:
    host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    host.copy_(tensor, non_blocking=True)
    copied = torch.cuda.Event()
    copied.record()

    def wait() -> Tensor:
        copied.synchronize()
        return host

    return copied.query, wait


class Stream(Protocol):
    @property
    def device(self) -> torch.device: ...

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """A function that does `work` again, on the same memory and with the same shapes."""

    def download(self, tokens: Tensor) -> Sampled:
        """Begin to copy them to the host, after all the work so far."""


class PlainStream:
    """For a device with no graphs or events. A step never says that it is done, so the engine
    overlaps its steps here just as it does on a GPU."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        return work

    def download(self, tokens: Tensor) -> Sampled:
        return Sampled(tokens, done=lambda: False, wait=tokens.cpu)


class CudaStream:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        activate(device)
        # Only one graph runs at a time, so all can use the same memory for their activations.
        self._graph_memory = torch.cuda.graph_pool_handle()
        self._capturing = torch.cuda.Stream(device)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        torch.cuda.synchronize(self.device)
        with torch.cuda.stream(self._capturing):
            work()  # compiles kernels and makes cuBLAS's workspace, which a capture may not do
        torch.cuda.synchronize(self.device)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(
            graph, self._graph_memory, self._capturing, capture_error_mode="thread_local"
        ):
            work()
        return graph.replay

    def download(self, tokens: Tensor) -> Sampled:
        return Sampled(tokens, *_pinned_copy(tokens))
