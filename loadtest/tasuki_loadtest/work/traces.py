"""Recorded traffic, in Mooncake's and in Azure's format, with prose in place of its prompts."""

import math
from array import array
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from tasuki.errors import StartupError
from tasuki_loadtest.options import Load
from tasuki_loadtest.work.calls import Call, Round, Tokens
from tasuki_loadtest.work.records import Record, csv_records, json_records, read_lines
from tasuki_loadtest.work.workload import Draws, Workload

MOONCAKE_BLOCK = 512
AZURE_COLUMNS = "TIMESTAMP", "ContextTokens", "GeneratedTokens"


@dataclass(frozen=True)
class Entry:
    seconds: float
    tokens_in: int
    tokens_out: int
    blocks: tuple[int, ...] = ()  # entries that begin with the same ids begin with the same text


def read_trace(path: Path) -> list[Entry]:
    """In order of time."""
    lines = read_lines(path)
    if next(filter(None, map(str.strip, lines))).startswith(("{", "[")):
        entries = list(map(_mooncake, json_records(path, lines)))
    else:
        entries = list(map(_azure, csv_records(path, lines, AZURE_COLUMNS)))
    if not entries:
        raise StartupError(f"{path} has a header, but no requests")
    return sorted(entries, key=lambda entry: entry.seconds)


def trace_workload(path: Path, speed: float) -> Workload:
    entries = read_trace(path)
    replay = partial(_replay, entries, speed)
    return Workload("trace", replay, Load(), requests=len(entries), recorded=True)


def _mooncake(record: Record) -> Entry:
    stamp, blocks = record.require("timestamp"), record.get("hash_ids") or []
    milliseconds = math.nan
    with suppress(TypeError, ValueError, OverflowError):
        milliseconds = float(stamp)
    if not math.isfinite(milliseconds):
        raise record.fault(f"timestamp is {stamp!r:.40}, but must be a number of milliseconds")
    if not (
        isinstance(blocks, list) and all(isinstance(each, int | float | str) for each in blocks)
    ):
        raise record.fault("hash_ids must be a list of ids")
    lengths = record.length("input_length"), record.length("output_length")
    return Entry(milliseconds / 1000, *lengths, tuple(blocks))


def _azure(record: Record) -> Entry:
    stamp = record.require("TIMESTAMP")
    try:
        time = datetime.fromisoformat(stamp.upper().removesuffix("UTC").strip().replace("/", "-"))
    except ValueError:
        raise record.fault(
            f"TIMESTAMP is {stamp!r:.40}, but must be like 2023-11-16 18:15:46.68"
        ) from None
    seconds = time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    return Entry(seconds, record.length("ContextTokens"), record.length("GeneratedTokens"))


def _replay(entries: list[Entry], speed: float, draws: Draws, count: int) -> Round:
    blocks: dict[int, Tokens] = {}

    def call(entry: Entry) -> Call:
        prompt, length = array("i"), draws.length(entry.tokens_in)
        for id in entry.blocks:
            if id not in blocks:
                blocks[id] = draws.passage(MOONCAKE_BLOCK)
            prompt += blocks[id]
        prompt = prompt[:length] + draws.prose.passage(max(length - len(prompt), 0), draws.text)
        at = (entry.seconds - entries[0].seconds) / speed
        return Call(prompt, draws.length(entry.tokens_out), at=at)

    return Round(list(map(call, entries[:count])))
