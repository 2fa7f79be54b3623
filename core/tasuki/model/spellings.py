"""The bytes of each token, from tokenizer.json. Both text and grammars are made of them."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tasuki.errors import StartupError

# Some tokenizers have these as control tokens, and others as text. To us they are always text, so
# that one parser and one grammar serve both.
MARKUP = {b"<think>", b"</think>", b"[THINK]", b"[/THINK]", b"<tool_call>", b"</tool_call>"}
MARKUP |= {b"[TOOL_CALLS]", b"[CALL_ID]", b"[ARGS]"}
MARKUP |= {b"<|channel>", b"<channel|>", b"<|tool_call>", b"<tool_call|>", b'<|"|>'}
# Gemma's turns end with these, which its tokenizer does not name and many of its configs leave out.
# After the last, a model would make up the result of its call.
TURN_ENDS = {b"<end_of_turn>", b"<turn|>", b"<|tool_response>"}


@dataclass(frozen=True)
class Spellings:
    pieces: list[bytes]  # by token. A control token has its name, and padding has nothing
    controls: frozenset[int]
    pads_first_word: bool  # with a space, which is no part of the text

    @staticmethod
    def read(tokenizer_json: str, size: int) -> "Spellings":
        """`size` is the model's, which is often padded beyond the tokenizer's."""
        with reading_tokenizer():
            spec = json.loads(tokenizer_json)
            steps = spec["decoder"].get("decoders", [spec["decoder"]]) if spec["decoder"] else []
            kinds, pieces = {step["type"] for step in steps}, [b""] * size
            to_bytes = _piece_decoder(kinds)
            for piece, token in _numbered(spec):
                if token < size:
                    pieces[token] = to_bytes(piece)
            special = (x["id"] for x in spec["added_tokens"] if x["special"] and x["id"] < size)
            controls = frozenset(token for token in special if pieces[token] not in MARKUP)
        return Spellings(pieces, controls, any(map(_strips_space, steps)))

    def endings(self, listed: Iterable[int], named: str | None) -> frozenset[int]:
        """The end-of-sequence tokens: those of the model's configs, and the tokenizer's own."""
        own = [
            token for token in self.controls if self.pieces[token].decode(errors="replace") == named
        ]
        if named and not own and named.encode() in self.pieces:
            own = [self.pieces.index(named.encode())]
        own += [token for token in self.controls if self.pieces[token] in TURN_ENDS]
        return frozenset(token for token in (*listed, *own) if token < len(self.pieces))


@contextmanager
def reading_tokenizer() -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # the tokenizers library raises nothing more specific
        raise StartupError(f"tokenizer.json is not valid: {error}") from None


def _numbered(spec: dict[str, Any]) -> Iterator[tuple[str, int]]:
    vocabulary = spec["model"]["vocab"]
    if isinstance(vocabulary, dict):
        yield from vocabulary.items()
    else:  # Unigram's: pieces with their scores, in order
        yield from ((piece, token) for token, (piece, _) in enumerate(vocabulary))
    yield from ((added["content"], added["id"]) for added in spec["added_tokens"])


def _strips_space(step: dict[str, Any]) -> bool:
    if step["type"] == "Metaspace":
        return step.get("prepend_scheme") != "never" and step.get("add_prefix_space") is not False
    return step["type"] == "Strip" and bool(step["start"])


def _piece_decoder(kinds: set[str]) -> Callable[[str], bytes]:
    if kinds == {"ByteLevel"}:
        return _byte_level_decoder()
    if kinds and kinds <= {"Replace", "ByteFallback", "Fuse", "Strip", "Metaspace"}:
        return _sentencepiece_bytes
    named = ", ".join(sorted(kinds)) or "none"
    raise StartupError(f"the tokenizer's decoder ({named}) is not supported")


def _byte_level_decoder() -> Callable[[str], bytes]:
    """Printable bytes stand for themselves. The others are numbered in order from U+0100."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and chr(byte) != " "]
    others = [byte for byte in range(256) if byte not in printable]
    byte_of = {chr(byte): byte for byte in printable}
    byte_of |= {chr(256 + rank): byte for rank, byte in enumerate(others)}

    def decode(piece: str) -> bytes:
        try:
            return bytes(map(byte_of.__getitem__, piece))
        except KeyError:  # an added token, which is written as it reads
            return piece.encode()

    return decode


def _sentencepiece_bytes(piece: str) -> bytes:
    if byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
        return bytes.fromhex(byte[1])
    return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()
