"""The Dockerfile. test_running.py serves from its gateway and CPU images."""

import json
import sys
import tomllib

import pytest

from tests.deploy.files import CHECKOUT, DEPLOY, run
from tests.deploy.images import stages

PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]


def installed(image):
    return {each["name"].lower() for each in json.loads(image.shell("pip list --format json"))}


def test_the_gateway_lacks_only_what_computes(images):
    gateway, cpu = installed(images["gateway"]), installed(images["cpu"])
    assert {"tasuki", "opentelemetry-sdk"} <= gateway < cpu
    assert {"torch", "numba", "llvmlite"} <= cpu - gateway


def test_the_cpu_image_has_all_that_tasuki_requires(images):
    assert "No broken requirements" in images["cpu"].shell("pip check")


def test_the_cuda_image_asks_for_every_dependency_and_nixl():
    (step,) = (rest for _, rest in stages()["cuda"] if "requirements.py" in rest)
    arguments = step.partition("requirements.py")[2].partition(">")[0].split()
    wanted = run(sys.executable, DEPLOY / "requirements.py", *arguments, cwd=CHECKOUT)
    assert wanted.splitlines() == PROJECT["dependencies"] + PROJECT["optional-dependencies"]["nixl"]


@pytest.mark.parametrize("stage", ["gateway", "cpu", "cuda"])
def test_no_image_runs_as_root(stage):
    user, group = dict(stages()[stage])["USER"].split(":")
    assert int(user) and int(group)  # numbers, since Kubernetes cannot check a name
    assert any(f"useradd --uid {user} " in rest for _, rest in stages()["base"])
