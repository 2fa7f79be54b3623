"""A model's speed through the gateway on one GPU, beside what the card itself can do."""

import asyncio
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import torch
import typer
from rich.console import Console
from rich.table import Table

from benchmarks.client import connect, stream
from tasuki.model.inventory import active_parameters
from tasuki.model.spec import ModelSpec, read_spec
from tasuki_loadtest.clients.interface import Reply
from tasuki_loadtest.figures import first_token_ms, per_token_ms, tokens_out

LLAMA_8B = Path(__file__).parent / "llama-8b"
PROMPT, SATURATED_LENGTH = 2048, 1000


def measure_device(device: torch.device, size: int) -> tuple[float, float]:
    """Bytes a second of a copy (read and written), and operations a second of a product."""

    def seconds(work: Callable[[], torch.Tensor]) -> float:
        work().max().item()
        began = time.perf_counter()
        for _ in range(50):
            result = work()
        result[0, 0].item()
        return (time.perf_counter() - began) / 50

    square = torch.randn(size, size, dtype=torch.bfloat16, device=device)
    source, target = square.repeat(8, 1), square.repeat(8, 1)
    copy_s, product_s = seconds(lambda: target.copy_(source)), seconds(lambda: square @ square)
    return 2 * source.nbytes / copy_s, 2 * size**3 / product_s


@contextmanager
def serving(model: Path, device: str, *options: str) -> Iterator[str]:
    command = [sys.executable, "-m", "tasuki", "serve", str(model), "--random-weights"]
    command += ["--device", device, "--speculate", "off"]  # random weights repeat themselves
    command += ["--port", "0", "--grpc-port", "0", *options]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as server,
    ):
        try:
            summary = ""
            while "\ncurl " not in summary:
                summary += (line := server.stdout.readline())
                if not line:
                    log.seek(0)
                    raise SystemExit(log.read())
            print(summary.partition("\ncurl ")[0])
            yield re.search(r"http +(\S+)", summary)[1]
        finally:
            server.terminate()


async def run(
    url: str, spec: ModelSpec, clients: int, each: int, shape: tuple[int, int]
) -> list[Reply]:
    """Each client sends its requests one after another. `shape` is tokens in and tokens out."""

    async def client() -> list[Reply]:
        prompts = (random.choices(range(spec.vocab_size), k=shape[0]) for _ in range(each))
        return [await stream(server, prompt, shape[1]) for prompt in prompts]

    async with connect(url) as server:
        return [
            one
            for streams in await asyncio.gather(*(client() for _ in range(clients)))
            for one in streams
        ]


def first_two_ms(url: str, spec: ModelSpec) -> tuple[float, float]:
    _warm_up, *streams = asyncio.run(run(url, spec, 1, 10, (PROMPT, 2)))
    seconds = median(each.arrivals[-1] - each.sent for each in streams)
    return median(map(first_token_ms, streams)), seconds * 1000


def limits(spec: ModelSpec, bandwidth: float, rate: float, clients: int) -> tuple[float, ...]:
    """By arithmetic, in the table's order. Bytes bound decode, and products bound prefill."""
    table = spec.vocab_size * spec.hidden_size
    weights = active_parameters(spec)[0]
    layers, dim = spec.num_hidden_layers, (first := spec.attentions[0]).head_dim

    def prefill_s(tokens: int) -> float:
        return (
            2 * tokens * (weights - table + layers * spec.num_attention_heads * dim * tokens) / rate
        )

    cache = clients * 1.5 * SATURATED_LENGTH * layers * 2 * first.num_key_value_heads * dim
    step_s = max(2 * weights / bandwidth, 2 * weights * clients / rate) + 2 * cache / bandwidth
    request_s = prefill_s(SATURATED_LENGTH) + SATURATED_LENGTH * step_s / clients
    lone = bandwidth / (2 * weights), bandwidth / (weights + table)  # the head stays 16-bit
    return *lone, prefill_s(PROMPT) * 1000, SATURATED_LENGTH / request_s


def main(model: Path = LLAMA_8B, device: str = "cuda:0", clients: int = 256) -> None:
    spec, on_gpu = read_spec(model), device.startswith("cuda")
    with serving(model, device) as url:
        _warm_up, lone = asyncio.run(run(url, spec, 1, 2, (128, 512)))
        first_ms, second_ms = first_two_ms(url, spec)
        crowd = asyncio.run(run(url, spec, clients, 2, (SATURATED_LENGTH, SATURATED_LENGTH)))
    with serving(model, device, "--prefill", "0") as url:
        _, combined_second_ms = first_two_ms(url, spec)
    with serving(model, device, "--prefill", "0", "--quantize", "fp8" if on_gpu else "int8") as url:
        _warm_up, quantized = asyncio.run(run(url, spec, 1, 2, (128, 512)))
    # Last, so that this process holds none of the memory that the servers size their pools by.
    bandwidth, rate = measure_device(torch.device(device), 8192 if on_gpu else 512)

    crowd_s = max(s.arrivals[-1] for s in crowd) - min(s.sent for s in crowd)
    name = torch.cuda.get_device_name(device) if on_gpu else device
    title = f"{name}: copies {bandwidth / 1e9:,.0f} GB/s, multiplies {rate / 1e12:,.1f} TFLOP/s"
    table = Table("", "measured", "limit", "target for 8B on an H100", title=title)
    for row in zip(
        (
            "one stream, tokens a second",
            "the same with 8-bit weights",
            f"first token of {PROMPT:,}, ms",
            f"{clients} streams of 1,000 in and 1,000 out, tokens a second",
            "added by the handoff to the first two tokens, ms",
        ),
        (
            1000 / per_token_ms(lone),
            1000 / per_token_ms(quantized),
            first_ms,
            sum(map(tokens_out, crowd)) / crowd_s,
            second_ms - combined_second_ms,
        ),
        (*limits(spec, bandwidth, rate, clients), 0),
        (170, 260, 60, 8000, 3),
        strict=True,
    ):
        table.add_row(row[0], *(f"{figure:,.1f}" for figure in row[1:]))
    Console(width=120).print(table)


if __name__ == "__main__":
    typer.run(main)
