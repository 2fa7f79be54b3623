"""The doctor's GPU checks: on a real GPU, and otherwise over stand-ins for torch's answers."""

import json
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tasuki.doctor.checks import fit, gpus
from tasuki.doctor.links import Links
from tasuki.doctor.messages import Moved, Offer, Setup
from tasuki.engine import devices
from tasuki.kernels.cuda import flash
from tasuki.launcher.placement import Wishes, place_workers
from tasuki.model.inventory import parameters
from tasuki.model.spec import read_spec
from tasuki.settings import (
    ClusterOptions,
    EngineOptions,
    HostShare,
    KernelChoice,
    TransportChoice,
    WorkerSettings,
)
from tasuki.transfer.interface import FIRST_CHOICE
from tests.support.devices import needs_gpu
from tests.support.doctor import run_doctor, verdicts
from tests.support.server import Server

LLAMA_8B = Path(__file__).parents[2] / "benchmarks/llama-8b"
GIB = 1 << 30


def tokens_in(detail):
    return int(re.search(r"\(([\d,]+) tokens\)", detail)[1].replace(",", ""))


def settings(folder, gpu_count, **options):
    share, engine = HostShare(2, 8 * GIB), EngineOptions(**options)
    return [
        WorkerSettings(role, role, (), str(folder), share, where, engine, ClusterOptions())
        for role, where in place_workers(Wishes(), gpu_count)
    ]


@needs_gpu
def test_a_real_gpu_passes_and_the_cache_is_near_that_of_serve(tiny):
    options = tiny("llama3-rope"), "--device", "cuda:0", "--block-size", 512
    result = run_doctor(*options, "--json")
    found = verdicts(result)
    assert result.returncode == 0, result.stdout
    assert {found[x] for x in ("driver", "gpus", "memory", "transport", "cuda-ipc", "grpc")} == {
        "ok"
    }
    details = {
        each["check"]: each["detail"] for each in reversed(json.loads(result.stdout)["findings"])
    }
    with Server(*options) as server:
        decode = server.worker("decode")
    assert details["kernels"] == f"{decode['kernels']} on cuda:0"
    tokens = decode["pages_total"] * decode["page_size"]
    assert tokens_in(details["decode"]) == pytest.approx(tokens, rel=0.05)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there are not two GPUs")
def test_pages_are_measured_between_two_gpus(tiny):
    two = "--device", "auto", "--prefill-devices", 1, "--decode-devices", 0
    result = run_doctor(tiny("llama3-rope"), *two, "--json")
    assert "peer access" in verdicts(result) and "cuda:1 to cuda:0, verified" in result.stdout


@pytest.fixture
def driver(monkeypatch, tmp_path):
    version = tmp_path / "version"
    version.write_text("NVRM version: NVIDIA UNIX x86_64 Kernel Module  580.65.06  Sun Jul 27")
    monkeypatch.setattr(gpus, "DRIVER_VERSION", version)
    monkeypatch.setattr(gpus, "has_gpu_driver", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.hostonly
def test_cards_are_grouped_and_an_old_or_lonely_one_is_a_warning(driver, monkeypatch):
    new = SimpleNamespace(name="H100", total_memory=80 * GIB, major=9, minor=0)
    old = SimpleNamespace(name="T4", total_memory=16 * GIB, major=7, minor=5)
    for name, answer in {
        "is_available": lambda: True,
        "device_count": lambda: 3,
        "get_device_properties": [new, new, old].__getitem__,
        "can_device_access_peer": lambda ours, theirs: ours != 2,
    }.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    assert [(each.verdict, each.detail) for each in gpus.examine(Wishes())] == [
        ("ok", "NVIDIA 580.65.06"),
        ("ok", "0, 1: H100, 80 GiB, sm_90"),
        ("warning", "2: T4, 16 GiB, sm_75. The kernels need sm_80"),
        ("warning", "missing for 2 of 3 pairs: 0 and 2; 1 and 2"),
    ]


@pytest.mark.hostonly
def test_a_driver_with_no_usable_gpu_says_why(driver, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "supports CUDA 13.0" in gpus.examine(Wishes())[0].remedy
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "hides every GPU" in gpus.examine(Wishes())[0].detail
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "has no CUDA" in gpus.examine(Wishes())[0].detail


@pytest.mark.hostonly
def test_workers_that_share_a_gpu_divide_what_the_weights_leave(monkeypatch):
    gpu, choose, page_bytes = torch.device("cuda:0"), devices.choose_kernels, 16 << 20
    monkeypatch.setattr(devices, "open_device", lambda _: gpu)
    monkeypatch.setattr(
        devices,
        "choose_kernels",
        lambda wanted: choose(replace(wanted, device=torch.device("meta"))),
    )

    def judge(free):
        monkeypatch.setattr(devices, "free_gpu_memory", lambda _: free)
        return fit.examine(settings(LLAMA_8B, 1, block_size=128)).findings[1:]

    _, decode, prefill = judge(80 * GIB)
    sizes = [tokens_in(each.detail) * page_bytes / 128 for each in (decode, prefill)]
    # The steps take about 3.8 GiB for decode, which has rows for guesses, and 3.5 for prefill.
    assert sizes[0] == pytest.approx(5 * (sizes[1] - 0.3 * GIB), rel=0.01)
    assert sum(sizes) + 2 * parameters(read_spec(LLAMA_8B)) == pytest.approx(
        (80 - 7.4) * GIB, rel=0.01
    )
    assert judge(24 * GIB)[1].verdict == "warning"
    assert "the weights need 15 GiB, and 12 GiB is free" in judge(12 * GIB)[0].detail


@pytest.mark.hostonly
def test_a_kernel_that_fails_its_trial_is_named(tiny, monkeypatch):
    """The real trials, in Triton's interpreter, with a flash-attn that gives zeros."""
    broken = flash.Flash("flash-attn 9", 16, lambda queries, *_: torch.zeros_like(queries), None)
    choose = devices._gpu_operations
    monkeypatch.setattr(flash, "installed", lambda: [broken])
    monkeypatch.setattr(
        devices,
        "_gpu_operations",
        lambda x, *rest: choose(
            replace(x, settings=replace(x.settings, options=EngineOptions())), *rest
        ),
    )
    threads = torch.get_num_threads()
    found = fit.examine(settings(tiny("llama"), 0, kernels=KernelChoice.TRITON)).findings
    torch.set_num_threads(threads)
    assert found[0].detail == "triton, with graphs on cpu"
    assert found[1].verdict == "warning" and "flash-attn 9 attend_prompts" in found[1].detail


@pytest.mark.hostonly
def test_only_the_pair_that_falls_back_is_a_warning():
    source = SimpleNamespace(ask=lambda _check, pool, _answer: Offer(pool.device, b""))

    def pull(_check, order, _answer):
        if (order.offer.address, order.into.device) == ("cuda:0", "cuda:2"):
            return Moved(TransportChoice.GRPC, "cuda-ipc cannot be used: no peer access", 1)
        return Moved(TransportChoice.CUDA_IPC, FIRST_CHOICE, 1)

    setup = Setup("", Wishes(), EngineOptions(), ClusterOptions())
    on = [where.device for _, where in place_workers(Wishes(), 3)]
    good, bad = Links(setup, source, SimpleNamespace(ask=pull), on).choices()
    assert good.verdict == "ok" and good.detail.startswith("cuda:2 to cuda:1, cuda:0 to cuda:1: ")
    assert bad.verdict == "warning" and bad.detail.startswith(
        "cuda:0 to cuda:2: falls back to grpc"
    )


@pytest.mark.hostonly
def test_links_are_tried_between_the_same_ranks():
    tried = []

    def pull(_check, order, _answer):
        tried.append((order.offer.address, order.into.device))
        return Moved(TransportChoice.CUDA_IPC, FIRST_CHOICE, 1)

    source = SimpleNamespace(ask=lambda _check, pool, _answer: Offer(pool.device, b""))
    setup = Setup("", Wishes(), EngineOptions(tensor_parallel=2), ClusterOptions())
    on = [rank.device for _, where in place_workers(Wishes(), 4, 2) for rank in where.ranks]
    list(Links(setup, source, SimpleNamespace(ask=pull), on).choices())
    assert tried == [("cuda:0", "cuda:2"), ("cuda:1", "cuda:3")]
