"""SmolLM2-135M-Instruct through `tasuki serve`, held to transformers in float32."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.checkpoints import SMOL
from tests.support.server import HELLO, Server, wait_for

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
EDGES = [2, 15, 16, 17, 33, 191, 192, 193, 385]  # pages are 16 tokens, and chunks up to 192
SMALL_POOL = "--kv-cache-size", "10400KiB"  # 28 pages
WAYS = {
    "shm": ("--split", "always", "--transport", "shm"),
    "grpc": ("--split", "always", "--transport", "grpc"),
    None: ("--prefill", "0"),
}


@pytest.fixture(scope="module")
def is_greedy(oracle, smol_tokenizer):
    def check(prompt, count, text, **options):
        return oracle(SMOL).writes(smol_tokenizer, tuple(prompt), count, text, **options)

    return check


@pytest.fixture(scope="module")
def edge_prompts(prose):
    return [prose(length) for length in EDGES]


@pytest.fixture(scope="module")
def crowd_prompts(prose):
    return [prose(92 + n) for n in range(4)]


@pytest.fixture(scope="module", params=WAYS)
def way(request):
    with Server(SMOL, *SMALL_POOL, *WAYS[request.param]) as server:
        yield server, request.param


def test_greedy_text_is_that_of_transformers_cold_and_cached(way, edge_prompts, is_greedy):
    server, transport = way
    for prompt in edge_prompts:
        for cached in (0, (len(prompt) - 1) // 16 * 16):
            answer = server.complete(prompt, max_tokens=16, ignore_eos=True)
            assert is_greedy(prompt, 16, answer["choices"][0]["text"])
            assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
            assert answer["timings"]["transport"] == transport
            assert (answer["timings"]["transfer_ms"] > 0) == bool(transport)
    server.settle()


def test_greedy_text_is_the_same_under_preemption(way, crowd_prompts, is_greedy):
    server, _ = way

    def text(prompt):
        return server.text(prompt, max_tokens=70, ignore_eos=True)

    with ThreadPoolExecutor(4) as clients:
        crowded = list(clients.map(text, crowd_prompts))
    assert server.worker("decode")["preemptions"]
    assert crowded == list(map(text, crowd_prompts))
    for prompt, found in zip(crowd_prompts, crowded, strict=True):
        assert is_greedy(prompt, 70, found)
    server.settle()


def test_the_context_fits_the_cache_and_a_large_max_tokens_is_clamped(way, prose):
    server, _ = way
    assert "448 tokens" in server.summary
    assert server.json("/v1/models")["data"][0]["max_model_len"] == 448
    answer = server.complete(prose(440), max_tokens=65535, ignore_eos=True)
    assert (answer["usage"]["total_tokens"], answer["choices"][0]["finish_reason"]) == (
        448,
        "length",
    )
    server.settle()


def test_a_chat_is_answered_as_transformers_answers_it(smol, smol_tokenizer, is_greedy):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = smol_tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    answer = smol.openai.chat.completions.create(model=SMOL, messages=messages, temperature=0)
    text, count = answer.choices[0].message.content, answer.usage.completion_tokens
    assert "Paris" in text and is_greedy(prompt, count, text)
    assert (answer.choices[0].finish_reason, answer.usage.prompt_tokens) == ("stop", len(prompt))


def test_the_repetition_penalty_is_that_of_transformers(smol, smol_tokenizer, is_greedy):
    prompt = smol_tokenizer.encode("one two three one two three one two")
    text = smol.text(prompt, repetition_penalty=1.8, ignore_eos=True)
    assert is_greedy(prompt, 16, text, repetition_penalty=1.8)
    assert not is_greedy(prompt, 16, text)


def test_beside_a_stream_a_long_prompt_is_handed_off_and_its_repeat_is_not(smol, prose):
    """A lone user's is handed off only if that has lately been quick, which depends on the load."""
    prompt = prose(993)  # one past a page, so the repeat fits in the slack at any measured pace
    endless = {"prompt": "Once", "max_tokens": 8000, "extra_body": {"ignore_eos": True}}
    with smol.openai.completions.create(model=SMOL, stream=True, **endless) as stream:
        next(stream)
        cold, warm = (smol.complete(prompt, max_tokens=4)["timings"] for _ in range(2))
    assert (cold["prefill_worker"], cold["transport"]) == (smol.worker("prefill")["id"], "shm")
    assert cold["decode_worker"] == warm["decode_worker"] == smol.worker("decode")["id"]
    assert warm["prefill_worker"] is None
    assert cold["ttft_ms"] >= cold["prefill_ms"] > 0 and cold["queue_ms"] >= 0


def test_a_seed_gives_one_answer_alone_or_under_load(smol):
    def sampled(seed):
        return smol.text("Once upon a time", temperature=1, seed=seed, max_tokens=30)

    zero, one = sampled(0), sampled(1)
    with ThreadPoolExecutor(8) as clients:
        *seeded, unseeded, another = clients.map(sampled, [0, 1, 0, 1, 0, 1, None, None])
    assert seeded == [zero, one] * 3
    assert len({zero, one, unseeded, another}) == 4


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_work_stops_when_the_client_leaves(smol, prose, role, stream):
    length = 8000 if role == "prefill" else 2
    body = {"prompt": prose(length), "max_tokens": 8000, "ignore_eos": True, "stream": stream}
    before = smol.worker(role)["pages_cached"]
    with smol.send_only(COMPLETIONS, body):
        wait_for(lambda: smol.worker(role)["running"])
    smol.settle()
    assert smol.worker(role)["pages_cached"] - before < 200  # of the 500 that it would have filled


def test_a_queued_request_is_dropped_and_silence_is_broken_by_comments(prose):
    endless = {"prompt": "a", "max_tokens": 8000, "ignore_eos": True, "stream": True}
    with Server(SMOL, "--max-num-seqs", 1, "--sse-keep-alive", 0.05) as server:
        with server.send_only(COMPLETIONS, endless):
            wait_for(lambda: server.worker("decode")["running"])
            with server.send_only(COMPLETIONS, endless) as queued, queued.makefile() as lines:
                assert any(line.startswith(": keep-alive") for line in lines)
                assert server.worker("decode")["waiting"] == 1
            wait_for(lambda: server.worker("decode")["waiting"] == 0)
            assert server.worker("decode")["running"] == 1
        chunks = server.openai.completions.create(model=SMOL, prompt=prose(800), stream=True)
        assert list(chunks)[-1].choices[0].finish_reason


def test_a_clients_request_id_is_only_a_label_and_prompts_are_never_logged(smol):
    body = {"messages": [*HELLO, {"role": "user", "content": "zebra-secret"}], "max_tokens": 8}
    with ThreadPoolExecutor(2) as clients:
        calls = [clients.submit(smol.call, CHAT, body, {"X-Request-Id": "same"}) for _ in range(2)]
    assert smol.call(CHAT, body | {"top_p": 7}, {"X-Request-Id": "same"})[0] == 400
    ids = {call.result()[1]["X-Request-Id"] for call in calls}
    assert {f"chatcmpl-{id}" for id in ids} == {
        json.loads(call.result()[2])["id"] for call in calls
    }
    assert len(ids) == 2
    assert {entry["request"] for entry in smol.logged(event="answered", label="same")} == ids
    assert smol.logged(event="refused", label="same") and "zebra" not in smol.log
    assert len(smol.logged()) == len(smol.log.splitlines())
