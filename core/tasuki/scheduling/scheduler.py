"""Each step spends a budget on closing the gap between tokens known and tokens computed.

Chunked prefill, a cache hit, decode, preemption, a failed transfer and a stream that has moved here
are all that one case. A sequence is in exactly one of four places:

    waiting   has no pages
    fetching  has pages, which a peer is filling
    running   has pages, and is computed here
    held      is complete, and keeps its pages for a peer until it is cancelled

A step may be planned while the one before is still running, unless that one has guesses. A sequence
keeps its pages until every step that it is in has been applied, even if it has ended.
"""

from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import replace

from tasuki.request import Request, Score
from tasuki.scheduling.cache import KvCache
from tasuki.scheduling.events import (
    Abandoned,
    Event,
    Failed,
    Fetch,
    FirstToken,
    Ready,
    Scored,
    Token,
)
from tasuki.scheduling.following import follows, lead_if_far_behind
from tasuki.scheduling.guessing import Guessing
from tasuki.scheduling.load import Load, Totals
from tasuki.scheduling.pace import Pace
from tasuki.scheduling.sequence import Chunk, Guide, Sequence
from tasuki.scheduling.sources import Outlook, Source, Sourcing
from tasuki.scheduling.steps import Limits, Plan, StepPlanner
from tasuki.scheduling.turns import Turns, first_to_yield

FETCHING_SHARE = 0.5  # of the pool: pages that wait on a peer do no work meanwhile
NOT_FINITE = "the model's output was not finite"


class Scheduler:
    def __init__(
        self, cache: KvCache, limits: Limits, pace: Pace, guessing: Guessing | None = None
    ) -> None:
        self.cache = cache
        self.pace = pace
        self._limits = limits
        self._turns = Turns()
        self._planner = StepPlanner(cache, limits, pace, self._turns, guessing)
        self._sequences: dict[str, Sequence] = {}
        self._waiting: list[Sequence] = []
        self._fetching: list[Sequence] = []
        self._running: list[Sequence] = []
        self._events: list[Event] = []
        self._in_flight: deque[Plan] = deque()
        self._totals = Totals()

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def load(self) -> Load:
        pool, waiting = self.cache.pool, len(self._waiting)
        return Load(
            running=len(self._sequences) - waiting,
            waiting=waiting,
            pages_in_use=pool.total - pool.free,
            pages_cached=pool.cached,
            pages_total=pool.total,
            **vars(self._totals),
        )

    def backlog_s(self, batch: bool) -> float:
        """The prompts of that class that are still to be computed here."""
        waiting = sum(s.expected_s for s in self._waiting if s.request.batch == batch)
        return waiting + self._unread_s(s for s in self._running if s.request.batch == batch)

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
        prompt, limits = request.prompt, self._limits
        first = self._sequences.get(leader)
        if not (first or (0 < len(prompt) < limits.context and max(prompt) < limits.vocabulary)):
            self._events.append(Failed(id, "the prompt is outside this worker's limits"))
            return
        sequence = self._enter(id, request, now, hold_from, first)
        sequence.sourcing = None if sequence.scoring else sourcing  # a peer sends pages, not logits
        sequence.guide = guide
        if not first:
            sequence.expected_s = self.pace.seconds(self.cache.cached_tokens(sequence), len(prompt))
        self._waiting.append(sequence)

    def export(self, id: str, request: Request, now: float, hold_from: int) -> None:
        """Hold for a peer as much of the prompt as is cached. It never allocates or queues."""
        sequence = self._enter(id, request, now, hold_from)
        pages = self.cache.parcel(sequence, hold_from, self.cache.pin(sequence))
        self._events.append(Ready(id, pages, last=True))

    def handed_over(self, id: str) -> None:
        """The peer now has a copy of a hold's pages."""
        if sequence := self._sequences.get(id):
            sequence.duplicated = not sequence.request.prefill_keeps

    def cancel(self, id: str) -> None:
        """Every sequence leaves this way. It does nothing if that has already happened."""
        if sequence := self._sequences.pop(id, None):
            self._turns.leave(sequence)
            for place in (self._running, self._fetching, self._waiting):
                if sequence in place:
                    place.remove(sequence)
                    break
            if sequence.fetch:
                self._events.append(Abandoned(sequence.fetch))
            if not sequence.in_flight:
                self.cache.release(sequence)

    def plan(self, now: float) -> Plan:
        """The next step, which must be run. If it is empty, nothing can be done for now."""
        guessing = any(chunk.guessed for plan in self._in_flight for chunk in plan)
        if guessing or not (self._make_room() and self._admit(now)):
            return ()
        plan = self._planner.plan(self._wanting(), in_handoff=bool(self._fetching))
        for chunk in plan:
            chunk.sequence.start(now)
            self._offer(chunk.sequence)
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
            if chunk.scored:
                self._events += [Scored(chunk.sequence.id, next(scoring)) for _ in chunk.scored]
            # A guess that gave no token is left for the next step, which can say what was wrong.
            counts = not chunk.guessed or (chunk.stands and token is not None)
            self.cache.states.settle(chunk, counts)
            if counts:
                self._advance(chunk, token, score, now)

    def receive_first_token(self, fetch: Fetch, first: FirstToken, transport: str) -> None:
        """The peer's token counts at once, since it does not depend on the copy."""
        if sequence := self._fetcher(fetch):
            queue_ms = sequence.report.queue_ms + first.report.queue_ms
            sequence.peer_report = replace(
                first.report, queue_ms=queue_ms, prefill_worker=fetch.peer, transport=transport
            )
            self._write(sequence, first.token, first.score)

    def confirm_fetch(self, fetch: Fetch, pages: int, transfer_ms: float) -> None:
        """That many of its pages were copied, while the peer held them."""
        sequence = self._fetcher(fetch)
        if not sequence or (fetch.computes and not sequence.peer_report):
            return
        start, whole = sequence.computed, pages == len(fetch.pages)
        if not (whole or self.cache.groups.plain):
            return
        if sequence.peer_report:
            sequence.peer_report.transfer_ms = transfer_ms
            sequence.duplicated = sequence.request.prefill_keeps
            sequence.advance_to(fetch.source.end)
        else:
            sequence.report.transfer_ms = transfer_ms
            sequence.skip_to(fetch.source.end if whole else start + pages * self.cache.page_size)
        self.cache.publish(sequence, start)
        sequence.fetch = None
        self._fetching.remove(sequence)
        if sequence.sourcing and not whole:
            self._requeue(sequence)
        else:
            sequence.sourcing = None
            self._running.append(sequence)

    def doubt_fetch(self, fetch: Fetch) -> None:
        """Its request goes on in fresh pages, since a copy may still be writing to these."""
        if sequence := self._fetcher(fetch):
            sequence.fetch = sequence.peer_report = None
            self._fetching.remove(sequence)
            self._requeue(sequence)
            self._events.append(Abandoned(fetch))

    def end_fetch(self, fetch: Fetch) -> None:
        """No copy will write its pages again. Unless it was confirmed, they do not count."""
        self.doubt_fetch(fetch)
        self.cache.pool.release(fetch.pages)

    def _record(self, plan: Plan, seconds: float) -> None:
        spans, totals = [(chunk.start, chunk.end) for chunk in plan], self._totals
        if guessed := [chunk.start for chunk in plan if chunk.guessed]:
            self.pace.record_guessing(guessed, seconds)
        else:
            self.pace.record(spans, seconds, self._limits.smallest_chunk)
        totals.steps += 1
        totals.computed_tokens += sum(end - start for start, end in spans)
        totals.guesses += len(guessed)

    def _advance(self, chunk: Chunk, token: int | None, score: Score | None, now: float) -> None:
        sequence = chunk.sequence
        sequence.advance_to(chunk.end)
        if chunk.guessed:
            self._totals.right_guesses += 1
        else:
            sequence.awaited -= chunk.samples
        if not self._is_live(sequence):  # it ended while the step ran
            if not sequence.in_flight:
                self.cache.release(sequence)
        elif chunk.samples and token is None:
            problem = sequence.guide.problem if sequence.guide else None
            self._events.append(Failed(sequence.id, problem or NOT_FINITE))
            self.cancel(sequence.id)
        else:
            self.cache.publish(sequence, chunk.start)
            if token is None:
                self._offer(sequence)
            else:
                self._sampled(sequence, token, score, now)

    def _enter(
        self,
        id: str,
        request: Request,
        now: float,
        held_from: int | None,
        leader: Sequence | None = None,
    ) -> Sequence:
        names = [self.cache.root(request.tenant)]
        sequence = Sequence(id, request, now, names, held_from=held_from, leader=leader)
        self._sequences[id] = sequence
        self._turns.enter(sequence)
        return sequence

    def _is_live(self, sequence: Sequence) -> bool:
        return self._sequences.get(sequence.id) is sequence

    def _wanting(self) -> list[Sequence]:
        context = self._limits.context
        return [s for s in self._running if not s.at_limit(s.length, context)]

    def _make_room(self) -> bool:
        """False if a sequence must give up its pages, but a step is still using them."""
        for sequence in self._wanting():
            while sequence.tables and not self.cache.grow(sequence, sequence.length):
                if not self._preempt(
                    first_to_yield(s for s in self._running if s.held_from is None) or sequence
                ):
                    return False
        return True

    def _preempt(self, sequence: Sequence) -> bool:
        if self._in_flight:
            return False
        if sequence.fetch:
            self.doubt_fetch(sequence.fetch)
        elif sequence.held_from is not None:  # its pages may have been named, so the hold must end
            self._events.append(Failed(sequence.id, "batch work gave way"))
            self.cancel(sequence.id)
        else:
            self._running.remove(sequence)
            self._requeue(sequence)
        self._totals.preemptions += 1
        return True

    def _requeue(self, sequence: Sequence) -> None:
        self.cache.release(sequence)
        self._waiting.append(sequence)

    def _admit(self, now: float) -> bool:
        """Strictly in turn, so that small requests cannot starve a large one of pages."""
        size = self.cache.page_size
        while free := [s for s in self._waiting if not follows(s, self._is_live, size)]:
            sequence = self._turns.next_to_admit(free, self._running + self._fetching)
            if self._too_much_to_fetch(sequence):
                break
            if self._reserve(sequence):
                self._waiting.remove(sequence)
                self._begin(sequence, now)
                continue
            batch = (each for each in self._running + self._fetching if each.request.batch)
            victim = None if sequence.request.batch else first_to_yield(batch)
            if not victim:
                break
            if not self._preempt(victim):
                return False
        return True

    def _too_much_to_fetch(self, sequence: Sequence) -> bool:
        rivals = [s for s in self._fetching if s.request.batch <= sequence.request.batch]
        if not (sequence.sourcing and rivals):
            return False
        fetching = sum(len(each.fetch.pages) for each in rivals if each.fetch)
        wanted = self.cache.wanted(sequence, self.cache.cached_tokens(sequence))
        return fetching + wanted > FETCHING_SHARE * self.cache.pool.total

    def _reserve(self, sequence: Sequence) -> bool:
        others = self._running + self._fetching
        return len(others) < self._limits.sequences and self.cache.reserve(sequence, others)

    def _begin(self, sequence: Sequence, now: float) -> None:
        sourcing, sequence.sourcing = sequence.sourcing, None
        if sourcing and (source := sourcing(self._outlook(sequence))):
            sequence.start(now)
            self._start_fetch(sequence, source)
        else:
            lead_if_far_behind(sequence, self.cache.page_size)
            self.cache.grow(sequence, sequence.length)
            self._running.append(sequence)

    def _outlook(self, sequence: Sequence) -> Outlook:
        def ahead(other: Sequence) -> bool:
            return other.urgency <= sequence.urgency

        remote: defaultdict[str, float] = defaultdict(float)
        for other in filter(ahead, self._fetching):
            if other.fetch and other.fetch.computes:
                remote[other.fetch.peer] += self._unread_s([other])
        local = self._unread_s(filter(ahead, self._running))
        alone = not (self._running or self._fetching)
        return Outlook(sequence.computed, len(sequence.tokens), self.pace, local, remote, alone)

    def _unread_s(self, sequences: Iterable[Sequence]) -> float:
        return sum(self.pace.seconds(s.computed, len(s.tokens)) for s in sequences if not s.written)

    def _start_fetch(self, sequence: Sequence, source: Source) -> None:
        first_page = sequence.computed // self.cache.page_size
        self.cache.make_room_to_fetch(sequence, source.end)
        pages = self.cache.parcel(sequence, first_page, source.end)
        self.cache.pool.retain(pages)
        sequence.fetch = Fetch(sequence.id, sequence.request, source, first_page, pages)
        sequence.sourcing = source.otherwise
        self._fetching.append(sequence)
        self._events.append(sequence.fetch)

    def _fetcher(self, fetch: Fetch) -> Sequence | None:
        sequence = self._sequences.get(fetch.id)
        return sequence if sequence and sequence.fetch is fetch else None

    def _offer(self, sequence: Sequence) -> None:
        if sequence.held_from is not None and (
            pages := self.cache.final_pages(sequence, sequence.held_from + sequence.offered)
        ):
            self._events.append(Ready(sequence.id, tuple(pages), last=False))
            sequence.offered += len(pages)

    def _sampled(self, sequence: Sequence, token: int, score: Score | None, now: float) -> None:
        if sequence.started is not None and not sequence.written:
            sequence.report.prefill_ms = (now - sequence.started) * 1000
        if sequence.held_from is None:
            self._write(sequence, token, score)
            return
        self._running.remove(sequence)
        pages = self.cache.parcel(sequence, sequence.held_from, sequence.computed)[
            sequence.offered :
        ]
        self._events.append(
            Ready(sequence.id, pages, True, FirstToken(token, sequence.report, score))
        )

    def _write(self, sequence: Sequence, token: int, score: Score | None) -> None:
        sequence.tokens.append(token)
        finish = sequence.ending(self._limits.context)
        self._events.append(Token(sequence.id, token, finish, sequence.revised_report(), score))
        if finish:
            self.cancel(sequence.id)
