"""Two real schedulers, joined by a simulated network that delays, cancels and fails at random.

Each KV slot holds a fingerprint of the tokens up to it. Every step checks all that it would read,
so a page that was freed too early, written by a stranger or trusted too soon is caught at its use.
"""

import itertools
import random
from collections import Counter
from dataclasses import replace

import pytest

from tasuki.request import Request
from tasuki.scheduling.cache import KvCache
from tasuki.scheduling.events import Abandoned, Failed, Fetch, Ready, Token
from tasuki.scheduling.groups import NO_PAGE, Groups
from tasuki.scheduling.guessing import LONGEST_GUESS, Guessing
from tasuki.scheduling.pace import Pace
from tasuki.scheduling.scheduler import Scheduler
from tasuki.scheduling.sources import Source
from tasuki.scheduling.steps import Limits

PAGE, CONTEXT, VOCABULARY, EOS = 4, 64, 50, 0


def fingerprint(request, tokens):
    return request.tenant, *tokens


def next_token(tokens):
    return hash(tuple(tokens)) % VOCABULARY


def undisturbed(request):
    tokens = list(request.prompt)
    while len(tokens) < min(CONTEXT, len(request.prompt) + request.max_tokens):
        tokens.append(next_token(tokens))
        if tokens[-1] == EOS:
            break
    return tokens[len(request.prompt) :]


class Cheat:
    """Guesses that are mostly right. One that follows a wrong one may be right again."""

    guess_s = 0

    def __init__(self, rng):
        self.rng = rng

    def chances(self, sequence):
        return itertools.repeat(self.rng.choice([0, 0.9, 1]))

    def guess(self, counts):
        guesses = {}
        for sequence, count in counts.items():
            tokens = list(sequence.tokens)
            for _ in range(count):
                tokens.append(next_token(tokens))
            right = tokens[len(sequence.tokens) :]
            guesses[sequence] = [x if self.rng.random() < 0.8 else 1 for x in right]
        return guesses


class Tardy:
    """A guide whose masks are often late."""

    problem = missed = None
    busy = ended = False

    def end(self):
        self.ended = True


class Node:
    def __init__(self, rng, groups):
        limits = Limits(CONTEXT, VOCABULARY, rng.randint(2, 8), rng.choice([3, 8, 17, 64]), 6)
        groups = replace(groups, horizon=max(limits.prompt_tokens, LONGEST_GUESS + 1))
        least = groups.most_pages(CONTEXT)
        self.cache = KvCache(rng.randint(least, 4 * least - 4), groups, b"identity")
        pace, rows = Pace(1, 0.1, 100), rng.choice([0, 3, 20])
        guessing = Guessing(Cheat(rng), rows, CONTEXT, self.cache, pace)
        self.scheduler = Scheduler(self.cache, limits, pace, guessing)
        self.memory = [[None] * PAGE for _ in range(self.cache.pool.total)]
        self.rng, self.missed, self.misses = rng, set(), 0
        self.overlaps = rng.random() < 0.6
        self.fetches, self.running, self.sampled, self.published = [], (), {}, {}

    def step(self, now):
        """As the engine does. A step works as late as a GPU could: just before it is read."""
        for sequence in self.scheduler._places.sequences.values():
            if guide := sequence.guide:
                guide.busy &= self.rng.random() < 0.5
        running, self.running = self.running, self.scheduler.plan(now)
        self.make_masks(self.running)
        self.finish(running, now)
        if not self.overlaps:
            running, self.running = self.running, ()
            self.finish(running, now)

    def make_masks(self, plan):
        for chunk in plan:
            if (guide := chunk.sequence.guide) and chunk.samples and not chunk.guessed:
                assert not guide.busy and not guide.ended
                guide.busy = not guide.missed and self.rng.random() < 0.3
                guide.missed = chunk.end if guide.busy else None
                if guide.busy:
                    self.missed.add(id(chunk))

    def finish(self, plan, now):
        sampled = []
        for chunk in plan:
            sequence, own = chunk.sequence, chunk.end - len(chunk.guessed)
            tokens = [*sequence.tokens[:own]]
            if len(tokens) < own:  # it ended during the step before
                tokens.append(self.sampled[sequence])
            tokens += chunk.guessed
            for group, window in enumerate(self.cache.groups.windows):
                self.attend(chunk, tokens, group, window)
            self.recur(chunk, tokens)
            if chunk.samples:
                missed = id(chunk) in self.missed
                self.missed.discard(id(chunk))
                self.misses += missed
                sampled.append((sequence, None if missed else next_token(tokens)))
        if plan:
            self.sampled = dict(sampled)
            self.scheduler.apply(plan, [token for _, token in sampled], now, now + 1)

    def attend(self, chunk, tokens, group, window):
        for position in range(max(chunk.start + 1 - window, 0) if window else 0, chunk.end):
            page = chunk.sequence.tables[group][position // PAGE]
            expected = group, fingerprint(chunk.sequence.request, tokens[: position + 1])
            assert page != NO_PAGE
            if position >= chunk.start:
                self.assert_private(page, references=1)
                self.memory[page][position % PAGE] = expected
            assert self.memory[page][position % PAGE] == expected

    def recur(self, chunk, tokens):
        def state(length):
            own = fingerprint(chunk.sequence.request, tokens[:length])
            return [[(part, own)] * PAGE for part in range(self.cache.groups.state_pages)]

        assert [self.memory[x] for x in chunk.source] == (state(chunk.start) if chunk.start else [])
        for page, content in zip(chunk.target, state(chunk.end), strict=True):
            self.assert_private(page, references=1)
            self.memory[page] = content

    def assert_private(self, page, references):
        assert self.cache.pool._references[page] == references
        assert page not in self.cache.pool._names

    def audit(self):
        pool = self.cache.pool
        in_flight = (chunk.sequence for chunk in self.running)
        held = Counter(page for fetch in self.fetches for page in fetch.pages)
        for sequence in {*self.scheduler._places.sequences.values(), *in_flight}:
            held.update(page for table in sequence.tables for page in table if page != NO_PAGE)
            held.update(sequence.state + sequence.borrowed)
        for chunk in self.running:
            left_behind = chunk.source if chunk.source is not chunk.target else ()
            held.update(chunk.target if chunk.guessed else left_behind)
        assert pool._references == [held[page] for page in range(pool.total)]
        assert sorted([*held, *pool._blank, *pool._cached, *pool._expendable]) == list(
            range(pool.total)
        )
        for name, present in pool.take_changes(from_scratch=False).items():
            self.published[name] = self.published.get(name, 0) + (1 if present else -1)
            assert self.published[name] == present
        assert sum(self.published.values()) == len(pool.take_changes(from_scratch=True))


class Call:
    """One handoff. Either end may learn late that the other has gone."""

    def __init__(self, world, fetch, taker, holder):
        self.world, self.fetch, self.taker, self.holder = world, fetch, taker, holder
        self.hold = f"hold-{next(world.numbers)}"
        self.replies, self.copies, self.unfilled = [], [], list(fetch.pages)
        self.opened = self.released = self.named_all = self.given_up = self.ended = False

    def progress(self):
        rng = self.world.rng
        if self.ended:
            self.release()
            del self.world.calls[self.hold]
        elif self.given_up and (not self.copies or rng.random() < 0.5):
            self.end(None)
        elif not self.opened:
            self.open()
        elif self.copies and (not self.replies or rng.random() < 0.5):
            self.copy()  # even after giving up: a copy that has begun cannot be stopped
        elif self.replies:
            self.read(self.replies.pop(0))
        elif self.named_all or self.released:
            self.end(None if self.released else 1.0)

    def open(self):
        fetch, scheduler, now = self.fetch, self.holder.scheduler, self.world.now
        self.opened = True
        request = replace(fetch.request, prompt=fetch.request.prompt[: fetch.source.end])
        if fetch.computes:
            sourcing = self.world.sourcing("decode", len(request.prompt), computes=False)
            guide = Tardy() if request.grammar else None
            scheduler.add(self.hold, request, now, sourcing, fetch.first_page, guide)
        else:
            scheduler.holds.export(self.hold, request, now, fetch.first_page)

    def read(self, reply):
        if isinstance(reply, Failed):
            self.given_up = True
            return
        if reply.first_token:
            self.taker.scheduler.fetches.receive_first_token(
                self.fetch, reply.first_token, "simulated"
            )
        self.copies += [(theirs, self.unfilled.pop(0)) for theirs in reply.pages]
        self.named_all = reply.last
        assert not (reply.last and self.fetch.computes and self.unfilled)

    def copy(self):
        theirs, ours = self.copies.pop(0)
        wanted = self.taker.scheduler.fetches._fetcher(self.fetch) is not None
        self.taker.assert_private(ours, references=1 + wanted)
        # Once the hold is gone, the peer's page may have anything in it.
        self.taker.memory[ours] = (
            ["junk"] * PAGE if self.released else [*self.holder.memory[theirs]]
        )

    def release(self):
        self.released = True
        self.holder.scheduler.cancel(self.hold)

    def end(self, transfer_ms):
        self.ended = True
        self.taker.fetches.remove(self.fetch)
        if transfer_ms:
            pages = len(self.fetch.pages) - len(self.unfilled)
            self.holder.scheduler.holds.handed_over(self.hold)
            self.taker.scheduler.fetches.confirm(self.fetch, pages, transfer_ms)
        self.taker.scheduler.fetches.end(self.fetch)
        self.world.seen[self.fetch.computes, transfer_ms is not None] += 1


class World:
    def __init__(self, seed, seen, groups):
        self.rng, self.seen, self.now = random.Random(seed), seen, 0
        self.prefill, self.decode = Node(self.rng, groups), Node(self.rng, groups)
        self.calls, self.requests, self.answers, self.open = {}, {}, {}, set()
        self.numbers = itertools.count()
        self.histories = [self.rng.choices(range(VOCABULARY), k=40) for _ in range(2)]

    def sourcing(self, peer, length, computes):
        """It asks for the prompt, for a prefix that the peer may not have, or for nothing."""

        def choose(outlook):
            if computes and self.rng.random() < 0.7:
                return Source(peer, length)
            end = self.rng.randrange(length) // PAGE * PAGE
            otherwise = self.rng.choice([None, choose])
            return Source(peer, end, None, otherwise) if end > outlook.cached else None

        return choose

    def submit(self):
        rng, id = self.rng, str(len(self.requests))
        prompt = rng.choice(self.histories)[: rng.randint(0, CONTEXT - 10)]
        prompt = (*prompt, *rng.choices(range(VOCABULARY), k=rng.choice([0, 1, 9]) or not prompt))
        request = Request(
            id, prompt, rng.choice([1, 2, 9, 60]), stop_tokens={EOS}, tenant=rng.choice("aaab")
        )
        request = replace(request, batch=rng.random() < 0.3, prefill_keeps=rng.random() < 0.5)
        request = replace(request, grammar=rng.choice(["", "any"]))
        sourcing = self.sourcing("prefill", len(prompt), True)
        for number in range(rng.choice([1, 1, 1, 1, 3])):
            own = str(len(self.requests))
            self.requests[own], self.answers[own] = request, []
            self.open.add(own)
            guide, leader = Tardy() if request.grammar else None, id * bool(number)
            self.decode.scheduler.add(own, request, self.now, sourcing, None, guide, leader)

    def disturb(self):
        rng, calls = self.rng, list(self.calls.values())
        if self.open and rng.random() < 0.4:
            id = rng.choice(sorted(self.open))
            self.open.remove(id)
            self.decode.scheduler.cancel(id)
        elif calls and rng.random() < 0.5:
            call = rng.choice(calls)
            call.taker.scheduler.fetches.doubt(call.fetch)
        elif calls and (call := rng.choice(calls)).opened:
            call.release()

    def tick(self):
        self.now += 1
        if self.calls and self.rng.random() < 0.7:
            self.rng.choice(list(self.calls.values())).progress()
        else:
            self.rng.choice([self.prefill, self.decode]).step(self.now)
        for node, peer in ((self.prefill, self.decode), (self.decode, self.prefill)):
            for event in node.scheduler.take_events():
                self.handle(event, node, peer)
        self.prefill.audit()
        self.decode.audit()

    def handle(self, event, node, peer):
        match event:
            case Fetch():
                node.fetches.append(event)
                call = Call(self, event, node, peer)
                self.calls[call.hold] = call
            case Abandoned(fetch):
                for call in self.calls.values():
                    call.given_up |= call.fetch is fetch
            case Ready(id) | Failed(id):
                if id in self.calls:
                    self.calls[id].replies.append(event)
            case Token(id, token, finish, report):
                request, answer = self.requests[id], self.answers[id]
                answer.append(token)
                expected = undisturbed(request)
                assert answer == expected[: len(answer)]
                assert bool(finish) == (answer == expected)
                assert not report or report.cached_tokens < len(request.prompt)
                if finish:
                    self.open.discard(id)
                    self.histories.append([*request.prompt, *answer])


@pytest.mark.parametrize(
    ("first_seed", "groups"),
    [
        *((first, Groups(PAGE)) for first in range(0, 200, 50)),
        (200, Groups(PAGE, windows=(10,))),
        (250, Groups(PAGE, windows=(0, 8, 13))),
        (300, Groups(PAGE, state_pages=3)),
    ],
)
def test_no_page_is_leaked_freed_twice_or_written_by_a_stranger(first_seed, groups):
    seen = Counter()
    for seed in range(first_seed, first_seed + 50):
        world = World(seed, seen, groups)
        while len(world.requests) < 30:
            if world.rng.random() < 0.06:
                world.submit()
            if world.rng.random() < 0.02:
                world.disturb()
            world.tick()
        while world.open or world.calls or world.prefill.running or world.decode.running:
            world.tick()
            assert world.now < 50_000, f"seed {seed} is stuck"
        for node in (world.prefill, world.decode):
            load = node.scheduler.load()
            assert (load.pages_in_use, load.running, load.waiting) == (0, 0, 0)
            seen.update(preemptions=load.preemptions, misses=node.misses)
            seen.update(right=load.right_guesses, wrong=load.guesses - load.right_guesses)
    # Prefills, exports and guesses have each succeeded and failed, the pool has been full, and
    # masks have been late.
    assert len(+seen) == 8, seen
