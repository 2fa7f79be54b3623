import asyncio
import functools
import inspect
import itertools
import os
from pydoc_data.topics import topics

import pytest
import torch

os.environ["TASUKI_DEVICE"] = "cpu"  # the tests in gpu/ ask for a GPU where there is one
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# These import Triton, which reads that variable.
import transformers

from tests.support.checkpoints import SMOL, write_agent, write_family, write_scripted
from tests.support.oracle import Oracle
from tests.support.server import Server

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def pytest_pyfunc_call(pyfuncitem):
    """Runs `async def` tests."""
    if inspect.iscoroutinefunction(test := pyfuncitem.obj):
        names = inspect.signature(test).parameters
        asyncio.run(test(**{name: pyfuncitem.funcargs[name] for name in names}))
        return True
    return None


@pytest.fixture(autouse=True)
def every_page_comes_back(request):
    """After each test that uses a shared server."""
    shared = {"smol", "scripted", "agent"} & {*request.fixturenames}
    servers = list(map(request.getfixturevalue, shared))
    yield
    for server in servers:
        server.settle()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a family's checkpoint, which tests must not change."""
    return functools.cache(lambda family: write_family(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def oracle():
    return functools.cache(Oracle)


@pytest.fixture(scope="session")
def smol_tokenizer():
    # Not AutoTokenizer: in transformers 5 that drops this model's rule for splitting off digits.
    return transformers.PreTrainedTokenizerFast.from_pretrained(SMOL)


@pytest.fixture(scope="session")
def prose(smol_tokenizer):
    """Tokens of English text, which begin differently at each call."""
    tokens = smol_tokenizer.encode(" ".join(" ".join(topics.values()).split())[:100_000])
    numbers = itertools.count(1)

    def take(length):
        number = next(numbers)
        return [1000 + number, *tokens[number * 53 % 10_000 :][: length - 1]]

    return take


@pytest.fixture(scope="session")
def smol():
    """The real model, with default settings."""
    with Server(SMOL) as server:
        yield server


@pytest.fixture(scope="session")
def scripted_folder(tmp_path_factory):
    return write_scripted(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="session")
def scripted(scripted_folder):
    """A model that follows the chains in `checkpoints`. Every first token comes by handoff."""
    names = "--served-model-name", "scripted", "--served-model-name", "alias"
    defaults = "--override-generation-config", '{"top_k": 30, "min_p": 0.1}'
    with Server(scripted_folder, "--split", "always", *names, *defaults) as server:
        yield server


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    """A model that reasons and calls tools as `checkpoints.SPEECHES` has it."""
    folder = write_agent(tmp_path_factory.mktemp("agent"))
    with Server(folder, "--served-model-name", "agent", "--split", "always") as server:
        yield server
