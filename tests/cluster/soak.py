"""Two of each service and a Redis, on loopback, under traffic while one thing after another fails.

With the CPU kernels a seeded answer does not depend on load, cache or worker. So every answer must
equal an undisturbed run's exactly, with no allowance for near ties.
"""

import asyncio
import itertools
import random
import signal
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import typer

from tests.cluster.traffic import make_cases, run_traffic
from tests.support.checkpoints import SMOL
from tests.support.cluster import Cluster
from tests.support.server import wait_for

ROLES = "prefill", "decode"
WORKER = SMOL, "--kv-cache-size", "48MiB", "--drain-timeout", 0.1
FREEZE_S = 8  # longer than keepalive waits
LONGEST_RUN_S = 1200
MOST_GROWTH_MIB = 16


def own_memory_mib(service):
    """Without weights and pages, whose size is fixed."""
    status = Path(f"/proc/{service.process.pid}/status").read_text()
    return int(status.split("RssAnon:")[1].split()[0]) / 1024


class Chaos:
    """One worker of each role is only ever frozen, so that a leak in it has time to show."""

    def __init__(self, cluster, rng):
        self._cluster, self._rng = cluster, rng
        self.lasting = {role: cluster.worker(role, *WORKER) for role in ROLES}
        self.mortal = {role: cluster.worker(role, *WORKER) for role in ROLES}
        self.gateways = [cluster.gateway() for _ in range(2)]
        self.history, self.memory = [], defaultdict(list)
        self.recover()

    def recover(self):
        for gateway in self.gateways:
            gateway.sees(*self.lasting.values(), *self.mortal.values())

    def run(self, stop):
        faults = [*itertools.product((self.kill, self.drain, self.freeze), ROLES)]
        faults += [(self.flush, "redis"), (self.restart, "redis")]
        while True:
            for fault, role in self._rng.sample(faults, len(faults)):
                if stop.wait(0.5):
                    return
                began = time.monotonic()
                fault(role)
                self.recover()
                self.history.append((f"{fault.__name__} {role}", began, time.monotonic()))
                for name, service in self._lasting_services():
                    self.memory[name].append(own_memory_mib(service))

    def kill(self, role, how=signal.SIGKILL):
        self._hit(self.mortal[role], how)
        assert self.mortal[role].process.wait(30) == (0 if how == signal.SIGTERM else -how)
        self.mortal[role] = self._cluster.worker(role, *WORKER)

    def drain(self, role):
        self.kill(role, signal.SIGTERM)

    def freeze(self, role):
        self._hit(self.lasting[role], signal.SIGSTOP)
        time.sleep(FREEZE_S)
        self.lasting[role].process.send_signal(signal.SIGCONT)

    def flush(self, _):
        self._cluster.redis.client.flushall()

    def restart(self, _):
        self._cluster.redis.stop()
        time.sleep(1)
        self._cluster.redis.start()

    def _hit(self, worker, how):
        """When it has work, if that is soon."""
        id, deadline = worker.id, time.monotonic() + 3
        wait_for(
            lambda: (
                time.monotonic() > deadline
                or any(each["running"] for each in self.gateways[0].workers() if each["id"] == id)
            )
        )
        worker.process.send_signal(how)

    def _lasting_services(self):
        yield from self.lasting.items()
        yield from ((f"gateway {n}", gateway) for n, gateway in enumerate(self.gateways))


def soak(requests: int = 2000, rounds: int = 5, cases: int = 200, seed: int = 0):
    """It runs until it has both sent the requests and been through every fault `rounds` times."""
    with Cluster() as cluster, ThreadPoolExecutor(1) as thread:
        chaos, work, stop = (
            Chaos(cluster, random.Random(seed)),
            make_cases(cases, seed),
            threading.Event(),
        )
        answers = [chaos.gateways[0].text(**case) for case in work]
        disturbing, deadline = thread.submit(chaos.run, stop), time.monotonic() + LONGEST_RUN_S

        def enough(outcome):
            sent = outcome.counts["answered"] + outcome.counts["hung up"]
            done = sent >= requests and len(chaos.history) >= 8 * rounds
            return done or outcome.faults or disturbing.done() or time.monotonic() > deadline

        try:
            outcome = asyncio.run(
                run_traffic([g.url for g in chaos.gateways], work, answers, seed, enough)
            )
        finally:
            stop.set()
        disturbing.result()
        chaos.gateways[0].settle()
        report(outcome, chaos)
        assert not outcome.faults and time.monotonic() < deadline, outcome.faults
        assert all(outcome.counts[each] for each in ("hung up", "handed off", "moved"))
        for name, sizes in chaos.memory.items():
            assert sizes[-1] - sizes[len(sizes) // 3] < MOST_GROWTH_MIB, f"{name} grew: {sizes}"


def report(outcome, chaos):
    print("requests:", dict(outcome.counts), "lost or wrong:", len(outcome.faults))
    print("faults:", dict(Counter(name for name, *_ in chaos.history)))
    pauses = defaultdict(list)
    for began, seconds in outcome.pauses:
        for name, start, end in chaos.history:
            pauses[name] += [seconds] * (start <= began + seconds <= end)
    print(
        "longest pause of a stream that moved, s:",
        {x: round(max(y), 2) for x, y in pauses.items() if y},
    )
    thirds = {name: (sizes[len(sizes) // 3], sizes[-1]) for name, sizes in chaos.memory.items()}
    print(
        "MiB after a third, and at the end:",
        {x: (round(a, 1), round(b, 1)) for x, (a, b) in thirds.items()},
    )


if __name__ == "__main__":
    typer.run(soak)
