"""Each step spends a budget on closing the gap between tokens known and tokens computed.

Chunked prefill, a cache hit, decode, preemption and a failed transfer are all that one case.
A sequence is in exactly one of four places:

    waiting   has no pages
    fetching  has pages, which a peer is filling
    running   has pages, and is computed here
    held      is complete, and keeps its pages for a peer until it is cancelled

A step may be planned while the one before is still running. A sequence keeps its pages until every
step that it is in has been applied, even if it has ended.
"""

import bisect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import TypeAlias

from tasuki.request import Request
from tasuki.scheduling.cache import KvCache
from tasuki.scheduling.events import Abandoned, Event, Failed, Fetch, FirstToken, Ready, Token
from tasuki.scheduling.pace import Pace
from tasuki.scheduling.sequence import Chunk, Outlook, Sequence, Source

# A prompt is due this many times its own compute after it arrives. Earliest due goes first, so a
# short prompt passes a long one, and only those that arrive before the long one is due can pass.
PATIENCE = 2
FETCHING_SHARE = 0.5  # of the pool: pages that wait on a peer cannot be preempted

Plan: TypeAlias = tuple[Chunk, ...]
_BY_DEADLINE = attrgetter("deadline")


@dataclass(frozen=True)
class Limits:
    context: int
    vocabulary: int
    sequences: int  # running or fetching; the rest wait
    prompt_tokens: int  # in one step, beside a token for each stream
    smallest_chunk: int  # of a prompt: fewer tokens would take nearly as long


@dataclass(frozen=True)
class Load:
    running: int
    waiting: int
    pages_in_use: int
    pages_cached: int
    pages_total: int
    preemptions: int


class Scheduler:
    def __init__(self, cache: KvCache, limits: Limits, pace: Pace) -> None:
        self._cache = cache
        self._limits = limits
        self._pace = pace
        self._sequences: dict[str, Sequence] = {}
        self._waiting: list[Sequence] = []  # by deadline
        self._fetching: list[Sequence] = []
        self._running: list[Sequence] = []
        self._events: list[Event] = []
        self._steps_in_flight = 0
        self._preemptions = 0

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def load(self) -> Load:
        pool, waiting = self._cache.pool, len(self._waiting)
        running = len(self._sequences) - waiting
        in_use = pool.total - pool.free
        return Load(running, waiting, in_use, pool.cached, pool.total, self._preemptions)

    def add(
        self,
        id: str,
        request: Request,
        now: float,
        source: Source | None = None,
        hold_from: int | None = None,
    ) -> None:
        """With `hold_from`, stop at the first token and offer a peer the pages from that index."""
        prompt, limits = request.prompt, self._limits
        if not 0 < len(prompt) < limits.context or max(prompt) >= limits.vocabulary:
            self._events.append(Failed(id, "the prompt is outside this worker's limits"))
            return
        sequence = Sequence(id, request, now, now, [self._cache.root(request.tenant)])
        sequence.source, sequence.offered = source, hold_from
        uncached = self._pace.seconds(self._cache.cached_tokens(sequence), len(prompt))
        sequence.deadline += PATIENCE * uncached
        self._sequences[id] = sequence
        bisect.insort(self._waiting, sequence, key=_BY_DEADLINE)

    def export(self, id: str, request: Request, now: float, hold_from: int) -> None:
        """Hold the cached pages of the whole prompt for a peer. It never allocates or queues."""
        names = [self._cache.root(request.tenant)]
        sequence = Sequence(id, request, now, now, names, offered=hold_from)
        if self._cache.pin(sequence):
            self._sequences[id] = sequence
            self._events.append(Ready(id, tuple(sequence.pages[hold_from:]), last=True))
        else:
            self._events.append(Failed(id, "those pages are not cached here"))

    def cancel(self, id: str) -> None:
        """Every sequence leaves this way. It does nothing if that has already happened."""
        if sequence := self._sequences.pop(id, None):
            for place in (self._running, self._fetching, self._waiting):
                if sequence in place:
                    place.remove(sequence)
                    break
            if sequence.fetch:
                self._events.append(Abandoned(id))
            if not sequence.in_flight:
                self._cache.release(sequence)

    def plan(self, now: float) -> Plan:
        """The next step, which must be run. If it is empty, nothing can be done for now."""
        if not self._make_room():
            return ()
        self._admit(now)
        wanting = self._wanting()
        prompts = sorted((s for s in wanting if not s.decoding), key=_BY_DEADLINE)
        streams = [s.plan_to(s.length) for s in wanting if s.decoding]
        budget: float = self._limits.prompt_tokens
        if streams:
            budget = min(budget, self._pace.slack)
        plan = (*streams, *self._prompt_chunks(prompts, budget, now))
        self._steps_in_flight += bool(plan)
        return plan

    def apply(self, plan: Plan, tokens: Iterable[int | None], began: float, now: float) -> None:
        """Steps are applied in order. `tokens` has one for each chunk that samples, or None where
        its logits were not finite."""
        self._steps_in_flight -= 1
        spans = [(chunk.start, chunk.end) for chunk in plan]
        self._pace.record(spans, now - began, self._limits.smallest_chunk)
        sampled = iter(tokens)
        for chunk in plan:
            sequence, token = chunk.sequence, next(sampled) if chunk.samples else None
            sequence.advance_to(chunk.end)
            sequence.awaited -= chunk.samples
            if self._sequences.get(sequence.id) is not sequence:  # it ended while the step ran
                if not sequence.in_flight:
                    self._cache.release(sequence)
            elif chunk.samples and token is None:
                self._events.append(Failed(sequence.id, "the model's output was not finite"))
                self.cancel(sequence.id)
            else:
                self._cache.publish(sequence, chunk.start)
                if token is None:
                    self._offer(sequence)
                else:
                    self._sampled(sequence, token, now)

    def receive_first_token(self, fetch: Fetch, first: FirstToken, transport: str) -> None:
        """The peer's token counts at once, since it does not depend on the copy."""
        if sequence := self._fetcher(fetch):
            queue_ms = sequence.report.queue_ms + first.report.queue_ms
            sequence.peer_report = replace(
                first.report, queue_ms=queue_ms, prefill_worker=fetch.peer, transport=transport
            )
            self._write(sequence, first.token)

    def end_fetch(self, fetch: Fetch, transfer_ms: float | None) -> None:
        """No copy will write its pages again. They count only with a confirmed transfer's time."""
        self._cache.pool.release(fetch.pages)
        sequence = self._fetcher(fetch)
        if not sequence:
            return
        self._fetching.remove(sequence)
        sequence.fetch = None
        if transfer_ms is None or (fetch.computes and not sequence.peer_report):
            sequence.peer_report = None
            self._requeue(sequence)
            return
        start = sequence.computed
        if sequence.peer_report:
            sequence.peer_report.transfer_ms = transfer_ms
            sequence.advance_to(fetch.end)
        else:
            sequence.skip_to(fetch.end)
        self._cache.publish(sequence, start)
        self._running.append(sequence)

    def _wanting(self) -> list[Sequence]:
        context = self._limits.context
        return [s for s in self._running if not s.at_limit(s.length, context)]

    def _make_room(self) -> bool:
        """When the pool is full, the youngest sequence gives way, and is recomputed later. That
        must wait, and this is False, while a step is using its pages."""
        for sequence in self._wanting():
            while sequence.pages and not self._cache.grow(sequence):
                if self._steps_in_flight:
                    return False
                preemptible = (each for each in self._running if each.offered is None)
                youngest = max(preemptible, key=attrgetter("arrived"))
                self._running.remove(youngest)
                self._requeue(youngest)
                self._preemptions += 1
        return True

    def _requeue(self, sequence: Sequence) -> None:
        self._cache.release(sequence)
        bisect.insort(self._waiting, sequence, key=_BY_DEADLINE)

    def _admit(self, now: float) -> None:
        """Strictly by deadline, so that small requests cannot starve a large one of pages."""
        while self._waiting and self._reserve(self._waiting[0]):
            sequence = self._waiting.pop(0)
            source, sequence.source = sequence.source, None
            missing = source and source.end > sequence.computed
            if source and missing and source.worthwhile(self._outlook(sequence, source)):
                sequence.start(now)
                self._start_fetch(sequence, source)
            else:
                self._running.append(sequence)

    def _reserve(self, sequence: Sequence) -> bool:
        active = len(self._running) + len(self._fetching)
        if active >= self._limits.sequences:
            return False
        if sequence.source and self._fetching:
            fetching = sum(len(each.fetch.pages) for each in self._fetching if each.fetch)
            uncached = len(sequence.tokens) - self._cache.cached_tokens(sequence)
            if fetching + self._cache.pages_for(uncached) > FETCHING_SHARE * self._cache.pool.total:
                return False
        # A page to spare for each of the others, or admitting this one would soon preempt one.
        return self._cache.reserve(sequence, spare=active)

    def _outlook(self, sequence: Sequence, source: Source) -> Outlook:
        def queue_s(others: Iterable[Sequence]) -> float:
            ahead = (s for s in others if s.deadline <= sequence.deadline and not s.written)
            return sum(self._pace.seconds(s.computed, len(s.tokens)) for s in ahead)

        return Outlook(
            compute_s=self._pace.seconds(sequence.computed, source.end),
            local_queue_s=queue_s(self._running),
            remote_queue_s=queue_s(
                s for s in self._fetching if s.fetch and s.fetch.peer == source.peer
            ),
            step_s=self._pace.step_s,
        )

    def _start_fetch(self, sequence: Sequence, source: Source) -> None:
        first_page = sequence.computed // self._cache.page_size
        pages = tuple(sequence.pages[first_page : self._cache.pages_for(source.end)])
        self._cache.pool.retain(pages)
        fetch = Fetch(sequence.id, sequence.request, source.peer, first_page, pages, source.end)
        sequence.fetch = fetch
        self._fetching.append(sequence)
        self._events.append(fetch)

    def _fetcher(self, fetch: Fetch) -> Sequence | None:
        sequence = self._sequences.get(fetch.id)
        return sequence if sequence and sequence.fetch is fetch else None

    def _prompt_chunks(self, prompts: list[Sequence], budget: float, now: float) -> Iterator[Chunk]:
        """The first prompt always advances. Others join it only if they can finish, since a part
        of a prompt would delay the first tokens of this step and bring none of its own."""
        cache, limits = self._cache, self._limits
        least = limits.smallest_chunk
        coming = (
            {name for s in self._running for name in cache.names_in_flight(s)} if prompts else set()
        )
        for sequence in prompts:
            if not sequence.in_flight:
                cache.catch_up(sequence)
                self._offer(sequence)
                if cache.next_name(sequence) in coming:  # it will be a cache hit in a moment
                    continue
            start = sequence.planned
            affordable = min(
                max(self._pace.tokens_within(budget, start), least), limits.prompt_tokens
            )
            if not least and sequence.length - start > affordable:
                return
            chunk = sequence.plan_to(min(sequence.length, start + affordable))
            budget, least = budget - self._pace.work(start, chunk.end), 0
            coming.update(cache.names_in_flight(sequence))
            sequence.start(now)
            yield chunk

    def _offer(self, sequence: Sequence) -> None:
        full = sequence.computed // self._cache.page_size
        if sequence.offered is not None and full > sequence.offered:
            pages = tuple(sequence.pages[sequence.offered : full])
            self._events.append(Ready(sequence.id, pages, last=False))
            sequence.offered = full

    def _sampled(self, sequence: Sequence, token: int, now: float) -> None:
        if sequence.started is not None and not sequence.written:
            sequence.report.prefill_ms = (now - sequence.started) * 1000
        if sequence.offered is None:
            self._write(sequence, token)
            return
        self._running.remove(sequence)
        pages = tuple(sequence.pages[sequence.offered : self._cache.pages_for(sequence.computed)])
        self._events.append(Ready(sequence.id, pages, True, FirstToken(token, sequence.report)))

    def _write(self, sequence: Sequence, token: int) -> None:
        sequence.tokens.append(token)
        finish = sequence.ending(self._limits.context)
        self._events.append(Token(sequence.id, token, finish, sequence.revised_report()))
        if finish:
            self.cancel(sequence.id)
