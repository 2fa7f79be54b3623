"""The numba kernels, held to the torch reference."""

import itertools
import os
import platform
import random
import re
import subprocess
import sys
import threading
from functools import partialmethod
from pathlib import Path
from unittest import mock

import numba
import numpy as np
import pytest
import torch
from numba.core import event

from tasuki import host
from tasuki.kernels.cpu import program
from tasuki.kernels.cpu.cores import DECODING, IDLE, PREFILLING, CoreBoard, allowance
from tasuki.kernels.cpu.linear import multiply_panel
from tasuki.kernels.cpu.native import OPTIONS, compiled, exp2
from tasuki.kernels.cpu.program import Program, live
from tasuki.kernels.cpu.team import Team
from tasuki.kernels.interface import AttentionShape, CacheShape, Capacity, StoredMatrix
from tasuki.settings import Role
from tests.support.checkpoints import FAMILIES
from tests.support.engines import BareModel, cpu_kernels, rows_batch
from tests.support.oracle import random_tokens

HALF_CACHE = {"atol": 0.02, "rtol": 0}  # the logits' spread is about 1
NEAR_TIE = 1e-3  # between two experts' weights, as the 16-bit cache may move them


def with_a_tie_turned(model, tokens):
    """The reference's logits, once for each near tie between experts, with that one reversed."""
    topk, ties = torch.Tensor.topk, []

    def choose(weights, count, turned, calls):
        call, (best, experts) = next(calls), topk(weights, count + 1)
        close = best[:, -1] > (1 - NEAR_TIE) * best[:, -2]
        ties.extend((call, row) for row in close.nonzero()[:, 0].tolist() if not turned)
        if turned and turned[0] == call:
            experts[turned[1], -2] = experts[turned[1], -1]
        return best[:, :-1], experts[:, :-1]

    for turned in itertools.chain([None], ties):
        method = partialmethod(choose, turned=turned, calls=itertools.count())
        with mock.patch.object(torch.Tensor, "topk", method):
            logits = model.last_logits(tokens)
        yield logits


@pytest.mark.parametrize("family", FAMILIES)
def test_batches_of_any_shape_match_the_reference(tiny, family):
    batches = [
        [random_tokens(1 + row * 7 % 40, rows) for row in range(rows)]
        for rows in (*range(1, 15), 25)
    ]
    long = [random_tokens(length) for length in (15, 16, 17, 127, 128, 129, 255, 256, 257, 300)]

    def logits(model):
        for batch in batches:
            yield from model.run(*(model.sequence(each).plan_to(len(each)) for each in batch))
        yield from (model.last_logits(each, chunk=100) for each in long)

    cpu, reference = (BareModel(tiny(family), kind) for kind in ("cpu", "reference"))
    prompts = itertools.chain(*batches, long)
    for prompt, ours, theirs in zip(prompts, logits(cpu), logits(reference), strict=True):
        rivals = itertools.chain([theirs], with_a_tie_turned(reference, prompt))
        assert any(torch.allclose(ours, each, **HALF_CACHE) for each in rivals)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="elsewhere, narrow is the default")
def test_narrow_vectors_match_the_reference_too():
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        __file__,
        str(Path(__file__).with_name("test_eight_bit.py")),
    ]
    command += ["-k", "any_shape or bit_for_bit or int8"]
    result = subprocess.run(command, env=os.environ | avx2, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it reads that processor's assembly")
def test_a_tile_spills_its_sums_to_an_aligned_stack():
    word, sums = numba.types.int64, numba.float32[:, :]
    signature = numba.int32[:, :], word, word, numba.int32[:, :, :], word, sums, word, word
    kernel = numba.njit(signature, **OPTIONS)(multiply_panel.py_func)
    assembly = kernel.inspect_asm(signature)
    assert re.search(r"vmov(aps|dqa\d*)\s+%[yz]mm\d+, \d*\(%rsp\)", assembly)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.03), (torch.bfloat16, 0.25)])
def test_the_reference_runs_in_16_bits_as_it_does_on_a_gpu(tiny, dtype, tolerance):
    folder, tokens = tiny("qwen3"), random_tokens(50)
    wide = BareModel(folder, "reference").last_logits(tokens)
    narrow = BareModel(folder, "reference", dtype=dtype).last_logits(tokens)
    torch.testing.assert_close(narrow, wide, atol=tolerance, rtol=0)


@pytest.mark.parametrize("family", ["llama", "gemma4-moe", "qwen3.5-moe"])
def test_logits_are_the_same_bit_for_bit_whatever_the_chunks_and_the_batch(tiny, family):
    model, tokens = BareModel(tiny(family)), random_tokens(290)
    alone = model.last_logits(tokens)
    for chunk in (1, 7, 16, 129):
        assert model.last_logits(tokens, chunk).equal(alone)
    crowd = [model.sequence(each) for each in (random_tokens(9), tokens, random_tokens(70))]
    assert model.run(*(s.plan_to(s.length) for s in crowd))[1].equal(alone)


def test_streams_that_share_pages_have_their_own_logits_bit_for_bit(tiny):
    model, shared = BareModel(tiny("llama")), random_tokens(272)
    prompts = [shared + random_tokens(2 + number, number) for number in range(30)]
    alone = torch.stack([model.last_logits(prompt) for prompt in prompts])
    model.run((first := model.sequence(shared)).plan_to(272))
    streams = [model.sequence(prompt[272:]) for prompt in prompts]
    for stream in streams:
        stream.tokens = first.tokens + stream.tokens
        stream.tables = [first.tables[0] + stream.tables[0]]
        stream.advance_to(272)
        model.run(stream.plan_to(stream.length - 1))
    assert model.run(*(s.plan_to(s.length) for s in streams)).equal(alone)


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
def test_what_an_earlier_request_left_in_a_page_is_never_read(tiny, kernels, family):
    model, tokens = BareModel(tiny(family), kernels), random_tokens(37)
    clean = model.last_logits(tokens)
    model.pages.fill_(0xFF)  # NaN in every format
    assert model.last_logits(tokens, chunk=1024).equal(clean)


@pytest.mark.parametrize("width", [1, 95, 96, 97, 576])
def test_fixed_point_never_overflows_and_is_closer_than_float16(width):
    torch.manual_seed(width)
    ones, spikes = torch.ones(1, width), torch.eye(width)[[0, -1]]
    shapes = torch.cat((ones, -ones, spikes, torch.randn(20, width), 0 * ones))
    weight = torch.cat([shapes * size for size in (1e-6, 0.996, 1.0, 1.02, 3e4)]).bfloat16()
    x = weight.float() * (1 + 1e-3 * torch.rand(weight.shape))  # each parallel to a row of weights
    kernels = cpu_kernels(CacheShape((AttentionShape(1, 1, 1, 2),)))
    matrices = {"inputs": x, "layer": weight}
    placed = kernels.place_matrices(
        {name: StoredMatrix(*m.shape, m.dtype, [m].__getitem__) for name, m in matrices.items()}
    )
    table, layer = placed.values()
    pages, rows = torch.zeros(1, kernels.page_bytes, dtype=torch.uint8), len(x)
    model = kernels.bind(
        lambda ops: ops.linear(ops.embed(table), layer), pages, Capacity(rows, rows, 128, rows)
    )
    ours = model.forward(rows_batch(rows))
    exact, norms = (
        x.double() @ weight.double().T,
        x.norm(dim=1)[:, None] * weight.double().norm(dim=1),
    )
    assert ((ours - exact).abs() <= 2**-13 * norms).all()


def two_seats(*roles, cores):
    label = f"test-{os.urandom(4).hex()}"
    return [CoreBoard(host.shared_file(label), role, cores) for role in roles]


def test_a_worker_that_dies_at_work_loses_its_cores():
    label = f"test-{os.urandom(4).hex()}"
    ours = CoreBoard(host.shared_file(label), Role.PREFILL, 2)
    imports = "from tasuki.kernels.cpu.cores import CoreBoard, Role, host"
    claim = f"CoreBoard(host.shared_file('{label}'), Role.DECODE, 2).claim()"
    subprocess.run([sys.executable, "-c", f"{imports}; {claim}"], check=True)
    assert ours.states[:2].tolist() == [IDLE, DECODING]
    ours.claim()
    assert ours.states[:2].tolist() == [PREFILLING, IDLE]


def test_results_hold_while_cores_come_and_go(tiny):
    ours, peer = two_seats(Role.DECODE, Role.PREFILL, cores=4)
    model, tokens = BareModel(tiny("llama3-rope"), board=ours), random_tokens(400)
    expected, done = model.last_logits(tokens), threading.Event()

    def flicker():
        while not done.wait(0.0002):
            random.choice((peer.claim, peer.lend))()

    thread = threading.Thread(target=flicker)
    thread.start()
    try:
        assert all(model.last_logits(tokens).equal(expected) for _ in range(40))
    finally:
        done.set()
        thread.join()


@compiled
def _note_threads(part, rows, seen):
    seen[part.thread] += 1
    for _ in range(20_000):
        rows[0] = exp2(-rows[0])


def test_an_idle_workers_cores_are_used_until_it_wants_them():
    ours, decode = two_seats(Role.PREFILL, Role.DECODE, cores=2)
    team = Team(ours)
    rows, seen, work = live(1, dtype=np.float32), np.zeros(2, np.int64), Program()
    rows.count[0] = 1
    work.add(_note_threads, rows, seen, row_ns=1e8)
    team.run(work)
    assert seen.all()
    decode.claim()
    seen[:] = 0
    team.run(work)
    assert seen[0] and not seen[1]


@pytest.mark.parametrize(
    ("states", "cores", "expected"),
    [
        ([PREFILLING, IDLE], 8, [8]),
        ([PREFILLING, DECODING], 2, [1, 1]),
        ([PREFILLING, DECODING], 5, [2, 3]),
        ([PREFILLING, DECODING], 1, [1, 1]),
        ([PREFILLING, PREFILLING, DECODING, IDLE], 6, [2, 1, 3]),
    ],
)
def test_busy_workers_share_the_cores_and_decode_comes_first(states, cores, expected):
    ask = numba.njit(**OPTIONS)(lambda board, seat, cores: allowance(board, seat, cores))
    busy = [seat for seat, state in enumerate(states) if state != IDLE]
    assert [ask(np.array(states), seat, cores) for seat in busy] == expected


def test_compiled_code_is_cached(tiny):
    BareModel(tiny("llama"))
    program._entry_point.cache_clear()
    with event.install_recorder("numba:run_pass") as passes:
        BareModel(tiny("llama")).last_logits([1, 2, 3])
    assert not passes.buffer
