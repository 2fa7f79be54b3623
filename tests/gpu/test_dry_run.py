"""What can be shown of the GPU path with no GPU: that it compiles, and that it never waits."""

import json
import os
import re
import subprocess
import sys

import pytest

from tasuki.kernels.cuda.language import Gpu
from tests.support import dry_run

pytestmark = pytest.mark.hostonly

KERNELS = {"_add_norm", "_gate", "_rotate_store", "_attention", "_merge", "_sample"}
KERNELS |= {"_recur", "_choose", "_list_pairs", "_multiply", "_add_up"}


@pytest.fixture(scope="module", params=[("llama-8b", {}), ("qwen3.5-moe", dry_run.FP8)], ids=str)
def launches(request):
    """The last step, and the launches while graphs were captured and after."""
    (model, formats), gpu, early = request.param, Gpu(132, 227 << 10), []
    with dry_run.recorded_launches() as every:
        last = dry_run.launch_steps(
            dry_run.MODELS[model], gpu, lambda: early.extend(every), **formats
        )
    return last, early, every[len(early) :]


def test_no_step_waits_for_the_device_until_its_tokens_are_read(launches):
    sampled = launches[0].sampled
    assert sampled.tokens.shape == (4,)
    with pytest.raises(NotImplementedError, match="meta"):
        sampled.read()


def test_no_batch_makes_a_kernel_compile_again_after_warm_up(launches):
    early, late = (
        {(each[0].__name__, repr(dry_run.specialisation(*each))) for each in some}
        for some in launches[1:]
    )
    assert [name for name, _ in late - early] == ["_sample"]  # which is in no graph


def compiling(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return subprocess.check_output([sys.executable, *arguments], env=environment, text=True)


@pytest.mark.parametrize(("architecture", "kibibytes"), [(80, 163), (86, 99), (90, 227)])
def test_every_kernel_compiles_within_the_shared_memory(architecture, kibibytes):
    output = compiling("-m", dry_run.__name__, str(architecture), str(kibibytes << 10))
    built = list(map(json.loads, output.splitlines()))
    assert {each["kernel"] for each in built} == KERNELS | (
        {"_quantize"} if architecture == 90 else set()
    )
    assert all(each["cubin"] and each["shared"] <= kibibytes << 10 for each in built)
    for each in built:
        if each["kernel"] == "_attention" and each["type"] == "*bf16":
            product = "wgmma" if architecture == 90 and each["BLOCK_ROWS"] >= 64 else "mma.sync"
            assert each[product] and each["cp.async"], "tensor cores, and loads that run ahead"


RECURRENCE = """
from tests.support.dry_run import *

with recorded_launches() as launches:
    launch_steps(MODELS["qwen3.5-moe"], Gpu(108, 227 << 10))
launch = next(each for each in launches if each[0].__name__ == "_recur")
source = ASTSource(launch[0], *specialisation(*launch)[:2])
print(triton.compile(source, GPUTarget("cuda", 90, 32)).asm["ttir"])
"""


def test_the_recurrence_finds_a_tokens_row_in_64_bits():
    """The interpreter counts tokens with Python's integers, so only compiled code can show it."""
    types = re.findall(r"arith\.muli %token\w*, %\w+ : .*?(i\d\d)", compiling("-c", RECURRENCE))
    assert set(types) == {"i64"}
