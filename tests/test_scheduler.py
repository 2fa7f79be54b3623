"""The scheduler's decisions, one at a time."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest

from tasuki.request import PromptReport, Request
from tasuki.scheduling.cache import KvCache
from tasuki.scheduling.events import Abandoned, Failed, Fetch, FirstToken, Token
from tasuki.scheduling.groups import Groups
from tasuki.scheduling.names import cache_identity, page_names, root_name
from tasuki.scheduling.pace import Pace
from tasuki.scheduling.scheduler import Scheduler
from tasuki.scheduling.sources import Outlook, Prefix, Source
from tasuki.scheduling.steps import Limits
from tasuki.wire.v1 import worker_pb2 as pb
from tasuki.worker.links import Link
from tasuki.worker.prefixes import Owned
from tasuki_decode.placement import Options

STEP_S, TOKEN_S = 0.02, 0.001


class Rig:
    """A scheduler whose steps take exactly as long as it expects."""

    def __init__(self, pages=1000, sequences=64, **groups):
        limits = Limits(
            min(4000, pages * 16),
            vocabulary=10_000,
            sequences=sequences,
            prompt_tokens=100,
            smallest_chunk=16,
        )
        self.scheduler = Scheduler(
            KvCache(pages, Groups(16, horizon=100, **groups), b""),
            limits,
            Pace(STEP_S, TOKEN_S, 1e99),
        )
        self.now, self.events = 0, []

    def add(self, id, prompt, max_tokens=1, source=None, **fields):
        self.scheduler.add(id, Request(id, tuple(prompt), max_tokens, **fields), self.now, source)

    def step(self):
        plan, began = self.scheduler.plan(self.now), self.now
        if plan:
            counts = [chunk.end - chunk.start for chunk in plan]
            self.now += STEP_S + TOKEN_S * sum(count for count in counts if count > 1)
            self.scheduler.apply(plan, [7 for chunk in plan if chunk.samples], began, self.now)
        self.events += self.scheduler.take_events()
        return {chunk.sequence.id: chunk.end - chunk.start for chunk in plan}

    def finish(self):
        return list(iter(self.step, {}))

    def cached(self, prompt):
        self.add("probe", prompt)
        self.finish()
        return self.events[-1].report.cached_tokens


def test_a_short_prompt_passes_a_long_one_at_the_next_chunk():
    rig = Rig()
    rig.add("long", range(1000))
    assert rig.step() == {"long": 100}
    rig.add("short", [5] * 30)
    assert [rig.step(), rig.step()] == [{"short": 30}, {"long": 100}]


def test_a_long_prompt_finishes_under_an_endless_supply_of_short_ones():
    rig = Rig()
    rig.add("long", range(1000))
    for number in range(40):
        rig.add(f"short-{number}", [1000 + number] * 100)
        rig.step()
    assert any(event.id == "long" for event in rig.events)


def test_prompts_take_only_the_slack_of_running_streams():
    rig = Rig()
    rig.add("stream", [1], max_tokens=100)
    rig.step()
    rig.add("long", range(1000))
    step = rig.step()
    assert step["stream"] == 1 and 19 <= step["long"] <= 20


def test_a_stream_that_waits_for_a_mask_still_paces_prompts():
    rig, guide = Rig(), SimpleNamespace(missed=2, busy=False)
    rig.scheduler.add("stream", Request("stream", (1,), 100), 0, guide=guide)
    assert [rig.step(), rig.step()] == [{"stream": 1}] * 2
    guide.busy = True
    rig.add("long", range(1000))
    assert len(rig.events) == 1 and rig.step() in ({"long": 19}, {"long": 20})


def test_prompts_that_arrive_together_compute_their_shared_start_once():
    rig = Rig()
    for number in range(5):
        rig.add(str(number), [*range(800), 900 + number])
    assert sum(sum(step.values()) for step in rig.finish()) == 800 + 5
    assert [event.report.cached_tokens for event in rig.events] == [0, 800, 800, 800, 800]


def test_short_prompts_in_one_step_compute_their_shared_start_once_too():
    rig = Rig()
    for id in "ab":
        rig.add(id, [*range(32), ord(id)])
    assert rig.finish() == [{"a": 33}, {"b": 1}]


def test_a_step_is_planned_before_the_one_before_it_is_applied():
    scheduler = (rig := Rig()).scheduler
    scheduler.add("a", Request("a", (1, 2, 3), 9, stop_tokens=frozenset({0})), 0)
    first, second = scheduler.plan(0), scheduler.plan(0)
    assert [(chunk.start, chunk.end) for chunk in first + second] == [(0, 3), (3, 4)]
    scheduler.apply(first, [0], 0, 1)
    assert scheduler.load().pages_in_use == 1  # it has ended, but a step is still writing its page
    scheduler.apply(second, [5], 1, 2)
    assert (rig.step(), scheduler.load().pages_in_use) == ({}, 0)
    assert [(event.token, event.finish) for event in rig.events] == [(0, "stop")]


def test_eviction_takes_the_end_of_the_least_recently_used_prompt():
    rig = Rig(pages=10)
    old, recent = [1] * 65, [2] * 65
    for prompt in (recent, old, recent, [3] * 49):
        rig.cached(prompt)
    assert rig.cached(recent) == 64
    assert rig.cached(old) == 32


def test_the_youngest_is_preempted_and_its_own_pages_are_no_cache_hit():
    rig = Rig(pages=8)
    for id, token in (("old", 1), ("young", 2)):
        rig.add(id, [token] * 20, max_tokens=100)
        rig.step()
    rig.finish()
    assert [event.id for event in rig.events if event.finish] == ["old", "young"]
    assert len(rig.events) == 200 and rig.scheduler.load().preemptions
    assert {event.report.cached_tokens for event in rig.events if event.report} == {0}


def test_a_cancelled_request_is_not_in_the_next_step():
    rig = Rig()
    rig.add("long", range(1000))
    rig.step()
    rig.scheduler.cancel("long")
    assert (rig.step(), rig.scheduler.load().pages_in_use) == ({}, 0)


@pytest.mark.parametrize("prompt", [[], [1] * 4000, [10_000]])
def test_what_can_never_run_is_refused(prompt):
    rig = Rig()
    rig.add("bad", prompt)
    rig.add("good", [1])
    rig.finish()
    assert [type(event) for event in rig.events] == [Failed, Token]


def test_fetches_take_at_most_half_of_the_pool():
    rig = Rig(pages=100)
    for number in range(4):
        rig.add(str(number), [number] * 320, source=lambda _: Source("peer", 320))
    rig.step()
    assert [type(event) for event in rig.events] == [Fetch, Fetch]


@pytest.mark.parametrize(
    ("length", "facts", "expected"),
    [
        pytest.param(10, {}, None, id="fits in the slack"),
        pytest.param(500, {}, "prefill", id="long"),
        pytest.param(10, {"local_queue_s": 0.1}, "prefill", id="the slack is taken"),
        pytest.param(50, {"remote_queue_s": 5}, None, id="the prefill worker is swamped"),
        pytest.param(50, {"handoff_s": 0.5}, None, id="the link is slow"),
        pytest.param(50, {}, "prefill", id="others are here"),
        pytest.param(50, {"alone": True}, None, id="a lone user would feel the handoff"),
        pytest.param(500, {"alone": True}, "prefill", id="a lone user would not"),
        pytest.param(500, {"owned": 496}, "owner", id="a peer has nearly all of it"),
        pytest.param(500, {"owned": 96}, "prefill", id="a peer has some of it"),
        pytest.param(500, {"owned": 496, "handoff_s": 9}, None, id="computing beats pulling"),
    ],
)
def test_placement_follows_measured_times(length, facts, expected):
    def link(peer):
        return Link(None, None, pb.LinkStatus(peer=peer), 1e-5, facts.get("handoff_s", 0.002))

    owned = Owned(Prefix("owner", facts["owned"]), link("owner")) if "owned" in facts else None
    queues = facts.get("local_queue_s", 0), {"prefill": facts.get("remote_queue_s", 0)}
    outlook = Outlook(0, length, Pace(STEP_S, TOKEN_S, 1e99), *queues, facts.get("alone", False))
    source = Options("us", link("prefill"), owned, always_split=False).choose(outlook)
    assert (source and source.peer) == expected
    assert not (owned and expected == "prefill") or source.prefix == owned.prefix


def test_batch_work_has_everything_alone_and_only_the_slack_otherwise():
    rig = Rig()
    for number in range(5):
        rig.add(f"batch-{number}", [number], max_tokens=99, batch=True)
    rig.step()
    rig.add("batch-prompt", range(1000), batch=True)
    assert sum(rig.step().values()) >= 5 + 19
    rig.add("urgent", [7] * 150, max_tokens=9)
    assert [rig.step(), rig.step()] == [{"urgent": 100}, {"urgent": 50}]
    step = rig.step()
    assert (step["urgent"], step["batch-4"], sum(step.values())) == (1, 1, 8)


@pytest.mark.parametrize("scarce", [{"sequences": 2}, {"pages": 10}])
def test_batch_work_gives_up_its_place_and_loses_no_token(scarce):
    rig = Rig(**scarce)
    for id in "ab":
        rig.add(id, [ord(id)] * 50, max_tokens=10, batch=True)
    rig.step()
    rig.add("urgent", [3] * 50, max_tokens=3)
    assert "urgent" in rig.step()
    rig.finish()
    assert Counter(event.id for event in rig.events) == {"a": 10, "b": 10, "urgent": 3}


def test_batch_work_gives_way_on_both_sides_of_a_handoff():
    decode, prefill = Rig(sequences=1), Rig(sequences=1)
    decode.add("batch", range(900), source=lambda _: Source("peer", 900), batch=True)
    prefill.scheduler.add("batch", Request("", tuple(range(900)), 1, batch=True), 0, hold_from=0)
    for rig, news in ((decode, Abandoned), (prefill, Failed)):
        rig.step()
        rig.add("urgent", [1])
        assert rig.step() == {"urgent": 1} and news in map(type, rig.events)


@pytest.mark.parametrize("sequences", [2, 64])
def test_a_tenant_does_not_wait_behind_anothers_flood(sequences):
    rig = Rig(sequences=sequences)
    for number in range(30):
        rig.add(f"flood-{number}", [number] * 100, tenant="flood")
    rig.step()
    rig.add("quiet", [99] * 100, tenant="quiet")
    assert any("quiet" in rig.step() for _ in range(2))


def test_pages_that_a_peer_keeps_too_are_evicted_first():
    rig = Rig(pages=10)
    rig.cached([1] * 65)
    rig.scheduler.add("hold", Request("hold", (2,) * 65, 1), 0, hold_from=0)
    rig.finish()
    rig.scheduler.holds.handed_over("hold")
    rig.scheduler.cancel("hold")
    rig.cached([3] * 81)
    assert rig.cached([1] * 65) == 64


def test_a_pages_name_depends_on_all_that_its_values_do():
    def name(weights=b"w", page_format="f", tenant="t", before=1):
        root = root_name(cache_identity(weights, page_format), tenant)
        return list(page_names(root, [before] * 4 + [9] * 7, 4))[-1]

    others = [name(b"x"), name(page_format="g"), name(tenant="u"), name(before=2), name(b"wf", "")]
    assert name() == name() and len({name(), *others}) == 6


def test_choices_wait_for_their_leader_and_then_compute_only_the_last_page():
    rig, request = Rig(), Request("", tuple(range(250)), 1)
    for id in "abc":
        rig.scheduler.add(id, request, rig.now, leader="a" * (id != "a"))
    assert rig.finish() == [{"a": 100}, {"a": 100}, {"a": 50}, {"b": 10, "c": 10}]


def test_when_a_leader_ends_before_its_pages_come_one_other_takes_its_place():
    rig, request = Rig(), Request("", tuple(range(250)), 1)
    for id in "abcd":
        rig.scheduler.add(id, request, rig.now, leader="a" * (id != "a"))
    rig.scheduler.cancel("a")
    assert rig.step() == {"b": 100} and rig.scheduler.load().pages_in_use == 16
    assert rig.finish()[-1] == {"c": 10, "d": 10}


@pytest.mark.parametrize("groups", [{"state_pages": 2}, {"windows": (0, 33)}])
def test_after_a_handoff_one_choice_computes_what_the_others_cannot_resume_from(groups):
    rig, request = Rig(**groups), Request("", tuple(range(256)), 2)
    rig.scheduler.add("a", request, 0, lambda _: Source("peer", 256))
    for id in "bcd":
        rig.scheduler.add(id, request, 0, leader="a")
    rig.step()
    (fetch,) = rig.events
    rig.scheduler.fetches.receive_first_token(fetch, FirstToken(7, PromptReport()), "")
    rig.scheduler.fetches.confirm(fetch, len(fetch.pages), 1)
    rig.scheduler.fetches.end(fetch)
    assert sum(map(Counter, rig.finish()), Counter()) == {"a": 1, "b": 257, "c": 17, "d": 17}


@pytest.mark.parametrize(("groups", "found"), [({}, 0), ({}, 3), ({"state_pages": 2}, 0)])
def test_a_prompt_goes_to_prefill_when_its_owner_has_less_than_was_thought(groups, found):
    rig = Rig(**groups)
    prefill, owner = (Link(None, None, pb.LinkStatus(peer=x), 1e-5, 0.002) for x in ("p", "o"))
    options = Options("us", prefill, Owned(Prefix("o", 496), owner), always_split=False)
    rig.add("a", range(500), source=options.choose)
    rig.step()
    (pull,) = rig.events
    rig.scheduler.fetches.confirm(pull, found, 1)
    rig.scheduler.fetches.end(pull)
    assert not rig.step()
    assert (pull.peer, rig.events[-1].peer, rig.events[-1].first_page) == ("o", "p", found)


def test_no_prompt_is_admitted_into_the_room_that_anothers_windows_will_need():
    rig, rng = Rig(pages=400, windows=(0, 512, 512)), random.Random(0)
    for number in range(60):
        rig.add(str(number), [number] * rng.choice([100, 100, 100, 2000]), max_tokens=3)
        rig.step()
    rig.finish()
    assert (len(rig.events), rig.scheduler.load().preemptions) == (180, 0)
