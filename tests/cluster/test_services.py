"""Gateways and workers that are started on their own, and find each other through Redis."""

import shutil
import signal
import time
from pathlib import Path

import grpc
import pytest

from tasuki.wire.v1.generation_pb2 import GenerateRequest
from tasuki.wire.v1.generation_pb2_grpc import GenerationStub
from tests.support.checkpoints import SMOL, edit_json
from tests.support.cluster import SECRET, Cluster, Redis, free_port
from tests.support.server import FREE_PORTS, Client, Process, Server, refusal, wait_for

COMPLETIONS = "/v1/completions"


def cached_tokens(answer):
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_services_start_and_restart_in_any_order(scripted_folder):
    with Cluster(redis=Redis()) as cluster:
        prefill = cluster.worker("prefill", scripted_folder)
        gateway = cluster.gateway()
        assert gateway.call("/health")[0] == gateway.call(COMPLETIONS, {"prompt": "W"})[0] == 503
        decode = cluster.worker("decode", scripted_folder, "--split", "always")
        assert prefill.id and decode.id and not gateway.workers()
        cluster.redis.start()
        gateway.sees(prefill, decode)
        assert gateway.complete("W")["timings"]["prefill_worker"] == prefill.id

        gateway.process.kill()
        prefill.process.kill()
        dead, prefill = (
            prefill.logged(event="ready")[0]["id"],
            cluster.worker("prefill", scripted_folder),
        )
        (gateway := cluster.gateway()).sees(prefill, decode)
        assert gateway.complete("W")["timings"]["prefill_worker"] == prefill.id
        wait_for(lambda: dead not in str(gateway.json("/status")))


def test_models_share_a_gateway_and_a_mismatched_worker_is_refused(scripted_folder, tiny, tmp_path):
    retemplated = shutil.copytree(scripted_folder, tmp_path / "retemplated")
    edit_json(retemplated / "tokenizer_config.json", chat_template="{{ messages[0].content }}")
    with Cluster() as cluster:
        first = cluster.worker("decode", scripted_folder, "--served-model-name", "scripted")
        second = cluster.worker("decode", tiny("llama"))
        (gateway := cluster.gateway()).sees(first, second)
        names = {model["id"] for model in gateway.json("/v1/models")["data"]}
        assert names == {"scripted", str(tiny("llama"))}
        for name, worker in (("scripted", first), (str(tiny("llama")), second)):
            assert gateway.complete("W", model=name)["timings"]["decode_worker"] == worker.id
        assert gateway.call(COMPLETIONS, {"prompt": "W"})[0] == 400

        odd = {
            cause: cluster.worker("decode", folder, "--served-model-name", "scripted")
            for cause, folder in (("weights", tiny("qwen2")), ("template", retemplated))
        }
        for cause, worker in odd.items():
            id = worker.id
            assert cause in wait_for(
                lambda id=id: gateway.json("/status")["refused_workers"].get(id)
            )
        assert len(gateway.workers()) == 2
        odd["template"].process.kill()
        first.process.kill()  # an upgrade: the name passes on once the old weights have gone
        gateway.sees(second, odd["weights"])
        second.process.kill()
        gateway.sees(odd["weights"])
        assert gateway.call(COMPLETIONS, {"prompt": "W"})[0] == 400, "it might have meant the other"


def test_serve_joins_a_cluster_but_waits_for_and_drains_its_own_workers(scripted_folder, tiny):
    with Cluster() as cluster:
        assert cluster.worker("decode", tiny("llama")).id
        assert cluster.worker("decode", tiny("llama"), "--advertise", f"127.0.0.1:{free_port()}").id
        joining = "--redis", cluster.redis.url, "--cluster-secret", SECRET, "--transport", "shm"
        with Server(scripted_folder, *joining) as server:
            assert f"serving {scripted_folder}" in server.summary
            assert server.text("W", model=str(scripted_folder)) == "XYZ"
            server.process.terminate()
            assert server.process.wait(20) == 0 and len(server.logged(event="draining")) == 3


@pytest.fixture(scope="module")
def pair():
    """Two decode workers, and two gateways."""
    with Cluster() as cluster:
        workers = [cluster.worker("decode", SMOL, "--max-num-seqs", 2) for _ in range(2)]
        gateways = [cluster.gateway("--max-queued", 2) for _ in range(2)]
        for gateway in gateways:
            gateway.sees(*workers)
        yield cluster, gateways, workers
        gateways[0].settle()


def published(cluster, gateway):
    """Waits until Redis has exactly the pages that the workers have."""

    def agrees(worker):
        return cluster.redis.client.scard(f"tasuki:pages:{worker['id']}") == worker["pages_cached"]

    gateway.settle()
    wait_for(
        lambda: all(map(agrees, gateway.workers())) and gateway.json("/status")["redis"] == "ok"
    )


def test_workers_that_were_started_apart_share_their_weights_and_their_cores(pair):
    def files(worker):
        maps = Path(f"/proc/{worker.process.pid}/maps").read_text().splitlines()
        return {
            line.split()[4] for line in maps if "tasuki-weights" in line or "tasuki-cores" in line
        }

    first, second = map(files, pair[2])
    assert len(first) == 2 and first == second


def test_any_gateway_sends_a_prompt_to_its_owner_even_after_redis_has_lost_everything(pair, prose):
    cluster, gateways, _ = pair
    prompts = [prose(200) for _ in range(4)]
    owners = [gateways[0].complete(x, max_tokens=1)["timings"]["decode_worker"] for x in prompts]
    assert len(set(owners)) == 2
    restart = lambda: (cluster.redis.stop(), cluster.redis.start())  # noqa: E731
    for mishap in (lambda: None, cluster.redis.client.flushall, restart):
        mishap()
        published(cluster, gateways[1])
        again = [gateways[1].complete(x, max_tokens=1) for x in reversed(prompts)]
        assert [answer["timings"]["decode_worker"] for answer in again] == owners[::-1]
        assert set(map(cached_tokens, again)) == {192}


def test_with_redis_frozen_or_dead_requests_are_still_answered(pair, prose):
    cluster, (gateway, _), _ = pair
    for how in (signal.SIGSTOP, signal.SIGKILL):
        cluster.redis.process.send_signal(how)
        assert gateway.text(prose(40))
        wait_for(lambda: gateway.json("/status")["redis"] != "ok")
        assert gateway.text(prose(40)) and len(gateway.workers()) == 2
    cluster.redis.start()
    published(cluster, gateway)


def test_a_busy_owners_prefix_is_pulled_and_the_excess_is_refused_by_both_gateways(pair, prose):
    cluster, (gateway, other), _ = pair
    shared = prose(600)
    owner = gateway.complete(shared, max_tokens=1)["timings"]["decode_worker"]
    published(cluster, gateway)
    endless = {"prompt": shared, "max_tokens": 7000, "ignore_eos": True, "stream": True}
    with gateway.send_only(COMPLETIONS, endless):
        wait_for(lambda: any(worker["running"] for worker in gateway.workers()))
        answer = gateway.complete([*shared, 5], max_tokens=64, ignore_eos=True)
        assert answer["timings"]["decode_worker"] != owner and cached_tokens(answer) == 592

        crowd = [gateway.send_only(COMPLETIONS, endless) for _ in range(5)]  # 4 places, and 2 more
        wait_for(lambda: sum(w["running"] + w["waiting"] for w in gateway.workers()) == 6)
        for front in (gateway, other):
            time.sleep(0.4)  # for the workers to report it
            status, headers, _ = front.call(COMPLETIONS, {"prompt": "a", "stream": True})
            assert (status, headers["Retry-After"]) == (429, "1")
        with (
            grpc.insecure_channel(gateway.grpc_address) as channel,
            pytest.raises(grpc.RpcError) as caught,
        ):
            GenerationStub(channel).Generate(GenerateRequest(prompt="a"))
        assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        for client in crowd:
            client.close()
    gateway.settle()


def test_interactive_work_takes_the_place_of_batch_work_that_has_filled_everything(pair):
    _, (gateway, _), _ = pair
    endless = {"prompt": "a", "max_tokens": 7000, "ignore_eos": True, "priority": 1}
    crowd = [gateway.send_only(COMPLETIONS, endless) for _ in range(6)]
    wait_for(lambda: sum(w["running"] + w["waiting"] for w in gateway.workers()) == 6)
    assert gateway.call(COMPLETIONS, endless)[0] == 429
    assert gateway.text("1, 2, 3,", max_tokens=2) == " 4"
    assert sum(w["running"] + w["waiting"] for w in gateway.workers()) >= 6
    for client in crowd:
        client.close()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("decode", "--redis is required"),
        ("gateway --redis localhost --port 0 --grpc-port 0", "--redis must be like"),
        ("prefill --redis redis://127.0.0.1:1 --advertise a:b", "--advertise must be"),
    ],
)
def test_a_service_that_cannot_join_says_why_in_one_line(command, cause):
    assert cause in refusal(command=command.split())


def test_one_command_runs_several_gateways_of_a_cluster(tiny):
    with Cluster() as cluster:
        worker = cluster.worker("decode", tiny("llama"))
        gateways = Process("gateway", *FREE_PORTS, "--gateways", 2, *cluster.options)
        try:
            wait_for(lambda: len(gateways.logged(event="worker joined", worker=worker.id)) == 2)
            (address,) = {entry["http"] for entry in gateways.logged(event="listening")}
            assert Client(f"http://{address}").complete("a", max_tokens=1)["choices"]
            gateways.process.terminate()
            assert gateways.process.wait(10) == 0
        finally:
            assert "Traceback" not in gateways.stop()
