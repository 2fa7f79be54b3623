"""Each Triton kernel against the reference: on the GPU, or else in the interpreter."""

import random
from dataclasses import replace
from functools import partial
from itertools import product
from unittest import mock

import pytest
import torch
from structlog.testing import capture_logs
from torch.nn import functional

from tasuki.kernels import reference
from tasuki.kernels.cuda import attention, choice, experts, sampling
from tasuki.kernels.cuda.flash import Flash
from tasuki.kernels.cuda.trials import Mismatch, Trials, Widths
from tasuki.kernels.interface import NOT_FINITE, AttentionShape, CacheShape, DeltaShape
from tasuki.kernels.tensors.eight_bit import FP8
from tasuki.kernels.tensors.kernels import Formats
from tasuki.kernels.tensors.operations import Spans
from tasuki.kernels.tensors.paging import Pages
from tests.support.devices import DEVICE, DTYPES, GPU, KERNELS

SHAPES = {
    "llama-8b": (
        CacheShape((AttentionShape(1, 32, 8, 128),)),
        Widths(4096, 14336, 128256, False),
        128,
    ),
    "odd": (CacheShape((AttentionShape(1, 6, 2, 40),)), Widths(60, 1107, 301, True), 16),
    "hybrid": (
        CacheShape(
            (AttentionShape(1, 4, 1, 24, 99), AttentionShape(1, 4, 2, 40)),
            DeltaShape(1, 2, 4, 12, 20),
        ),
        Widths(100, 48, 301, True, experts=True),
        16,
    ),
    "ungrouped": (CacheShape((AttentionShape(1, 2, 2, 10),)), Widths(1, 1, 1, False), 32),
}


def trials(shape="odd", dtype=DTYPES[0], cache=None):
    return Trials(*SHAPES[shape], Formats(dtype, cache, quantizes=True), DEVICE)


@pytest.mark.parametrize("operation", KERNELS)
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [("llama-8b", DTYPES[0]), ("ungrouped", DTYPES[0]), *product(("odd", "hybrid"), DTYPES)],
)
def test_each_kernel_matches_the_reference(operation, shape, dtype):
    getattr(trials(shape, dtype), operation)(KERNELS[operation])


@pytest.mark.parametrize(
    "operation", ["rotate_store", "attend_prompts", "attend_mixed", "attend_streams"]
)
@pytest.mark.parametrize("cache", [FP8, torch.int8])
@pytest.mark.parametrize("shape", ["llama-8b", "odd"])
def test_each_kernel_matches_the_reference_with_an_8_bit_cache(operation, cache, shape):
    trial = getattr(trials(shape, cache=cache), operation)
    trial(KERNELS[operation])
    right = getattr(reference.OPERATIONS, operation)

    def swapped(each):
        return each._replace(scales=each.scales.flip(1)) if isinstance(each, Pages) else each

    with pytest.raises(Mismatch):
        trial(lambda *given: right(*map(swapped, given)))


def test_kernels_are_tried_on_the_workers_own_gpu(monkeypatch):
    current, second = [], torch.device("cuda:1")
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    Trials(*SHAPES["odd"], Formats(torch.bfloat16), second)
    assert current == [second]


def test_attention_at_the_edges_of_pages_and_tiles():
    edges = [1, 15, 16, 17, 42, 43, 64, 65, 130]
    trials().attention(
        KERNELS["attend_prompts"], [(n, n) for n in edges] + [(43, 43 + n) for n in edges]
    )
    for lengths in ([700], [1], edges):  # many splits, splits with nothing in them, and no split
        trials().attention(KERNELS["attend_streams"], [(1, length) for length in lengths])


@pytest.mark.parametrize("seed", range(4))
def test_attention_for_any_mix_of_short_and_long_sequences(seed):
    """On a large GPU, so that several are split at once."""
    rng, attend = random.Random(seed), partial(attention.attend, replace(GPU, processors=12))
    counts = rng.choices([1, 1, 2, 9, 40], k=5)
    sequences = [(count, count + rng.choice([0, 3, 90, 400])) for count in counts]
    trials("hybrid").attention(attend, sequences, rng.choice([1, 1024]))


def test_a_chunk_of_one_repeated_token_that_never_fades_stays_exact():
    """The worst case for the chunk's equations: every key is the same."""

    def worst(recur):
        def run(x, rule, *more):
            x = x[:1].repeat(len(x), 1)
            x[:, -8:-4] = 9  # the strengths
            return recur(x, replace(rule, rates=rule.rates * 0), *more)

        return run

    with mock.patch.object(reference, "recur", worst(reference.recur)):
        trials("hybrid").recur(worst(KERNELS["recur"]))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("tile", experts.TILES.values())
def test_a_row_of_nan_harms_no_other_among_the_experts(monkeypatch, tile):
    monkeypatch.setattr(experts, "TILES", {0: tile})

    def beside_nan(x, scores, mixture):
        padded = (functional.pad(each, (0, 0, 1, 0), value=torch.nan) for each in (x, scores))
        out = KERNELS["experts"](*padded, mixture)
        assert out[0].isnan().all()
        return out[1:]

    trials("hybrid").experts(beside_nan)


def one_sequence(queries, length, page):
    def indices(*values):
        return torch.tensor(values, dtype=torch.int32, device=DEVICE)

    table = indices(page, 0, 0, 0)[None]
    return Spans(
        indices(0, queries), indices(length), indices(0, length), table, queries, length, 1
    )


def store_and_attend(operations, pages, page):
    """Five tokens go into a page, and are read back by both forms of attention."""
    random = torch.Generator().manual_seed(0)
    qkv = torch.randn(5, 4 * 16, generator=random).to(DEVICE, pages.keys.dtype)
    rotation = torch.randn(5, 16, generator=random).to(DEVICE)
    slots = torch.arange(5, dtype=torch.int32, device=DEVICE) + page * 16
    queries = operations["rotate_store"](qkv, rotation, None, slots, pages)
    prompt = operations["attend_prompts"](queries, pages, one_sequence(5, 5, page))
    return torch.cat(
        (prompt, operations["attend_streams"](queries[4:], pages, one_sequence(1, 5, page)))
    )


def test_a_page_past_two_to_the_31_elements_with_nan_in_its_unused_rows():
    dtype = DTYPES[0] if DEVICE.type == "cuda" else torch.float16
    # 4 GiB, of which the host touches only one page.
    pool = torch.empty(258, 1 << 14, 2, 16, 1, 16, dtype=dtype, device=DEVICE)
    assert pool[257].storage_offset() > 2**31
    pool[257, 3] = torch.nan
    found = store_and_attend(KERNELS, Pages(*pool[:, 3].unbind(1)), 257)
    small = Pages(*torch.zeros(2, 1, 16, 1, 16, dtype=dtype, device=DEVICE))
    expected = store_and_attend(vars(reference.OPERATIONS), small, 0)
    torch.testing.assert_close(found, expected, atol=0.05, rtol=0)


@pytest.mark.parametrize("store", [KERNELS["rotate_store"], reference.rotate_store])
def test_no_nan_is_left_among_a_pages_values(store):
    pages = Pages(*torch.ones(2, 1, 16, 1, 16, device=DEVICE))
    qkv, slot = torch.full((1, 48), torch.nan, device=DEVICE), torch.zeros(1, device=DEVICE).int()
    assert store(qkv, qkv[:, :16].clone(), None, slot, pages).isnan().all()
    assert pages.values.isfinite().all()


@pytest.mark.parametrize("ties", [False, True])
def test_sampling_draws_the_references_token_under_any_settings(monkeypatch, ties):
    monkeypatch.setattr(sampling, "LARGEST_BLOCK", 128)
    rng, generator = random.Random(0), torch.Generator().manual_seed(0)
    choices = (
        [0, 1e-5, 0.3, 1, 2],
        [0, 0, 2, 40, 299, 10_000],
        [1, 1, 0.95, 0.5, 1e-9],
        [0, 0, 0.1, 1],
    )
    settings = torch.tensor([list(map(rng.choice, choices)) for _ in range(64)], device=DEVICE)
    logits = 2 * torch.randn(64, 301, generator=generator).to(DEVICE)
    logits = logits.round() if ties else logits
    logits[1, 300], logits[2, 7] = torch.nan, torch.inf
    logits[3], logits[4, :300] = -torch.inf, -torch.inf
    keys = torch.randint(-(2**63), 2**63 - 1, (64,), generator=generator).to(DEVICE)
    found = sampling.sample(logits, settings, keys).tolist()
    assert found == reference.sample(logits, settings, keys).tolist()
    assert found[1:5] == [NOT_FINITE, NOT_FINITE, NOT_FINITE, 300]


def forgets_the_newest_key(queries, pages, spans):
    shorter = torch.maximum(spans.lengths - 1, spans.starts.diff())
    return reference.attend(queries, pages, replace(spans, lengths=shorter))


@pytest.mark.parametrize(
    ("operation", "wrong"),
    [
        ("add_norm", lambda x, residual, norm: reference.add_norm(x, None, norm)),
        ("gate", lambda gates, activation, ups: reference.gate(ups, activation, gates)),
        ("linear", lambda x, layer: reference.linear(x * 1.5, layer)),
        ("gate", lambda *given: reference.gate(*given) * torch.nan),
        ("experts", lambda x, scores, mix: reference.experts(x, scores, replace(mix, chosen=2))),
        (
            "experts",
            lambda x, scores, mix: reference.experts(x, scores, replace(mix, renormalised=True)),
        ),
        (
            "recur",
            lambda x, rule, *more: reference.recur(x, replace(rule, taps=rule.taps.flip(0)), *more),
        ),
        (
            "recur",
            lambda x, rule, cells, runs: reference.recur(
                x, rule, cells._replace(pool=cells.pool.clone()), runs
            ),
        ),
        (
            "attend_streams",
            lambda q, pages, spans: reference.attend(q, pages._replace(window=0), spans),
        ),
        ("rotate_store", lambda q, r, n, slots, p: reference.rotate_store(q, r, n, slots.abs(), p)),
        ("attend_prompts", forgets_the_newest_key),
        ("attend_mixed", forgets_the_newest_key),
        ("attend_streams", forgets_the_newest_key),
        ("sample", lambda logits, settings, keys: reference.sample(logits, settings, keys + 1)),
    ],
)
def test_the_start_up_check_catches_a_wrong_kernel_even_in_bfloat16(operation, wrong):
    trial = getattr(trials("hybrid", torch.bfloat16), operation)
    trial(getattr(reference.OPERATIONS, operation))
    with pytest.raises(Mismatch):
        trial(wrong)


def test_a_kernel_that_fails_its_check_is_logged_and_the_next_is_taken(monkeypatch):
    flashes = [
        Flash("wrong", 16, forgets_the_newest_key, forgets_the_newest_key),
        Flash("right", 16, reference.attend, lambda *_: 1 / 0),
    ]
    with capture_logs() as logs:
        chosen = choice.choose_operations(GPU, flashes, trials())
    assert (chosen.description, chosen.capturable) == ("triton, attend_prompts by right", True)
    assert [entry["kernel"] for entry in logs] == ["wrong", "right", "wrong"]

    monkeypatch.setattr(choice.rowwise, "gate", lambda gates, *_: gates)
    chosen = choice.choose_operations(GPU, [], trials())
    assert (chosen.gate, chosen.capturable) == (reference.gate, False)
