"""Small checkpoints, written by transformers."""

import json
import shutil
import string
from itertools import pairwise

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.support import templates

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BEGIN, END, SECOND_END = 256, 257, 258
TEMPLATE = "{% for m in messages %}<|begin|>{{ m.role }}:{{ m.content }}{% endfor %}"

# No width is a multiple of a tile or a vector.
SHAPE = {
    "vocab_size": 301,
    "hidden_size": 60,
    "intermediate_size": 107,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
    "eos_token_id": END,
}
STRETCHED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCHED}
YARN = {"rope_type": "yarn", **STRETCHED}
TUNED_YARN = YARN | {"beta_fast": 8, "mscale": 1.2, "mscale_all_dim": 0.7, "truncate": False}
LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}

WINDOWS = {"sliding_window": 40, "num_hidden_layers": 6, "head_dim": 16, "pad_token_id": None}
WINDOWS["layer_types"] = ["sliding_attention", "sliding_attention", "full_attention"] * 2
GEMMA_3 = WINDOWS | {
    "query_pre_attn_scalar": 24,
    "rope_scaling": {"rope_type": "linear", "factor": 4.0},
}
GEMMA_4 = WINDOWS | {"global_head_dim": 32, "final_logit_softcapping": 3.0}
GEMMA_4 |= {"hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": 301}
EXPERTS = {"num_experts": 7, "moe_intermediate_size": 27}
BESIDE = EXPERTS | {"enable_moe_block": True, "top_k_experts": 3, "hidden_size_per_layer_input": 0}
BESIDE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
SPARSE = EXPERTS | {"num_experts_per_tok": 3}
HYBRID = {"num_hidden_layers": 4, "full_attention_interval": 2, "head_dim": 32}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
HYBRID |= {"linear_key_head_dim": 12, "linear_value_head_dim": 20}

FAMILIES = {
    "llama": ("llama", torch.bfloat16, {"tie_word_embeddings": True}),
    "llama-biased": ("llama", torch.float32, {"attention_bias": True, "mlp_bias": True}),
    "llama3-rope": ("llama", torch.bfloat16, {"rope_parameters": LLAMA3, "head_dim": 64}),
    "linear-rope": ("llama", torch.float16, {"rope_parameters": LINEAR, "num_key_value_heads": 6}),
    "yarn-rope": ("llama", torch.bfloat16, {"rope_parameters": TUNED_YARN, "head_dim": 32}),
    "qwen2": ("qwen2", torch.bfloat16, {"rope_parameters": YARN, "num_key_value_heads": 1}),
    "qwen3": ("qwen3", torch.float16, {"head_dim": 40, "tie_word_embeddings": True}),
    "whole-tiles": ("qwen2", torch.bfloat16, {"hidden_size": 96, "intermediate_size": 112}),
    "mistral": ("mistral", torch.bfloat16, {"sliding_window": 270}),
    "gemma3": ("gemma3_text", torch.bfloat16, GEMMA_3),
    "gemma4": (
        "gemma4_text",
        torch.bfloat16,
        GEMMA_4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma4-moe": ("gemma4_text", torch.float32, GEMMA_4 | BESIDE),
    "qwen3-moe": (
        "qwen3_moe",
        torch.bfloat16,
        SPARSE | {"num_hidden_layers": 3, "mlp_only_layers": [1]},
    ),
    "qwen3.5": ("qwen3_5_text", torch.bfloat16, HYBRID | {"rope_parameters": YARN}),
    "qwen3.5-moe": (
        "qwen3_5_moe_text",
        torch.bfloat16,
        HYBRID | SPARSE | {"shared_expert_intermediate_size": 19},
    ),
}


def write_family(folder, family, **save_options):
    kind, dtype, changes = FAMILIES[family]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(SHAPE | changes)))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.state_dict(keep_vars=True).items():
        if parameter.ndim == 1:  # norms of 1 and biases of 0 would hide mistakes
            parameter.data += 0.3 * torch.randn_like(parameter)
        if kind == "gemma4_text" and "k_norm" in name:  # its scores have no other scale
            parameter.data /= len(parameter) ** 0.5
        if name.endswith("A_log"):  # or a state would be forgotten within a few tokens
            parameter.data -= 5
    model.to(dtype).save_pretrained(folder, **save_options)
    write_tokenizer(folder)
    return folder


def write_multimodal(folder, family):
    """As published: the text model within another, which has a vision tower."""
    kind, dtype, changes = FAMILIES[family]
    text = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(SHAPE | changes)))
    text.pad_token_id = 300
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "depth": 1}
    vision |= {"num_attention_heads": 2, "num_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    outer = {"mistral": "mistral3"}.get(kind, kind.removesuffix("_text"))
    config = transformers.AutoConfig.for_model(
        outer, text_config=text, vision_config=vision, tie_word_embeddings=text.tie_word_embeddings
    )
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).to(dtype).save_pretrained(folder)
    return folder


def write_fp8(folder, source, method, block=None):
    """`source` with FP8 matrices, as that library lays them out, and a copy that undoes them."""
    packed, undone = (shutil.copytree(source, folder / name) for name in ("packed", "undone"))
    tensors = load_file(source / "model.safetensors")
    plain = dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight = tensors[name].float()
        height, width = {"tensor": weight.shape, "channel": (1, weight.shape[1])}.get(block, block)
        tiles = [band.split(width, 1) for band in weight.split(height)]
        scales = torch.tensor([[tile.abs().max() / 448 for tile in band] for band in tiles])
        spread = torch.kron(scales, torch.ones(height, width))[: len(weight), : weight.shape[1]]
        tensors[name] = (weight / spread).to(torch.float8_e4m3fn)
        plain[name] = (tensors[name].float() * spread).to(plain[name].dtype)
        suffix = "_scale_inv" if method == "fp8" and block != "tensor" else "_scale"
        tensors[name + suffix] = scales.reshape(()) if block == "tensor" else scales
        if block == "tensor":
            tensors[name.replace(".weight", ".input_scale")] = torch.tensor(0.1)
    shape = None if isinstance(block, str) else block
    numbers = {"num_bits": 8, "type": "float", "block_structure": shape}
    groups = {"group_0": {"weights": numbers | {"strategy": "block" if shape else block}}}
    config = {"weight_block_size": shape} if method == "fp8" else {"config_groups": groups}
    edit_json(packed / "config.json", quantization_config=config | {"quant_method": method})
    save_file(tensors, packed / "model.safetensors")
    save_file(plain, undone / "model.safetensors")
    return packed, undone


def byte_tokenizer():
    """Token n is byte n."""
    tokenizer = Tokenizer(models.BPE({char: byte for byte, char in bytes_to_unicode().items()}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|begin|>", "<|end|>", "<|second_end|>"])
    return tokenizer


def write_tokenizer(folder):
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    settings = {"chat_template": TEMPLATE, "bos_token": "<|begin|>", "eos_token": "<|end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_numbered_tokenizer(folder, size):
    """Each token is written as its id, so that a test can read the ids from the text."""
    tokenizer = Tokenizer(models.WordLevel({f"▁{token}": token for token in range(size)}, "▁0"))
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.save(str(folder / "tokenizer.json"))


# The scripted model's next token depends only on its last: each chain leads from left to right.
CHAINS = [
    [*string.ascii_uppercase.encode(), END, ord("!"), SECOND_END, ord("?"), END],
    [*b"01234567890"],
    [*"a🌶客".encode(), END],
    [*b"b\x90c", END],
    [*"d\u2028e\u0085f".encode(), END],
    [ord("g"), SECOND_END],
    [*b"hi#"],
]
POISON = ord("#")  # makes every number NaN


def write_scripted(folder, chains=CHAINS, size=264):
    config = transformers.LlamaConfig(
        vocab_size=size,
        hidden_size=size,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        head_dim=8,
        max_position_embeddings=65536,
        eos_token_id=None,
    )
    model = transformers.LlamaForCausalLM(config)
    for name, parameter in model.named_parameters():
        parameter.data.fill_("norm" in name)
    model.model.embed_tokens.weight.data = torch.eye(size)
    model.model.embed_tokens.weight.data[POISON] = torch.nan
    model.lm_head.weight.data[POISON] = -4  # off its chains it draws at random, but never this
    for chain in chains:
        for token, following in pairwise(chain):
            model.lm_head.weight.data[following, token] = 4
    model.to(torch.bfloat16).save_pretrained(folder)
    write_tokenizer(folder)
    generation = {"eos_token_id": [SECOND_END], "temperature": 0.6, "top_k": 20}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


# An agent's answers, each of which follows from the prompt's last character.
WEATHER = '\n{"name": "weather", "argu', 'ments": {"city": "Pa', 'ris"}}\n'
TIME = '\n<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'
SPEECHES = {
    "?": ["<think>", "\nLet me", " see.\n", "</think>", "\n\nIt is", " sunny."],
    "!": ["Looking.\n", "<tool_call>", *WEATHER, "</tool_call>", TIME],
    "$": ['<tool_call>{"name": "shell", "arguments": ', '{"input": "ls \\"a\\""}}</tool_call>'],
    "%": ['<tool_call>{"name": "files__list"', ', "arguments": {}}</tool_call>'],
}


def write_agent(folder):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([word for speech in SPEECHES.values() for word in speech])
    chains = [[ord(x), *map(tokenizer.token_to_id, words), END] for x, words in SPEECHES.items()]
    write_scripted(folder, chains, size=288)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(templates.HERMES)
    return folder


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_tensors(file, changes):
    """A change to None removes the tensor."""
    tensors = load_file(file) | changes
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, file, {"format": "pt"})
