"""Services that are started one by one, around a real Redis."""

import socket
import subprocess
import sys
import tempfile

import redis

from tests.support.server import FREE_PORTS, TASUKI, Client, Process, wait_for

SECRET, PASSWORD = "cluster-secret", "redis-password"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def patched(source):
    """A `tasuki` program in which `source` runs before each step, and can see its `plan`."""
    script = (
        "import os, time\nfrom tasuki.cli import main\nfrom tasuki.engine.runner import Runner\n"
        f"launch = Runner.launch\ndef patched(self, plan):\n {source}\n return launch(self, plan)\n"
        "Runner.launch = patched\nmain()"
    )
    return [sys.executable, "-c", script]


class Redis:
    def __init__(self, *options, host="127.0.0.1"):
        self.port, self.process, self._folder = free_port(), None, tempfile.TemporaryDirectory()
        self.url = f"redis://:{PASSWORD}@{host}:{self.port}"
        self.client = redis.Redis.from_url(self.url)
        self._options = ["--bind", host, "--port", self.port, "--requirepass", PASSWORD, *options]

    def start(self):
        command = ["redis-server", "--save", "", *map(str, self._options)]
        self.process = subprocess.Popen(command, cwd=self._folder.name, stdout=subprocess.DEVNULL)
        wait_for(self._answers)
        return self

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def _answers(self):
        assert self.process.poll() is None
        try:
            return self.client.ping()
        except redis.ConnectionError:
            return False


class Worker(Process):
    @property
    def id(self):
        return self.wait_until(lambda: self.logged(event="ready"))[0]["id"]

    @property
    def address(self):
        return self.logged(event="ready", id=self.id)[0]["address"]


class Gateway(Process, Client):
    def __init__(self, *arguments, key="unused", **options):
        Process.__init__(self, "gateway", *FREE_PORTS, *arguments, **options)
        (listening,) = self.wait_until(lambda: self.logged(event="listening"))
        Client.__init__(self, f"http://{listening['http']}", key)
        self.grpc_address = listening["grpc"]

    def sees(self, *workers):
        """Waits until exactly these are in use, and those of each model are linked."""
        ids = {worker.id for worker in workers}

        def complete():
            found = self.workers()
            models = [worker["model"] for worker in found]
            links = [sum(bool(link["transport"]) for link in each["links"]) for each in found]
            peers = [models.count(model) - 1 for model in models]
            return {worker["id"] for worker in found} == ids and links == peers

        wait_for(complete, 60)


class Cluster:
    """Stops all that it started, and checks that none of it printed a traceback."""

    def __init__(self, *options, redis=None):
        self.redis = redis or Redis().start()
        self.options = ["--redis", self.redis.url, "--cluster-secret", SECRET, *options]
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        logs = [service.stop() for service in self._started]
        self.redis.stop()
        for log in logs if failure else ():
            print(log[-2500:])
        lines = [line for log in logs for line in log.splitlines()]
        wrong = [line for line in lines if "Traceback" in line or PASSWORD in line]
        assert not wrong, "\n".join(wrong)

    def gateway(self, *options, **more):
        self._started.append(Gateway(*self.options, *options, **more))
        return self._started[-1]

    def worker(self, role, model, *options, program=TASUKI):
        self._started.append(Worker(role, model, *self.options, *options, program=program))
        return self._started[-1]
