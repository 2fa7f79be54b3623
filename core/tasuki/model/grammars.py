"""Which tokens a grammar allows next, by llguidance. Grammars are in its dialect of Lark."""

from collections.abc import Sequence
from typing import Self

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from tasuki.model.spellings import Spellings

GRAMMARS_KEPT = 32  # an app sends the same few again and again
MOST_ITEMS_IN_ROW = 20_000
# Or llguidance would tokenize all the text that must come next, at every step.
NO_FORCING = '%llguidance {"no_forcing": true}'


class BadGrammar(Exception):
    """Says what is wrong with it."""


class Matcher:
    """One answer's place in its grammar. Its copies share its lexer, and fail if that does."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    @property
    def problem(self) -> str:
        return self._matcher.get_error().partition("\n")[0]

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy())

    def read(self, tokens: Sequence[int]) -> Self:
        self._matcher.consume_tokens(list(tokens))
        return self

    def allowed(self, guessed: Sequence[int] = ()) -> bytes:
        """A bit for each token that may follow those that it has read, and then `guessed`."""
        matcher = self._matcher
        if guessed:  # on a copy, since llguidance keeps a mask that a rollback has made wrong
            matcher = matcher.deep_copy()
            matcher.try_consume_tokens(list(guessed))
        bits = matcher.compute_bitmask()
        return bytes(len(bits)) if matcher.is_error() else bits


class Grammars:
    def __init__(self, spellings: Spellings, endings: frozenset[int]) -> None:
        words = TokenizerWrapper(_Words(spellings, endings))
        self._tokenizer = LLTokenizer(words, eos_token=sorted(endings))

    @staticmethod
    def of_bytes() -> "Grammars":
        """Enough to check a grammar with."""
        pieces = [bytes([byte]) for byte in range(256)]
        return Grammars(Spellings([*pieces, b"<end>"], frozenset([256]), False), frozenset([256]))

    def compile(self, lark: str) -> Matcher:
        # Verbose errors would quote the answer. Each optional property is several items in a row.
        limits = LLParserLimits(verbose_errors=False, max_items_in_row=MOST_ITEMS_IN_ROW)
        grammar = LLMatcher.grammar_from_lark(f"{NO_FORCING}\n{lark}")
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # which finds a grammar that nothing matches
        if matcher.is_error():
            raise BadGrammar(matcher.get_error())
        return Matcher(matcher)


class _Words:
    """A tokenizer as llguidance wants one, in far less memory than the real one."""

    bos_token_id = None

    def __init__(self, spellings: Spellings, endings: frozenset[int]) -> None:
        self.tokens = spellings.pieces
        self.special_token_ids = sorted(spellings.controls | endings)
        self.eos_token_id = min(endings)

    def __call__(self, text: bytes) -> list[int]:
        """With no forcing, it is never asked to split a grammar's text."""
        return []
