"""What a scheduler has on hand, and what it has done."""

from dataclasses import dataclass


@dataclass
class Totals:
    steps: int = 0
    computed_tokens: int = 0
    guesses: int = 0
    right_guesses: int = 0


@dataclass(kw_only=True)
class Load(Totals):
    running: int
    waiting: int
    preemptions: int
    pages_in_use: int
    pages_cached: int
    pages_total: int
