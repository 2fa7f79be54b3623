from collections import Counter
from dataclasses import replace

import pytest
import torch
import transformers

from tasuki.engine.batching import make_batch
from tasuki.kernels.interface import Draw
from tasuki.model.penalties import History, penalise
from tasuki.request import Sampling
from tests.support.engines import BareModel

LOGITS = 2 * torch.randn(301, generator=torch.Generator().manual_seed(0))
SETTINGS = [
    Sampling(),
    Sampling(temperature=0.5),
    Sampling(temperature=2, top_k=5),
    Sampling(temperature=0.7, top_p=0.6),
    Sampling(min_p=0.2),
    Sampling(temperature=1.5, top_k=40, top_p=0.8, min_p=0.05),
    Sampling(top_k=10_000),
]


@pytest.fixture(scope="module")
def samplers(tiny):
    """For each set of kernels, a function that draws from logits of our choosing."""

    def sampler(kernels):
        bare = BareModel(tiny("llama"), kernels)

        def sample(logits, draws):
            batch = make_batch([bare.sequence([1]).plan_to(1) for _ in draws], 16, {})
            bare.model.forward(batch)[:] = logits
            return bare.model.sample(draws).read()

        return sample

    return {kernels: sampler(kernels) for kernels in ("cpu", "reference")}


@pytest.fixture(params=["cpu", "reference"])
def sample(samplers, request):
    return samplers[request.param]


def draw_many(sample, sampling, rounds):
    batches = (
        [Draw(replace(sampling, seed=seed), at) for at in range(32)] for seed in range(rounds)
    )
    return [token for draws in batches for token in sample(LOGITS, draws)]


@pytest.mark.parametrize("sampling", SETTINGS)
def test_tokens_follow_the_distribution_that_transformers_samples_from(samplers, sampling):
    scores = LOGITS[None]
    for warper in (
        transformers.TemperatureLogitsWarper(float(sampling.temperature)),
        transformers.TopKLogitsWarper(sampling.top_k or len(LOGITS)),
        transformers.TopPLogitsWarper(sampling.top_p),
        transformers.MinPLogitsWarper(sampling.min_p),
    ):
        scores = warper(None, scores)
    drawn = draw_many(samplers["cpu"], sampling, rounds=600)
    counts, expected = Counter(drawn), scores[0].softmax(-1) * len(drawn)
    assert all(expected[token] > 0 for token in counts)
    for token, mean in enumerate(expected.tolist()):
        assert abs(counts[token] - mean) <= 4.5 * mean**0.5 + 2


@pytest.mark.parametrize("sampling", SETTINGS)
def test_both_sets_of_kernels_draw_the_same_tokens(samplers, sampling):
    ours, reference = (draw_many(sample, sampling, rounds=6) for sample in samplers.values())
    assert ours == reference


@pytest.mark.parametrize(
    "choice",
    [
        {"temperature": 0},
        {"temperature": 1e-40},
        {"temperature": 1e-5},
        {"top_p": 0},
        {"top_p": 1e-9},
        {"top_k": 1},
        {"min_p": 1},
    ],
)
def test_extreme_settings_keep_only_the_best_token(sample, choice):
    assert set(draw_many(sample, Sampling(**choice), rounds=2)) == {int(LOGITS.argmax())}


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(temperature=0), Sampling(top_p=0.5)])
def test_logits_that_are_not_finite_fail_only_their_own_row(sample, sampling):
    logits = LOGITS.repeat(5, 1)
    logits[1, 300], logits[2, 7], logits[3], logits[4, :300] = (
        torch.nan,
        torch.inf,
        *[-torch.inf] * 2,
    )
    healthy, *broken, masked = sample(logits, [Draw(sampling, 0)] * 5)
    assert (healthy is not None, broken, masked) == (True, [None] * 3, 300)


@pytest.mark.parametrize("carried", [False, True])
def test_only_repetition_counts_the_prompt(carried):
    logits = torch.tensor([4.0, -4.0, 4.0, 4.0, 4.0]).repeat(3, 1)
    sampling = Sampling(repetition_penalty=2, frequency_penalty=0.5, presence_penalty=0.25)
    tokens, sampled = [0, 0, 1, 2, 3, 2], torch.tensor([4, 2], dtype=torch.int32)
    histories = [
        History(0, Sampling(presence_penalty=1), [4, 0], 1, None),
        History(2, sampling, tokens[: 6 - carried], 3, 1 if carried else None),
    ]
    penalise(logits, histories, sampled)
    assert logits[:2].tolist() == [[3, -4, 4, 4, 4], [4, -4, 4, 4, 4]]
    assert logits[2].tolist() == [2, -8, 2 - 1 - 0.25, 2 - 0.5 - 0.25, 4]
