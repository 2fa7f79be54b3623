"""What an operator waits for: each transport, each command, and a start."""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from random import Random
from statistics import median

import typer

from tests.support.checkpoints import SMOL
from tests.support.server import TASUKI, Server

app = typer.Typer(add_completion=False)


@app.command()
def transports(rounds: int = 3):
    """The copying of a new prompt's pages, and how much of that a second token has to wait for."""
    rng = Random(0)
    for name in ("shm", "nixl", "grpc"):
        with Server(SMOL, "--transport", name, "--split", "always") as server:
            for length in (800, 8000):
                copying, waiting = [], []
                for _ in range(rounds):
                    prompt, began = rng.choices(range(30_000), k=length), time.perf_counter()
                    timings = server.complete(prompt, max_tokens=2, ignore_eos=True)["timings"]
                    waiting.append((time.perf_counter() - began) * 1000 - timings["ttft_ms"])
                    copying.append(timings["transfer_ms"])
                    assert timings["transport"] == name
                found = f"copied in {median(copying):.0f} ms, second token {median(waiting):.0f} ms"
                print(f"{name}, {length:,} tokens: {found}", flush=True)


def timed(name: str, work: Callable[[], object]) -> object:
    began, result = time.perf_counter(), work()
    print(f"{name}: {time.perf_counter() - began:.2f} s", flush=True)
    return result


@app.command()
def commands():
    run = partial(subprocess.run, check=True, capture_output=True)
    with tempfile.TemporaryDirectory() as empty:
        fresh = os.environ | {"NUMBA_CACHE_DIR": empty}
        timed("serve, compiling", partial(Server, SMOL, env=fresh)).stop()
        with timed("serve", partial(Server, SMOL, env=fresh)) as server:
            one = "--requests", "1", "--input-tokens", "10", "--output-tokens", "2"
            for command in (["--help"], ["status", server.url], ["bench", server.url, *one]):
                timed(command[0], partial(run, [*TASUKI, *command]))
    timed("doctor", partial(run, [*TASUKI, "doctor", SMOL]))


if __name__ == "__main__":
    app()
