"""llm-comply, which holds each reply to the published specification."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.checkpoints import SMOL
from tests.support.cluster import Cluster

# docs/api.md gives the reasons.
EXPECTED_FAILURES = {
    "openai-chat": {"chat-image-input"},
    "open-responses": {"image-input"},
    "anthropic": {"anth-image-input"},
}


@pytest.fixture(scope="module")
def greedy(scripted_folder):
    """With two models, since only then is a request that names none an error."""
    with Cluster() as cluster:
        workers = [cluster.worker("decode", model) for model in (SMOL, scripted_folder)]
        gateway = cluster.gateway("--override-generation-config", '{"temperature": 0}')
        gateway.sees(*workers)
        yield gateway


@pytest.mark.parametrize("format", EXPECTED_FAILURES)
def test_it_passes_all_but_the_listed_cases(greedy, format):
    command = [Path(sys.executable).with_name("llm-comply"), "--json", "--format", format]
    command += ["--base-url", f"{greedy.url}/v1", "--api-key", "unused", "--model", SMOL]
    results = json.loads(subprocess.run(command, capture_output=True, timeout=200).stdout)[
        "results"
    ]
    failed = {each["id"]: each["errors"] for each in results if each["status"] == "failed"}
    assert failed.keys() == EXPECTED_FAILURES[format] and len(results) > 8, failed
