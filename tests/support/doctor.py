"""`tasuki doctor`, as a user runs it."""

import json
import subprocess

from tests.support.server import TASUKI


def run_doctor(*arguments, **options):
    command = [*TASUKI, "doctor", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert not result.stderr
    return result


def verdicts(result):
    """From a run with --json, by check."""
    return {each["check"]: each["verdict"] for each in json.loads(result.stdout)["findings"]}
