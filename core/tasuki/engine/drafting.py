"""Guesses from a smaller model, which samples with the request's own randomness.

Its KV cache has the same page numbers as the model's, so it needs no allocator of its own.
"""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import repeat
from weakref import WeakKeyDictionary

from tasuki.engine.runner import Runner
from tasuki.request import Request
from tasuki.scheduling.pace import smoothed
from tasuki.scheduling.sequence import Chunk, Sequence

# Chances drift back to this while no guess tests them, so that a bad patch is not the end.
HOPE, DRIFT = 0.85, 0.01
LEARNING_RATE, WORKERS_LEARNING_RATE = 0.1, 0.01
ROWS_FOR_EACH_STREAM = 2  # its last guess, if that was right, and the token after it
# An answer is expected to go on for as long again, or for the usual length if that is more.
USUAL_ANSWER, CATCHING_UP_SHARE = 64, 0.25


@dataclass
class Shadow:
    """A sequence as the draft model has it: `known` true tokens, and then its own guesses."""

    own: Sequence
    known: int
    chance: float


@dataclass(frozen=True)
class DraftLimits:
    page_size: int
    vocabulary: int  # that both models have
    catching_up: int  # tokens in one step, of prompts that the draft has not read


class Drafter:
    def __init__(self, runner: Runner, limits: DraftLimits, guess_s: float) -> None:
        self.guess_s = guess_s
        self._runner = runner
        self._limits = limits
        self._shadows: WeakKeyDictionary[Sequence, Shadow] = WeakKeyDictionary()
        self._names: dict[int, bytes] = {}  # of the draft's full pages
        self._usual_chance = HOPE

    def chances(self, sequence: Sequence) -> Iterator[float]:
        shadow = self._shadows.get(sequence)
        # It is new, or was preempted.
        if not shadow or shadow.own.tables[0] is not sequence.tables[0]:
            shadow = self._shadows[sequence] = self._begin(sequence)
        self._correct(shadow, sequence)
        shadow.chance += DRIFT * (HOPE - shadow.chance)
        return repeat(shadow.chance) if self._worth_reading(shadow.own, sequence) else iter(())

    def guess(self, counts: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        """One that is far behind has none until it has caught up."""
        shadows = {sequence: self._shadows[sequence] for sequence in counts}
        ends = {sequence: shadows[sequence].known + count for sequence, count in counts.items()}
        budget = self._limits.catching_up
        while wanting := [s for s in shadows if len(shadows[s].own.tokens) < ends[s]]:
            streams: list[Chunk] = []
            prompts: list[Chunk] = []
            for sequence in wanting:
                own = shadows[sequence].own
                if (behind := own.length - own.planned) <= ROWS_FOR_EACH_STREAM:
                    streams += [own.plan_to(own.planned + 1) for _ in range(behind)]
                    continue
                if budget:
                    prompts.append(own.plan_to(own.planned + min(behind, budget)))
                    budget -= min(behind, budget)
                if not own.awaited:
                    ends[sequence] = 0
            self._run(streams, prompts)
        for sequence, shadow in shadows.items():
            self._name_pages(shadow.own, sequence)
        return {s: list(shadow.own.tokens[shadow.known :]) for s, shadow in shadows.items()}

    def _worth_reading(self, own: Sequence, sequence: Sequence) -> bool:
        """Catching up slows each step that it takes, which only a long answer repays."""
        steps = (own.length - own.planned) // self._limits.catching_up
        left = sequence.request.max_tokens - sequence.written
        return steps <= CATCHING_UP_SHARE * min(left, max(sequence.written, USUAL_ANSWER))

    def _begin(self, sequence: Sequence) -> Shadow:
        """What it has lately cached for others counts, as it does for the model."""
        asked, size = sequence.request, self._limits.page_size
        prompt = tuple(map(self._readable, asked.prompt))
        request = Request(asked.id, prompt, asked.max_tokens, asked.sampling, resumed=asked.resumed)
        own = Sequence(sequence.id, request, 0, [], tables=sequence.tables[:1])
        for page, name in zip(sequence.tables[0], sequence.names[1:], strict=False):
            if self._names.get(page) != name:
                break
            own.found += 1
        own.tokens.extend(map(self._readable, sequence.tokens[len(prompt) :]))
        own.advance_to(own.found * size)
        self._usual_chance += LEARNING_RATE * (HOPE - self._usual_chance)
        return Shadow(own, len(own.tokens), self._usual_chance)

    def _correct(self, shadow: Shadow, sequence: Sequence) -> None:
        own, true = shadow.own, sequence.tokens
        for guess, token in zip(own.tokens[shadow.known :], true[shadow.known :], strict=False):
            right = guess == token
            shadow.chance += LEARNING_RATE * (right - shadow.chance)
            self._usual_chance += WORKERS_LEARNING_RATE * (right - self._usual_chance)
            if not right:
                break
            shadow.known += 1
        del own.tokens[shadow.known :]
        own.tokens.extend(map(self._readable, true[shadow.known :]))
        own.computed = own.planned = min(own.computed, shadow.known, len(true) - 1)
        shadow.known = len(true)

    def _run(self, streams: list[Chunk], prompts: list[Chunk]) -> None:
        if not (plan := (*streams, *prompts)):
            return
        began, size = time.monotonic(), self._limits.page_size
        sampled = iter(self._runner.launch(plan).sampled.read())
        for chunk in plan:
            own = chunk.sequence
            own.advance_to(chunk.end)
            for page in own.tables[0][max(chunk.start // size, own.found) : -(-chunk.end // size)]:
                self._names.pop(page, None)
            if chunk.samples:
                own.tokens.append(self._readable(next(sampled) or 0))
                own.awaited = 0
        if not prompts:
            guesses = sum(chunk.samples for chunk in streams)
            self.guess_s = smoothed(self.guess_s, (time.monotonic() - began) / guesses)

    def _name_pages(self, own: Sequence, sequence: Sequence) -> None:
        full = min(own.computed, sequence.computed) // self._limits.page_size
        for index in range(own.found, min(full, len(sequence.names) - 1)):
            self._names[own.tables[0][index]] = sequence.names[index + 1]
            own.found = index + 1

    def _readable(self, token: int) -> int:
        """Vocabularies are padded to different sizes."""
        return min(token, self._limits.vocabulary - 1)
