"""A model's tokenizer: text to tokens, and tokens to text."""

import json
import re
import secrets
from typing import Any

from tokenizers import Tokenizer

from tasuki.model.spellings import Spellings, reading_tokenizer

NONCHARACTERS = [chr(code) for code in range(0xFDD0, 0xFDF0)]


class Vocabulary:
    def __init__(self, tokenizer_json: str) -> None:
        self._mark = "".join(secrets.choice(NONCHARACTERS) for _ in range(8))
        with reading_tokenizer():
            spec = json.loads(tokenizer_json)
            special = [added for added in spec["added_tokens"] if added["special"]]
            self._tokenizer = self._load(spec, special)
        controls = "|".join(re.escape(added["content"]) for added in special)
        self._control_start = re.compile(f"(?={controls or '(?!)'}).", re.DOTALL)
        self._longest = max(map(len, self._tokenizer.get_vocab()))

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


def numbers(size: int) -> Spellings:
    """For a model with no tokenizer: each token is written as its id."""
    return Spellings([b" %d" % token for token in range(size)], frozenset(), False)
