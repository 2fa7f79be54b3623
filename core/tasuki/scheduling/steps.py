"""What goes into one step, from among the sequences that have pages."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

from tasuki.scheduling.cache import KvCache
from tasuki.scheduling.guessing import Guessing
from tasuki.scheduling.pace import Pace
from tasuki.scheduling.sequence import Chunk, Sequence
from tasuki.scheduling.turns import Turns

Plan: TypeAlias = tuple[Chunk, ...]


@dataclass(frozen=True)
class Limits:
    context: int
    vocabulary: int
    sequences: int  # running or fetching; the rest wait
    prompt_tokens: int  # in one step, beside a token for each stream
    smallest_chunk: int  # of a prompt: fewer tokens would take nearly as long


@dataclass(frozen=True)
class StepPlanner:
    cache: KvCache
    limits: Limits
    pace: Pace
    turns: Turns
    guessing: Guessing | None

    def plan(self, wanting: list[Sequence], in_handoff: bool) -> Plan:
        """Every stream has a token, and prompts have the budget. Batch work has all that only when
        it is alone. Otherwise it has the rows that hide in the time that reading weights takes.
        Guesses are only for a step that has no prompt waiting on it. A stream that has stalled has
        no row, but will want the next step as soon as any other."""
        foremost = [s for s in wanting if not s.request.batch] or wanting
        decoding = [s for s in foremost if s.decoding]
        streams = [self.cache.plan(s, s.length) for s in decoding if not s.stalled]
        budget = min(self.limits.prompt_tokens, self.pace.slack if decoding else float("inf"))
        spare = self.limits.sequences - len(wanting)
        prompts = list(self._prompts(foremost, budget, self.limits.smallest_chunk, spare))
        if self.guessing and streams and not prompts:
            streams += self.guessing.plan(streams, in_handoff)
        if len(foremost) < len(wanting):
            used = sum(chunk.end - chunk.start for chunk in streams + prompts)
            rows = min(self.limits.smallest_chunk // 2, self.limits.prompt_tokens) - used
            batch = [s for s in wanting if s.request.batch]
            writing = [s for s in batch if s.decoding and not s.stalled][: max(rows, 0)]
            extra = [self.cache.plan(s, s.length) for s in writing]
            streams += extra
            if rows > len(extra):
                spare -= sum(len(chunk.scored or ()) for chunk in prompts)
                prompts += self._prompts(batch, rows - len(extra), 1, max(spare, 0))
        return (*streams, *prompts)

    def _prompts(
        self, sequences: list[Sequence], budget: float, least: int, spare: int
    ) -> Iterator[Chunk]:
        """The first always advances. Others join it only if they can finish, since a part of a
        prompt would delay the first tokens of this step and bring none of its own.

        Each sequence has a row of logits, and prompts that are being scored share the `spare` ones.
        """
        prompts = self.turns.order_prompts(s for s in sequences if s.prompting and not s.stalled)
        if not prompts:
            return
        coming = {name for each in sequences for name in self.cache.names_in_flight(each)}
        for sequence in prompts:
            if not sequence.in_flight:
                self.cache.catch_up(sequence)
                if self.cache.next_name(sequence) in coming:  # it will be a cache hit in a moment
                    continue
            start = sequence.planned
            affordable = max(self.pace.tokens_within(budget, start), least)
            if not least and sequence.length - start > affordable:
                return
            stop = self.cache.states.next_stop(sequence)
            end = min(stop, start + min(affordable, self.limits.prompt_tokens))
            if sequence.scoring:
                end = min(end, start + 1 + spare)
                spare -= end - start - 1
            work = self.pace.work(start, end)
            budget, least = budget - work, 0
            self.turns.charge(sequence, work)
            yield self.cache.plan(sequence, end)
            coming.update(self.cache.names_in_flight(sequence))
