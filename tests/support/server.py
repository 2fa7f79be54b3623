"""`tasuki serve`, as a user runs it."""

import functools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import openai
import psutil

TASUKI = [sys.executable, "-m", "tasuki"]
FREE_PORTS = ["--port", "0", "--grpc-port", "0"]
HELLO = [{"role": "user", "content": "Say hello."}]


def all_gone(processes):
    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(gone, processes))


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.01)
    return result


def refusal(*arguments, command=("serve", *FREE_PORTS), **options):
    """The one line with which a command declines to start."""
    command = [*TASUKI, *command, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    lines = [line for line in result.stderr.splitlines() if not line.startswith("{")]
    assert (result.returncode, result.stdout, len(lines)) == (1, "", 1), result.stderr
    assert "Traceback" not in result.stderr
    return lines[0]


class Process:
    """One `tasuki` command, with its output kept."""

    def __init__(self, *arguments, program=TASUKI, **options):
        self._folder = tempfile.TemporaryDirectory()
        self._out, self._log = (Path(self._folder.name, name) for name in ("out", "log"))
        with self._out.open("w") as out, self._log.open("w") as log:
            command = [*program, *map(str, arguments)]
            self.process = subprocess.Popen(command, stdout=out, stderr=log, **options)

    def wait_until(self, condition):
        try:
            result = wait_for(lambda: condition() or self.process.poll() is not None, 180)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.process.kill()
            raise
        return result

    def stop(self):
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGCONT)
            self.process.send_signal(signal.SIGINT)
        try:
            self.process.wait(10)
        except subprocess.TimeoutExpired:
            self.process.kill()
            return self.log + "Traceback: it ignored SIGINT"
        log = self.log
        self._folder.cleanup()
        return log

    @property
    def summary(self):
        return self._out.read_text()

    @property
    def log(self):
        return self._log.read_text()

    def logged(self, **wanted):
        entries = [json.loads(line) for line in self.log.splitlines(True) if line.endswith("}\n")]
        return [entry for entry in entries if wanted.items() <= entry.items()]

    def services(self):
        return psutil.Process(self.process.pid).children()

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)


class Client:
    def __init__(self, url, key="unused", tls=None):
        self.url = url
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._tls = tls
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0)

    @functools.cached_property
    def anthropic(self):
        import anthropic  # a machine that runs only the GPU tests may lack it

        return anthropic.Anthropic(base_url=self.url, api_key="unused", max_retries=0)

    def call(self, route, body=None, headers=None):
        """Status, headers and text. A body that is not bytes is sent as JSON."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + route, data, self._headers | (headers or {}))
        try:
            response = urllib.request.urlopen(request, timeout=120, context=self._tls)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.headers, response.read().decode()

    def json(self, route, body=None):
        status, _, text = self.call(route, body)
        assert status == 200, text
        return json.loads(text)

    def complete(self, prompt, **fields):
        return self.json("/v1/completions", {"prompt": prompt, "temperature": 0} | fields)

    def text(self, prompt, **fields):
        return self.complete(prompt, **fields)["choices"][0]["text"]

    def events(self, route, **fields):
        status, _, text = self.call(route, {"stream": True, "temperature": 0} | fields)
        assert status == 200, text
        data = [line.removeprefix("data: ") for line in text.splitlines() if line[:1] == "d"]
        return [each if each == "[DONE]" else json.loads(each) for each in data]

    def send_only(self, route, body):
        """A socket on which the request has been sent, and nothing read."""
        host, port = self.url.removeprefix("http://").split(":")
        client, content = socket.create_connection((host, int(port))), json.dumps(body)
        head = f"POST {route} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(content)}\r\n\r\n"
        client.sendall((head + content).encode())
        return client

    def workers(self):
        return self.json("/status")["workers"]

    def worker(self, role):
        return next((worker for worker in self.workers() if worker["role"] == role), None)

    def settle(self):
        """Waits until no worker has a request or a page in use."""
        busy = ("running", "waiting", "pages_in_use")
        wait_for(lambda: (all_ := self.workers()) and not any(w[x] for w in all_ for x in busy))


class Server(Process, Client):
    def __init__(self, *arguments, key="unused", tls=None, **options):
        Process.__init__(self, "serve", *FREE_PORTS, *arguments, **options)
        self.wait_until(lambda: "\ncurl " in self.summary)
        Client.__init__(self, re.search(r"http +(\S+)", self.summary)[1], key, tls)
        self.grpc_address = re.search(r"grpc +(\S+)", self.summary)[1]
        self.model = self.json("/v1/models")["data"][0]["id"]

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        try:
            if not failure and self.process.poll() is None:
                self.settle()
        finally:
            self.openai.close()
            log = self.stop()
            if failure or "PYTEST_CURRENT_TEST" in os.environ:  # pytest hides it unless one fails
                print(log[-4000:])
        assert "Traceback" not in log
