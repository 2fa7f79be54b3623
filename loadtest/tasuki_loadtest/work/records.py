"""Rows of JSON Lines or CSV, as people save them. A fault names its line."""

import csv
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tasuki.errors import StartupError

SEPARATORS = ",;\t|"
LONGEST_LENGTH = 10_000_000


def plain(name: str) -> str:
    """ContextTokens, context_tokens and "Context Tokens" are one name."""
    return re.sub(r"[\W_]", "", name).casefold()


@dataclass(frozen=True)
class Record:
    path: Path
    line: int
    fields: dict[str, Any]  # by plain name

    def fault(self, problem: str) -> StartupError:
        return StartupError(f"{self.path}, line {self.line}: {problem}")

    def get(self, name: str) -> Any:
        return self.fields.get(plain(name))

    def require(self, name: str) -> Any:
        if (value := self.get(name)) in (None, ""):
            raise self.fault(f"{name} is missing")
        return value

    def length(self, name: str) -> int:
        """1,313 and 1.313 are refused: each is a fraction in some countries."""
        value = self.require(name)
        clear = re.fullmatch(r"\+?(\d+([.,]00?)?|\d([.,]\d+)?[eE]\+?\d+)", str(value))
        number = float(clear[0].replace(",", ".")) if clear else math.nan
        if not (number.is_integer() and number <= LONGEST_LENGTH):
            raise self.fault(
                f"{name} is {value!r:.40}, but must be a whole number up to {LONGEST_LENGTH}"
            )
        return int(number)


def read_lines(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise StartupError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise StartupError(f"{path}, line {line}: this is not UTF-8: save it as that") from None
    if not text.strip():
        raise StartupError(f"{path} is empty")
    return text.split("\n")  # not splitlines, which also breaks at characters that JSON allows


def json_records(path: Path, lines: list[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        record = Record(path, number, {})
        try:
            fields = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise record.fault(f"each line must be one JSON object ({reason})") from None
        if not isinstance(fields, dict):
            raise record.fault("each line must be one JSON object")
        yield Record(path, number, {plain(name): value for name, value in fields.items()})


def csv_records(path: Path, lines: list[str], columns: tuple[str, ...]) -> Iterator[Record]:
    """The header is the first line that has these columns, and it shows the separator."""
    above, separator = _find_header(path, lines, columns)
    rows = csv.reader(lines[above:], delimiter=separator, skipinitialspace=True)
    header = list(map(plain, next(rows)))
    try:
        for row in rows:
            cells = [cell.strip() for cell in row]
            record = Record(path, above + rows.line_num, dict(zip(header, cells, strict=False)))
            if any(cells[len(header) :]):
                raise record.fault("there are more cells than the header has")
            if any(cells) and list(map(plain, cells)) != header:  # or two files were joined
                yield record
    except csv.Error as error:
        raise StartupError(f"{path}, line {above + rows.line_num}: {error}") from None


def _find_header(path: Path, lines: list[str], columns: tuple[str, ...]) -> tuple[int, str]:
    for index, line in enumerate(lines):
        for separator in SEPARATORS:
            if set(map(plain, columns)) <= set(map(plain, line.split(separator))):
                return index, separator
    raise StartupError(
        f"{path}, line 1: expected a JSON object, or a CSV header with {', '.join(columns)}"
    )
