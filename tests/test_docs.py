"""The documentation's examples, run as they are written."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main

from tasuki.cli.commands import app

CHECKOUT = Path(__file__).parents[1]


def example(server, page, opening):
    blocks = re.findall(r"```\w+\n(.*?)```", (CHECKOUT / page).read_text(), re.DOTALL)
    (block,) = (block for block in blocks if block.startswith(opening))
    block = block.replace("http://127.0.0.1:8000", server.url)
    return block.replace("127.0.0.1:50051", server.grpc_address)


def test_the_curl_example_streams(smol):
    output = subprocess.check_output(["sh", "-c", example(smol, "README.md", "curl")], text=True)
    *chunks, done = re.findall("^data: (.*)$", output, re.MULTILINE)
    assert json.loads(chunks[0])["choices"][0]["delta"]["content"]
    assert "timings" in json.loads(chunks[-1]) and done == "[DONE]"


@pytest.mark.parametrize(
    ("page", "opening"), [("README.md", "from openai"), ("docs/api.md", "import grpc")]
)
def test_the_python_examples_print_an_answer(smol, page, opening):
    assert subprocess.check_output([sys.executable, "-c", example(smol, page, opening)]).strip()


def test_every_option_is_documented():
    page = "".join((CHECKOUT / f"docs/{name}.md").read_text() for name in ("serving", "cluster"))
    commands = typer.main.get_command(app).commands.values()
    parameters = [each for command in commands for each in command.params]
    options = {name for each in parameters for name in each.opts if name.startswith("--")}
    assert options == set(re.findall(r"`(--[a-z-]+)`", page))
