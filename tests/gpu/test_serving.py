"""Three processes on the Triton kernels: on the GPU, or else in the interpreter."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.checkpoints import edit_json, write_numbered_tokenizer
from tests.support.devices import DEVICE, HAS_GPU, needs_gpu
from tests.support.oracle import random_tokens
from tests.support.server import Server, wait_for

OPTIONS = "--split", "always", "--kv-cache-size", "64MiB", "--max-num-seqs", 8
ON_DEVICE = "--device", DEVICE, "--kernels", "auto" if HAS_GPU else "triton"
LENGTHS = [1, 127, 128, 129, 300] if HAS_GPU else [17]
COUNT = 24 if HAS_GPU else 3

needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there are not two GPUs")


def tokens_of(answer):
    return list(map(int, answer["choices"][0]["text"].split()))


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    copy = shutil.copytree(tiny("llama3-rope"), tmp_path_factory.mktemp("numbered") / "model")
    write_numbered_tokenizer(copy, 301)
    return copy


def assert_answers_as_transformers(server, oracle, transport):
    def check(length):
        prompt, page = random_tokens(length), server.worker("decode")["page_size"]
        for cached in (0, (length - 1) // page * page):
            answer = server.complete(prompt, max_tokens=COUNT, ignore_eos=True)
            assert answer["timings"]["transport"] == transport
            assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
            # On a GPU everything is bfloat16, whose rounding makes a near tie wider.
            oracle.assert_greedy(prompt, tokens_of(answer), near_tie=0.25 if HAS_GPU else 0.01)

    with ThreadPoolExecutor(len(LENGTHS)) as clients:
        list(clients.map(check, LENGTHS))
    kernels = server.worker("decode")["kernels"]
    assert kernels.endswith("with graphs") and "reference" not in kernels


def test_pages_are_handed_off_and_the_text_is_that_of_transformers(folder, oracle):
    page = () if HAS_GPU else ("--block-size", 16)
    with Server(folder, *OPTIONS, *ON_DEVICE, *page) as server:
        assert_answers_as_transformers(server, oracle(folder), "cuda-ipc" if HAS_GPU else "shm")
        assert not server.logged(event="loading a second copy of the weights")
        assert not server.logged(event="the weights cannot be shared")


@needs_gpu
def test_the_grpc_transport_moves_gpu_pages_and_a_dead_lender_is_replaced(folder, oracle):
    with Server(folder, *OPTIONS, *ON_DEVICE, "--transport", "grpc") as server:
        before = {worker["id"] for worker in server.workers()}
        os.kill(server.worker("decode")["pid"], signal.SIGKILL)
        wait_for(lambda: len({worker["id"] for worker in server.workers()} - before) == 2, 120)
        assert_answers_as_transformers(server, oracle(folder), "grpc")


@needs_gpu
def test_nixl_moves_gpu_pages(folder, oracle):
    pytest.importorskip("nixl")
    with Server(folder, *OPTIONS, *ON_DEVICE, "--transport", "nixl") as server:
        assert_answers_as_transformers(server, oracle(folder), "nixl")


@needs_two_gpus
def test_pages_cross_between_two_gpus(folder, oracle):
    devices = "--device", "auto", "--prefill-devices", 1, "--decode-devices", 0
    with Server(folder, *OPTIONS, *devices) as server:
        assert_answers_as_transformers(server, oracle(folder), "cuda-ipc")


@needs_two_gpus
def test_two_ranks_over_nccl_answer_as_transformers_and_a_dead_one_is_replaced(folder, oracle):
    """With under four GPUs the two workers share theirs, and each rank borrows its weights."""
    with Server(
        folder, *OPTIONS, "--device", "auto", "--prefill", 1, "--decode", 1, "--tensor-parallel", 2
    ) as server:
        before = server.worker("decode")
        os.kill(before["ranks"][1]["pid"], signal.SIGKILL)

        def replaced():
            linked = [x for x in server.workers() if any(y["transport"] for y in x["links"])]
            return len(linked) == 2 and before["id"] not in {x["id"] for x in linked}

        wait_for(replaced, 180)
        assert_answers_as_transformers(server, oracle(folder), "cuda-ipc")
        assert not server.logged(event="loading a second copy of the weights")


@pytest.mark.hostonly
def test_random_weights_need_only_a_config(tiny, tmp_path):
    shutil.copy(tiny("qwen2") / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", eos_token_id=None)
    answers = []
    for split in (("--split", "always"), ("--prefill", 0)):
        with Server(tmp_path, "--random-weights", *split) as server:
            answers.append(tokens_of(server.complete(random_tokens(40), temperature=1, seed=0)))
            status, _, text = server.call("/v1/completions", {"prompt": "words"})
            assert status == 400 and "send token ids" in text
    assert answers[0] == answers[1] and len(set(answers[0])) > 8


@pytest.mark.hostonly
def test_the_gpu_benchmark_runs_to_its_table(tiny, tmp_path):
    shutil.copy(tiny("llama") / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", max_position_embeddings=4096)
    options = "--model", tmp_path, "--device", "cpu", "--clients", "2"
    table = subprocess.check_output([sys.executable, "-m", "benchmarks.gpu", *options], text=True)
    assert "GB/s" in table and "added by the handoff" in table and "8-bit weights" in table
