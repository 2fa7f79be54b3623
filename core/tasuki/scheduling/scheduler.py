"""Each step spends a budget on closing the gap between tokens known and tokens computed.

Chunked prefill, a cache hit, decode, preemption, a failed transfer and a stream that has moved here
are all that one case. A step may be planned while the one before is still running, unless that one
has guesses.
"""

from collections import deque
from collections.abc import Iterable

from tasuki.request import Problem, Request, Score
from tasuki.scheduling.cache import KvCache
from tasuki.scheduling.events import Event, Failed, Scored
from tasuki.scheduling.fetches import Fetches, unread_s
from tasuki.scheduling.guessing import Guessing
from tasuki.scheduling.holds import Holds
from tasuki.scheduling.load import Load, Totals
from tasuki.scheduling.pace import Pace
from tasuki.scheduling.places import Places
from tasuki.scheduling.seating import Seating
from tasuki.scheduling.sequence import Chunk, Guide, Sequence
from tasuki.scheduling.sources import Sourcing
from tasuki.scheduling.steps import Limits, Plan, StepPlanner

NOT_FINITE = Problem("the model's output was not finite")
OUTSIDE_LIMITS = Problem("the prompt is outside this worker's limits")


class Scheduler:
    def __init__(
        self, cache: KvCache, limits: Limits, pace: Pace, guessing: Guessing | None = None
    ) -> None:
        self.cache, self.pace, self._limits = cache, pace, limits
        self._places = places = Places(cache, limits.context)
        self.fetches, self.holds = Fetches(places, pace), Holds(places)
        self._seating = Seating(places, self.fetches, limits.sequences)
        self._planner = StepPlanner(cache, limits, pace, places.turns, guessing)
        self._in_flight: deque[Plan] = deque()
        self._totals = Totals()

    def add(
        self,
        id: str,
        request: Request,
        now: float,
        sourcing: Sourcing | None = None,
        hold_from: int | None = None,
        guide: Guide | None = None,
        leader: str = "",
    ) -> None:
        """With `hold_from`, stop at the first token and offer a peer the pages from that index.
        With a `leader`, wait until that has computed the prompt, which the two have in common."""
        prompt, limits, places = request.prompt, self._limits, self._places
        first = places.sequences.get(leader)
        if not (first or (0 < len(prompt) < limits.context and max(prompt) < limits.vocabulary)):
            places.events.append(Failed(id, OUTSIDE_LIMITS))
            return
        sequence = places.enter(id, request, now, hold_from, first)
        sequence.sourcing = None if sequence.scoring else sourcing  # a peer sends pages, not logits
        sequence.guide = guide
        if not first:
            sequence.expected_s = self.pace.seconds(self.cache.cached_tokens(sequence), len(prompt))
        places.waiting.append(sequence)

    def cancel(self, id: str) -> None:
        """It does nothing if the sequence has already ended."""
        if sequence := self._places.sequences.get(id):
            self._places.leave(sequence)

    def plan(self, now: float) -> Plan:
        """The next step, which must be run. If it is empty, nothing can be done for now."""
        guessing = any(chunk.guessed for plan in self._in_flight for chunk in plan)
        if guessing or not self._seating.arrange(now, may_preempt=not self._in_flight):
            return ()
        plan = self._planner.plan(self._places.wanting, in_handoff=bool(self._places.fetching))
        for chunk in plan:
            chunk.sequence.start(now)
            self.holds.offer(chunk.sequence)
        if plan:
            self._in_flight.append(plan)
        return plan

    def apply(
        self,
        plan: Plan,
        tokens: Iterable[int | None],
        began: float,
        now: float,
        scores: Iterable[Score] = (),
    ) -> None:
        """Steps are applied in order. `tokens` has one for each chunk that samples, or None where
        its logits were not finite. `scores` are for those that want one, and then for prompts."""
        self._in_flight.popleft()
        self._record(plan, now - began)
        sampled, scoring = iter(tokens), iter(scores)
        wanted = [c.samples and c.sequence.request.logprobs is not None for c in plan]
        drawn = [next(scoring) if each else None for each in wanted]
        for chunk, score in zip(plan, drawn, strict=True):
            token = next(sampled) if chunk.samples else None
            for _ in chunk.scored or ():
                self._places.events.append(Scored(chunk.sequence.id, next(scoring)))
            if chunk.missed:
                self._take_back(chunk)
                continue
            # A guess that gave no token is left for the next step, which can say what was wrong.
            counts = not chunk.guessed or (chunk.stands and token is not None)
            self.cache.states.settle(chunk, counts)
            if counts:
                self._advance(chunk, token, score, now)

    def take_events(self) -> list[Event]:
        events, self._places.events = self._places.events, []
        return events

    def load(self) -> Load:
        pool, waiting = self.cache.pool, len(self._places.waiting)
        return Load(
            running=len(self._places.sequences) - waiting,
            waiting=waiting,
            pages_in_use=pool.total - pool.free,
            pages_cached=pool.cached,
            pages_total=pool.total,
            preemptions=self._seating.preemptions,
            **vars(self._totals),
        )

    def backlog_s(self, batch: bool) -> float:
        """The prompts of that class that are still to be computed here."""
        waiting = sum(s.expected_s for s in self._places.waiting if s.request.batch == batch)
        running = (s for s in self._places.running if s.request.batch == batch)
        return waiting + unread_s(running, self.pace)

    def _record(self, plan: Plan, seconds: float) -> None:
        spans, totals = [(chunk.start, chunk.end) for chunk in plan], self._totals
        if guessed := [chunk.start for chunk in plan if chunk.guessed]:
            self.pace.record_guessing(guessed, seconds)
        else:
            self.pace.record(spans, seconds, self._limits.smallest_chunk)
        totals.steps += 1
        totals.computed_tokens += sum(end - start for start, end in spans)
        totals.guesses += len(guessed)

    def _take_back(self, chunk: Chunk) -> None:
        whole = chunk.sequence.take_back(chunk)
        if not self._places.is_live(chunk.sequence):
            self.cache.release(chunk.sequence)
        elif not whole:
            self._seating.preempt(chunk.sequence)

    def _advance(self, chunk: Chunk, token: int | None, score: Score | None, now: float) -> None:
        sequence = chunk.sequence
        sequence.advance_to(chunk.end)
        if chunk.guessed:
            self._totals.right_guesses += 1
        else:
            sequence.awaited -= chunk.samples
        if not self._places.is_live(sequence):  # it ended while the step ran
            if not sequence.in_flight:
                self.cache.release(sequence)
        elif chunk.samples and token is None:
            problem = sequence.guide.problem if sequence.guide else None
            self._places.fail(sequence, problem or NOT_FINITE)
        else:
            self.cache.publish(sequence, chunk.start)
            if token is None:
                self.holds.offer(sequence)
            else:
                self._sampled(sequence, token, score, now)

    def _sampled(self, sequence: Sequence, token: int, score: Score | None, now: float) -> None:
        if sequence.started is not None and not sequence.written:
            sequence.report.prefill_ms = (now - sequence.started) * 1000
        if sequence.held_from is None:
            self._places.write(sequence, token, score)
        else:
            self.holds.complete(sequence, token, score)
