"""8-bit weights and caches, and FP8 checkpoints."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tasuki.errors import StartupError
from tasuki.kernels.interface import AttentionShape, CacheShape, Capacity, StoredMatrix
from tasuki.kernels.tensors.eight_bit import FP8
from tasuki.model.checkpoint import Checkpoint
from tasuki.model.spec import read_spec
from tasuki.model.weights import stored_matrices
from tasuki.settings import EightBit, KernelChoice, TransportChoice
from tests.support.checkpoints import SMOL, edit_json, edit_tensors, write_fp8
from tests.support.engines import BareModel, cluster, cpu_kernels, reference_kernels, rows_batch
from tests.support.oracle import random_tokens
from tests.support.server import Server, refusal

NARROW = {"int8_weights": True, "int8_cache": True}
LAYOUTS = [
    ("compressed-tensors", "channel"),
    ("compressed-tensors", "tensor"),
    ("compressed-tensors", (32, 64)),
    ("fp8", "tensor"),
    ("fp8", (64, 32)),
]


def logits(model):
    lengths = 1, 2, 15, 16, 17, 33, 255, 257, 300
    return torch.stack([model.last_logits(random_tokens(n), chunk=100) for n in lengths])


def read_all(folder):
    checkpoint = Checkpoint(folder, read_spec(folder))
    return {name: checkpoint.read(name) for name in checkpoint.tensors}


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize("width", [1, 31, 32, 33, 576])
def test_int8_products_are_exactly_those_of_the_rounded_operands(width):
    def rounded(x, size):
        blocks = x.double().split(size, 1)
        scales = [block.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127 for block in blocks]
        return torch.cat([(x / s).round() * s for x, s in zip(blocks, scales, strict=True)], 1)

    torch.manual_seed(width)
    ones, sizes = torch.ones(1, width), torch.tensor([127, 5, 61] * 6).repeat_interleave(32)[:width]
    # Whole numbers, which the table keeps. Each block's greatest is odd, so that no input is a tie.
    whole = (torch.rand(34, width) * 2 - 1).mul(sizes).round()
    whole[:, ::32] = sizes[::32]
    x, weight = (torch.cat((ones, -ones, 0 * ones, m)) for m in (whole, torch.randn(34, width)))
    matrices = {
        name: StoredMatrix(*m.shape, m.dtype, [m].__getitem__)
        for name, m in (("x", x), ("w", weight))
    }
    kernels, rows = (
        cpu_kernels(CacheShape((AttentionShape(1, 1, 1, 2),)), int8_weights=True),
        len(x),
    )
    table, layer = kernels.place_matrices(matrices).values()
    pages = torch.zeros(1, kernels.page_bytes, dtype=torch.uint8)
    model = kernels.bind(
        lambda ops: ops.linear(ops.embed(table), layer), pages, Capacity(rows, rows, 128, rows)
    )
    batch = rows_batch(rows)
    expected = rounded(x, 32) @ rounded(weight, width).T
    torch.testing.assert_close(model.forward(batch).double(), expected, rtol=1e-5, atol=2e-3)


@pytest.mark.parametrize("family", ["llama", "llama-biased", "qwen3"])
@pytest.mark.parametrize("option", NARROW)
def test_int8_is_near_the_reference(tiny, family, option):
    exact, ours = logits(BareModel(tiny(family))), logits(BareModel(tiny(family), **{option: True}))
    assert 0.001 < error(ours, exact) < 0.05


def test_int8_logits_do_not_depend_on_chunks_the_batch_or_what_pages_held(tiny):
    model, tokens = BareModel(tiny("llama"), **NARROW), random_tokens(290)
    alone = model.last_logits(tokens)
    model.pages.fill_(0xFF)
    assert all(model.last_logits(tokens, chunk).equal(alone) for chunk in (1, 7, 129))
    crowd = [model.sequence(each) for each in (random_tokens(9), tokens, random_tokens(70))]
    assert model.run(*(s.plan_to(s.length) for s in crowd))[1].equal(alone)


def test_the_sizes_are_halved():
    shape, matrix = (
        CacheShape((AttentionShape(32, 32, 8, 128),)),
        StoredMatrix(4096, 4096, torch.bfloat16, None),
    )
    for wide, narrow in (
        (cpu_kernels(shape), cpu_kernels(shape, **NARROW)),
        (
            reference_kernels(shape, torch.bfloat16),
            reference_kernels(shape, torch.bfloat16, cache=FP8, quantizes=True),
        ),
    ):
        assert narrow.page_bytes < 0.52 * wide.page_bytes and narrow.page_format != wide.page_format
        assert narrow.placed_bytes(matrix) < 0.51 * wide.placed_bytes(matrix)


@pytest.mark.parametrize(
    ("formats", "bound"),
    [({"cache": torch.int8}, 0.03), ({"cache": FP8}, 0.12), ({"quantizes": True}, 0.25)],
)
def test_tensors_in_8_bits_are_near_the_reference(tiny, formats, bound):
    exact, ours = (logits(BareModel(tiny("whole-tiles"), "reference", **x)) for x in ({}, formats))
    assert 0.001 < error(ours, exact) < bound


@pytest.mark.parametrize("transport", ["shm", "grpc", "nixl"])
@pytest.mark.parametrize(("kernels", "kind"), [("auto", "int8"), ("reference", "fp8")])
async def test_scales_travel_with_the_pages(tiny, transport, kernels, kind):
    options = {"kernels": KernelChoice(kernels), "kv_dtype": EightBit(kind)}
    folder, prompt = tiny("llama"), random_tokens(70)
    async with cluster(folder, combined=True, **options) as combined:
        expected, _ = await combined.generate(prompt, 20)
    async with cluster(folder, transport=TransportChoice(transport), **options) as split:
        tokens, report = await split.generate(prompt, 20)
        assert (tokens, report.transport, split.link.status.failures) == (expected, transport, 0)


@pytest.mark.parametrize(("method", "block"), LAYOUTS)
def test_an_fp8_checkpoint_is_the_model_that_its_scales_give(tiny, oracle, tmp_path, method, block):
    packed, undone = write_fp8(tmp_path, tiny("whole-tiles"), method, block)
    tokens = random_tokens(40)
    ours = BareModel(packed).last_logits(tokens)
    torch.testing.assert_close(ours, oracle(undone).logits(tokens)[-1], atol=0.02, rtol=0)


@pytest.mark.parametrize("block", ["channel", "tensor"])
def test_a_gpu_keeps_an_fp8_checkpoints_own_numbers(tiny, tmp_path, block):
    packed, _ = write_fp8(tmp_path, tiny("whole-tiles"), "compressed-tensors", block)
    spec, stored = read_spec(packed), load_file(packed / "model.safetensors")
    kernels = reference_kernels(
        CacheShape((AttentionShape(1, 1, 1, 2),)), torch.bfloat16, keeps_fp8=True
    )
    placed = kernels.place_matrices(stored_matrices(spec, Checkpoint(packed, spec)))
    names = [f"model.layers.1.self_attn.{each}_proj.weight" for each in "qkv"]
    codes = torch.cat([stored[name].float() for name in names])
    scales = [stored[f"{name}_scale"].expand(len(stored[name]), 1) for name in names]
    assert placed["layers.1.mixer_in"].weight.float().equal(codes)
    assert placed["layers.1.mixer_in"].scales.equal(torch.cat(scales).T)
    assert placed["head"].weight.dtype == torch.bfloat16


def test_scales_for_attention_and_the_older_name_of_the_config_change_nothing(tiny, tmp_path):
    packed, _ = write_fp8(tmp_path, tiny("whole-tiles"), "compressed-tensors", "channel")
    expected, config = read_all(packed), packed / "config.json"
    scales = {f"model.layers.0.self_attn.{each}_scale": torch.ones(1) for each in "qkv"}
    edit_tensors(packed / "model.safetensors", scales)
    quantization = json.loads(config.read_text())["quantization_config"]
    edit_json(config, quantization_config=None)
    with pytest.raises(StartupError, match=r"is FP8, but config\.json has no quantization_config"):
        read_all(packed)
    edit_json(config, compression_config=quantization)
    torch.testing.assert_close(read_all(packed), expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("block", "tile"),
    [
        ((7, 16), lambda rows, columns, parts: (7, 16)),  # one spans the gate's rows and the up's
        ((512, 16), lambda rows, columns, parts: (rows // parts, 16)),
        (None, lambda rows, columns, parts: (rows // parts, columns)),
        (None, lambda rows, columns, parts: (rows, columns)),
        (None, lambda rows, columns, parts: (1, columns)),
    ],
)
def test_fused_fp8_experts_are_the_numbers_that_their_scales_give(tiny, tmp_path, block, tile):
    packed, undone = (shutil.copytree(tiny("gemma4-moe"), tmp_path / x) for x in "ab")
    codes, plain, generator = {}, {}, torch.Generator().manual_seed(0)
    for name, weight in load_file(packed / "model.safetensors").items():
        if weight.ndim == 3 and ".experts." in name:
            experts, rows, columns = weight.shape
            height, width = tile(rows, columns, 1 + ("gate_up" in name))
            scales = torch.rand(
                experts, -(-rows // height), -(-columns // width), generator=generator
            )
            spread = torch.kron(scales, torch.ones(1, height, width))[:, :rows, :columns]
            codes |= {name: weight.to(FP8), f"{name}_scale_inv": scales}
            codes[f"{name}_activation_scale"] = torch.ones(experts)
            plain[name] = (codes[name].float() * spread).to(weight.dtype)
    assert plain
    edit_tensors(packed / "model.safetensors", codes)
    edit_tensors(undone / "model.safetensors", plain)
    quantization = {"quant_method": "fp8", "weight_block_size": block}
    edit_json(packed / "config.json", quantization_config=quantization)
    torch.testing.assert_close(read_all(packed), read_all(undone), atol=0, rtol=0)


@pytest.mark.parametrize("scales", [None, torch.ones(3, 3)])
def test_fp8_without_fitting_scales_is_refused(tiny, tmp_path, scales):
    packed, _ = write_fp8(tmp_path, tiny("whole-tiles"), "fp8", (64, 32))
    tensors, name = load_file(packed / "model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    del tensors[f"{name}_scale_inv"]
    tensors |= {} if scales is None else {f"{name}_scale_inv": scales}
    save_file(tensors, packed / "model.safetensors")
    with pytest.raises(StartupError, match=f"{name} is FP8, but has no scales"):
        Checkpoint(packed, read_spec(packed))


@pytest.mark.parametrize(
    ("numbers", "more", "words"),
    [
        ({"num_bits": 4}, {}, "int4 weights"),
        ({"type": "int"}, {}, "int8 weights"),
        ({"type": "float", "strategy": "group"}, {}, "scales by group"),
        ({"type": "float"}, {"transform_config": {"config_groups": {}}}, "transforms"),
        ({}, {"quant_method": "gptq"}, "gptq quantization"),
    ],
)
def test_other_formats_are_refused_by_name(tiny, tmp_path, numbers, more, words):
    shutil.copy(tiny("llama") / "config.json", tmp_path)
    config = {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": numbers}}}
    edit_json(tmp_path / "config.json", quantization_config=config | more)
    with pytest.raises(StartupError, match=words):
        read_spec(tmp_path)


def test_a_format_that_the_device_lacks_names_the_one_that_it_has(tiny):
    assert "use --quantize int8" in refusal(tiny("llama"), "--quantize", "fp8", "--prefill", 0)


def test_the_real_model_in_8_bits_scores_prose_as_it_does_in_16(smol, prose):
    def scores(server):
        answer = server.complete(prompt, max_tokens=1, echo=True, logprobs=0)
        return torch.tensor(answer["choices"][0]["logprobs"]["token_logprobs"][1:-1])

    prompt = prose(1000)
    with Server(SMOL, "--quantize", "int8", "--kv-dtype", "int8") as narrow:
        assert "int8 weights, int8 cache" in narrow.summary
        ours, exact = scores(narrow), scores(smol)
        assert "Paris" in narrow.text("The capital of France is", max_tokens=8)
    assert abs(ours.mean() - exact.mean()) < 0.02 and 0 < (ours - exact).abs().mean() < 0.12
