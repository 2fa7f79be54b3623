"""Gets a model's files, having checked all that can be checked before its weights are fetched."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import structlog

from tasuki import host
from tasuki.errors import StartupError
from tasuki.launcher.placement import Places
from tasuki.model.files import TOKENIZER, fetch_model, read_json
from tasuki.model.inventory import parameters
from tasuki.model.memory import host_allowance
from tasuki.model.sharding import check_shardable
from tasuki.model.spec import ModelSpec, read_spec
from tasuki.model.text_files import read_text_files
from tasuki.settings import CPU_PAGE_SIZE, EightBit, EngineOptions, KernelChoice, Role

log = structlog.get_logger()


def prepare_model(
    model: str, options: EngineOptions, workers: Places
) -> tuple[Path, EngineOptions]:
    """Its folder, and the options with any draft's folder."""

    def before_weights(folder: Path) -> None:
        nonlocal options
        _check_model(options, workers, folder)
        if any(role is Role.DECODE for role, _ in workers):
            options = prepare_draft(options, folder)

    for _, placement in workers:
        check_kernel_options(options, placement.device)
    log.info("loading", model=model)
    folder = fetch_model(model, before_weights, weights=not options.random_weights)
    return folder, options


def prepare_draft(options: EngineOptions, model: Path, weights: bool = True) -> EngineOptions:
    """With the draft's folder in place of its name."""
    if not options.draft:
        return options
    check = partial(_check_draft, options, model)
    try:
        folder = fetch_model(options.draft, check, weights and not options.random_weights)
    except StartupError as error:
        raise StartupError(f"--speculate is `ngram`, `off` or a draft model: {error}") from None
    return replace(options, speculate=str(folder.absolute()))


def _check_draft(options: EngineOptions, model: Path, draft: Path) -> None:
    """With other tokens it would do no harm, but no good either."""
    if not read_spec(draft).remembers_all or all(x.window for x in read_spec(model).attentions):
        raise StartupError("a draft needs full attention in every layer, and its model in some")
    files = (read_json(x / TOKENIZER, optional=options.random_weights) for x in (model, draft))
    ours, theirs = (each.get("model", {}).get("vocab") for each in files)
    if ours != theirs:
        raise StartupError(f"{options.draft} has another vocabulary than the model's")


def check_kernel_options(options: EngineOptions, device: str) -> None:
    """Whether a GPU is new enough for fp8 is left to its worker, since that takes torch."""
    if device.partition(":")[0] == "cpu" and options.kernels is KernelChoice.AUTO:
        for option, value in (("--quantize", options.quantize), ("--kv-dtype", options.kv_dtype)):
            if value is EightBit.FP8:
                raise StartupError(f"{option} fp8 is for GPUs: on a CPU, use {option} int8")
        if options.block_size not in (None, CPU_PAGE_SIZE):
            raise StartupError(f"the CPU kernels need --block-size {CPU_PAGE_SIZE}")
    elif options.quantize is EightBit.INT8:
        raise StartupError("--quantize int8 is for the default CPU kernels: on a GPU, use fp8")


def check_context(options: EngineOptions, spec: ModelSpec) -> None:
    if (options.max_model_len or 0) > spec.context_length:
        raise StartupError(
            f"--max-model-len is {options.max_model_len}, "
            f"but the model's own limit is {spec.context_length}"
        )


def _check_model(options: EngineOptions, workers: Places, folder: Path) -> None:
    spec = read_spec(folder)
    check_context(options, spec)
    check_shardable(spec, options.tensor_parallel)
    if all(placement.device == "cpu" for _, placement in workers):
        least = parameters(spec) * (1 if options.quantize else 2)
        host_allowance(host.available_memory(), least, len(workers) * options.tensor_parallel)
    read_text_files(folder, tokenizer_needed=not options.random_weights)
