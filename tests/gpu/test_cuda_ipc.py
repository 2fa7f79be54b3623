"""The `cuda-ipc` transport's own logic, over a driver that works on the host's memory.

`test_serving.py` runs it on a real GPU, where there is one.
"""

import ctypes
from dataclasses import asdict, replace

import pytest
import torch
from cuda.bindings import driver
from structlog.testing import capture_logs

from tasuki.kernels.cuda import ipc
from tasuki.kernels.pages import PageMemory
from tasuki.settings import ClusterOptions, TransportChoice
from tasuki.transfer.choice import Transports
from tasuki.transfer.cuda_ipc import CudaIpcTransport
from tasuki.transfer.interface import Copier, Unusable, consecutive
from tasuki.wire.v1 import worker_pb2 as pb

pytestmark = pytest.mark.hostonly

OK = driver.CUresult.CUDA_SUCCESS
ALLOCATION_OFFSET = 512


class HostDriver:
    """The real package's types. As on a GPU, copies happen only when their stream is waited for."""

    def __init__(self):
        self.queued, self.open, self.delivers, self.opening = [], 0, True, OK

    def __getattr__(self, name):
        real = getattr(driver, name)
        results = {"cuDeviceGet": 1, "cuDevicePrimaryCtxRetain": 1, "cuStreamCreate": 1}.get(
            name, 0
        )
        return real if name.startswith("CU") else lambda *_: (OK, *[0] * results)

    def cuMemGetAddressRange(self, pointer):
        return OK, driver.CUdeviceptr(pointer - ALLOCATION_OFFSET), 0

    def cuIpcGetMemHandle(self, base):
        handle = driver.CUipcMemHandle()
        ctypes.memmove(handle.getPtr() + 56, int(base).to_bytes(8), 8)
        return OK, handle

    def cuIpcOpenMemHandle(self, handle, flags):
        self.open += self.opening is OK
        return self.opening, driver.CUdeviceptr(
            int.from_bytes(ctypes.string_at(handle.getPtr(), 64))
        )

    def cuIpcCloseMemHandle(self, base):
        self.open -= 1
        return (OK,)

    def cuMemcpyAsync(self, target, source, size, stream):
        self.queued.append((target, source, size))
        return (OK,)

    def cuStreamSynchronize(self, stream):
        while self.queued and self.delivers:
            ctypes.memmove(*self.queued.pop(0))
        return (OK,)


@pytest.fixture
def host_driver(monkeypatch):
    stand_in = HostDriver()
    monkeypatch.setattr(ipc, "_driver", lambda: stand_in)
    return stand_in


def worker(name):
    block = torch.cat(
        (torch.randint(256, (8 * 64,), dtype=torch.uint8), PageMemory.signature(name))
    )
    handle = ipc.Context(block.device).export(block)
    identity = pb.Identity(id=name, gpu_pages=pb.GpuHandle(**asdict(handle)))
    return identity, PageMemory(block, block[: 8 * 64].view(8, 64), handle=handle)


async def test_pages_have_arrived_when_a_pull_returns(host_driver):
    (peer, theirs), (_, ours) = worker("peer"), worker("us")
    expected = ours.pages.clone()
    expected[[1, 2, 3, 0]] = theirs.pages[[5, 6, 0, 7]]
    transport = CudaIpcTransport(peer, ours, Copier())
    await transport.pull([5, 6, 0, 7], [1, 2, 3, 0])
    assert ours.pages.equal(expected)
    with pytest.raises(OSError, match="no such memory"):
        await transport.pull([2, 8], [4, 6])
    assert not host_driver.queued
    await transport.close()
    assert host_driver.open == 0


def test_adjacent_pages_are_one_copy():
    assert list(consecutive([5, 6, 7, 1, 2], [0, 1, 3, 4, 5])) == [(5, 0, 2), (7, 3, 1), (1, 4, 2)]
    assert not list(consecutive([], []))


def test_a_link_whose_copies_do_not_arrive_is_not_used(host_driver):
    (peer, _theirs), (_, ours) = worker("silent peer"), worker("us")
    host_driver.delivers = False
    with pytest.raises(Unusable, match="did not arrive"):
        CudaIpcTransport(peer, ours, Copier())
    assert host_driver.open == 0


async def test_falling_back_is_logged_and_shown_with_its_reason(host_driver):
    (peer, _), (_, ours) = worker("peer"), worker("us")
    host_driver.opening = driver.CUresult.CUDA_ERROR_PEER_ACCESS_UNSUPPORTED
    off_the_host = replace(ours, pages=ours.pages.to("meta"))

    def transports(choice):
        return Transports("us", off_the_host, choice, ClusterOptions(), loopback_only=True)

    with capture_logs() as logs:
        chosen = await transports(TransportChoice.AUTO).open("127.0.0.1:1", peer)
    await chosen.transport.close()
    assert chosen.name == "grpc" and "PEER_ACCESS_UNSUPPORTED" in chosen.why
    assert (logs[0]["log_level"], logs[0]["why"]) == ("warning", chosen.why)
    with pytest.raises(Unusable, match="PEER_ACCESS_UNSUPPORTED"):
        await transports(TransportChoice.CUDA_IPC).open("", peer)
