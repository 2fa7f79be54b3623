"""Windows, experts and recurrent state, through whole workers, against transformers."""

import asyncio
import json
import shutil
from contextlib import aclosing

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tasuki.errors import StartupError
from tasuki.model.sharding import check_shardable
from tasuki.model.spec import read_spec
from tasuki.settings import KernelChoice, Split
from tasuki.worker.prefixes import Owned
from tests.support.checkpoints import (
    edit_json,
    edit_tensors,
    write_family,
    write_fp8,
    write_multimodal,
)
from tests.support.engines import BareModel, cluster, sharded_logits
from tests.support.oracle import random_tokens

WINDOWED = ["mistral", "gemma3", "gemma4", "gemma4-moe"]
RECURRENT = ["qwen3.5", "qwen3.5-moe"]
NEW = [*WINDOWED, "qwen3-moe", *RECURRENT]
ROOMY = {"kv_cache_size": 16 << 20, "max_num_batched_tokens": 50}


def logits(folder):
    return BareModel(folder, "reference").last_logits(random_tokens(50))


@pytest.mark.parametrize("combined", [False, True], ids=["split", "combined"])
@pytest.mark.parametrize(
    ("family", "kernels"),
    [*((x, "auto") for x in NEW), ("gemma4", "reference"), ("qwen3.5", "reference")],
)
async def test_the_text_is_that_of_transformers_cold_cached_and_moved(
    tiny, oracle, family, kernels, combined
):
    folder = tiny(family)
    async with cluster(folder, combined, kernels=KernelChoice(kernels), **ROOMY) as running:
        for length in (1, 16, 49, 321):
            prompt = random_tokens(length)
            cold, report = await running.generate(prompt, 24)
            oracle(folder).assert_greedy(prompt, cold)
            assert (report.cached_tokens, bool(report.prefill_worker)) == (0, not combined)
            warm, report = await running.generate(prompt, 24)
            assert warm == cold and length - 25 < report.cached_tokens < length
            rest, _ = await running.generate(prompt + cold[:9], 15, resumed=9, tenant="elsewhere")
            assert rest == cold[9:]
        assert combined or not running.link.status.failures


@pytest.mark.parametrize("family", ["mistral", "gemma3", "qwen3.5"])
@pytest.mark.parametrize("combined", [False, True], ids=["split", "combined"])
async def test_a_chats_next_turn_and_a_shared_system_prompt_hit_the_cache(
    tiny, oracle, monkeypatch, family, combined
):
    # For so small a model, computing the earlier turns again might be quicker than pulling them.
    monkeypatch.setattr(Owned, "saving_s", lambda self, x: max(self.prefix.tokens - x.cached, 0))
    folder, system = tiny(family), random_tokens(300)

    async def cached(prompt, count=4):
        tokens, report = await running.generate(prompt, count)
        oracle(folder).assert_greedy(prompt, tokens)
        return report.cached_tokens, tokens

    async with cluster(folder, combined, **ROOMY) as running:
        _, answer = await cached(first := system + random_tokens(30), 60)
        assert (await cached(first + answer + random_tokens(20)))[0] == 384
        # A template may drop the answer's reasoning, and the last tokens of the prompt with it.
        assert (await cached(first[:-3] + random_tokens(21)))[0] == 320
        assert (await cached(system + random_tokens(31)))[0] >= 256
        assert (await cached(system + random_tokens(32)))[0] == 288


@pytest.mark.parametrize("family", ["gemma3", "qwen3.5"])
async def test_preemption_changes_no_answer(tiny, family):
    prompts = [random_tokens(60, seed) for seed in range(6)]
    page_bytes = BareModel(tiny(family)).pages.shape[1]
    options = {"kv_cache_size": 60 * page_bytes, "max_num_batched_tokens": 24, "split": Split.AUTO}
    async with cluster(tiny(family), combined=True, **options) as running:
        crowded = await asyncio.gather(*(running.generate(each, 200) for each in prompts))
        assert running.decode.engine.load.preemptions
        alone = [await running.generate(each, 200, tenant="alone") for each in prompts]
    assert [tokens for tokens, _ in crowded] == [tokens for tokens, _ in alone]


@pytest.mark.parametrize("family", ["mistral", "gemma3"])
async def test_a_window_holds_and_sends_no_more_as_a_sequence_grows(tiny, tmp_path, family):
    folder = shutil.copytree(tiny(family), tmp_path / "long")
    edit_json(folder / "config.json", max_position_embeddings=4096, sliding_window=40)
    full, windows = (0, 1) if family == "mistral" else (1, 2)
    async with cluster(folder, speculate="off", **ROOMY) as running:
        async with aclosing(running.updates(random_tokens(1600), 1600)) as updates:
            held = [running.decode.engine.load.pages_in_use async for _ in updates]
        assert running.link.status.pages_pulled == 100 * full + 3 * windows
    assert 0 < max(held) <= 201 * full + 5 * windows


async def test_a_cache_that_holds_a_window_holds_the_whole_context(tiny, oracle):
    folder, prompt = tiny("mistral"), random_tokens(400)
    edit = shutil.copytree(folder, folder.with_name("narrow"), dirs_exist_ok=True)
    edit_json(edit / "config.json", sliding_window=20)
    page_bytes = BareModel(edit).pages.shape[1]
    options = {"kv_cache_size": 9 * page_bytes, "max_num_batched_tokens": 24}
    async with cluster(edit, **options) as running:
        assert running.decode.identity.max_model_len == 512
        tokens, _ = await running.generate(prompt, 100)
    oracle(edit).assert_greedy(prompt, tokens)


@pytest.mark.parametrize("family", ["mistral", "gemma3", "gemma4", "qwen3.5", "qwen3.5-moe"])
def test_a_multimodal_checkpoint_gives_its_text_models_logits(tmp_path, family):
    folder = write_multimodal(tmp_path, family)
    assert any("vis" in name for name in load_file(folder / "model.safetensors"))
    theirs = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    expected = theirs(torch.tensor([random_tokens(50)])).logits[0, -1].detach()
    torch.testing.assert_close(logits(folder), expected, atol=2e-4, rtol=0)


def test_experts_may_be_stored_apart_or_together(tiny, tmp_path):
    together = write_family(tmp_path, "qwen3-moe", save_original_format=False)
    names = [
        " ".join(load_file(each / "model.safetensors")) for each in (tiny("qwen3-moe"), together)
    ]
    assert "experts.0.up_proj" in names[0] and "experts.gate_up_proj" in names[1]
    assert logits(together).equal(logits(tiny("qwen3-moe")))


def test_fp8_and_int8_experts_are_near_their_originals(tiny, tmp_path):
    packed, undone = write_fp8(tmp_path, tiny("qwen3-moe"), "fp8", (16, 32))
    assert logits(packed).equal(logits(undone))
    exact, narrow = (
        BareModel(tiny("qwen3.5-moe"), int8_weights=each).last_logits([1, 2, 3])
        for each in (False, True)
    )
    assert 0 < (narrow - exact).norm() < 0.08 * exact.norm()


def test_published_gemma_checkpoints_have_older_spellings_and_spare_tensors(tiny, tmp_path):
    third, fourth = (shutil.copytree(tiny(name), tmp_path / name) for name in ("gemma3", "gemma4"))
    scaling = {"rope_type": "linear", "factor": 4.0}
    older = {"rope_parameters": None, "rope_scaling": scaling, "layer_types": None}
    edit_json(third / "config.json", sliding_window_pattern=3, **older)
    assert logits(third).equal(logits(tiny("gemma3")))
    config = json.loads((fourth / "config.json").read_text())
    assert config.pop("per_layer_config")
    (fourth / "config.json").write_text(json.dumps(config | {"global_head_dim": 32}))
    unread = {"model.layers.5.self_attn.k_proj.weight": torch.ones(64, 60)}
    edit_tensors(fourth / "model.safetensors", unread)
    assert logits(fourth).equal(logits(tiny("gemma4")))


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("family", "ranks"),
    [("llama-biased", 2), ("linear-rope", 4), ("qwen2", 3), *((x, 2) for x in NEW[1:])],
)
def test_ranks_together_give_the_whole_models_logits(tiny, oracle, kernels, family, ranks):
    folder, tokens = tiny(family), random_tokens(70)
    check_shardable(read_spec(folder), ranks)
    for found in sharded_logits(folder, kernels, ranks, tokens):
        tolerance = 0.02 if kernels == "cpu" else 2e-4
        torch.testing.assert_close(found, oracle(folder).logits(tokens)[-1], atol=tolerance, rtol=0)


@pytest.mark.parametrize(("family", "ranks"), [("llama", 3), ("llama", 8), ("qwen3.5", 4)])
def test_heads_that_cannot_be_divided_are_refused(tiny, family, ranks):
    with pytest.raises(StartupError, match="cannot divide"):
        check_shardable(read_spec(tiny(family)), ranks)
