"""Which tokens a grammar allows next, by llguidance. Grammars are in its dialect of Lark."""

from collections.abc import Sequence
from dataclasses import dataclass

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from tasuki.model.spellings import Spellings

MOST_ITEMS_IN_ROW = 20_000
# Or llguidance would tokenize all the text that must come next, at every step.
NO_FORCING = '%llguidance {"no_forcing": true}'


class BadGrammar(Exception):
    """Says what is wrong with it."""


@dataclass(eq=False)
class Compiled:
    """Its answers share one lexer, and take turns with it."""

    fresh: LLMatcher
    nothing: bytes
    spoiled: bool = False  # the lexer grows with every answer, and may have failed for good
    abandoned: bool = False  # a mask took too long, and may still have the lexer
    busy: bool = False

    @property
    def left_behind(self) -> bool:
        return self.abandoned and self.busy

    def begin(self) -> "Matcher":
        return Matcher(self)


class Matcher:
    """One answer's place in its grammar."""

    def __init__(self, compiled: Compiled) -> None:
        self.nothing = compiled.nothing
        self._compiled, self._matcher = compiled, compiled.fresh.deep_copy()
        self._read = 0

    @property
    def problem(self) -> str | None:
        slow = self._compiled.abandoned
        reason = "it takes too long" if slow else self._matcher.get_error().partition("\n")[0]
        return reason and f"the grammar is too complex to follow: {reason}"

    def give_up(self) -> None:
        self._compiled.abandoned = self._compiled.spoiled = True

    def allowed(
        self, tokens: Sequence[int], start: int, latest: int | None, guessed: Sequence[int] = ()
    ) -> bytes:
        """A bit for each token. The answer is `tokens` from `start`, then perhaps `latest`, and
        then, only for this call, `guessed`."""
        if self._compiled.abandoned:
            return self.nothing
        unread = list(tokens[start + self._read :])
        if latest is not None and start + self._read <= len(tokens):
            unread.append(latest)
        self._read += len(unread)
        self._compiled.busy = True
        try:
            return self._mask_after(unread, guessed)
        finally:
            self._compiled.busy = False

    def _mask_after(self, unread: list[int], guessed: Sequence[int]) -> bytes:
        matcher = self._matcher
        matcher.consume_tokens(unread)
        if guessed:  # on a copy, since llguidance keeps a mask that a rollback has made wrong
            matcher = matcher.deep_copy()
            matcher.try_consume_tokens(list(guessed))
        bits = matcher.compute_bitmask()
        if matcher.is_error():
            self._compiled.spoiled |= not guessed
            return self.nothing
        return bits


class Grammars:
    def __init__(self, spellings: Spellings, endings: frozenset[int]) -> None:
        words = TokenizerWrapper(_Words(spellings, endings))
        self._tokenizer = LLTokenizer(words, eos_token=sorted(endings))

    @staticmethod
    def of_bytes() -> "Grammars":
        """Enough to check a grammar with."""
        pieces = [bytes([byte]) for byte in range(256)]
        return Grammars(Spellings([*pieces, b"<end>"], frozenset([256]), False), frozenset([256]))

    def compile(self, lark: str) -> Compiled:
        """It can take a second, without the GIL."""
        # Verbose errors would quote the answer. Each optional property is several items in a row.
        limits = LLParserLimits(verbose_errors=False, max_items_in_row=MOST_ITEMS_IN_ROW)
        grammar = LLMatcher.grammar_from_lark(f"{NO_FORCING}\n{lark}")
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        bits = matcher.compute_bitmask()  # which finds a grammar that nothing matches
        if matcher.is_error():
            raise BadGrammar(matcher.get_error())
        return Compiled(matcher, bytes(len(bits)))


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
