"""Workers of several ranks, as real processes over gloo."""

import asyncio
import ipaddress
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import fields
from unittest import mock

import grpc
import numpy as np
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tasuki.engine.lockstep import decode_step, encode_step
from tasuki.kernels.interface import Batch
from tasuki.settings import KernelChoice, TransportChoice
from tasuki.transfer.choice import Chosen
from tasuki.transfer.interface import Unusable
from tasuki.transfer.remote import Frames, RemoteShard, ShardServer
from tasuki.transfer.sharded import ShardedTransports
from tasuki.wire.v1 import worker_pb2 as pb
from tests.support.checkpoints import FAMILIES, write_family, write_numbered_tokenizer
from tests.support.cluster import Cluster, patched
from tests.support.engines import cluster, until
from tests.support.oracle import random_tokens
from tests.support.server import Server, refusal, wait_for

SMALL = "--kv-cache-size", "4MiB", "--max-num-batched-tokens", 48, "--split", "always"
TWO = "--tensor-parallel", 2
LENGTHS, COUNT = (1, 16, 49, 200), 20
DIGITS = "1234567890" * 20


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its three KV heads divide unevenly, so the ranks' pages differ in size."""
    kind, dtype, changes = FAMILIES["llama-biased"]
    with mock.patch.dict(FAMILIES, uneven=(kind, dtype, changes | {"num_key_value_heads": 3})):
        written = write_family(tmp_path_factory.mktemp("uneven"), "uneven")
    write_numbered_tokenizer(written, 301)
    return written


async def on_one_rank(folder, kernels):
    """The answer for each length, and the size of a page."""
    async with cluster(folder, combined=True, kernels=KernelChoice(kernels)) as running:
        answers = {n: (await running.generate(random_tokens(n), COUNT))[0] for n in LENGTHS}
        return answers, running.decode.identity.page_bytes


def tokens_of(answer):
    return list(map(int, answer["choices"][0]["text"].split()))


def processes(worker):
    return [psutil.Process(rank["pid"]) for rank in worker["ranks"]]


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def samples(server, name):
    families = text_string_to_metric_families(server.call("/metrics")[2])
    return [each for family in families for each in family.samples if each.name == name]


@pytest.mark.parametrize(
    ("transport", "kernels"), [("shm", "auto"), ("nixl", "auto"), ("grpc", "reference")]
)
def test_two_ranks_give_one_ranks_text_through_a_handoff(folder, oracle, transport, kernels):
    """The reference's steps overlap, so there the tokens are carried from rank 0's device."""
    expected, page_bytes = asyncio.run(on_one_rank(folder, kernels))
    for length, answer in expected.items():
        oracle(folder).assert_greedy(random_tokens(length), answer)

    def check(length):
        prompt = random_tokens(length)
        for cached in (0, (length - 1) // 16 * 16):
            answer = server.complete(prompt, max_tokens=COUNT, ignore_eos=True)
            assert answer["timings"]["transport"] == transport
            assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
            assert tokens_of(answer) == expected[length]

    with Server(folder, *TWO, *SMALL, "--transport", transport, "--kernels", kernels) as server:
        with ThreadPoolExecutor(len(LENGTHS)) as clients:
            list(clients.map(check, LENGTHS))
        decode, every = server.worker("decode"), [x for w in server.workers() for x in processes(w)]
        # The rank that has two of the three heads sets the number of pages.
        assert decode["page_bytes"] == page_bytes
        assert decode["pages_total"] == (4 << 20) // (page_bytes * 2 // 3)
        (link,) = decode["links"]
        moved = {x.labels["role"]: x.value for x in samples(server, "tasuki_transfer_bytes_total")}
        assert not link["failures"] and moved["decode"] == link["pages_pulled"] * page_bytes
        shown = {x.labels.get("pid") for x in samples(server, "process_resident_memory_bytes")}
        assert shown - {None} == {str(each.pid) for each in every} and len(every) == 4
        assert all(f"pid {each.pid} on cpu" in server.summary for each in every)
        for connection in (x for each in every for x in each.net_connections()):
            address = ipaddress.ip_address(connection.laddr.ip)
            assert (getattr(address, "ipv4_mapped", None) or address).is_loopback
    wait_for(lambda: all(map(has_ended, every)))


def test_a_stream_outlives_a_frozen_rank_and_a_killed_one_with_no_gap_or_repeat(scripted_folder):
    with Cluster() as services:
        options = scripted_folder, *TWO, "--watchdog-timeout", 8, "--speculate", "off"
        slow = patched("time.sleep(0.004)")
        started = [services.worker("decode", *options, program=slow) for _ in range(3)]
        (gateway := services.gateway()).sees(*started)
        workers = {worker.id: worker for worker in started}
        stream = gateway.openai.completions.create(
            model="", prompt="0", max_tokens=len(DIGITS), stream=True
        )
        chunks = [next(stream)]
        for how, why in (
            (signal.SIGSTOP, "rank 1 has not answered for 4 s"),
            (signal.SIGKILL, "rank 1 was killed, perhaps for lack of memory"),
        ):
            (busy,) = wait_for(lambda: [each for each in gateway.workers() if each["running"]])
            _, second = processes(busy)
            second.send_signal(how)
            worker = workers.pop(busy["id"])
            assert worker.process.wait(20) == 1
            assert [entry["why"] for entry in worker.logged(level="error")] == [why]
            wait_for(lambda second=second: has_ended(second))
        chunks += stream
        assert "".join(chunk.choices[0].text for chunk in chunks) == DIGITS
        assert chunks[-1].timings["migrations"] == 2

        # The last is idle for longer than a rank may be silent, and then loses its rank 0.
        (last,) = workers.values()
        first, second = processes(gateway.worker("decode"))
        before = sum(second.cpu_times()[:2])
        whole = services.worker("decode", scripted_folder)
        time.sleep(4)
        assert sum(second.cpu_times()[:2]) - before < 1
        assert gateway.text("W") == "XYZ"
        refused = wait_for(lambda: gateway.json("/status")["refused_workers"].get(whole.id))
        assert refused == "its --tensor-parallel is 1, and the model's other workers have 2"
        assert not (whole.logged(event="link up") or last.logged(level="error"))
        second.suspend()
        first.kill()
        wait_for(lambda: has_ended(second))


def test_what_cannot_be_divided_is_refused_in_one_line(folder):
    assert "cannot divide this model's 6 heads" in refusal(folder, "--tensor-parallel", 7)
    alone = {"command": ["decode", "--redis", "redis://127.0.0.1:1"]}
    assert "needs GPUs 99 to 100" in refusal(folder, *TWO, "--device", "cuda:99", **alone)
    # Every rank finds this, at about the same time.
    assert "too little memory" in refusal(folder, *TWO, "--kv-cache-size", "1KiB", **alone)


async def test_a_shard_that_a_worker_does_not_have_cannot_be_read(folder):
    async with cluster(folder, combined=True) as running:
        worker, metadata = running.connection.worker, running.connection.metadata
        call = worker.ReadPages(pb.PageNumbers(pages=[0], rank=1), metadata=metadata)
        assert await call.code() == grpc.StatusCode.OUT_OF_RANGE


def test_a_batch_crosses_whatever_the_shapes_of_its_fields():
    shapes = [(3,), (2, 0), (), (2, 3, 2), (0,)]
    numbers = np.random.default_rng(0)
    batch = Batch(
        *(
            numbers.integers(-9, 1 << 31, shapes[n % len(shapes)], np.int32)
            for n in range(len(fields(Batch)))
        )
    )
    copy, sampled = decode_step(encode_step(batch, 5))
    assert sampled == 5
    for field in fields(Batch):
        np.testing.assert_array_equal(
            getattr(copy, field.name), getattr(batch, field.name), strict=True
        )


class HeldRank:
    """A rank's transports, whose copies end when they are told to and cannot be stopped."""

    copier = agent = None

    def __init__(self, name=TransportChoice.SHM):
        self.name, self.copies, self.closed = name, [], False

    async def open(self, address, peer):
        if not self.name:
            raise Unusable("no way")
        return Chosen(self.name, f"why {self.name}", self)

    async def pull(self, theirs, ours):
        self.copies.append(asyncio.Future())
        await self.copies[-1]

    async def close(self):
        self.closed = True


@asynccontextmanager
async def linked(first, second):
    ours, theirs = [await Frames.on(end) for end in socket.socketpair()]
    serving = asyncio.create_task(ShardServer(second, theirs).run())
    try:
        transports = ShardedTransports(first, [RemoteShard(1, ours)])
        yield await transports.open("", pb.Identity(other_ranks=[pb.Identity(rank=1)]))
    finally:
        serving.cancel()


@pytest.mark.parametrize("trouble", ["none", "first fails", "second fails", "cancelled"])
async def test_a_pull_ends_only_when_every_ranks_copy_has(trouble):
    first, second = HeldRank(), HeldRank()
    async with linked(first, second) as link:
        pull = asyncio.create_task(link.transport.pull([1], [2]))
        await until(lambda: first.copies and second.copies)
        if trouble == "cancelled":
            pull.cancel()
        elif trouble == "first fails":
            first.copies[0].set_exception(ConnectionError("injected"))
        else:
            first.copies[0].set_result(None)
        assert not (await asyncio.wait([pull], timeout=0.05))[0]
        if trouble == "second fails":
            second.copies[0].cancel()  # as a call is, when its channel closes
        else:
            second.copies[0].set_result(None)
        (outcome,) = await asyncio.gather(pull, return_exceptions=True)
    expected = {"none": type(None), "cancelled": asyncio.CancelledError}
    assert type(outcome) is expected.get(trouble, ConnectionError)


async def test_a_link_is_as_good_as_its_worst_rank():
    async with linked(HeldRank(), HeldRank(TransportChoice.GRPC)) as link:
        assert (link.name, link.why) == ("grpc", "why grpc")
    with pytest.raises(Unusable, match="on rank 1, no way"):
        async with linked(first := HeldRank(), HeldRank(None)):
            pass
    assert first.closed
