"""Two hosts, as network namespaces, whose link is cut under traffic and then mended.

The far host also has its own PID namespace, so its pages can come only over the network.
"""

import asyncio
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from tasuki.model.files import fetch_model
from tests.cluster.soak import ROLES, WORKER
from tests.cluster.traffic import make_cases, run_traffic
from tests.support.cluster import Cluster, Redis
from tests.support.server import TASUKI, wait_for

NEAR, FAR = "10.77.0.1", "10.77.0.2"
CUT_S = 15
# UCX finds its network interfaces there.
OWN_SYSFS = "sh", "-c", 'mount -t sysfs sysfs /sys && exec "$@"', "sh"


def run(command, *before):
    subprocess.run([*before, *command.split()], check=True)


def cut_and_mend(far_host):
    on_far_host = ["nsenter", f"--net=/proc/{far_host.pid}/ns/net"]
    run("ip link set lo up")
    run(f"ip link add near type veth peer name far netns {far_host.pid}")
    for command in (f"ip address add {NEAR}/24 dev near", "ip link set near up"):
        run(command)
    for command in (f"ip address add {FAR}/24 dev far", "ip link set far up", "ip link set lo up"):
        run(command, *on_far_host)
    apart = [*on_far_host, "unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    apart += [*OWN_SYSFS, *TASUKI]

    with (
        Cluster(redis=Redis(host=NEAR).start()) as cluster,
        ExitStack() as cleanup,
        ThreadPoolExecutor(1) as thread,
    ):
        near = [cluster.worker(role, *WORKER, "--host", NEAR) for role in ROLES]
        far = [cluster.worker(role, *WORKER, "--host", "0.0.0.0", program=apart) for role in ROLES]
        for worker in far:
            cleanup.callback(worker.process.kill)  # `unshare` passes on no other signal
        (gateway := cluster.gateway()).sees(*near, *far)
        far_ids, cases = {worker.id for worker in far}, make_cases(60, seed=1)
        answers = [gateway.text(**case) for case in cases]

        def disturb():
            time.sleep(5)
            wait_for(lambda: any(w["running"] for w in gateway.workers() if w["id"] in far_ids))
            run("ip link set far down", *on_far_host)
            time.sleep(CUT_S)
            assert not far_ids & {worker["id"] for worker in gateway.workers()}
            run("ip link set far up", *on_far_host)
            gateway.sees(*near, *far)
            time.sleep(5)

        disturbing = thread.submit(disturb)
        outcome = asyncio.run(
            run_traffic([gateway.url], cases, answers, 1, lambda _: disturbing.done())
        )
        disturbing.result()
        gateway.settle()
        pulled = {"shm": 0, "nixl": 0}
        for worker in gateway.workers():
            for link in worker["links"]:
                crosses = (worker["id"] in far_ids) != (link["peer"] in far_ids)
                assert link["transport"] == "nixl" or not crosses, link
                pulled[link["transport"]] += link["pages_pulled"]
    print("requests:", dict(outcome.counts), "lost or wrong:", len(outcome.faults))
    print("longest pause, s:", round(max(seconds for _, seconds in outcome.pauses), 2))
    print("pages pulled:", pulled)
    assert not outcome.faults and outcome.counts["moved"] and all(pulled.values()), outcome.faults


def main():
    if sys.argv[1:] != ["inside"]:
        fetch_model(WORKER[0], lambda _: None)  # there is no hub inside
        inside = ["unshare", "--map-root-user", "--net", "--mount", *OWN_SYSFS]
        inside += [sys.executable, "-m", __spec__.name, "inside"]
        sys.exit(subprocess.run(inside, env=os.environ | {"HF_HUB_OFFLINE": "1"}).returncode)
    ready = ["unshare", "--net", "sh", "-c", "echo && exec cat"]
    with subprocess.Popen(ready, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as far_host:
        far_host.stdout.readline()
        cut_and_mend(far_host)


if __name__ == "__main__":
    main()
