"""Streams whose workers die, freeze, wedge or drain."""

import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.cluster import Cluster, patched
from tests.support.server import wait_for

SLOW = patched("time.sleep(0.004 * len(plan))")
COUNT = 200
DIGITS = "1234567890" * (COUNT // 10)


def counting(gateway, **fields):
    return gateway.openai.completions.create(
        **{"model": "", "prompt": "0", "max_tokens": COUNT, "stream": True} | fields
    )


def busy_one(gateway, workers):
    (id,) = wait_for(lambda: [each["id"] for each in gateway.workers() if each["running"]])
    return next(worker for worker in workers if worker.id == id)


def test_a_stream_outlives_a_drain_a_freeze_and_a_kill_with_no_gap_or_repeat(scripted_folder):
    with Cluster() as cluster:
        options = "--drain-timeout", 0
        workers = [
            cluster.worker("decode", scripted_folder, *options, program=SLOW) for _ in range(4)
        ]
        (gateway := cluster.gateway()).sees(*workers)
        stream = counting(gateway, max_tokens=5 * COUNT, stream_options={"include_usage": True})
        chunks = [next(stream)]
        for moves, how in enumerate((signal.SIGTERM, signal.SIGSTOP, signal.SIGKILL), 1):
            victim = busy_one(gateway, workers)
            workers.remove(victim)
            victim.process.send_signal(how)
            wait_for(lambda moves=moves: len(gateway.logged(event="moved")) == moves)
        *chunks, usage = [*chunks, *stream]
        assert "".join(chunk.choices[0].text for chunk in chunks) == 5 * DIGITS
        assert (usage.usage.prompt_tokens, usage.usage.completion_tokens) == (1, 5 * COUNT)
        assert usage.usage.prompt_tokens_details.cached_tokens == 0
        assert (usage.timings["migrations"], usage.timings["decode_worker"]) == (3, workers[0].id)


def test_a_request_that_kills_workers_gets_an_error_and_cannot_take_them_all(scripted_folder):
    fatal = patched("plan[0].end == 5 and plan[0].sequence.tokens[0] == 65 and os._exit(9)")
    with Cluster() as cluster:
        workers = [cluster.worker("decode", scripted_folder, program=fatal) for _ in range(4)]
        (gateway := cluster.gateway()).sees(*workers)
        with pytest.raises(openai.APIError, match="3 workers stopped"):
            for chunk in counting(gateway, prompt="A"):
                assert chunk.choices[0].finish_reason is None
        assert len(gateway.workers()) == 1 and gateway.text("W") == "XYZ"


def test_the_watchdog_ends_a_wedged_worker_and_its_stream_moves_even_to_a_smaller_context(
    scripted_folder,
):
    wedging = patched("any(chunk.end == 50 for chunk in plan) and time.sleep(600)")
    with Cluster() as cluster:
        wedged = cluster.worker("decode", scripted_folder, "--watchdog-timeout", 5, program=wedging)
        (gateway := cluster.gateway()).sees(wedged)
        stream = counting(gateway, max_tokens=60_000)
        cluster.worker("decode", scripted_folder, "--max-model-len", COUNT + 1)
        assert "".join(chunk.choices[0].text for chunk in stream) == DIGITS
        assert wedged.process.wait(10) == 1 and wedged.logged(event="wedged")


def test_draining_services_take_no_new_work_and_let_streams_finish(scripted_folder):
    with Cluster() as cluster, ThreadPoolExecutor(1) as reader:
        workers = [cluster.worker("decode", scripted_folder, program=SLOW) for _ in range(2)]
        (gateway := cluster.gateway()).sees(*workers)
        first = reader.submit(list, counting(gateway, max_tokens=2 * COUNT))
        draining = busy_one(gateway, workers)
        id = draining.id
        draining.process.terminate()
        wait_for(lambda: any(worker["draining"] for worker in gateway.workers()))
        assert id not in {gateway.complete("W")["timings"]["decode_worker"] for _ in range(5)}
        timings = first.result(30)[-1].timings
        assert (timings["decode_worker"], timings["migrations"]) == (id, 0)
        assert draining.process.wait(10) == 0 and not cluster.redis.client.keys(f"*{id}")

        stream = counting(gateway)
        gateway.process.terminate()
        assert "".join(chunk.choices[0].text for chunk in stream) == DIGITS
        assert gateway.process.wait(10) == 0


def test_a_request_that_waits_for_a_worker_is_told_when_the_gateway_stops(scripted_folder):
    with Cluster("--drain-timeout", 0) as cluster, ThreadPoolExecutor(1) as client:
        (gateway := cluster.gateway()).sees(worker := cluster.worker("decode", scripted_folder))
        worker.process.kill()
        gateway.sees()
        waiting = client.submit(gateway.call, "/v1/completions", {"prompt": "W"})
        with pytest.raises(TimeoutError):
            waiting.result(0.5)
        gateway.process.terminate()
        assert waiting.result(10)[0] == 503
