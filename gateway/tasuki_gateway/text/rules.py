"""Writing a grammar in llguidance's dialect of Lark, and checking it."""

import functools
import json
import re
from collections.abc import Sequence
from typing import Any

from tasuki.model.grammars import BadGrammar, Grammars
from tasuki_gateway.errors import BadField
from tasuki_gateway.text import schemas

ANY_TEXT = "/(?s:.*)/"
# Between JSON's tokens: a space, or a new line with its indent. More would let a model loop there.
WHITESPACE = r"\x20|\x0A[\x20\x09]{0,24}"
LARGEST = 8 << 20  # some formats repeat a schema for each parameter that refers to it


class Rules:
    """Each method that adds one gives its name."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._terminals: dict[str, str] = {}
        self._names = self._size = 0

    def text(self, start: str) -> str:
        return "\n".join((f"start: {start}", *self._lines))

    def reserve(self) -> str:
        """A name for a rule that may refer to itself."""
        self._names += 1
        return f"rule_{self._names}"

    def add(self, body: str, lazy: bool = False, name: str = "") -> str:
        name, self._size = name or self.reserve(), self._size + len(body)
        if self._size > LARGEST:
            raise BadField("tools", f"their grammar would be over {LARGEST} bytes")
        self._lines.append(f"{name}{'[lazy]' * lazy}: {body}")
        return name

    def terminal(self, body: str) -> str:
        """Only in one can patterns be joined with `&` and `~`."""
        if body not in self._terminals:
            self._terminals[body] = self.add(body, name=self.reserve().upper())
        return self._terminals[body]

    def one_of(self, texts: Sequence[str]) -> str:
        """As one terminal, since each literal in a rule would be a branch of its own."""
        return self.terminal(" | ".join(map(literal, texts)))

    def json(self, schema: Any, lenient: bool) -> str:
        options = {"x-guidance": {"whitespace_pattern": WHITESPACE, "lenient": lenient}}
        whole = schema if isinstance(schema, dict) else {"allOf": [schema]}
        return self.add(
            f"%json {json.dumps(schemas.rewritten(whole, schemas.without_remarks) | options)}"
        )


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""


@functools.cache
def _checker() -> Grammars:
    return Grammars.of_bytes()


@functools.lru_cache(32)
def check(grammar: str, param: str) -> None:
    try:
        _checker().compile(grammar)
    except BadGrammar as error:
        # Its lines that quote the grammar begin with a number or a bar.
        lines = (
            line.strip() for line in str(error).splitlines() if not re.match(r"\s*\d*\s*\|", line)
        )
        reason = re.sub(r"at \d+\(\d+\): ", "", " ".join(lines))
        raise BadField(param, "cannot be followed", reason) from None
