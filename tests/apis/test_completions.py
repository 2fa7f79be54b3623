"""Logprobs, echo, several prompts and choices, biases and token limits."""

import math

import pytest
import torch
import transformers

from tests.support.checkpoints import END, SMOL
from tests.support.engines import cluster
from tests.support.server import HELLO

CLOSE = 0.02


@pytest.fixture(scope="module")
def true_logprobs():
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    return torch.no_grad()(lambda tokens: model(torch.tensor([tokens])).logits[0].log_softmax(-1))


def test_prompts_are_scored_as_lm_eval_asks_even_once_they_are_cached(smol, prose, true_logprobs):
    prompts, fields = [prose(150), prose(33), [5]], {"echo": True, "logprobs": 1, "max_tokens": 1}
    for _ in range(2):
        answer = smol.complete(prompts, **fields)
        for prompt, choice in zip(prompts, answer["choices"], strict=True):
            true, (first, *ours, last) = true_logprobs(prompt), choice["logprobs"]["token_logprobs"]
            assert ours == pytest.approx(true[range(len(ours)), prompt[1:]].tolist(), abs=CLOSE)
            best = [max(top.values()) for top in choice["logprobs"]["top_logprobs"][1:]]
            assert best == pytest.approx(true.max(1).values.tolist(), abs=CLOSE)
            assert (first, last) == (None, best[-1])
    assert answer["usage"]["prompt_tokens"] == 184 and answer["usage"]["completion_tokens"] == 3


def test_chat_logprobs_are_the_models_own_before_any_filter(smol, smol_tokenizer, true_logprobs):
    fields = {
        "model": smol.model,
        "messages": HELLO,
        "max_tokens": 12,
        "seed": 3,
        "temperature": 1.3,
    }
    fields |= {
        "logprobs": True,
        "top_logprobs": 20,
        "presence_penalty": 1,
        "logit_bias": {"28": -5},
    }
    fields["extra_body"] = {"min_tokens": 12, "top_k": 5}
    ours = smol.openai.chat.completions.create(**fields).choices[0].logprobs.content
    chunks = (
        x.choices[0].logprobs for x in smol.openai.chat.completions.create(stream=True, **fields)
    )
    assert [each for chunk in chunks if chunk for each in chunk.content] == ours
    prompt = smol.json("/tokenize", {"messages": HELLO})["tokens"]
    tokens = [token for each in ours for token in smol_tokenizer.encode(each.token)]
    true = true_logprobs(prompt + tokens)[len(prompt) - 1 : -1]
    for each, token, row in zip(ours, tokens, true, strict=True):
        assert each.logprob == pytest.approx(row[token].item(), abs=CLOSE)
        rivals = [rival.logprob for rival in each.top_logprobs]
        assert rivals == pytest.approx(row.topk(20).values.tolist(), abs=CLOSE)


def test_echo_has_the_prompt_and_then_every_token_even_an_ending(scripted):
    (choice,) = scripted.complete("aY", echo=True, logprobs=5, top_k=1)["choices"]
    logprobs = choice["logprobs"]
    assert (choice["text"], logprobs["tokens"]) == ("aYZ", ["a", "Y", "Z", "<|end|>"])
    assert logprobs["text_offset"] == [0, 1, 2, 3] and "bytes:\\xf0" in logprobs["top_logprobs"][1]
    assert all(map(math.isfinite, logprobs["token_logprobs"][1:]))
    alone = scripted.complete("aY", echo=True, logprobs=0, max_tokens=0)
    assert alone["choices"][0]["logprobs"]["token_logprobs"] == logprobs["token_logprobs"][:2]
    assert (alone["choices"][0]["text"], alone["usage"]["completion_tokens"]) == ("aY", 0)


async def test_scoring_needs_no_more_rows_of_logits_than_there_are_places(tiny):
    async def scores(**options):
        async with cluster(tiny("llama"), combined=True, **options) as workers:
            updates = workers.updates(range(90), 1, logprobs=0, scores_prompt=True)
            return [list(update.prompt_score.logprobs) async for update in updates]

    assert await scores(max_num_seqs=1) == await scores(max_num_seqs=7)


def test_choices_differ_repeat_with_their_seed_and_share_one_computing_of_the_prompt(smol, prose):
    fields, prompt = {"n": 4, "seed": 0, "temperature": 1.5, "max_tokens": 8}, prose(600)
    before = smol.worker("decode")["links"][0]["pages_pulled"]
    answer = smol.complete(prompt, ignore_eos=True, **fields)
    assert smol.worker("decode")["links"][0]["pages_pulled"] - before < 600 // 16 + 5
    assert answer["usage"]["prompt_tokens"] == 600 and answer["usage"]["completion_tokens"] == 32
    texts = [choice["text"] for choice in answer["choices"]]
    assert len(set(texts)) == 4 and texts[0] == smol.text(prompt, **fields | {"n": 1})
    assert answer["choices"] == smol.complete(prompt, ignore_eos=True, **fields)["choices"]


def test_choices_of_one_token_need_no_handoff_each(smol, prose):
    steps = smol.worker("prefill")["steps"]
    assert len(smol.complete(prose(600), n=40, max_tokens=1)["choices"]) == 40
    assert smol.worker("prefill")["steps"] - steps < 20


def test_each_prompt_has_its_choices_in_order_streamed_or_not(scripted):
    fields, expected = (
        {"prompt": ["W", [ord("0")], "Y"], "n": 2, "max_tokens": 5},
        ["XYZ", "12345", "Z"],
    )
    whole = [choice["text"] for choice in scripted.complete(**fields)["choices"]]
    streamed = [""] * 6
    for chunk in scripted.openai.completions.create(model="", stream=True, **fields):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert whole == streamed == [text for text in expected for _ in range(2)]


def test_one_choice_that_fails_ends_them_all(scripted):
    body = {"prompt": ["0", "h", "0"], "n": 2, "max_tokens": 60_000}
    assert scripted.call("/v1/completions", body)[0] == 500


@pytest.mark.parametrize(
    ("fields", "text", "tokens"),
    [
        ({"logit_bias": {ord("Z"): -100, ord("0"): 1}, "max_tokens": 4}, "Y012", 4),
        ({"stop_token_ids": [ord("Z")]}, "Y", 2),
        ({"stop_token_ids": [ord("?")], "ignore_eos": True}, "YZ!", 6),
        ({"min_tokens": 3, "logit_bias": {ord("Y"): 1}}, "YZYZ", 5),
        ({"min_tokens": 2}, "YZ", 3),
        ({"min_tokens": 1, "stop": ["Y", "Z"]}, "Y", 2),
        ({"min_tokens": 1, "logit_bias": {END: 100}}, "Y", 2),
    ],
)
def test_biases_and_limits_on_stopping(scripted, fields, text, tokens):
    answer = scripted.complete("X", **fields)
    assert (answer["choices"][0]["text"], answer["usage"]["completion_tokens"]) == (text, tokens)


def test_tokenizing_is_as_a_request_would_be_but_has_no_context_limit(smol, smol_tokenizer):
    text = "naïve <|im_end|> " * 3000
    answer = smol.json("/tokenize", {"prompt": text})
    assert (
        answer["tokens"] == smol_tokenizer.encode(text)
        and answer["count"] > answer["max_model_len"]
    )
    assert smol.json("/detokenize", answer)["prompt"] == text
    assert smol.call("/detokenize", {"tokens": [49152]})[0] == 400
    assert smol.json("/tokenizer_info")["eos_token"] == smol_tokenizer.eos_token
