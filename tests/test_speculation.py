"""Guesses change how many steps an answer takes, and nothing else."""

import asyncio
import itertools
import random
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tasuki.engine.drafting import Drafter
from tasuki.request import Request, Sampling
from tasuki.scheduling.cache import KvCache
from tasuki.scheduling.groups import Groups
from tasuki.scheduling.guessing import MOST_ADDED, Guessing
from tasuki.scheduling.lookup import LONGEST_MATCH, Lookup, Match
from tasuki.scheduling.pace import GUESS_COST, Pace
from tasuki.scheduling.scheduler import Scheduler
from tasuki.scheduling.sequence import Sequence
from tasuki.scheduling.steps import Limits
from tasuki.settings import KernelChoice
from tests.support.checkpoints import SMOL
from tests.support.engines import GREEDY, BareModel, cluster
from tests.support.oracle import random_tokens
from tests.support.server import Server, refusal

PASSAGE = (
    "The relay began at dawn in the old harbour town. Each runner carried a woven sash over the "
    "hills, and handed it to the next beside a stone bridge. The last of them reached the temple "
    "gates just before noon."
)
QUOTE = {"messages": [{"role": "user", "content": f"Repeat this text exactly:\n\n{PASSAGE}"}]}
WARM = Sampling(0.8, 0.9, 40, seed=3)
FEATURES = [
    {},
    {"sampling": WARM, "logprobs": 2},
    {"sampling": replace(WARM, repetition_penalty=1.2, frequency_penalty=0.4)},
    {"stop_tokens": frozenset(range(0, 256, 9)), "min_tokens": 12, "logit_bias": ((5, 2.0),)},
    {"sampling": WARM, "grammar": "start: /([a-f]{2,5} ){4,9}/", "stop_tokens": frozenset({257})},
    {"grammar": 'start: a "!" /[0-9]{9}/\na[lazy]: /[a-h]*e/', "stop_tokens": frozenset({257})},
]


def test_the_match_is_the_longest_there_is():
    rng = random.Random(0)
    for _ in range(200):
        text = "".join(rng.choices("abc"[: rng.randint(1, 3)], k=40))
        match = Match(text[: rng.randint(1, 20)])
        for token in text[len(match.text) :]:
            match.follow(token)
            known = match.text
            longest = max(n for n in range(len(known)) if known[len(known) - n :] in known[:-1])
            assert min(match.length, LONGEST_MATCH) == min(longest, LONGEST_MATCH)
            assert match.end < len(known) and known.endswith(
                known[: match.end][match.end - match.length :]
            )


def test_a_repeating_pattern_is_guessed_past_its_end():
    lookup, sequence = Lookup(), Sequence("", Request("", (9, 1, 2, 3, 1, 2), 9), 0, [])
    assert next(lookup.chances(sequence)) > 0
    assert lookup.guess({sequence: 7}) == {sequence: [3, 1, 2, 3, 1, 2, 3]}


def guesses_in_each_step(streams, answer, prompt_waits=False):
    """Each stream's prompt is 0 to 199, and its answer goes on as `answer` says."""
    cache, pace = KvCache(4000, Groups(16), b""), Pace(0.005, 0.0002, 1e9)
    guessing = Guessing(Lookup(), 64, 4000, cache, pace)
    scheduler = Scheduler(cache, Limits(4000, 1000, 64, 1 << 20, 16), pace, guessing)
    for id in range(streams):
        scheduler.add(str(id), Request("", tuple(range(200)), 180, tenant=str(id)), 0)
    counts = []
    while plan := scheduler.plan(0):
        if prompt_waits and not counts:
            scheduler.add("long", Request("", (1,) * 3999, 1), 0)
        counts.append(sum(bool(chunk.guessed) for chunk in plan))
        tokens = [answer(chunk.end - 200) for chunk in plan if chunk.samples]
        rows = sum(chunk.end - chunk.start for chunk in plan)
        scheduler.apply(plan, tokens, 0, 0.005 + 0.0002 * rows)
    return counts


def test_guesses_follow_their_record_and_the_batchs_slack():
    alone = guesses_in_each_step(1, lambda n: n)
    assert len(alone) < 25 and max(alone) == int(MOST_ADDED * 0.005 / (GUESS_COST * 0.0002))
    pairs = guesses_in_each_step(1, lambda n: (n // 2 * 74 + n % 2 * 7) % 200)  # never right
    assert sum(pairs) < 15 and not any(pairs[30:])
    shaky = lambda n: n if n % 4 else 999 - n  # noqa: E731
    assert sum(guesses_in_each_step(60, shaky)) / 60 < sum(guesses_in_each_step(1, shaky)) / 2
    assert not any(guesses_in_each_step(1, lambda n: n, prompt_waits=True)[:100])


@pytest.fixture(scope="module")
def near_copy(tiny, tmp_path_factory):
    """A draft that is often right, and often not."""
    folder = shutil.copytree(tiny("llama"), tmp_path_factory.mktemp("draft") / "model")
    tensors = load_file(folder / "model.safetensors")
    torch.manual_seed(0)
    noisy = {name: x * (1 + 0.03 * torch.randn_like(x)) for name, x in tensors.items()}
    save_file(noisy, folder / "model.safetensors")
    return str(folder)


@pytest.fixture
def free_guesses(monkeypatch):
    """A tiny model's steps are too quick for any guess to pay."""
    worth_making = Guessing._worth_making

    def always(self, *given):
        return worth_making(replace(self, pace=Pace(1, 0.01, 1e9)), *given)

    monkeypatch.setattr(Guessing, "_worth_making", always)


async def answers(folder, **options):
    """Each feature after a handoff, and again as a stream that has moved half way."""
    found = []
    async with cluster(folder, **options) as running:
        for number, features in enumerate(FEATURES):
            prompt, features = random_tokens(90, number), {"sampling": GREEDY} | features
            whole = [each async for each in running.updates(prompt, 70, **features)]
            begun = [each.token for each in whole[: len(whole) // 2]]
            rest = running.updates(prompt + begun, 70 - len(begun), resumed=len(begun), **features)
            found += whole + [each async for each in rest]
        load = running.decode.engine.load
    assert not any(each.error for each in found)
    return found, load


@pytest.mark.parametrize("kernels", ["auto", "reference"], ids=["in turn", "overlapped"])
async def test_every_feature_gives_the_same_answer(tiny, near_copy, free_guesses, kernels):
    options = {"kernels": KernelChoice(kernels)}
    expected, plain = await answers(tiny("llama"), speculate="off", **options)
    assert not plain.guesses
    for source, saving in (("ngram", 1), (near_copy, 0.6)):
        found, load = await answers(tiny("llama"), speculate=source, **options)
        assert [(x.token, x.finish) for x in found] == [(x.token, x.finish) for x in expected]
        ours, theirs = ([p for x in each for p in x.score.logprobs] for each in (found, expected))
        assert ours == pytest.approx(theirs, abs=0 if kernels == "auto" else 1e-4)
        assert 0 < load.right_guesses < load.guesses and load.steps < saving * plain.steps


@pytest.mark.parametrize("kernels", ["auto", "reference"], ids=["in turn", "overlapped"])
@pytest.mark.parametrize("family", ["gemma4", "qwen3.5-moe"])
async def test_wrong_guesses_leave_no_trace_in_a_window_or_a_state(
    tiny, free_guesses, monkeypatch, family, kernels
):
    async def answer(prompt, count, **options):
        async with cluster(tiny(family), kernels=KernelChoice(kernels), **options) as running:
            first, _ = await running.generate(prompt, count)
            # Here, since a prefill worker may find it quicker to compute the turn than to pull it.
            turn, report = await running.generate([*prompt, *first, 7], 9, split=False)
            handed, _ = await running.generate([*prompt, *first, 8], 9)
            return first, turn, handed, report.cached_tokens, running.decode.engine.load

    def mostly_right(self, counts):
        wanted = {s: known[len(s.tokens) :][:count] for s, count in counts.items()}
        return {s: [x if rng.random() < 0.8 else 1 for x in each] for s, each in wanted.items()}

    prompt, rng = random_tokens(30), random.Random(0)
    *expected, _ = await answer(prompt, 100, speculate="off")
    known = prompt + expected[0]
    monkeypatch.setattr(Lookup, "chances", lambda *_: itertools.repeat(0.6))
    monkeypatch.setattr(Lookup, "guess", mostly_right)
    *found, load = await answer(prompt, 100)
    assert found == expected and found[-1] == 128 and 30 < load.right_guesses < load.guesses


async def test_a_draft_that_is_the_model_is_always_right_through_hits_and_preemption(
    tiny, free_guesses
):
    folder, shared = tiny("llama"), random_tokens(100)
    async with cluster(
        folder, combined=True, speculate=str(folder), kv_cache_size=240_000
    ) as running:
        for seeds in (range(6), range(6, 12)):
            prompts = [(shared + random_tokens(9, n), replace(WARM, seed=n)) for n in seeds]
            await asyncio.gather(*(running.generate(x, 120, sampling) for x, sampling in prompts))
        load = running.decode.engine.load
    assert load.preemptions and load.right_guesses == load.guesses > 500


async def test_guesses_at_a_recurrent_state_leave_the_cache_alone(tiny, free_guesses, monkeypatch):
    folder, prompts = tiny("qwen3.5"), [random_tokens(90, seed) for seed in range(5)]
    size = 80 * BareModel(folder).pages.shape[1]
    async with cluster(folder, combined=True, kv_cache_size=size) as running:
        for prompt in prompts:
            await running.generate(prompt, 1)
        monkeypatch.setattr(Lookup, "chances", lambda *_: itertools.repeat(1))
        monkeypatch.setattr(Lookup, "guess", lambda _, counts: {s: [1] * counts[s] for s in counts})
        await running.generate([1], 30)
        assert running.decode.engine.load.guesses
        assert [(await running.generate(x, 1))[1].cached_tokens for x in prompts] == [80] * 5


async def test_a_draft_reads_a_long_prompt_only_for_an_answer_that_may_repay_it(
    tiny, free_guesses, monkeypatch
):
    launches, run = [], Drafter._run
    monkeypatch.setattr(Drafter, "_run", lambda *given: launches.append(run(*given)))
    async with cluster(tiny("llama"), speculate=str(tiny("llama"))) as running:
        await running.generate(random_tokens(400), 20)
        assert not launches
        await running.generate(random_tokens(400), 100)
        assert running.decode.engine.load.right_guesses > 50


def test_the_real_model_quotes_in_few_steps_and_word_for_word_as_without(smol):
    schema = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
    variants = [
        {"temperature": 0},
        {"temperature": 0.7, "seed": 1, "logprobs": True, "top_logprobs": 2},
        {"temperature": 0, "stop": ["stone bri"]},
        {"temperature": 0, "guided_json": schema},
        {"temperature": 0.3, "seed": 2, "presence_penalty": 0.2, "n": 2},
    ]

    def ask(server):
        bodies = (QUOTE | {"max_tokens": 80} | each for each in variants)
        replies = [server.json("/v1/chat/completions", body) for body in bodies]
        return [(each["choices"], each["usage"]["completion_tokens"]) for each in replies]

    before, found, after = smol.worker("decode"), ask(smol), smol.worker("decode")
    with Server(SMOL, "--speculate", "off", "--prefill", 0) as plain:
        assert ask(plain) == found
        assert after["steps"] - before["steps"] < 0.75 * plain.worker("decode")["steps"]


def test_a_draft_must_exist_and_have_the_models_vocabulary(tiny):
    assert "another vocabulary" in refusal(SMOL, "--speculate", tiny("llama"))
    assert "`ngram`, `off` or" in refusal(tiny("llama"), "--speculate", "./not a model")
