import pytest

from tests.deploy.files import SECRETS, compose, fresh_copy
from tests.deploy.images import Image, build_context, stages
from tests.deploy.stack import Stack
from tests.support.server import wait_for


@pytest.fixture
def deploy(tmp_path):
    return fresh_copy(tmp_path)


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    assert [stages()[name][0] for name in ("gateway", "cpu")] == [("FROM", "base")] * 2
    base = Image(folder / "base", build_context(folder / "context")).build("base")
    return {
        "gateway": base.fork(folder / "gateway").build("gateway"),
        "cpu": base.fork(folder / "cpu").borrow_torch().build("cpu"),
    }


@pytest.fixture(scope="module")
def stack(images, scripted_folder, tmp_path_factory):
    """compose.cpu.yaml, from those images, with Prometheus and without Grafana."""
    folder = tmp_path_factory.mktemp("stack")
    deploy = fresh_copy(folder)
    (deploy / "options.env").write_text("TASUKI_SPLIT=always\n")  # the tests' prompts are short
    settings = SECRETS | {"TASUKI_MODEL": scripted_folder, "COMPOSE_PROFILES": "monitoring"}
    stack = Stack(compose(deploy, "compose.cpu.yaml", **settings), images, folder)
    try:
        for name in stack.services.keys() - {"grafana"}:
            stack.start(name)
        for name in stack.processes.keys() - {"prometheus"}:
            stack.wait_until_healthy(name)
        wait_for(lambda: [len(each["links"]) for each in stack.client.workers()] == [1, 1])
        yield stack
    finally:
        log = stack.stop()
        print(log[-4000:])
    assert "Traceback" not in log
    assert not [secret for secret in SECRETS.values() if secret in log]
