"""Gets a model's files, having checked all that can be checked before its weights are fetched."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import structlog

from tasuki import host
from tasuki.errors import StartupError
from tasuki.model.files import fetch_model
from tasuki.model.memory import host_allowance
from tasuki.model.spec import ModelSpec, read_spec
from tasuki.model.text_files import read_text_files
from tasuki.settings import EngineOptions, Placement

log = structlog.get_logger()


def prepare_model(model: str, options: EngineOptions, workers: Sequence[Placement]) -> Path:
    log.info("loading", model=model)
    return fetch_model(model, partial(_check, options, workers), weights=not options.random_weights)


def check_context(options: EngineOptions, spec: ModelSpec) -> None:
    if (options.max_model_len or 0) > spec.context_length:
        raise StartupError(
            f"--max-model-len is {options.max_model_len}, "
            f"but the model's own limit is {spec.context_length}"
        )


def _check(options: EngineOptions, workers: Sequence[Placement], folder: Path) -> None:
    spec = read_spec(folder)
    check_context(options, spec)
    if all(placement.device == "cpu" for placement in workers):
        # At 16 bits a weight, the least that they can take.
        host_allowance(host.available_memory(), 2 * spec.parameters, len(workers))
    read_text_files(folder, tokenizer_needed=not options.random_weights)
