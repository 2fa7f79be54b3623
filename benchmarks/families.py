"""Each family's decoding beside the limit of this machine's memory, and what loading it takes."""

import asyncio
import json
import re
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from random import Random
from statistics import median

import psutil
import torch
import typer
from safetensors.torch import save_file

from benchmarks.client import connect, stream
from tasuki import host
from tasuki.model.checkpoint import RandomWeights
from tasuki.model.inventory import active_parameters, parameters
from tasuki.model.spec import read_spec
from tasuki_loadtest.figures import first_token_ms, per_token_ms
from tests.support.checkpoints import write_numbered_tokenizer
from tests.support.server import Server


def shape(kind: str, layers: int, hidden: int, heads: int, kv_heads: int, **more: object) -> dict:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads}
    return (
        {"model_type": kind, "num_key_value_heads": kv_heads, "vocab_size": 32_000} | sizes | more
    )


# Published shapes. The large ones keep only a few layers, and a small vocabulary to match.
SHAPES = {
    "Mistral-7B, 4 layers": shape("mistral", 4, 4096, 32, 8, intermediate_size=14336),
    "Gemma-3-1B": shape(
        "gemma3_text",
        26,
        1152,
        4,
        1,
        intermediate_size=6912,
        sliding_window=512,
        vocab_size=262_144,
    ),
    "Gemma-4-E2B, small vocabulary": shape("gemma4_text", 35, 1536, 8, 1, intermediate_size=6144)
    | {"sliding_window_pattern": 5, "num_kv_shared_layers": 20, "use_double_wide_mlp": True},
    "Gemma-4-26B-A4B, 3 layers": shape("gemma4_text", 3, 2816, 16, 8, intermediate_size=2112)
    | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8}
    | {"moe_intermediate_size": 704, "attention_k_eq_v": True, "num_global_key_value_heads": 2}
    | {"hidden_size_per_layer_input": 0, "sliding_window": 1024},
    "Qwen3-30B-A3B, 4 layers": shape("qwen3_moe", 4, 2048, 32, 4, head_dim=128)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "Qwen3.5-0.8B": shape("qwen3_5_text", 24, 1024, 8, 2, intermediate_size=3584)
    | {"linear_num_value_heads": 16, "vocab_size": 248_320, "tie_word_embeddings": True},
    "Qwen3.5-35B-A3B, 4 layers": shape("qwen3_5_moe_text", 4, 2048, 16, 2, num_experts=256)
    | {"num_experts_per_tok": 8, "moe_intermediate_size": 512}
    | {"shared_expert_intermediate_size": 512},
}


def write_checkpoint(folder: Path, config: dict) -> None:
    (folder / "config.json").write_text(json.dumps(config))
    weights = RandomWeights(folder, spec := read_spec(folder), torch.device("cpu"))
    tensors = {name: weights.read(name).clone() for name in weights.tensors}
    save_file(tensors, folder / "model.safetensors")
    write_numbered_tokenizer(folder, spec.vocab_size)


@contextmanager
def watching_memory() -> Iterator[list[int]]:
    """The largest child's, without pages of files, which the kernel can drop at any time."""
    peak, done = [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            for child in psutil.Process().children(recursive=True):
                with suppress(OSError):
                    status = Path(f"/proc/{child.pid}/status").read_text()
                    sizes = re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status)
                    peak[0] = max(peak[0], sum(map(int, sizes)) << 10)

    (thread := threading.Thread(target=watch)).start()
    try:
        yield peak
    finally:
        done.set()
        thread.join()


def bandwidth(memory: torch.Tensor) -> float:
    """Bytes a second of a plain read by every core: the best of a few."""

    def seconds() -> float:
        began = time.perf_counter()
        memory.sum()
        return time.perf_counter() - began

    return memory.nbytes / min(seconds() for _ in range(5))


async def measure(
    url: str, active_bytes: int, rounds: int, prompt: int
) -> list[tuple[float, float, float]]:
    memory, rng, results = torch.ones(1 << 28), Random(0), []
    async with connect(url) as server:
        for _ in range(rounds):
            limit_ms = 1000 * active_bytes / bandwidth(memory)
            await asyncio.sleep(0.3)  # torch's threads spin for a while
            reply = await stream(server, rng.choices(range(30_000), k=prompt), 40)
            results.append(
                (first_token_ms(reply), per_token_ms(reply), limit_ms / per_token_ms(reply))
            )
    return results


def main(only: str = "", rounds: int = 5, prompt: int = 250) -> None:
    torch.set_num_threads(host.usable_cores())
    for name in filter(lambda name: only in name, SHAPES):
        with tempfile.TemporaryDirectory() as folder:
            write_checkpoint(Path(folder), SHAPES[name])
            spec = read_spec(Path(folder))
            with watching_memory() as peak:
                server = Server(
                    folder, "--prefill", 0, "--speculate", "off", "--max-model-len", 4096
                )
            with server:
                active_bytes = 2 * active_parameters(spec)[0]
                results = asyncio.run(measure(server.url, active_bytes, rounds, prompt))
        first, each, share = map(median, zip(*results, strict=True))
        print(
            f"{name}: first token {first:,.0f} ms, then {each:.1f} ms, {share:.0%} of the limit. "
            f"Weights {2 * parameters(spec) / 2**30:.2f} GiB, loaded in {peak[0] / 2**30:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    typer.run(main)
