"""Whether a model is supported, from its small files."""

from pathlib import Path

from tasuki.doctor.findings import Failure, Finding, Verdict, remedied
from tasuki.doctor.messages import ModelFound, Setup
from tasuki.launcher.preflight import check_context, prepare_draft
from tasuki.model.files import fetch_model
from tasuki.model.inventory import parameters
from tasuki.model.sharding import check_shardable
from tasuki.model.spec import ModelSpec, read_spec
from tasuki.model.text_files import read_text_files
from tasuki.settings import EngineOptions


def examine(setup: Setup) -> ModelFound:
    with remedied("Give a folder, or a Hugging Face name that this machine can download."):
        folder = fetch_model(setup.model, lambda _: None, weights=False)
    with remedied("Choose a model of a kind that docs/models.md lists."):
        spec = read_spec(folder)
    with remedied("Lower --max-model-len, or leave it out."):
        check_context(setup.engine, spec)
    with remedied("Choose a --tensor-parallel that divides them."):
        check_shardable(spec, setup.engine.tensor_parallel)
    with remedied("Give a draft of the same family, or leave out --speculate."):
        engine = prepare_draft(setup.engine, folder, weights=False)
    findings = [Finding("model", Verdict.OK, _describe(spec))]
    try:
        findings.append(_files(setup.model, folder, setup.engine))
    except Failure as failure:  # whether it fits can still be told
        findings.append(failure.of("files"))
    return ModelFound(str(folder), engine, findings)


def _describe(spec: ModelSpec) -> str:
    count = parameters(spec)
    unit, scale = ("B", 1e9) if count >= 1e9 else ("M", 1e6) if count >= 1e6 else ("K", 1e3)
    return (
        f"supported: {count / scale:,.1f}".removesuffix(".0")
        + f"{unit} parameters, context of up to {spec.context_length:,} tokens"
    )


def _files(model: str, folder: Path, options: EngineOptions) -> Finding:
    real = not options.random_weights
    with remedied("Complete the model's folder. --random-weights needs only its config.json."):
        files = read_text_files(folder, tokenizer_needed=real)
        if Path(model).expanduser().is_dir():  # there it only looks for the weights
            fetch_model(model, lambda _: None, weights=real)
    if not files.tokenizer:
        return Finding("files", Verdict.ABSENT, "no tokenizer, so prompts must be token ids")
    if not files.chat_template:
        remedy = "For chat, choose an instruction-tuned model, or add a chat_template.jinja."
        return Finding(
            "files", Verdict.WARNING, "no chat template, so only completions work", remedy
        )
    return Finding("files", Verdict.OK, "it has a tokenizer and a chat template")
