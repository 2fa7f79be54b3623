"""`tasuki serve`: starting, refusing to start, restarting and stopping."""

import os
import pty
import shutil
import signal
import socket
import subprocess
import termios
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import openai
import psutil
import pytest

from tasuki import host
from tasuki.errors import StartupError
from tasuki.model.memory import host_allowance, plan_cache
from tasuki.scheduling.groups import Groups
from tasuki.settings import EngineOptions
from tasuki.sizes import parse_size
from tests.support.checkpoints import SMOL, edit_json, edit_tensors
from tests.support.server import FREE_PORTS, TASUKI, Server, all_gone, refusal, wait_for

SPLIT = "--split", "always"


def linked(server):
    links = [link for worker in server.workers() for link in worker["links"]]
    return len(links) == 2 and all(link["transport"] for link in links)


def test_three_processes_serve_and_the_summary_says_how(smol):
    names = sorted(child.name() == "redis-server" for child in smol.services())
    assert names == [False, False, False, True] and smol.call("/health")[0] == 200
    assert smol.json("/status")["redis"] == "ok"
    for worker in smol.workers():
        assert f"pid {worker['pid']}" in smol.summary
    assert "shm" in smol.summary and "8,192 tokens" in smol.summary
    (curl,) = (line for line in smol.summary.splitlines() if line.startswith("curl"))
    output = subprocess.run(["sh", "-c", curl], capture_output=True, text=True, check=True).stdout
    assert '"content"' in output and output.endswith("data: [DONE]\n\n")


def test_several_gateways_share_both_ports_and_outlive_each_other(tiny):
    with Server(tiny("llama"), "--gateways", 2) as server:
        expected = server.text("abc", max_tokens=4)
        gateways = [x for x in server.children() if "tasuki_gateway" in x.cmdline()]
        ports = {int(address.rpartition(":")[2]) for address in (server.url, server.grpc_address)}
        for gateway in gateways:
            listening = {x.laddr.port for x in gateway.net_connections() if x.status == "LISTEN"}
            assert listening == ports
        for frozen in gateways:
            frozen.suspend()
            assert server.text("abc", max_tokens=4) == expected
            frozen.resume()
        gateways[0].kill()
        assert server.text("abc", max_tokens=4) == expected and len(gateways) == 2


def test_an_idle_worker_maps_some_of_its_cache_but_not_all(tiny):
    with Server(tiny("llama"), "--prefill", 0) as server:
        (worker,) = server.workers()

        def mapped_tokens():
            maps = psutil.Process(worker["pid"]).memory_maps()
            size = sum(each.rss for each in maps if worker["id"] in each.path)
            return size // worker["page_bytes"] * worker["page_size"]

        wait_for(lambda: mapped_tokens() >= 2048)
        assert mapped_tokens() < 4096 < worker["pages_total"] * worker["page_size"]


def test_workers_map_one_copy_of_the_weights(smol):
    def weights_file(worker):
        maps = Path(f"/proc/{worker['pid']}/maps").read_text().splitlines()
        (inode,) = {line.split()[4] for line in maps if "tasuki-weights" in line}
        return inode

    assert len(set(map(weights_file, smol.workers()))) == 1


@pytest.mark.parametrize("option", ["--port", "--grpc-port"])
def test_a_busy_port_is_one_line(scripted_folder, option):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        line = refusal(scripted_folder, option, port := busy.getsockname()[1])
    assert f"{port}: Address already in use" in line and option in line


@pytest.mark.parametrize("model", ["/no/such/folder", "nobody/no-such-model"])
def test_a_missing_model_is_one_line(model):
    assert model in refusal(model, env=os.environ | {"HF_HUB_OFFLINE": "1"})


def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(tmp_path):
    line = refusal("distilbert/distilgpt2", env=os.environ | {"HF_HUB_CACHE": str(tmp_path)})
    assert "GPT2LMHeadModel is not supported" in line
    assert list(tmp_path.rglob("config.json")) and not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--speculate", "n gram"], "`ngram`, `off` or a draft model"),
        (["--speculate", "./mismatched"], "another vocabulary"),
        (["--quantize", "fp8"], "use --quantize int8"),
        (["--kv-dtype", "fp8"], "use --kv-dtype int8"),
        (["--block-size", "64"], "need --block-size 16"),
        (["--quantize", "int8", "--kernels", "reference"], "for the default CPU kernels"),
    ],
)
def test_bad_options_are_refused_before_the_weights_are_downloaded(tiny, tmp_path, options, cause):
    (tmp_path / "mismatched").symlink_to(tiny("llama"))
    hub = tmp_path / "hub"
    environment = os.environ | {"HF_HUB_CACHE": str(hub)}
    assert cause in refusal(SMOL, *options, env=environment, cwd=tmp_path)
    assert not list(hub.rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--kv-cache-size", "900TiB"], "too little memory"),
        (["--kv-cache-size", "16KiB", "--max-model-len", "1000"], "too little memory"),
        (["--max-model-len", "70000"], "the model's own limit is 65536"),
        (["--device", "cuda:99"], "--device cuda:99 cannot be used"),
        (["--override-generation-config", '{"top_p": 5}'], "top_p"),
        (["--device", "auto", "--decode-devices", "99"], "there is no GPU 99"),
        (["--prefill-devices", "0;1"], "not a list of GPUs"),
        (["--transport", "cuda-ipc"], "cuda-ipc cannot be used"),
        (["--prefill", "0", *SPLIT], "needs a prefill worker"),
    ],
)
def test_options_that_cannot_work_are_one_line(scripted_folder, options, cause):
    assert cause in refusal(scripted_folder, *options)


def test_a_model_that_is_too_large_or_damaged_is_one_line(scripted_folder, tmp_path):
    folder = shutil.copytree(scripted_folder, tmp_path / "model")
    edit_tensors(folder / "model.safetensors", {"model.norm.weight": None})
    assert "lacks tensor model.norm.weight" in refusal(folder)
    edit_json(folder / "config.json", intermediate_size=10**10)
    assert "too little memory" in refusal(folder)


def test_the_context_shrinks_to_the_memory_unless_it_was_asked_for():
    def plan(spare, **options):
        allowance = host_allowance(spare + (500 << 20), weights=100 << 20, workers=1)
        return plan_cache(
            EngineOptions(**options), 131_072, allowance, 1 << 20, Groups(16).most_pages
        )

    assert plan(100 << 30).context == 131_072
    assert plan(1000 << 20).context == 700 * 16
    with pytest.raises(StartupError, match="too little memory"):
        plan(1000 << 20, max_model_len=20_000)


def test_sizes_are_read_as_people_type_them():
    assert {parse_size(text) for text in ("2GiB", "2g", " 2 Gi", "2048MiB", "2147483648")} == {
        2 << 30
    }
    assert parse_size("1.5GB") == 1_500_000_000


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/a/b",
            {
                "a/cpu.max": "150000 100000",
                "a/b/cpu.max": "max 100000",
                "a/memory.max": "1000",
                "a/memory.stat": "anon 300\nfile 500\nshmem 100",
            },
        ),
        (
            "2:cpu,cpuacct:/\n1:memory:/",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "100000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "1000",
                "memory/memory.stat": "total_rss 400",
            },
        ),
    ],
)
def test_a_containers_limits_count(tmp_path, monkeypatch, membership, files):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    monkeypatch.setattr(host, "MEMBERSHIP", tmp_path / "membership")
    assert (host.usable_cores(), host.available_memory()) == (1, 600)


def test_options_come_from_the_environment_and_requests_spread_over_workers():
    variables = {"TASUKI_MODEL": SMOL, "TASUKI_PREFILL": "2", "TASUKI_DECODE": "2"}
    with Server(env=os.environ | variables | {"TASUKI_SPLIT": "always"}) as server:
        with ThreadPoolExecutor(4) as clients:
            answers = list(clients.map(server.complete, ([100 + n] * 300 for n in range(4))))
        for role in ("prefill_worker", "decode_worker"):
            assert len({answer["timings"][role] for answer in answers}) == 2


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_stopping_the_launcher_leaves_nothing_behind(scripted_folder, tmp_path, how):
    shared_memory = set(Path("/dev/shm").iterdir())
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with Server(
        scripted_folder, *SPLIT, "--drain-timeout", 0, env=environment, process_group=0
    ) as server:
        children = server.children()
        stream = server.openai.completions.create(
            model="", prompt="0", max_tokens=65000, stream=True
        )
        next(stream)
        os.killpg(server.process.pid, how)  # as a terminal does
        with pytest.raises(Exception, match=r"server stopped|closed connection|Connection error"):
            list(stream)
        assert server.process.wait(20) == (-how if how == signal.SIGKILL else 0)
        wait_for(lambda: all_gone(children))
    assert set(Path("/dev/shm").iterdir()) == shared_memory and not list(tmp_path.iterdir())


def test_ctrl_c_stops_the_gateway_before_it_can_miss_the_others(scripted_folder):
    with Server(scripted_folder) as server:
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(20) == 0
        events = [entry["event"] for entry in server.logged()]
    assert not {"worker not in use", "redis unreachable"} & {*events[events.index("stopping") :]}


def test_a_small_dev_shm_does_not_matter(prose):
    mount = 'mount -t tmpfs -o size=1m tmpfs /dev/shm && exec "$@"'
    confined = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if subprocess.run([*confined, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make a mount namespace")
    with Server(SMOL, *SPLIT, program=[*confined, *TASUKI]) as server:
        assert server.complete(prose(500), max_tokens=2)["timings"]["transport"] == "shm"


@pytest.fixture(scope="module")
def fragile():
    with Server(SMOL, *SPLIT, "--watchdog-timeout", 10) as server:
        yield server


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_the_only_decode_worker_is_restarted_and_its_stream_goes_on(fragile, how):
    fields = {"model": SMOL, "prompt": "Once", "max_tokens": 150, "seed": 1}
    create = partial(fragile.openai.completions.create, **fields, extra_body={"ignore_eos": True})
    expected, dead, stream = create().choices[0].text, fragile.worker("decode"), create(stream=True)
    chunks = [next(stream)]
    os.kill(dead["pid"], how)
    wait_for(lambda: fragile.call("/health")[0] == 503)
    chunks += stream
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected
    assert chunks[-1].timings["decode_worker"] != dead["id"]
    fragile.settle()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_prompt_is_recomputed_when_its_prefill_worker_dies_or_freezes(fragile, prose, how):
    wait_for(lambda: linked(fragile))
    prompt, victim = prose(1500), fragile.worker("prefill")
    pulled = lambda: fragile.worker("decode")["links"][0]["pages_pulled"]  # noqa: E731
    logged = len(fragile.logged())
    with ThreadPoolExecutor(1) as client:
        before, pending = pulled(), client.submit(fragile.complete, prompt)
        wait_for(lambda: pulled() > before)
        os.kill(victim["pid"], how)
        try:
            answer = pending.result(60)
        finally:
            if how == signal.SIGSTOP:
                with suppress(ProcessLookupError):  # a slow recompute outlasts the watchdog
                    os.kill(victim["pid"], signal.SIGCONT)
    assert answer["timings"]["prefill_worker"] is None
    noticed = [
        x["event"] for x in fragile.logged()[logged:] if x["event"] in ("handoff failed", "frozen")
    ]
    assert noticed[0] == "handoff failed"
    wait_for(lambda: linked(fragile))
    again = fragile.complete(prompt)
    assert again["timings"]["prefill_worker"] and again["choices"] == answer["choices"]
    fragile.settle()
    if how == signal.SIGKILL:  # or its memory would never be freed
        descriptors = Path(f"/proc/{fragile.worker('decode')['pid']}/fd").iterdir()
        assert not any(victim["id"] in os.path.realpath(path) for path in descriptors)


def test_a_dead_gateway_is_restarted_and_its_work_dropped(fragile):
    endless = {"prompt": "a", "max_tokens": 8000, "ignore_eos": True}
    (gateway,) = (child for child in fragile.children() if "tasuki_gateway" in child.cmdline())
    with fragile.send_only("/v1/completions", endless):
        wait_for(lambda: fragile.worker("decode")["running"])
        gateway.kill()
        wait_for(lambda: all_gone([gateway]) and fragile.call("/health")[0] == 200)
        fragile.settle()
    assert fragile.text("1, 2, 3,", max_tokens=2) == " 4"


def test_a_terminal_gets_download_progress_and_readable_logs(tmp_path):
    ours, theirs = pty.openpty()
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path), "COLUMNS": "100"}
    command = [*TASUKI, "serve", SMOL, *FREE_PORTS, "--prefill", "0"]
    termios.tcsetwinsize(theirs, (24, 100))
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        shown = b""
        try:
            while b"curl -N" not in shown:
                shown += os.read(ours, 65536)
        finally:
            process.terminate()
    os.close(ours)
    assert b"269M" in shown and b"max_model_len" in shown and b'"event"' not in shown


def test_answers_go_on_when_the_log_cannot_be_written(scripted_folder):
    to_a_full_disk = ["sh", "-c", 'exec "$@" 2>/dev/full', "sh", *TASUKI]
    with Server(scripted_folder, program=to_a_full_disk) as server:
        assert [server.text("W") for _ in range(3)] == ["XYZ"] * 3


def test_more_clients_connect_than_the_soft_limit_on_files(scripted_folder):
    limited = ["sh", "-c", 'ulimit -Sn 128 && exec "$@"', "sh", *TASUKI]
    with Server(scripted_folder, program=limited) as server, ExitStack() as stack:
        body = {"prompt": "Y"}
        clients = [
            stack.enter_context(server.send_only("/v1/completions", body)) for _ in range(200)
        ]
        assert {client.recv(12) for client in clients} == {b"HTTP/1.1 200"}


def test_a_proxy_that_answers_with_a_web_page_is_one_line(tmp_path):
    class Page(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"<html>Sign in</html>")

    with ThreadingHTTPServer(("127.0.0.1", 0), Page) as hub, ThreadPoolExecutor(1) as thread:
        thread.submit(hub.serve_forever)
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        try:
            assert "could not be downloaded" in refusal("some/model", env=os.environ | variables)
        finally:
            hub.shutdown()


def test_sigterm_lets_open_streams_finish_and_takes_no_new_ones():
    with Server(SMOL) as server:
        fields = {"model": SMOL, "prompt": "a", "max_tokens": 200, "stream": True}
        stream = server.openai.completions.create(**fields, extra_body={"ignore_eos": True})
        next(stream)
        server.process.terminate()
        wait_for(lambda: server.logged(event="draining"))
        with pytest.raises((openai.APIConnectionError, openai.InternalServerError)):
            server.openai.completions.create(**fields)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(20) == 0 and not server.logged(event="restarting")


def test_it_works_where_redis_is_not_installed(scripted_folder):
    with Server(scripted_folder, "--decode", 2, *SPLIT, env=os.environ | {"PATH": ""}) as server:
        assert len(server.services()) == 4 and server.json("/status")["redis"] is None
        assert server.complete("W" * 100)["timings"]["prefill_worker"]
