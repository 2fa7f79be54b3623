"""Steps on the `meta` device, which has shapes but no values, so that any wait for one raises.

As a program, it compiles each kernel that those steps launch: `python -m ... ARCH SHARED_MEMORY`.
"""

import json
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import KernelInterface

from tasuki.engine.runner import Runner
from tasuki.kernels.cuda.choice import own_kernels
from tasuki.kernels.cuda.language import Gpu
from tasuki.kernels.interface import Capacity
from tasuki.kernels.tensors.kernels import Formats, TensorKernels
from tasuki.kernels.tensors.operations import Operations
from tasuki.kernels.tensors.stream import PlainStream
from tasuki.model.caching import plan_caching
from tasuki.model.checkpoint import RandomWeights
from tasuki.model.spec import read_spec
from tasuki.model.weights import load_decoder
from tasuki.request import Request, Sampling
from tasuki.scheduling.sequence import Sequence
from tasuki.settings import Shard

META = torch.device("meta")
LLAMA_8B = json.loads((Path(__file__).parents[2] / "benchmarks/llama-8b/config.json").read_text())
MODELS = {
    "llama-8b": LLAMA_8B,
    "qwen3, odd widths, float16": LLAMA_8B
    | {"architectures": ["Qwen3ForCausalLM"], "torch_dtype": "float16", "vocab_size": 151_669}
    | {"head_dim": 80, "num_attention_heads": 28, "num_key_value_heads": 4, "hidden_size": 896},
    "wide heads, float32": LLAMA_8B | {"head_dim": 256, "torch_dtype": "float32"},
    "gemma4": LLAMA_8B
    | {"architectures": ["Gemma4ForCausalLM"], "hidden_act": "gelu_pytorch_tanh", "head_dim": 256}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
    | {"final_logit_softcapping": 30, "rope_scaling": None},
    "qwen3.5-moe": LLAMA_8B
    | {"architectures": ["Qwen3_5MoeForCausalLM"], "full_attention_interval": 2, "head_dim": 256}
    | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 512}
    | {"shared_expert_intermediate_size": 512},
}
FP8, INT8 = {"cache": torch.float8_e4m3fn, "quantizes": True}, {"cache": torch.int8}
TYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
TYPES |= {torch.float8_e4m3fn: "fp8e4nv", torch.int8: "i8"}
TYPES |= {torch.int32: "i32", torch.int64: "i64", int: "i32", float: "fp32"}


class RehearsingStream(PlainStream):
    def capture(self, work):
        work()
        return work


@contextmanager
def recorded_launches():
    launches = []

    def record(kernel, grid):
        assert all(size > 0 for size in grid)
        return lambda *arguments, **named: launches.append((kernel, arguments, named))

    with mock.patch.object(KernelInterface, "__getitem__", record):
        yield launches


def launch_steps(config, gpu, captured=lambda: None, **formats):
    """Prompts, streams, both at once, tokens not yet read, penalties, logprobs, and guesses."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(
            json.dumps(config | {"num_hidden_layers": len(config.get("layer_types", "12"))})
        )
        spec = read_spec(folder)
        weights = RandomWeights(folder, spec, META)
    shape = plan_caching(spec, Shard()).shape
    operations = Operations("", True, **own_kernels(gpu))
    kernels = TensorKernels(
        shape,
        Formats(weights.dtype, **formats),
        128,
        operations,
        RehearsingStream(META),
        True,
    )
    pages = torch.empty(600, kernels.page_bytes, dtype=torch.uint8, device=META)
    capacity = Capacity(4096, 256, 8192, spec.vocab_size)
    runner = Runner(
        kernels.bind(load_decoder(spec, weights, kernels).forward, pages, capacity), 128
    )
    captured()

    def sequence(length):
        sampling, steering = Sampling(0.7, 0.9, 40, 0.1, 1.1, 0.1, 0.1), {"logit_bias": ((1, 2),)}
        request = Request("", (1,) * length, 9, sampling, logprobs=3, **steering)
        tables = [list(range(length // 128 + 1))] * len(shape.groups)
        state = tuple(range(shape.delta.pages(kernels.page_bytes) if shape.delta else 0))
        return Sequence("", request, 0, [], tables=tables, state=state)

    streams, long = [sequence(n) for n in (5, 200, 333)], sequence(2000)
    runner.launch((long.plan_to(700),))
    runner.launch(tuple(s.plan_to(s.length) for s in streams))
    runner.launch(tuple(s.plan_to(s.length) for s in (*streams, long)))
    for s in streams:
        s.tokens.append(1)
        s.awaited -= 1
    plan, at = tuple(s.plan_to(s.length) for s in streams), streams[0].planned
    return runner.launch((*plan, replace(plan[0], start=at, end=at + 1, guessed=(7,))))


def specialisation(kernel, arguments, named):
    """What Triton would compile for a launch."""
    values = dict(zip(kernel.arg_names, arguments, strict=False)) | named
    options = {name: values.pop(name) for name in ("num_warps", "num_stages") if name in values}
    signature, constants, aligned = {}, {}, []
    for index, name in enumerate(kernel.arg_names):
        value = values[name]
        if name.isupper() or value is None:
            signature[name], constants[name] = "constexpr", value
        elif isinstance(value, torch.Tensor):
            signature[name] = "*" + TYPES[value.dtype]
            aligned += [index] * (value.storage_offset() * value.element_size() % 16 == 0)
        else:
            signature[name] = TYPES[type(value)]
    return signature, constants, aligned, options


def compile_all(architecture, shared_memory):
    with recorded_launches() as launches:
        for config in MODELS.values():
            launch_steps(config, Gpu(108, shared_memory))
        narrow = FP8 if architecture >= 89 else INT8
        launch_steps(MODELS["qwen3.5-moe"], Gpu(108, shared_memory), **narrow)
    distinct = {repr((each[0].__name__, specialisation(*each))): each for each in launches}
    for launch in distinct.values():
        signature, constants, aligned, options = specialisation(*launch)
        attributes = {(index,): [["tt.divisibility", 16]] for index in aligned}
        source = ASTSource(launch[0], signature, constants, attributes)
        built = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
        facts = {"kernel": launch[0].__name__, "shared": built.metadata.shared, **constants}
        facts |= {word: word in built.asm["ptx"] for word in ("wgmma", "mma.sync", "cp.async")}
        print(
            json.dumps(
                facts | {"cubin": len(built.asm["cubin"]), "type": next(iter(signature.values()))}
            )
        )


if __name__ == "__main__":
    compile_all(*map(int, sys.argv[1:]))
