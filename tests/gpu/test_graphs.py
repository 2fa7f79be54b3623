"""Fixed buffers, padding and overlap: with real graphs on a GPU, and the same code on the CPU."""

import random
from dataclasses import replace

import pytest
import torch

from tasuki.engine.batching import make_batch
from tasuki.engine.loop import Engine
from tasuki.engine.runner import Runner
from tasuki.kernels.interface import Capacity
from tasuki.kernels.tensors import inputs
from tasuki.kernels.tensors.eight_bit import FP8
from tasuki.kernels.tensors.model import graph_extents
from tasuki.request import Request, Sampling
from tasuki.scheduling.cache import KvCache
from tasuki.scheduling.pace import Pace
from tasuki.scheduling.scheduler import Scheduler
from tasuki.scheduling.steps import Limits
from tests.support.devices import needs_gpu, padded_kernels, triton_kernels
from tests.support.engines import GREEDY, BareModel
from tests.support.oracle import random_tokens


@pytest.mark.parametrize("family", ["qwen3", "gemma3", "qwen3.5-moe"])
def test_a_padded_graph_equals_an_eager_step_and_writes_nothing_more(tiny, family):
    def run(graphs):
        model, logits = BareModel(tiny(family), padded_kernels, graphs=graphs), []
        sequences = [model.sequence(random_tokens(20 + 2 * n)) for n in range(17)]
        model.run(*(s.plan_to(s.length - 7) for s in sequences))
        for rows in (17, 3, 9, 1, 17, 5, 2):  # shrinking leaves stale rows in the buffers
            chunks = [s.plan_to(s.planned + 1) for s in sequences[:rows]]
            logits.append(model.run(*(replace(chunk, samples=True) for chunk in chunks)))
        for streams, tokens in ((0, 2), (3, 13), (3, 14), (15, 2), (16, 20), (0, 70)):
            prompt = model.sequence(random_tokens(tokens)).plan_to(tokens)
            chunks = [model.sequence(random_tokens(1)).plan_to(1) for _ in range(streams)]
            logits.append(model.run(*chunks, prompt))
        return torch.cat(logits), model.pages.view(torch.float32)

    torch.testing.assert_close(run(graphs=True), run(graphs=False), atol=1e-4, rtol=0)


def test_only_the_pages_in_use_are_sent_and_the_table_never_moves(tiny, monkeypatch):
    bare, sent, upload = BareModel(tiny("llama"), padded_kernels, graphs=False), [], inputs.upload
    buffers = inputs.InputBuffers(Capacity(8, 8, 1 << 20, 1), bare.model._pool, bare.pages.device)
    monkeypatch.setattr(inputs, "upload", lambda x, to: sent.append(x.nbytes) or upload(x, to))

    def table(lengths):
        plan = tuple(
            replace(bare.sequence(random_tokens(n)).plan_to(n), start=n - 1) for n in lengths
        )
        batch = make_batch(plan, 16, {})
        return buffers.load(batch, inputs.Extent(4, 4, 1, 4)).spans[0].page_table, batch.page_table[
            0
        ].tolist()

    captured, _ = table([70, 70, 70, 70])
    later, pages = table([20, 40])
    width = len(pages[0])
    assert captured[:, :width].tolist() == [*pages, [0] * width, [0] * width]
    assert (later.shape, later.stride()) == (captured.shape, captured.stride())
    assert max(sent) < 2000


def test_every_short_step_has_a_graph_with_little_padding():
    extents, rng = graph_extents(Capacity(4480, 384, 8192, 1)), random.Random(0)
    for _ in range(2000):
        streams, prompt = rng.randrange(1, 383), rng.choice([1, rng.randrange(2, 640)])
        step = inputs.Extent(streams + prompt, streams + 1, prompt, rng.randint(1, streams + 1))
        graph = next(each for each in extents if each.holds(step))
        assert graph.tokens - step.tokens < max(32, step.tokens / 4)
        assert (graph.longest == 1) == (prompt == 1)
    assert not any(each.holds(inputs.Extent(1025, 1, 1025, 1)) for each in extents)


def make_engine(bare):
    limits = Limits(512, 301, sequences=32, prompt_tokens=24, smallest_chunk=8)
    scheduler = Scheduler(KvCache(160, bare.groups, b""), limits, Pace(1, 1, 1e9))
    return scheduler, Engine(scheduler, Runner(bare.model, 16))


def answers(bare, requests):
    scheduler, engine = make_engine(bare)
    events = []
    for request in requests:
        scheduler.add(request.id, request, 0)
    while engine.step(events.extend):
        pass
    assert engine.load.pages_in_use == 0
    return [[event.token for event in events if event.id == each.id] for each in requests]


@pytest.mark.parametrize("family", ["llama-biased", "qwen3", "gemma4", "gemma4-moe", "qwen3.5-moe"])
def test_the_whole_engine_on_triton_gives_the_references_tokens(tiny, oracle, family):
    folder, shared = tiny(family), random_tokens(17)
    seeded = Sampling(0.8, 0.9, 40, 0.01, 1.2, 0.2, 0.2, seed=7)
    stop = oracle(folder).logits([3, 4])[-1].argmax().item()
    requests = [
        Request("greedy", (*shared, *random_tokens(14)), 5, GREEDY),
        Request("seeded, and cached", (*shared, 9), 6, seeded),
        Request("ends with a step in flight", (3, 4), 9, GREEDY, frozenset({stop})),
    ]
    found = answers(BareModel(folder, triton_kernels, graphs=True), requests)
    assert found == answers(BareModel(folder, "reference"), requests)
    assert list(map(len, found)) == [5, 6, 1]
    oracle(folder).assert_greedy(requests[0].prompt, found[0])


@pytest.mark.parametrize("formats", [{"cache": FP8}, {"cache": torch.int8}, {"quantizes": True}])
def test_a_model_in_8_bits_on_triton_is_as_near_as_the_references(tiny, formats):
    def logits(kernels, **options):
        model = BareModel(tiny("whole-tiles"), kernels, **options)
        sequence = model.sequence(random_tokens(24))
        model.run(sequence.plan_to(19))
        rows = [replace(sequence.plan_to(end), samples=True) for end in range(20, 25)]
        return model.run(*rows).cpu()  # as a stream's guesses are run, in a graph

    exact, ours = logits("reference"), logits(triton_kernels, graphs=True, **formats)
    assert 0 < (ours - exact).norm() < 1.5 * (logits("reference", **formats) - exact).norm()


def test_a_step_is_launched_before_the_tokens_of_the_last_are_read(tiny):
    bare, order = BareModel(tiny("llama"), padded_kernels, graphs=True), []
    sample = bare.model.sample

    def noting(draws):
        sampled, position = sample(draws), draws[0].position
        order.append(f"launch {position}")

        def wait():
            order.append(f"read {position}")
            return sampled.wait()

        return replace(sampled, done=lambda: False, wait=wait)

    bare.model.sample = noting
    answers(bare, [Request("a", (1,), 3, GREEDY)])
    assert order == ["launch 1", "launch 2", "read 1", "launch 3", "read 2", "read 3"]


@needs_gpu
def test_nothing_waits_for_the_gpu_until_tokens_are_read(tiny):
    bare = BareModel(tiny("qwen3"), triton_kernels, graphs=True)
    runner, sequence = Runner(bare.model, 16), bare.sequence(random_tokens(20))
    sequence.request = replace(sequence.request, sampling=Sampling(0.8, 0.9, 40, 0, 1.2, 0.2, 0.2))
    torch.cuda.set_sync_debug_mode("error")
    try:
        _, sampled = (runner.launch((sequence.plan_to(sequence.length),)) for _ in range(2))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sampled.sampled.read()[0] is not None
