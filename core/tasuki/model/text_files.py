"""What a model's folder says about its text: tokenizer, chat template, endings and defaults."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from tasuki.errors import StartupError
from tasuki.model.files import CONFIG, GENERATION, TOKENIZER, read_json, read_text
from tasuki.model.spec import read_config

SAMPLING_FIELDS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
)


@dataclass(frozen=True)
class TextFiles:
    tokenizer: str | None
    chat_template: str | None
    special_tokens: dict[str, str]
    eos_tokens: list[int]  # the tokenizer's own is among `special_tokens`
    sampling_defaults: dict[str, float]


def read_text_files(folder: Path, tokenizer_needed: bool = True) -> TextFiles:
    has_tokenizer = tokenizer_needed or (folder / TOKENIZER).exists()
    generation = read_json(folder / GENERATION, optional=True)
    settings = read_json(folder / "special_tokens_map.json", optional=True)
    stated = read_json(folder / "tokenizer_config.json", optional=True)
    settings |= {name: value for name, value in stated.items() if value is not None}
    # A multimodal model may list more at the top of its config than in its text model's.
    configs = (
        (CONFIG, read_config(folder)),
        (CONFIG, read_json(folder / CONFIG)),
        (GENERATION, generation),
    )
    endings = [token for name, config in configs for token in _endings(name, config)]
    found = {
        "tokenizer": read_text(folder / TOKENIZER) if has_tokenizer else None,
        "chat_template": _chat_template(folder, settings) if has_tokenizer else None,
        "special_tokens": _special_tokens(settings),
        "eos_tokens": [x for x in dict.fromkeys(endings) if x >= 0],  # -1 is a way to say none
        "sampling_defaults": _sampling_defaults(generation),
    }
    try:
        return msgspec.convert(found, TextFiles)
    except msgspec.ValidationError as error:
        message = f"the tokenizer or generation config in {folder} is not valid: {error}"
        raise StartupError(message) from None


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, float]:
    stated = {
        name: generation[name] for name in SAMPLING_FIELDS if generation.get(name) is not None
    }
    for name, value in stated.items():
        if type(value) not in (int, float):
            raise StartupError(f"{name} in {GENERATION} must be a number, and is {value!r}")
    return stated | ({"temperature": 0} if generation.get("do_sample") is False else {})


def _endings(file: str, config: dict[str, Any]) -> list[int]:
    value = config.get("eos_token_id")
    tokens = value if isinstance(value, list) else [] if value is None else [value]
    if not all(type(token) is int and token < 2**31 for token in tokens):
        raise StartupError(
            f"eos_token_id in {file} is not a token id, or a list of them: {value!r}"
        )
    return tokens


def _chat_template(folder: Path, settings: dict[str, Any]) -> Any:
    if (file := folder / "chat_template.jinja").exists():
        return read_text(file)
    template = settings.get("chat_template")
    if template is None:  # some multimodal models have only their processor's
        template = read_json(folder / "chat_template.json", optional=True).get("chat_template")
    if isinstance(template, list) and all(isinstance(each, dict) for each in template):
        return {each.get("name"): each.get("template") for each in template}.get("default")
    return template


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """Each is a string, or an object with the string as its content."""
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in settings.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in tokens.items() if isinstance(text, str)}
