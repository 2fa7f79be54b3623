"""English text by the token, for prompts whose content does not matter."""

from array import array
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from random import Random
from typing import Protocol

from tokenizers import Tokenizer

from tasuki.errors import StartupError
from tasuki_loadtest.work.calls import Tokens

OPENING = 4  # random tokens, so that no two passages begin alike


class Spelling(Protocol):
    """Between text and the units that lengths are counted in."""

    @property
    def sends_ids(self) -> bool: ...

    def encode(self, text: str) -> list[int]: ...

    def decode(self, tokens: Sequence[int]) -> str: ...


class ModelTokens:
    sends_ids = True

    def __init__(self, name: str) -> None:
        path = Path(name, "tokenizer.json") if Path(name).is_dir() else Path(name)
        try:
            load = Tokenizer.from_file if path.exists() else Tokenizer.from_pretrained
            self._tokenizer = load(str(path) if path.exists() else name)
        except Exception as error:  # the library raises nothing more specific
            reason = str(error).strip().partition("\n")[0]
            raise StartupError(f"the tokenizer of {name} cannot be loaded: {reason}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens)))


class Words:
    """For a server whose tokenizer is not to be had."""

    sends_ids = False

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._words: list[str] = []

    def encode(self, text: str) -> list[int]:
        for word in text.split():
            if self._numbers.setdefault(word, len(self._words)) == len(self._words):
                self._words.append(word)
        return [self._numbers[word] for word in text.split()]

    def decode(self, tokens: Sequence[int]) -> str:
        return " ".join(self._words[token] for token in tokens)


class Bytes:
    """For a model with random weights, which takes only ids."""

    sends_ids = True

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(tokens).decode(errors="ignore")


def open_spelling(name: str) -> Spelling:
    return Words() if name == "words" else Bytes() if name == "bytes" else ModelTokens(name)


class Prose:
    """The topics of Python's own help, which every installation has."""

    def __init__(self, spelling: Spelling) -> None:
        self.spelling = spelling
        words = (word for word in " ".join(topics.values()).split() if any(map(str.isalpha, word)))
        self._tokens = array("i", spelling.encode(" ".join(words)))
        self._vocabulary = sorted(set(self._tokens))

    def passage(self, length: int, draws: Random) -> Tokens:
        passage = array("i", draws.choices(self._vocabulary, k=min(OPENING, length)))
        while len(passage) < length:
            start = draws.randrange(len(self._tokens))
            passage += self._tokens[start : start + length - len(passage)]
        return passage
