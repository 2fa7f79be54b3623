"""Guesses from a request's own tokens: what followed, the last time that its ending came up."""

from collections.abc import Iterator, Mapping
from itertools import count, cycle, islice
from weakref import WeakKeyDictionary

from tasuki.scheduling.sequence import Sequence

LARGEST_VOCABULARY = 0x110000  # each token is one character
LONGEST_MATCH = 16
# That a match of 1, 2 to 3, 4 to 7, 8 to 15, or more tokens goes on, until a request shows its own.
FIRST_CHANCES = 0.04, 0.2, 0.5, 0.75, 0.85
LEARNING_RATE = 0.12


class Lookup:
    guess_s = 0.0

    def __init__(self) -> None:
        self._matches: WeakKeyDictionary[Sequence, Match] = WeakKeyDictionary()

    def chances(self, sequence: Sequence) -> Iterator[float]:
        if not (match := self._matches.get(sequence)):
            match = self._matches[sequence] = Match("".join(map(chr, sequence.tokens)))
        for token in sequence.tokens[len(match.text) :]:
            match.follow(chr(token))
        return map(match.chance, count(match.length)) if match.length else iter(())

    def guess(self, counts: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        """A match that runs into the end is a repeating pattern."""
        starts = {sequence: self._matches[sequence].end for sequence in counts}
        return {
            s: list(islice(cycle(s.tokens[starts[s] : starts[s] + wanted]), wanted))
            for s, wanted in counts.items()
        }


class Match:
    """The latest earlier place that ends as the text does, for as long as any.

    Tokens are kept as text, which Python searches quickly and with no index to build. Every token
    shows whether a guess would have been right, so chances are learned without making any.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self.end = self.length = 0
        self._chances = list(FIRST_CHANCES)
        self._search()

    def chance(self, length: int) -> float:
        return self._chances[_kind(length)]

    def follow(self, token: str) -> None:
        right = self.length and self.text[self.end] == token
        if self.length:
            self._chances[_kind(self.length)] += LEARNING_RATE * (right - self.chance(self.length))
        self.text += token
        if right:
            self.end, self.length = self.end + 1, self.length + 1
        else:
            self._search()

    def _search(self) -> None:
        """One pass backwards, since a longer match can only be at or before a shorter one."""
        text, self.end, self.length = self.text, len(self.text) - 1, 0
        for length in range(1, LONGEST_MATCH + 1):
            if (start := text.rfind(text[-length:], 0, self.end)) < 0:
                return
            self.end, self.length = start + length, length


def _kind(length: int) -> int:
    return min(length, LONGEST_MATCH).bit_length() - 1
