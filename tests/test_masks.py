"""An answer's place in its grammar, beside guesses, other answers and masks that are slow."""

import asyncio
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest

from tasuki.guiding import masks
from tasuki.guiding.masker import TOO_SLOW, Account, Masker
from tasuki.guiding.masks import Row, make_masks
from tasuki.model.grammars import Grammars
from tasuki.model.spellings import Spellings
from tasuki.model.text_files import read_text_files
from tasuki.request import Sampling
from tasuki.settings import KernelChoice
from tasuki.worker.guiding import Guides
from tasuki_gateway.text.rules import Rules
from tests.support.checkpoints import END
from tests.support.engines import cluster, until
from tests.support.server import all_gone

BYTES = Grammars.of_bytes()
TEXT = "start: /[a-z]{200}/"


def ambiguous(ways):
    """Three opening brackets in, a mask takes many seconds."""
    arrays = [{"type": "array", "items": {"$ref": "#"}, "minItems": n} for n in range(ways)]
    return {"anyOf": arrays}


@pytest.fixture
def files(tiny):
    return read_text_files(tiny("llama"), True)


@pytest.fixture
def guides(files):
    return Guides(files, 301, on_mask=int)


@pytest.fixture
def spell(files):
    pieces = Spellings.read(files.tokenizer, 301).pieces
    return lambda text: [pieces.index(letter.encode()) for letter in text]


async def allow_anything(*answers):
    """For each follower and what it has written, however long the masks take."""
    rows = [Row(follower, 1 + len(written), written) for follower, written in answers]
    make_masks(rows)
    await until(lambda: not any(row.follower.busy for row in rows))
    return list(map(any, make_masks(rows)))


def test_a_wrong_guess_leaves_nothing_behind():
    fresh = partial(BYTES.compile, 'start: "a" DIGITS "x" | "b" DIGITS "y"\nDIGITS: /[0-9]+/')
    matcher = fresh()
    assert matcher.allowed(b"a1") == fresh().read(b"a1").allowed()
    assert matcher.read(b"b1").allowed() == fresh().read(b"b1").allowed()


async def test_answers_outlive_the_lexer_that_they_have_filled(guides, spell):
    rng, cells = random.Random(0), set()
    grammar = "start: /[a-z]*a[a-z]{24}/"
    lasting, letters = await guides.make(grammar, ""), spell("ab")
    for length in range(1, 1000):
        passing, written = await guides.make(grammar, ""), rng.choices(letters, k=1000)
        assert all(await allow_anything((passing, written), (lasting, letters[:1] * length)))
        passing.end()
        cells.add(lasting.masker._cell)
        assert len(lasting.masker._read) <= 3
        if len(cells) > 1:
            break
    assert len(cells) > 1


async def test_a_mask_that_never_ends_is_stopped_and_fails_no_other_answer(guides, spell):
    rules = Rules()
    grammar = rules.text(f"{rules.json(ambiguous(600), False)} | /a+/")
    before, bad, after = [await guides.make(grammar, "") for _ in range(3)]
    answers = (before, spell("a")), (bad, spell("[[[")), (after, spell("aa"))
    assert await allow_anything(*answers) == [True, False, True]
    assert bad.problem == TOO_SLOW and not before.problem and not after.problem
    cells = psutil.Process(guides._nursery._process.pid).children
    await until(lambda: len(cells()) == 2)  # the grammar's, and the next


async def test_a_killed_cell_loses_no_answer_and_a_forgotten_grammar_keeps_none(guides, spell):
    follower = await guides.make('start: "abc"', "")
    assert all(await allow_anything((follower, spell("a"))))
    cells = psutil.Process(guides._nursery._process.pid).children
    busiest = max(cells(), key=lambda cell: cell.memory_full_info().uss)
    busiest.kill()
    assert all(await allow_anything((follower, spell("ab"))))
    assert all_gone([busiest]) and await allow_anything((follower, spell("abb"))) == [False]
    for number in range(40):
        await guides.make(f'start: "{number}"', "")
    await until(lambda: len(cells()) == guides._kept.maxsize + 1)


async def test_cells_that_were_killed_while_idle_fail_nothing(guides, spell):
    follower, cells = await guides.make(TEXT, ""), psutil.Process(guides._nursery._process.pid)
    await until(lambda: len(cells.children()) == 2 and guides._nursery._next.poll())
    for cell in (killed := cells.children()):
        cell.kill()
    await until(lambda: not any(x.is_running() for x in killed))  # a zombie may still have a thread
    answers = (follower, spell("a")), (await guides.make('start: "xy"', ""), spell("x"))
    assert await allow_anything(*answers) == [True, True]


async def test_an_answers_end_costs_no_cell_when_steps_overlap(tiny):
    options = {"grammar": 'start: "abc"', "stop_tokens": frozenset([END])}
    async with cluster(tiny("llama"), True, kernels=KernelChoice.REFERENCE) as running:
        masker = (await running.decode._guides.make(options["grammar"], "")).masker
        cell = masker._cell
        for _ in range(6):
            assert (await running.generate([1], 20, **options))[0][-1] == END
        assert masker._cell is cell


def test_an_answer_that_outspends_its_tokens_ends_however_much_it_saved():
    dear, dearer = Account(), Account()
    for _ in range(1000):
        dear.charge(0.009)
        dearer.charge(0)
    for _ in range(6):
        dearer.charge(0.06)
    assert not dear.problem and dearer.problem == TOO_SLOW


async def test_streams_go_on_while_a_mask_is_late(tiny, monkeypatch):
    released, stuck, make = threading.Event(), threading.Event(), Masker._make

    def held_up(self, jobs):
        if self._lark == TEXT:
            stuck.set()
            released.wait()
        make(self, jobs)

    monkeypatch.setattr(Masker, "_make", held_up)
    async with cluster(tiny("llama"), combined=True) as running:
        late = asyncio.create_task(running.generate([1], 20, grammar=TEXT))
        try:
            await until(stuck.is_set)
            for grammar in ("", "start: /[0-9]{200}/"):
                assert len((await running.generate([2], 50, grammar=grammar))[0]) == 50
            assert not late.done()
        finally:
            released.set()
        assert len((await late)[0]) == 20


@pytest.mark.parametrize("kernels", ["auto", "reference"], ids=["in turn", "overlapped"])
@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3.5"])
async def test_late_masks_change_no_answer(tiny, monkeypatch, family, kernels):
    async def answers():
        async with cluster(tiny(family), kernels=KernelChoice(kernels)) as running:
            one = partial(running.generate, [5, 6, 7] * 9, 60, grammar=TEXT, logprobs=1)
            written = [(await one(Sampling(seed=seed)))[0] for seed in range(3)]
            return written, running.decode.engine.load

    def never_in_time(self, jobs):
        missed = threading.Event()
        waiting.append(missed)
        return self._thread.submit(lambda: missed.wait() and self._make(jobs))

    def without_waiting(rows):
        made = make_masks(rows)
        while waiting:
            waiting.pop().set()
        return made

    expected, waiting = (await answers())[0], []
    monkeypatch.setattr(Masker, "make", never_in_time)
    monkeypatch.setattr(masks, "usual_s", lambda _: 0)
    monkeypatch.setattr("tasuki.engine.steering.make_masks", without_waiting)
    written, load = await answers()
    assert written == expected and load.computed_tokens >= 2 * 3 * 59 and not load.preemptions


def test_ambiguous_schemas_fail_alone(smol):
    def ask(ways):
        body = {"prompt": "a", "guided_json": ambiguous(ways), "logit_bias": {opening: 100}}
        return smol.call("/v1/completions", body)

    opening = smol.json("/tokenize", {"prompt": "["})["tokens"][0]
    with ThreadPoolExecutor(20) as threads:
        for number, (status, _, text) in enumerate(threads.map(ask, range(300, 320))):
            assert status == 400 and "takes too long" in text
            assert smol.text("a", guided_regex=f"b{number}") == f"b{number}"
