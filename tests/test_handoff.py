"""Real workers, gRPC and transports: prefill, transfer and decode give one engine's tokens."""

import asyncio
import random
import threading
from contextlib import aclosing

import grpc
import pytest

from tasuki.request import Sampling
from tasuki.scheduling.cache import PROMPTS_TAIL
from tasuki.settings import KernelChoice, Role, TransportChoice
from tasuki.transfer import streamed
from tasuki.transfer.interface import Copier, Unusable
from tasuki.transfer.shm import SharedMemoryTransport
from tasuki.wire.channels import Connection
from tasuki.wire.v1 import worker_pb2 as pb
from tasuki.worker import fetching, holding
from tests.support.checkpoints import FAMILIES
from tests.support.engines import CLUSTER, GREEDY, cluster, until
from tests.support.oracle import random_tokens

CHUNK = 48
EDGES = [1, 15, 16, 17, 32, 47, 48, 49, 96, 97, 200]
TRANSPORTS = [TransportChoice.SHM, TransportChoice.NIXL, TransportChoice.GRPC]
WAYS = {
    "shm": {"transport": TransportChoice.SHM},
    "nixl": {"transport": TransportChoice.NIXL},
    "grpc": {"transport": TransportChoice.GRPC},
    "combined": {"combined": True},
    "reference": {"kernels": KernelChoice.REFERENCE},
}


def before_each_pull(running, action):
    transport = running.link.transport
    pull = transport.pull

    async def wrapped(theirs, ours):
        await action(theirs)
        await pull(theirs, ours)

    transport.pull = wrapped


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("family", FAMILIES)
async def test_greedy_tokens_are_those_of_transformers(tiny, oracle, family, way):
    folder = tiny(family)
    async with cluster(folder, max_num_batched_tokens=CHUNK, **WAYS[way]) as running:
        tail = PROMPTS_TAIL if family.startswith("qwen3.5") else 1  # a state is kept short of that
        for length in EDGES:
            prompt = random_tokens(length)
            for cached in (0, max(length - tail, 0) // 16 * 16):
                tokens, report = await running.generate(prompt, 20)
                oracle(folder).assert_greedy(prompt, tokens)
                assert (len(tokens), report.cached_tokens) == (20, cached)
                assert report.transport == {"combined": "", "reference": "shm"}.get(way, way)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
async def test_preemption_changes_no_token(tiny, oracle, family, way):
    folder, prompts = tiny(family), [random_tokens(30 + n) for n in range(6)]
    async with cluster(folder, **WAYS[way]) as probe:
        size = 24 * probe.decode.identity.page_bytes
    async with cluster(folder, kv_cache_size=size, **WAYS[way]) as running:
        results = await asyncio.gather(*(running.generate(prompt, 300) for prompt in prompts))
        assert running.decode.engine.load.preemptions
    for prompt, (tokens, _) in zip(prompts, results, strict=True):
        assert len(tokens) == 300
        oracle(folder).assert_greedy(prompt, tokens)


async def test_penalties_count_a_token_that_has_not_been_read_yet(tiny, oracle):
    """The reference's steps overlap, as a GPU's do."""
    folder, prompt = tiny("llama"), random_tokens(20)
    sampling = Sampling(0, repetition_penalty=1.5, frequency_penalty=0.3, presence_penalty=0.5)
    async with cluster(folder, kernels=KernelChoice.REFERENCE) as running:
        crowd = (running.generate(prompt, 60, each) for each in (GREEDY, sampling))
        (plain, _), (tokens, _) = await asyncio.gather(*crowd)
    assert tokens != plain
    for count, logits in enumerate(oracle(folder).logits(prompt + tokens)[19:-1].clone()):
        for token in {*prompt, *tokens[:count]}:
            logits[token] *= 1 / 1.5 if logits[token] > 0 else 1.5
        for token in set(tokens[:count]):
            logits[token] -= 0.5 + 0.3 * tokens[:count].count(token)
        assert logits.max() - logits[tokens[count]] < 1e-3


async def test_a_seeded_and_penalised_answer_survives_the_handoff(tiny):
    sampling = Sampling(0.9, 0.95, 50, 0.01, 1.3, 0.4, 0.4, seed=0)
    answers = []
    for combined in (False, True):
        async with cluster(tiny("llama"), combined) as running:
            answers.append((await running.generate(random_tokens(70), 60, sampling))[0])
    assert answers[0] == answers[1]


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_only_missing_pages_move(tiny, transport):
    async with cluster(tiny("llama"), transport=transport) as running:
        shared = random_tokens(160)
        await running.generate([*shared, 1], 2)
        assert running.link.status.pages_pulled == 11
        _, report = await running.generate([*shared, *range(20)], 2)
        assert (running.link.status.pages_pulled, report.cached_tokens) == (13, 160)


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_the_prefill_worker_fetches_earlier_turns_from_the_decode_worker(
    tiny, oracle, transport
):
    folder, first = tiny("llama"), random_tokens(100)
    async with cluster(folder, transport=transport) as running:
        (back,) = running.prefill.links.up.values()
        back.handoff_s = back.token_copy_s = (
            0  # this model is so small that computing would otherwise be quicker
        )
        answer, _ = await running.generate(first, 61, split=False)
        second = [*first, *answer, *random_tokens(40)]
        tokens, report = await running.generate(second, 10)
        assert (back.status.pages_pulled, report.cached_tokens) == (10, 160)
    oracle(folder).assert_greedy(second, tokens)


async def test_tenants_share_no_pages(tiny):
    async with cluster(tiny("llama")) as running:
        results = [await running.generate(random_tokens(40), 2, tenant=x) for x in "aab"]
    assert [report.cached_tokens for _, report in results] == [0, 32, 0]


async def test_pulls_overlap_the_prefill_and_the_first_token_does_not_wait_for_them(tiny):
    async with cluster(tiny("llama"), max_num_batched_tokens=CHUNK) as running:
        runner, pulling = running.prefill.engine._runner, threading.Event()
        run, allowed = runner.launch, asyncio.Event()
        # The second chunk is not computed until a pull has begun, and no pull ends until allowed.
        runner.launch = lambda plan: run(plan) if not plan[0].start or pulling.wait(20) else None

        async def block(_):
            pulling.set()
            await allowed.wait()

        before_each_pull(running, block)
        async with aclosing(running.updates(random_tokens(200), 2)) as updates:
            assert (await anext(updates)).report.prefill_worker
            assert running.link.status.pages_pulled == 0
            allowed.set()
            assert (await anext(updates)).finish
        assert running.link.status.pages_pulled == 13


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_pages_are_not_trusted_without_confirmation(tiny, oracle, transport, monkeypatch):
    """The hold ends early and its pages are reused, but every copy still succeeds."""
    folder, prompt, expect = tiny("llama"), random_tokens(100), holding._expect

    async def never_confirm(context, step):
        message = await expect(context, step)
        if step == "copied":
            await context.abort(grpc.StatusCode.ABORTED, "the hold has ended")
        return message

    monkeypatch.setattr(holding, "_expect", never_confirm)
    async with cluster(folder, transport=transport) as running:

        async def reuse(theirs):
            running.prefill.memory.pages[theirs] = 0x3C

        before_each_pull(running, reuse)
        tokens, report = await running.generate(prompt, 20)
        assert (running.link.status.pages_pulled, running.link.status.failures) == (7, 1)
    oracle(folder).assert_greedy(prompt, tokens)
    assert (len(tokens), report.prefill_worker, report.cached_tokens) == (20, "", 0)


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_cancels_and_failures_mid_transfer_leak_nothing(tiny, oracle, transport):
    folder, rng, finished = tiny("llama"), random.Random(0), []
    async with cluster(folder, transport=transport, max_num_batched_tokens=CHUNK) as running:
        pulling = asyncio.Event()

        async def trouble(_):
            pulling.set()
            await asyncio.sleep(rng.random() / 200)
            if rng.random() < 0.1:
                raise ConnectionError("injected")

        async def client(number):
            prompt = random_tokens(64, number % 3) + random_tokens(1 + number, number)
            task = asyncio.create_task(running.generate(prompt, 8))
            if number % 3:
                pulling.clear()
                await asyncio.wait(
                    [task, asyncio.create_task(pulling.wait())], return_when="FIRST_COMPLETED"
                )
                task.cancel()
            else:
                finished.append((prompt, (await task)[0]))

        before_each_pull(running, trouble)
        for first in range(0, 150, 6):
            await asyncio.gather(*map(client, range(first, first + 6)))
        assert running.link.status.failures
    for prompt, tokens in finished:
        oracle(folder).assert_greedy(prompt, tokens)


async def test_a_copy_that_cannot_be_stopped_keeps_its_pages_but_not_its_request(
    tiny, oracle, monkeypatch
):
    """The peer's agent stops answering, as it would on a broken fabric, while gRPC stays up."""
    monkeypatch.setattr(fetching, "PULL_DEADLINE_S", 0.2)
    folder, prompt, resume = tiny("llama"), random_tokens(100), threading.Event()
    async with cluster(folder, transport=TransportChoice.NIXL) as running:
        running.prefill.transports.agent.submit(lambda: resume.wait(60))
        tokens, report = await running.generate(prompt, 20)
        await until(lambda: not running.decode.engine.load.running)
        assert (report.prefill_worker, running.decode.engine.load.pages_in_use) == ("", 7)
        assert not running.decode.links.up
        resume.set()
        await running.settle()
        await until(lambda: running.decode.links.up)
        assert (await running.generate(random_tokens(50), 2))[1].transport == "nixl"
    oracle(folder).assert_greedy(prompt, tokens)


async def test_a_stream_that_is_resumed_goes_on_with_its_seed_and_penalties(tiny):
    sampling, prompt = Sampling(0.9, 0.95, 50, 0.01, 1.3, 0.8, 0.8, seed=3), random_tokens(40)
    async with cluster(tiny("llama")) as running:
        whole, _ = await running.generate(prompt, 60, sampling)
        rest, _ = await running.generate(prompt + whole[:25], 35, sampling, resumed=25)
    assert rest == whole[25:]


async def test_a_cancelled_copy_is_waited_for():
    began, may_end = threading.Event(), threading.Event()
    task = asyncio.create_task(Copier().run(lambda: (began.set(), may_end.wait(20))))
    await until(began.is_set)
    for _ in range(3):
        task.cancel()
        await asyncio.sleep(0.01)
        assert not task.done()
    may_end.set()
    with pytest.raises(asyncio.CancelledError):
        await task


async def test_pages_larger_than_a_message_arrive_whole(tiny, oracle, monkeypatch):
    monkeypatch.setattr(streamed, "PIECE_BYTES", 1000)
    async with cluster(tiny("llama"), transport=TransportChoice.GRPC) as running:
        tokens, report = await running.generate(random_tokens(50), 10)
    assert report.transport == "grpc"
    oracle(tiny("llama")).assert_greedy(random_tokens(50), tokens)


async def test_a_peer_with_other_weights_is_never_used(tiny):
    async with cluster(tiny("llama"), prefill_folder=tiny("llama-biased")) as running:
        await asyncio.sleep(0.3)  # far longer than linking takes
        _, report = await running.generate(random_tokens(50), 2)
        assert not (running.decode.links.up or report.prefill_worker)


async def test_shared_memory_is_used_only_where_the_pid_is_proved_to_be_the_peer(tiny):
    async with cluster(tiny("llama")) as running:
        elsewhere = pb.Identity()
        elsewhere.CopyFrom(running.prefill.identity)
        elsewhere.id = "prefill-on-another-host"
        with pytest.raises(Unusable, match="another machine"):
            SharedMemoryTransport(elsewhere, running.decode.memory, Copier())


async def test_workers_answer_only_those_with_the_secret(tiny):
    async with cluster(tiny("llama"), combined=True) as running:
        connection = Connection(running.addresses[Role.DECODE], CLUSTER)
        async with connection.channel:
            for metadata in ((), (("tasuki-secret", "guess"),)):
                call = connection.worker.ReadPages(pb.PageNumbers(pages=[0]), metadata=metadata)
                assert await call.code() == grpc.StatusCode.UNAUTHENTICATED
            assert await connection.worker.GetStatus(pb.Nothing(), metadata=connection.metadata)
