"""`tasuki status`, against a real cluster and against things that are not one."""

import asyncio
import json
import os
import pty
import re
import select
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import msgspec
import pytest

from tasuki.directory import Directory
from tasuki.errors import StartupError
from tasuki.settings import Registration
from tasuki.status import client
from tasuki.status.snapshot import Snapshot
from tasuki.status.view import draw
from tasuki.terminal import plain_console
from tests.support.cluster import SECRET, Cluster, free_port
from tests.support.server import Process, refusal, wait_for

KEY = "first-key"
HOSTILE = "[bold]\x1b[2J\x9b\u202e:smile:"
SPELLED = r"[bold]\x1b[2J\x9b\u202e:smile:"
# As on a gateway's machine, where neither is installed.
SLIM = "import sys; sys.modules.update(torch=None, numba=None); from tasuki.cli import main; main()"
PROGRAM = [sys.executable, "-c", SLIM]
KEYED = os.environ | {"TASUKI_API_KEY": f"{KEY} second-key", "COLUMNS": "80"}


def status(*arguments):
    command = [*PROGRAM, "status", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, env=KEYED, timeout=60)
    assert not result.stderr
    return result.returncode, result.stdout


def prose(output):
    return " ".join(output.split())


def drawn(whole):
    console = plain_console()
    console.width = 80
    with console.capture() as capture:
        console.print(draw("http://gateway", msgspec.convert(whole, Snapshot)))
    assert max(map(len, capture.get().splitlines())) <= 80
    return capture.get()


@contextmanager
def answering(reply):
    """A server that sends these bytes, whatever it is asked."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(reply)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield client.Gateway.at(f"127.0.0.1:{server.server_port}", KEY)
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def running(scripted_folder):
    with Cluster() as cluster:
        options = "--served-model-name", "scripted", "--split", "always", "--kernels", "reference"
        decode, prefill = (
            cluster.worker(role, scripted_folder, *options, "--kv-cache-size", "1MiB")
            for role in ("decode", "prefill")
        )
        gateway = cluster.gateway("--api-key", KEY, key=KEY)
        gateway.sees(decode, prefill)
        assert gateway.text("." * 40 + "W") == "XYZ"
        gateway.settle()
        whole = gateway.json("/status")
        yield SimpleNamespace(cluster=cluster, gateway=gateway, decode=decode, whole=whole)


def test_a_healthy_server_is_shown_with_its_own_figures(running):
    code, output = status(f"{running.gateway.url}/v1/")
    assert code == 0 and output.startswith(f"{running.gateway.url} is serving\n")
    for it in running.whole["workers"]:
        row = f"{it['id']} {it['role']} cpu 0 0 0 {it['pages_cached']} {it['pages_total']}"
        assert re.search(rf"{row} [\d.]+s ago", prose(output))
    assert any(worker["pages_cached"] for worker in running.whole["workers"])
    assert "model scripted, context of" in prose(output)
    assert "links 2 by shm" in prose(output) and "redis ok" in prose(output)
    assert re.search(r"first token p50 \S+ ms, p99 \S+ ms \(1 request in", prose(output))
    assert re.search(r"token gap p50 \S+ ms, p99 \S+ ms", prose(output))


def test_json_is_all_that_the_gateway_said(running):
    code, output = status(running.gateway.url, "--json")
    assert code == 0 and json.loads(output).keys() == running.whole.keys()
    assert json.loads(output)["workers"][0]["pid"] == running.decode.process.pid


def test_no_key_a_wrong_key_and_no_server_are_one_line_each(running):
    url, asking = running.gateway.url, {"command": ["status"]}
    assert "needs an API key" in refusal(url, **asking)
    line = refusal(url, "--api-key", "a-wrong-one", env=KEYED, **asking)
    assert "refused the API key" in line and "a-wrong-one" not in line
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        line = refusal(f"127.0.0.1:{closed.getsockname()[1]}", "--json", **asking)
    assert line.endswith("cannot be reached: Connection refused")


@pytest.mark.parametrize(
    ("reply", "why"),
    [
        (b"HTTP/1.0 200 OK\r\n\r\n<html>\xff", "is not JSON"),
        (b"HTTP/1.0 200 OK\r\n\r\n" + b"[" * 100_000, "is not JSON"),
        (b'HTTP/1.0 200 OK\r\n\r\n{"status": "ok"}', "not a tasuki gateway of this version"),
        (b"HTTP/1.0 404 \x1b[2J\r\n\r\n", "gave HTTP 404"),
        (b"HTTP/1.0 302 Found\r\nLocation: /status\r\n\r\n", "gave HTTP 302"),
        (b"HTTP/1.0 200 OK\r\n\r\n" + b" " * 300_000, "does not end"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{", "no whole HTTP answer"),
        (b"-ERR unknown command\r\n", "no whole HTTP answer"),
    ],
    ids=range(8),
)
async def test_what_is_not_a_gateway_is_named_as_such(reply, why, monkeypatch):
    monkeypatch.setattr(client, "LARGEST_BODY", 200_000)
    with answering(reply) as gateway, pytest.raises(client.NoStatus, match=why) as raised:
        await gateway.read()
    assert str(raised.value).isprintable()


async def test_a_server_that_never_answers_is_given_up_on(monkeypatch):
    monkeypatch.setattr(client, "DEADLINE_S", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        gateway = client.Gateway.at(f"127.0.0.1:{mute.getsockname()[1]}", None)
        with pytest.raises(client.NoStatus, match="did not answer"):
            await gateway.read()


@pytest.mark.parametrize("url", ["", "grpc://host:1", "host:port", "http://me:pw@host", "[::1"])
def test_a_bad_url_is_refused_without_being_repeated(url):
    with pytest.raises(StartupError, match=r"^the gateway's URL must be like http://HOST:PORT$"):
        client.Gateway.at(url, None)


def test_many_workers_and_their_troubles_stay_readable(running):
    model, link = running.whole["workers"][0], running.whole["workers"][0]["links"][0]
    ids = [f"decode-{number}-abcdef" for number in range(64)]
    slow = link | {"transport": "grpc", "reason": "cuda-ipc cannot be used: no peer access"}
    busy = {"running": 256, "waiting": 1024, "pages_in_use": 123_456, "pages_total": 654_321}
    busy |= {"device": "cuda:15", "pages_cached": 234_567, "last_step_s": 0.02}
    workers = [
        model | busy | {"id": id, "links": [slow | {"peer": x} for x in ids if x != id]}
        for id in ids
    ]
    workers[1] |= {"last_step_s": 25.0}
    workers[2] |= {"draining": True, "model": HOSTILE, "device": HOSTILE, "last_step_s": None}
    output = drawn(running.whole | {"workers": workers, "redis": HOSTILE})
    assert f"{ids[63]} decode cuda:15 256 1024 123456 234567 654321 0.0s ago" in prose(output)
    assert f"and 4,029 more: using grpc, since {slow['reason']}" in prose(output)
    assert f"stalled {ids[1]}: has work" in prose(output) and f"draining {ids[2]}" in prose(output)
    assert f"unserved {SPELLED}: no decode worker" in prose(output)
    assert output.replace("\n", "").isprintable() and len(output.splitlines()) < len(ids) + 30


def test_a_server_whose_decode_workers_all_drain_cannot_serve(running):
    workers = [worker | {"draining": True} for worker in running.whole["workers"]]
    output = drawn(running.whole | {"workers": workers})
    assert "cannot serve: every decode worker that answers is draining" in output


def test_watching_outlasts_a_gateway_and_ends_on_ctrl_c(running):
    port = free_port()
    first = running.cluster.gateway("--port", port)
    lines = Process("status", first.url, "--watch", "--json", program=PROGRAM)
    screen, terminal = pty.openpty()
    command, shown = [*PROGRAM, "status", first.url, "--watch"], bytearray()
    live = subprocess.Popen(
        command, stdout=terminal, stderr=terminal, env=KEYED | {"TERM": "xterm"}
    )

    def until_shown(text):
        def seen():
            while select.select([screen], [], [], 0)[0]:
                shown.extend(os.read(screen, 1 << 16))
            return text in shown

        wait_for(seen)
        assert b"Traceback" not in shown
        shown.clear()

    def until_last_line_has(text):
        lines.wait_until(lambda: text in "".join(lines.summary.splitlines()[-1:]))

    try:
        until_shown(b"is serving")
        first.process.kill()
        until_shown(b"cannot be reached")
        until_last_line_has("cannot be reached")
        running.cluster.gateway("--port", port)
        until_shown(b"is serving")
        until_last_line_has(running.decode.id)
        live.send_signal(signal.SIGINT)
        until_shown(b"\x1b[?25h")  # the cursor is back
        assert live.wait(10) == 0
        assert all(isinstance(json.loads(line), dict) for line in lines.summary.splitlines())
    finally:
        live.kill()
        live.wait()
        log = lines.stop()
        os.close(screen)
        os.close(terminal)
    assert (lines.process.returncode, log) == (0, "")


def test_watching_into_a_closed_pipe_ends_quietly(running):
    command, pipe = [*PROGRAM, "status", running.gateway.url, "--watch"], subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, env=KEYED) as watcher:
        watcher.stdout.close()
        assert watcher.stderr.read() == b""


def test_a_bad_day_is_told_plainly(running):
    """Last, since it leaves the cluster broken."""
    cluster, gateway = running.cluster, running.gateway

    async def register(worker):
        directory = Directory(cluster.redis.url, SECRET)
        await directory.publish(worker, {}, from_scratch=True)
        await directory.close()

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        asyncio.run(register(Registration(HOSTILE, f"127.0.0.1:{closed.getsockname()[1]}")))
        wait_for(lambda: all(len(worker["links"]) == 2 for worker in gateway.workers()))
        wait_for(lambda: gateway.json("/status")["refused_workers"])
        cluster.redis.stop()
        wait_for(lambda: gateway.json("/status")["redis"] != "ok")
        code, output = status(gateway.url)
        assert code == 0 and "is serving, but needs a look" in output
        assert f"refused {SPELLED}: UNAVAILABLE" in prose(output)
        assert f"link down {SPELLED} to {running.decode.id}" in prose(output)
        assert "links 2 by shm, 2 down" in prose(output) and "redis down" in prose(output)

        running.decode.process.send_signal(signal.SIGSTOP)
        code, output = status(gateway.url)
    assert code == 1 and "cannot serve: no decode worker answers" in output
    assert "workers 1 prefill, 1 refused, 1 silent" in prose(output)
    assert f"silent {running.decode.id}: connected, but not answering" in prose(output)
