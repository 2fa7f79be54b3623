"""Which workers go on which GPUs, and how those that share one start and stop."""

import asyncio
import os
import signal
import sys
from types import SimpleNamespace

import psutil
import pytest

from tasuki.child import Started
from tasuki.engine.devices import open_device
from tasuki.errors import StartupError
from tasuki.launcher.placement import Wishes, place_workers
from tasuki.launcher.serve import _with_loan
from tasuki.launcher.supervisor import Supervised
from tasuki.model.memory import gpu_allowance
from tasuki.settings import GpuHandle, Loan, WorkerSettings
from tests.support.engines import until

pytestmark = pytest.mark.hostonly


@pytest.mark.parametrize(
    ("gpus", "wishes", "prefill", "decode"),
    [
        (0, {}, "cpu", "cpu"),
        (4, {"device": "cpu", "decode": 2}, "cpu", "cpu cpu"),
        (4, {"device": "cuda:2"}, "2", "2"),
        (1, {}, "0", "0"),
        (2, {}, "0", "1"),
        (4, {"device": "cuda"}, "0", "1 2 3"),
        (8, {}, "0 1", "2 3 4 5 6 7"),
        (4, {"prefill": 0}, "", "0 1 2 3"),
        (4, {"decode": 1}, "0 1 2", "3"),
        (4, {"prefill": 1, "decode": 1}, "0", "1"),
        (2, {"prefill": 2}, "0 1", "0"),
        (4, {"prefill_devices": (0, 1), "decode_devices": (2, 3)}, "0 1", "2 3"),
        (4, {"prefill_devices": (3,)}, "3", "0 1 2"),
        (4, {"decode_devices": (0, 2)}, "1 3", "0 2"),
        (2, {"decode_devices": (1,), "prefill": 0}, "", "1"),
        (2, {"decode_devices": (0, 1)}, "0", "0 1"),
    ],
)
def test_workers_fill_the_gpus(gpus, wishes, prefill, decode):
    placed = place_workers(Wishes(**wishes), gpus)
    for role, expected in (("prefill", prefill), ("decode", decode)):
        devices = [where.device.removeprefix("cuda:") for which, where in placed if which == role]
        assert devices == expected.split()


@pytest.mark.parametrize(
    ("gpus", "wishes", "prefill", "decode"),
    [
        (0, {}, "cpu,cpu", "cpu,cpu"),
        (2, {}, "0,1", "0,1"),
        (5, {}, "0,1", "2,3"),
        (8, {}, "0,1", "2,3 4,5 6,7"),
        (4, {"prefill": 0}, "", "0,1 2,3"),
        (4, {"device": "cuda:1"}, "1,2", "1,2"),
        (4, {"prefill_devices": (3, 1)}, "3,1", "0,2"),
        (3, {"decode_devices": (2, 1)}, "2,1", "2,1"),
        (6, {"prefill_devices": (0, 1), "decode_devices": (2, 3, 4, 5)}, "0,1", "2,3 4,5"),
    ],
)
def test_workers_of_two_ranks_fill_the_gpus(gpus, wishes, prefill, decode):
    placed = place_workers(Wishes(**wishes), gpus, ranks=2)
    for role, expected in (("prefill", prefill), ("decode", decode)):
        own = (where.ranks for which, where in placed if which == role)
        devices = [",".join(x.device.removeprefix("cuda:") for x in ranks) for ranks in own]
        assert devices == expected.split()


@pytest.mark.parametrize(
    ("gpus", "wishes", "why"),
    [
        (1, {}, "needs GPUs 0 to 1, and torch can use 1"),
        (4, {"device": "cuda:3"}, "needs GPUs 3 to 4"),
        (4, {"device": "mps"}, "runs on cpu or cuda"),
        (4, {"decode_devices": (0, 1, 2)}, "needs 2 GPUs for each worker"),
        (4, {"decode_devices": (1, 1)}, "cuda:1 is named for two ranks"),
        (4, {"decode_devices": (0, 1), "prefill_devices": (1, 0)}, "in the same order"),
    ],
)
def test_ranks_that_cannot_have_a_gpu_each_are_refused(gpus, wishes, why):
    with pytest.raises(StartupError, match=why):
        place_workers(Wishes(**wishes), gpus, ranks=2)


def test_on_shared_gpus_each_rank_borrows_from_the_same_rank():
    (_, decode), (role, prefill) = place_workers(Wishes(), gpus=2, ranks=2)
    assert [(rank.followers, rank.share) for rank in decode.ranks] == [(1, 5 / 6)] * 2
    loans = [Loan(GpuHandle(b"", offset, 1), b"") for offset in range(2)]
    settings = WorkerSettings(role, role, (), "", None, prefill, None, None)
    lent = _with_loan(settings, SimpleNamespace(started=Started("", loans=loans))).placement
    assert [(x.device, x.loan) for x in lent.ranks] == [("cuda:0", loans[0]), ("cuda:1", loans[1])]


def test_on_one_gpu_decode_starts_first_and_the_two_caches_take_all_that_is_spare():
    (first, decode), (_, prefill) = place_workers(Wishes(), gpus=1)
    assert (first, decode.followers, prefill.followers) == ("decode", 1, 0)
    free, working = 66 << 30, 3 << 30
    taken = gpu_allowance(free, working, decode).usual
    assert (taken >> 30, gpu_allowance(free - working - taken, working, prefill).usual >> 30) == (
        50,
        10,
    )
    with pytest.raises(StartupError, match="too little memory"):
        gpu_allowance(5 << 30, working, decode)


def test_an_allocator_whose_memory_cannot_be_shared_is_refused(monkeypatch):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "max_split_size_mb:64, expandable_segments: True")
    with pytest.raises(
        StartupError, match="remove expandable_segments:True from PYTORCH_ALLOC_CONF"
    ):
        open_device("cuda:0")


CHILD = """
import asyncio, os
from tasuki.child import Started, run_child

async def main(settings, parent):
    parent.report(Started(str(os.getpid()), status={"lender": settings}))
    await asyncio.Event().wait()

run_child(main, str)
"""


async def test_a_borrower_runs_only_while_its_lender_does(tmp_path, monkeypatch):
    (tmp_path / "sleeper.py").write_text(CHILD)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    lender = Supervised("lender", "sleeper", str, lambda: None)
    borrower = Supervised(
        "borrower", "sleeper", lambda: lender.started.address, lambda: None, needs=lender
    )

    async def pids(after=None):
        await until(lambda: borrower.started and int(borrower.started.address) != after)
        assert borrower.started.status["lender"] == lender.started.address
        return int(lender.started.address), int(borrower.started.address)

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(each.keep_running()) for each in (borrower, lender)]
        first = await pids()
        os.kill(first[1], signal.SIGKILL)
        second = await pids(after=first[1])
        os.kill(second[0], signal.SIGKILL)
        third = await pids(after=second[1])
        assert first[0] == second[0] != third[0] and not psutil.pid_exists(second[1])
        for task in tasks:
            task.cancel()
