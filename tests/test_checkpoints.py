"""Checkpoints give transformers' logits, or are refused with the cause."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tasuki.errors import StartupError
from tasuki.model.checkpoint import Checkpoint
from tasuki.model.files import fetch_model
from tasuki.model.spec import read_spec
from tasuki.model.text_files import read_text_files
from tests.support.checkpoints import FAMILIES, edit_json, edit_tensors, write_family
from tests.support.engines import BareModel
from tests.support.oracle import random_tokens

TOKENS = random_tokens(300)
EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


def logits(folder):
    return BareModel(folder, "reference").last_logits(TOKENS)


def weights_identity(folder):
    return Checkpoint(folder, read_spec(folder)).identity


@pytest.fixture
def copy(tiny, tmp_path):
    return lambda family: shutil.copytree(tiny(family), tmp_path / family)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("kernels", "tolerance"), [("reference", 2e-4), ("cpu", 0.02)])
def test_logits_match_transformers(tiny, oracle, family, kernels, tolerance):
    model, expected = BareModel(tiny(family), kernels), oracle(tiny(family)).logits(TOKENS)
    for length in (1, 20, 300):
        found = model.last_logits(TOKENS[:length], chunk=64)
        torch.testing.assert_close(found, expected[length - 1], atol=tolerance, rtol=0)


@pytest.mark.parametrize("family", ["llama3-rope", "linear-rope", "yarn-rope"])
def test_the_older_spelling_of_rope_gives_the_same_logits(tiny, copy, family):
    folder = copy(family)
    scaling = json.loads((folder / "config.json").read_text())["rope_parameters"]
    theta, scaling["type"] = scaling.pop("rope_theta"), scaling.pop("rope_type")
    edit_json(folder / "config.json", rope_parameters=None, rope_scaling=scaling, rope_theta=theta)
    assert logits(folder).equal(logits(tiny(family)))


def test_a_nested_config_is_read_at_the_text_models_level(tiny, copy):
    folder = copy("qwen2")
    text = json.loads((folder / "config.json").read_text())
    text["rope_parameters"] = {"full_attention": text["rope_parameters"]}
    outer = {"architectures": text.pop("architectures"), "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(outer | {"text_config": text}))
    assert logits(folder).equal(logits(tiny("qwen2")))


def test_a_tied_head_may_be_saved_as_a_copy(tiny, copy):
    file = copy("llama") / "model.safetensors"
    edit_tensors(file, {HEAD: load_file(file)[EMBEDDING]})
    assert logits(file.parent).equal(logits(tiny("llama")))


def test_a_real_head_is_used_though_the_config_says_tied(tiny, copy):
    folder = copy("qwen2")
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert logits(folder).equal(logits(tiny("qwen2")))


def test_shards_are_read_by_their_index_alone(tiny, tmp_path):
    folder = write_family(tmp_path, "qwen3", max_shard_size="50KB")
    index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    shards, stale = set(index.values()), {NORM: torch.zeros(60)}
    assert len(shards) > 2
    for shard in shards - {index[NORM]}:
        edit_tensors(folder / shard, stale)
    save_file(stale, folder / "consolidated.safetensors")
    assert logits(folder).equal(logits(tiny("qwen3")))
    (folder / index[NORM]).unlink()
    with pytest.raises(StartupError, match=f"has no {index[NORM]}"):
        fetch_model(str(folder), read_spec)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({HEAD: None}, "lacks tensor lm_head.weight"),
        ({"model.adapter.weight": torch.ones(2)}, "no use for, tensor model.adapter.weight"),
        ({NORM: torch.ones(61)}, r"model.norm.weight has shape \(61,\)"),
        ({NORM: torch.ones(60, dtype=torch.int8)}, "of type I8"),
    ],
)
def test_every_tensor_is_accounted_for(copy, changes, cause):
    folder = copy("qwen2")
    edit_tensors(folder / "model.safetensors", changes)
    with pytest.raises(StartupError, match=cause):
        logits(folder)


def test_a_file_is_mapped_only_while_a_tensor_from_it_is_in_use(copy):
    file, maps = copy("llama") / "model.safetensors", Path("/proc/self/maps")
    checkpoint = Checkpoint(file.parent, read_spec(file.parent))
    tensor = checkpoint.read(EMBEDDING)
    assert maps.read_text().count(str(file)) == 1
    del tensor
    assert str(file) not in maps.read_text()


def test_a_download_that_was_cut_short_is_named(copy):
    file = copy("llama") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(StartupError, match="not a whole safetensors file"):
        logits(file.parent)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "MambaForCausalLM is not supported"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope is not supported"),
        ({"rope_scaling": {"type": "llama3", "factor": 8}}, "needs low_freq_factor"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq quantization"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "need a sliding_window"),
        ({"layer_types": ["full_attention"]}, "num_hidden_layers entries"),
        ({"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ({"architectures": ["LlavaForConditionalGeneration"], "model_type": "phi"}, "type phi"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_size": "60"}, "hidden_size"),
        ({"vocab_size": None}, "vocab_size"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"max_position_embeddings": "long"}, "max_position_embeddings"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(copy, changes, cause):
    folder = copy("qwen2")
    edit_json(folder / "config.json", **changes)
    with pytest.raises(StartupError, match=cause):
        read_spec(folder)


def test_files_saved_by_a_windows_editor_read_the_same(tiny, copy):
    folder = copy("llama")
    for file in folder.glob("*config.json"):
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    for read in (read_spec, read_text_files, weights_identity):
        assert read(folder) == read(tiny("llama"))


def test_one_changed_weight_changes_the_identity(tiny, copy):
    file = copy("llama") / "model.safetensors"
    embedding = load_file(file)[EMBEDDING].clone()
    embedding[150, 30] += 1
    edit_tensors(file, {EMBEDDING: embedding})
    assert weights_identity(file.parent) != weights_identity(tiny("llama"))


def test_endings_and_defaults_are_gathered_from_every_file(copy):
    folder = copy("llama")
    edit_json(folder / "config.json", eos_token_id=5)
    edit_json(folder / "generation_config.json", eos_token_id=[6, 7, -1], top_p=0.9, top_k=None)
    edit_json(folder / "tokenizer_config.json", eos_token={"content": "<|end|>"}, pad_token=None)
    (folder / "chat_template.jinja").write_text("newer")
    found = read_text_files(folder)
    assert (found.eos_tokens, found.special_tokens["eos_token"]) == ([5, 6, 7], "<|end|>")
    assert (found.sampling_defaults, found.chat_template) == ({"top_p": 0.9}, "newer")


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("generation_config.json", {"top_p": "N/A"}, "top_p in generation_config.json .* 'N/A'"),
        ("generation_config.json", {"eos_token_id": ["2"]}, "eos_token_id in generation_config"),
        ("config.json", {"eos_token_id": 2.0}, "eos_token_id in config.json .*: 2.0"),
        ("tokenizer_config.json", {"chat_template": ["one line", "another"]}, "chat_template"),
    ],
)
def test_a_mistyped_setting_is_named(copy, file, changes, cause):
    folder = copy("llama")
    edit_json(folder / file, **changes)
    with pytest.raises(StartupError, match=cause):
        read_text_files(folder)
