"""A model's tokenizer: text to tokens, and each token to its bytes."""

import json
import re
import secrets
from collections.abc import Callable
from typing import Any

from tokenizers import Tokenizer

from tasuki.errors import StartupError

NONCHARACTERS = [chr(code) for code in range(0xFDD0, 0xFDF0)]


class Vocabulary:
    def __init__(self, tokenizer_json: str, size: int) -> None:
        """`size` is the model's, which is often padded beyond the tokenizer's."""
        self.size = size
        self._mark = "".join(secrets.choice(NONCHARACTERS) for _ in range(8))
        try:
            spec = json.loads(tokenizer_json)
            special = [added for added in spec["added_tokens"] if added["special"]]
            self._tokenizer = self._load(spec, special)
        except Exception as error:  # the library raises nothing more specific
            raise StartupError(f"tokenizer.json is not valid: {error}") from None
        controls = "|".join(re.escape(added["content"]) for added in special)
        self._control_start = re.compile(f"(?={controls or '(?!)'}).", re.DOTALL)

        steps = spec["decoder"].get("decoders", [spec["decoder"]]) if spec["decoder"] else []
        kinds = {step["type"] for step in steps}
        # Such a tokenizer puts a space before a text's first word, which is no part of the text.
        self.pads_first_word = bool(kinds & {"Strip", "Metaspace"})
        to_bytes = _piece_decoder(kinds)
        self.token_bytes = [b""] * size
        for piece, token in self._tokenizer.get_vocab().items():
            if token < size:
                self.token_bytes[token] = to_bytes(piece)
        for token, added in self._tokenizer.get_added_tokens_decoder().items():
            if token < size and added.special:
                self.token_bytes[token] = b""
        self._longest = max(map(len, self._tokenizer.get_vocab()))

    def id_of(self, piece: str) -> int | None:
        token: int | None = self._tokenizer.token_to_id(piece)
        return token

    def fewest_tokens(self, characters: int) -> int:
        """A bound that costs nothing, so that a huge text is refused without being tokenized."""
        return characters // self._longest

    def as_plain_text(self, text: str) -> str:
        """Text that `encode` will not read control tokens in, though it may spell them."""
        return self._control_start.sub(lambda found: found[0] + self._mark, text)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # The batch form is the one that lets go of the GIL.
        (encoding,) = self._tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        tokens: list[int] = encoding.ids
        return tokens

    def _load(self, spec: dict[str, Any], special: list[dict[str, Any]]) -> Tokenizer:
        """Control tokens are found before text is normalized. So a mark inside one hides it, and
        the normalizer then drops the mark, which leaves the ordinary text that the user typed."""
        for added in special:
            added["normalized"] = False
        drop_mark = {"type": "Replace", "pattern": {"String": self._mark}, "content": ""}
        normalizers = [drop_mark, *filter(None, [spec["normalizer"]])]
        changes = {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "truncation": None,  # a prompt is never cut short, or padded
            "padding": None,
        }
        return Tokenizer.from_str(json.dumps(spec | changes))


class Numbers:
    """In place of a vocabulary, for a model with no tokenizer: each token is written as its id."""

    pads_first_word = False

    def __init__(self, size: int) -> None:
        self.size = size
        self.token_bytes = [b" %d" % token for token in range(size)]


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
