"""`tasuki doctor`, with real probes, a real Redis and real failures."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import threading
from contextlib import closing, contextmanager
from types import SimpleNamespace

import psutil
import pytest
import torch

from tasuki.directory import Directory
from tasuki.doctor.bundle import censor
from tasuki.doctor.checks.link import time_pulls
from tasuki.doctor.examination import Examination
from tasuki.doctor.findings import Failure
from tasuki.doctor.messages import Setup
from tasuki.doctor.probe import Probe
from tasuki.launcher.placement import Wishes
from tasuki.settings import (
    ClusterOptions,
    EightBit,
    EngineOptions,
    KernelChoice,
    Registration,
    Split,
    Tls,
    TransportChoice,
)
from tasuki.sizes import format_size
from tests.support.certificates import write_certificates
from tests.support.checkpoints import SMOL, edit_json
from tests.support.cluster import PASSWORD, SECRET, Redis
from tests.support.doctor import run_doctor, verdicts
from tests.support.server import TASUKI, wait_for

ON_THE_CPU = Wishes("cpu")


@pytest.fixture(scope="module")
def examine(scripted_folder):
    """All with the same two probes, so that torch is imported once."""
    with closing(Probe(120)) as probe, closing(Probe(120)) as peer:

        def make(model=scripted_folder, wishes=ON_THE_CPU, cluster=None, probe=probe, **engine):
            setup = Setup(str(model), wishes, EngineOptions(**engine), cluster or ClusterOptions())
            return Examination(setup, probe, peer)

        yield make


@pytest.fixture
def folder(scripted_folder, tmp_path):
    return shutil.copytree(scripted_folder, tmp_path / "model")


class Indiscreet(Redis):
    """It knows no AUTH, and its error quotes the password that came with that."""

    def __init__(self):
        super().__init__("--rename-command", "AUTH", "", "--rename-command", "HELLO", "")

    def _answers(self):
        with socket.socket() as caller:
            return caller.connect_ex(("127.0.0.1", self.port)) == 0


@contextmanager
def redis(kind=Redis):
    server = kind().start()
    try:
        yield server
    finally:
        server.stop()


def by_check(*steps):
    findings = [finding for step in steps for finding in step]
    assert all(each.remedy for each in findings if each.verdict in ("failed", "warning"))
    return {finding.check: finding for finding in findings}


def fitting(examination):
    return by_check(examination.model(), examination.fit())


def failures(found):
    return {check: each.detail for check, each in found.items() if each.verdict == "failed"}


def probes_of(pid):
    return [x for x in psutil.Process(pid).children() if "tasuki.doctor" in x.cmdline()]


def test_a_good_machine_passes_and_no_weights_are_fetched(tmp_path):
    result = run_doctor(SMOL, env=os.environ | {"HF_HUB_CACHE": str(tmp_path), "COLUMNS": "80"})
    assert result.returncode == 0 and result.stdout.endswith("\nReady to serve.\n"), result.stdout
    assert list(tmp_path.rglob("config.json")) and not list(tmp_path.rglob("*.safetensors"))
    assert max(map(len, result.stdout.splitlines())) <= 80
    for row in (
        "ok model supported: 134.5M parameters, context of up to 8,192 tokens",
        "- gpus ",
        "ok kernels numba on cpu",
        "ok shared memory ",
        "ok redis serve can start its own",
        "ok transport shm ",
        "- cuda-ipc the pages are not in GPU memory",
        *(rf"ok {name} [\d.]+ \w+/s \(\d+ pages of .*? verified\)" for name in ("shm", "grpc")),
        r"ok nixl [\d.]+ \w+/s",
    ):
        assert re.search(row, " ".join(result.stdout.split()))


def test_failures_hide_nothing_else_and_the_bundle_has_no_secrets(folder):
    edit_json(folder / "config.json", architectures=["MambaForCausalLM"])
    secrets = {"TASUKI_API_KEY": "key-one key-two", "HF_TOKEN": "hf_token", "OTHER": "private"}
    secrets |= {"TASUKI_CLUSTER_SECRET": SECRET}
    with redis(Indiscreet) as server:
        options = "--json", "--redis", server.url, "--max-num-seqs", 7
        result = run_doctor(folder, *options, env=os.environ | secrets)
    bundle, found = json.loads(result.stdout), verdicts(result)
    assert result.returncode == 1
    assert [check for check in found if found[check] == "failed"] == ["model", "redis"]
    assert (found["memory"], found["shm"], found["grpc"]) == ("skipped", "ok", "ok")
    assert "MambaForCausalLM is not supported" in bundle["findings"][0]["detail"]
    assert bundle["versions"]["torch"] == torch.__version__ and bundle["machine"]["usable_cores"]
    assert bundle["options"]["engine"]["max_num_seqs"] == 7
    for secret in (PASSWORD, *" ".join(secrets.values()).split()):
        assert secret not in result.stdout


def test_the_cache_and_context_are_those_that_serve_then_has(examine, scripted):
    found, context = fitting(examine()), scripted.json("/status")["models"][0]["max_model_len"]
    for worker in scripted.workers():
        size = format_size(worker["pages_total"] * worker["page_bytes"])
        tokens = worker["pages_total"] * worker["page_size"]
        expected = f"cache of {size} ({tokens:,} tokens), context of {context:,}"
        assert found[worker["role"]].detail == expected
        assert found["kernels"].detail == f"{worker['kernels']} on {worker['device']}"


@pytest.mark.parametrize(
    ("config", "options", "check", "why"),
    [
        ({"quantization_config": {"quant_method": "awq"}}, {}, "model", "awq quantization"),
        ({"hidden_size": 1 << 20, "intermediate_size": 1 << 24}, {}, "memory", "too little"),
        ({}, {"max_model_len": 70_000}, "model", "own limit is 65536"),
        ({}, {"max_model_len": 60_000, "kv_cache_size": 1 << 16}, "memory", "60000 needs"),
        ({}, {"kv_cache_size": 1 << 50}, "memory", "to spare"),
        ({}, {"block_size": 64}, "kernels", "need --block-size 16"),
        ({}, {"kv_dtype": EightBit.FP8}, "kernels", "use --kv-dtype int8"),
        ({}, {"wishes": Wishes("cpu", prefill=0), "split": Split.ALWAYS}, "workers", "--prefill"),
        ({}, {"wishes": Wishes(decode_devices=(99,))}, "workers", "no GPU 99"),
        ({}, {"wishes": Wishes("cuda:99")}, "cuda:99", "cannot be used"),
    ],
)
def test_what_serve_would_refuse_fails(examine, folder, config, options, check, why):
    edit_json(folder / "config.json", **config)
    found = failures(fitting(examine(folder, **options)))
    assert list(found) == [check] and why in found[check]


def test_a_cache_that_cuts_the_context_is_a_warning(examine):
    found = fitting(examine(kernels=KernelChoice.REFERENCE, kv_cache_size=1 << 16))
    assert found["decode"].verdict == "warning" and not failures(found)


@pytest.mark.parametrize("file", ["tokenizer.json", "model.safetensors"])
def test_a_missing_file_fails_and_the_fit_is_still_told(examine, folder, file):
    (folder / file).unlink()
    found = fitting(examine(folder))
    assert f"has no {file}" in failures(found)["files"] and found["memory"].verdict == "ok"
    assert not failures(fitting(examine(folder, random_weights=True)))


async def test_redis_up_with_strangers_read_only_and_down(examine):
    def finding(url, secret=SECRET):
        return by_check(examine(cluster=ClusterOptions(url, secret)).redis())["redis"]

    with redis() as server:
        directory = Directory(server.url, SECRET)
        await directory.publish(Registration("decode-0", "nowhere"), {}, from_scratch=True)
        await directory.close()
        assert finding(server.url).detail.endswith("works, and lists 1 worker")
        assert "1 worker with another cluster secret" in finding(server.url, "other").detail
        assert server.client.keys() == [b"tasuki:workers"]
        assert "invalid username-password" in finding(server.url.replace(PASSWORD, "no")).detail
        server.client.execute_command("ACL", "SETUSER", "default", "-@write")
        assert "cannot be written" in finding(server.url).detail
    down, malformed = finding(server.url), finding(server.url.replace("redis://", "http://"))
    assert down.verdict == malformed.verdict == "failed"
    assert f"127.0.0.1:{server.port} cannot be used" in down.detail


def test_no_redis_server_is_no_failure(examine, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with closing(Probe(60)) as probe:
        assert by_check(examine(probe=probe).redis())["redis"].verdict == "absent"


def test_a_secret_that_an_error_quotes_is_hidden(monkeypatch):
    monkeypatch.setenv("TASUKI_API_KEY", "one two")
    hide = censor(ClusterOptions("rediss://user:p%40ss@host?ssl_password=pem", "sash"))
    quoted = "'p@ss' p%40ss pem sash two http://me:pw@proxy, but not sashes"
    assert hide(quoted) == "'X' X X X X http://X@proxy, but not sashes".replace("X", "[hidden]")


def test_a_named_transport_must_work_and_so_must_the_certificates(examine, tmp_path):
    for name in ("ours", "theirs"):
        (tmp_path / name).mkdir()
    ours, theirs = (write_certificates(tmp_path / name) for name in ("ours", "theirs"))
    examination = examine(
        cluster=ClusterOptions(tls=Tls(*ours[:2], theirs[2])), transport=TransportChoice.CUDA_IPC
    )
    found = by_check(examination.model(), examination.fit(), examination.links())
    assert list(failures(found)) == ["transport", "grpc"] and found["nixl"].verdict == "ok"
    assert "not in GPU memory" in found["transport"].detail
    assert "--cluster-ca" in found["grpc"].remedy


@pytest.mark.parametrize("fault", ["misplaces", "stops delivering"])
async def test_pages_that_do_not_arrive_intact_fail(fault):
    content, pulls = torch.arange(1, 9, dtype=torch.uint8).view(4, 2), []
    memory = SimpleNamespace(pages=torch.zeros_like(content))

    async def pull(theirs, ours):
        if not pulls or fault == "misplaces":
            memory.pages[ours] = content[ours if fault == "misplaces" else theirs]
        pulls.append(ours)

    with pytest.raises(Failure, match="did not arrive intact"):
        await time_pulls(SimpleNamespace(pull=pull), memory, content)
    assert len(pulls) == (1 if fault == "misplaces" else 2)


@pytest.fixture
def hanging(tmp_path):
    """A model whose config.json never arrives."""
    os.mkfifo(tmp_path / "config.json")
    return tmp_path


@pytest.mark.parametrize(("timeout", "why"), [(3, "did not finish within 3 s"), (60, "(Killed)")])
def test_a_check_that_hangs_or_dies_fails_alone(examine, hanging, timeout, why):
    others = set(probes_of(os.getpid()))

    def new_probes():
        return set(probes_of(os.getpid())) - others

    with closing(Probe(timeout)) as probe:
        if why == "(Killed)":
            threading.Thread(target=lambda: wait_for(new_probes).pop().kill()).start()
        examination = examine(hanging, probe=probe)
        assert why in failures(by_check(examination.model()))["model"] and not new_probes()
        assert by_check(examination.redis())["redis"].verdict == "ok"


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_probe_outlives_the_doctor(hanging, ending):
    command = [*TASUKI, "doctor", hanging]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as doctor:
        with (hanging / "config.json").open("w"):  # which waits until the probe is reading it
            (probe,) = probes_of(doctor.pid)
            doctor.send_signal(ending)
            wait_for(lambda: not probe.is_running() or probe.status() == psutil.STATUS_ZOMBIE)
        assert not doctor.stderr.read() and doctor.wait() != 0


def test_without_torch_the_other_checks_still_run(scripted_folder, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    result = run_doctor(scripted_folder, "--json", env=os.environ | {"PYTHONPATH": str(tmp_path)})
    found = verdicts(result)
    assert (found["model"], found["redis"], found["torch"]) == ("ok", "ok", "failed")
    assert list(found.values()).count("failed") == 1
