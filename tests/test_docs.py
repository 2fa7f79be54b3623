"""The documentation's examples, run as they are written."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main

from tasuki.cli.commands import app

CHECKOUT = Path(__file__).parents[1]


def examples(server, page, opening):
    blocks = re.findall(r"```(\w+\n.*?)```", (CHECKOUT / page).read_text(), re.DOTALL)
    chosen = (block.partition("\n")[2] for block in blocks if block.startswith(opening))
    here = (block.replace("http://127.0.0.1:8000", server.url) for block in chosen)
    return [block.replace("127.0.0.1:50051", server.grpc_address) for block in here]


def options_of(*names):
    commands = map(typer.main.get_command(app).commands.get, names)
    parameters = [each for command in commands for each in command.params]
    return {name for each in parameters for name in each.opts if name.startswith("--")}


def test_the_curl_example_streams(smol):
    (command,) = examples(smol, "README.md", "sh\ncurl")
    output = subprocess.check_output(["sh", "-c", command], text=True)
    *chunks, done = re.findall("^data: (.*)$", output, re.MULTILINE)
    assert json.loads(chunks[0])["choices"][0]["delta"]["content"]
    assert "timings" in json.loads(chunks[-1]) and done == "[DONE]"


@pytest.mark.parametrize(("page", "count"), [("README.md", 1), ("docs/api.md", 5)])
def test_the_python_examples_print_an_answer(smol, capsys, page, count):
    found = examples(smol, page, "python")
    assert len(found) == count
    for example in found:
        exec(example, {})
        assert capsys.readouterr().out.strip() not in ("", "None")


@pytest.mark.parametrize(
    ("names", "pages"),
    [
        ("serve gateway prefill decode", "serving cluster"),
        ("serve gateway prefill decode status doctor", "serving cluster diagnosing"),
        ("bench plan", "benchmarking"),
    ],
)
def test_every_option_is_documented(names, pages):
    page = "".join((CHECKOUT / f"docs/{name}.md").read_text() for name in pages.split())
    assert options_of(*names.split()) == set(re.findall(r"`(--[a-z-]+)(?: FILE)?`", page))


@pytest.mark.parametrize("command", ["serve", "decode", "bench"])
def test_help_names_each_option_in_full_and_loads_nothing_heavy(command):
    program = [sys.executable, "-X", "importtime", "-m", "tasuki", command, "--help"]
    narrow = os.environ | {"COLUMNS": "80"}
    shown = subprocess.run(program, capture_output=True, text=True, env=narrow, check=True)
    assert options_of(command) <= set(shown.stdout.split())
    heavy = {"torch", "numba", "numpy", "grpc", "aiohttp", "huggingface_hub", "tokenizers"}
    assert not heavy & set(shown.stderr.split())


def test_every_benchmark_that_the_docs_name_can_be_loaded():
    pages = "".join(page.read_text() for page in CHECKOUT.glob("docs/*.md"))
    modules = set(re.findall(r"python -m (benchmarks\.\w+)", pages))
    assert len(modules) >= 6
    subprocess.run([sys.executable, "-c", f"import {', '.join(modules)}"], cwd=CHECKOUT, check=True)
