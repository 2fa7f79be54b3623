"""The user's own prompts, from JSON Lines."""

import json
from array import array
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tasuki_loadtest.options import Load
from tasuki_loadtest.work.calls import Call, Messages, Round
from tasuki_loadtest.work.records import Record, json_records, plain, read_lines
from tasuki_loadtest.work.workload import Draws, Workload

USUAL_LIMIT = 256


@dataclass(frozen=True)
class OwnPrompt:
    content: str | Messages
    max_tokens: int


def read_prompts(path: Path) -> list[OwnPrompt]:
    return list(map(_prompt, json_records(path, read_lines(path))))


def prompts_workload(path: Path) -> Workload:
    prompts = read_prompts(path)
    return Workload("prompts", partial(_round, prompts), Load(concurrency=1), len(prompts))


def _prompt(record: Record) -> OwnPrompt:
    limits = [
        name for name in ("max_tokens", "max_completion_tokens") if record.get(name) is not None
    ]
    limit = record.length(limits[0]) if limits else USUAL_LIMIT
    if not limit:
        raise record.fault(f"{limits[0]} must be at least 1")
    match record.get("prompt"), record.get("messages"):
        case str(text), None if text:
            prompt = OwnPrompt(text, limit)
        case None, [_, *_] as messages:
            prompt = OwnPrompt([_message(record, each) for each in messages], limit)
        case _:
            raise record.fault("expected either `prompt`, with some text, or a list of `messages`")
    try:
        json.dumps(prompt.content, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise record.fault("it has half of a surrogate pair, which is not text") from None
    return prompt


def _message(record: Record, given: Any) -> dict[str, Any]:
    fields = given.items() if isinstance(given, dict) else ()
    message = {plain(x) if plain(x) in ("role", "content") else x: value for x, value in fields}
    if not isinstance(message.get("role"), str):
        raise record.fault("each message must be an object with a `role`")
    return message | {"role": message["role"].strip().lower()}


def _round(prompts: list[OwnPrompt], draws: Draws, count: int) -> Round:
    """Only the first pass through the file is verbatim. The others would be all cache hits, so each
    puts a tag of its own before every prompt."""
    calls: list[Call] = []
    while len(calls) < count:
        tag = "" if draws.first and not calls else f"[{draws.text.randrange(10**6)}] "
        for prompt in prompts[: count - len(calls)]:
            content = _tagged(prompt.content, tag) if tag else prompt.content
            text = content if isinstance(content, str) else "\n".join(map(message_text, content))
            tokens = array("i", draws.prose.spelling.encode(text))
            calls.append(Call(tokens, prompt.max_tokens, content=content, ignore_eos=False))
    return Round(calls)


def _tagged(content: str | Messages, tag: str) -> str | Messages:
    if isinstance(content, str):
        return tag + content
    first, *rest = content
    if isinstance(parts := first.get("content"), list):
        return [first | {"content": [{"type": "text", "text": tag}, *parts]}, *rest]
    return [first | {"content": tag + message_text(first)}, *rest]


def message_text(message: dict[str, Any]) -> str:
    if isinstance(content := message.get("content") or "", list):
        return "\n".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return str(content)
