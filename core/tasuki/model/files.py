"""Finding a model's files, in a folder or on the Hugging Face hub."""

import hashlib
import json
import re
import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import huggingface_hub
import structlog
from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError
from huggingface_hub.utils.tqdm import disable_progress_bars

from tasuki.errors import StartupError

log = structlog.get_logger()

CONFIG = "config.json"
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
TOKENIZER = "tokenizer.json"
GENERATION = "generation_config.json"
DESCRIPTIONS = [
    CONFIG,
    INDEX,
    TOKENIZER,
    GENERATION,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
]


def fetch_model(model: str, check: Callable[[Path], object], weights: bool = True) -> Path:
    """The model's folder. `check` sees it before any weights are downloaded, and may refuse."""
    folder = Path(model).expanduser()
    local = folder.is_dir()
    if not local:
        with disable_progress_bars():
            folder = _download(model, DESCRIPTIONS)
    check(folder)
    if not weights:
        return folder
    if not local and not all(file.exists() for file in weight_files(folder)):
        names = [str(file.relative_to(folder)) for file in weight_files(folder)]
        log.info("downloading", model=model, files=len(names))
        # Anywhere but on a terminal, a progress bar would break the log's lines of JSON.
        with nullcontext() if sys.stderr.isatty() else disable_progress_bars():
            _download(model, names, revision=folder.name)
    for file in weight_files(folder):
        if not file.exists():
            raise StartupError(f"{model} has no {file.name}: weights must be in safetensors files")
    return folder


def _download(model: str, names: list[str], revision: str | None = None) -> Path:
    try:
        return Path(
            huggingface_hub.snapshot_download(model, allow_patterns=names, revision=revision)
        )
    except HFValidationError:
        raise StartupError(f"model {model} is neither a folder nor a Hugging Face name") from None
    except LocalEntryNotFoundError:
        reason = "it is not cached, and the hub cannot be reached or does not offer it"
        raise StartupError(f"model {model} is not a folder; {reason}") from None
    except Exception as error:  # the hub's own errors, its HTTP library's, or a proxy's answer
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        raise StartupError(
            f"model {model} is not a folder, and could not be downloaded. Check the name and the "
            f"network, and set HF_TOKEN if it is gated or private. ({reason})"
        ) from None


def read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        raise StartupError(f"{file.parent} has no {file.name}") from None
    except (OSError, UnicodeError) as error:
        raise StartupError(f"{file} cannot be read as UTF-8 text: {error}") from None


def read_json(file: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not file.exists():
        return {}
    try:
        content = json.loads(read_text(file))
    except ValueError as error:
        raise StartupError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{file} must hold a JSON object")
    return content


def weight_map(folder: Path) -> dict[str, Path] | None:
    """The file of each tensor, if the checkpoint is sharded."""
    if not (folder / INDEX).exists():
        return None
    files = read_json(folder / INDEX).get("weight_map")
    if not isinstance(files, dict):
        raise StartupError(f"{folder / INDEX} has no weight_map")
    return {tensor: folder / str(file) for tensor, file in files.items()}


def weight_files(folder: Path) -> list[Path]:
    files = weight_map(folder)
    return [folder / SINGLE_FILE] if files is None else sorted(set(files.values()))


def weights_identity(folder: Path, files: list[Path]) -> bytes:
    config = json.dumps(read_json(folder / CONFIG), sort_keys=True)
    digests = [config, *map(_content_digest, files)]
    return hashlib.sha256("\n".join(digests).encode()).digest()


def _content_digest(file: Path) -> str:
    # The hub's cache names a large file by its SHA-256, which saves reading it.
    if file.is_symlink() and re.fullmatch("[0-9a-f]{64}", name := file.readlink().name):
        return name
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
