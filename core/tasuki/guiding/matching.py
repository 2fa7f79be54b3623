"""What runs in a grammar's cell."""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tasuki.model.grammars import BadGrammar, Grammars, Matcher
from tasuki.model.spellings import Spellings

MOST_FOR_GUESSES_S = 0.002  # in one step. Later guesses get no token


class Question(NamedTuple):
    answer: int  # which of them
    unread: Sequence[int]
    guessed: tuple[int, ...]


class Reply(NamedTuple):
    mask: bytes | None
    spent_s: float = 0.0
    problem: str = ""


class Matching:
    def __init__(self, spellings: Spellings, endings: frozenset[int]) -> None:
        self._grammars = Grammars(spellings, endings)
        self._matchers = defaultdict[int, Matcher]()

    def compile(self, lark: str) -> bytes | None:
        """The mask of an answer's first token."""
        try:
            fresh = self._grammars.compile(lark)
        except BadGrammar:
            return None
        self._matchers.default_factory = fresh.copy
        return fresh.allowed()

    def reply(self, questions: list[Question], ended: list[int]) -> list[Reply]:
        for answer in ended:
            del self._matchers[answer]
        replies, guessing_s = [], 0.0
        for answer, unread, guessed in questions:
            matcher, began = self._matchers[answer].read(unread), time.thread_time()
            wanted = not guessed or guessing_s < MOST_FOR_GUESSES_S
            mask = matcher.allowed(guessed) if wanted else None
            spent_s = time.thread_time() - began
            guessing_s += spent_s if guessed else 0
            replies.append(Reply(mask, spent_s, matcher.problem))
        return replies
