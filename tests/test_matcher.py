"""An answer's place in its grammar, beside guesses and other answers."""

import hashlib
import random
import time

from tasuki.engine.masks import Job, Masks
from tasuki.model.grammars import Grammars
from tasuki.model.text_files import read_text_files
from tasuki.worker.guiding import Guides

BYTES = Grammars.of_bytes()


def test_a_wrong_guess_leaves_nothing_behind():
    grammar = 'start: "a" DIGITS "x" | "b" DIGITS "y"\nDIGITS: /[0-9]+/'
    matcher = BYTES.compile(grammar).begin()
    assert matcher.allowed([], 0, None, b"a1") == BYTES.compile(grammar).begin().allowed(
        b"a1", 0, None
    )
    assert matcher.allowed(b"b1", 0, None) == BYTES.compile(grammar).begin().allowed(b"b1", 0, None)


async def test_a_worker_compiles_a_spoiled_grammar_again(tiny):
    guides, rng = Guides(read_text_files(tiny("llama"), True), 301), random.Random(0)
    grammar = "start: /[a-z]*a[a-z]{24}/"
    letters = [guides._grammars._tokenizer.greedy_tokenize(letter)[0] for letter in "ab"]
    for _ in range(1000):
        matcher = await guides.make(grammar, "")
        assert any(matcher.allowed([], 0, None))
        if not any(matcher.allowed(rng.choices(letters, k=1000), 0, None)):
            break
    assert matcher.problem
    assert any((await guides.make(grammar, "")).allowed(rng.choices(letters, k=1000), 0, None))


class Slow:
    """A guide whose masks take so much processor time, or else until it is given up."""

    nothing = b"0"

    def __init__(self, seconds):
        self.seconds, self.given_up, self.asked = seconds, False, 0

    def allowed(self, *_):
        self.asked, end = self.asked + 1, time.thread_time() + self.seconds
        while time.thread_time() < end and not self.given_up:
            hashlib.sha256(bytes(100_000))
        return self.nothing if self.given_up else b"1"

    def give_up(self):
        self.given_up = True


def test_a_mask_that_never_ends_is_left_behind_and_the_others_are_made():
    masks, guides = Masks(), [Slow(0), Slow(1e9), Slow(0)]
    for _ in range(2):
        assert masks.make([Job(each, [], 0, None, ()) for each in guides]) == [b"1", b"0", b"1"]
    assert [each.given_up for each in guides] == [False, True, False]


def test_a_dear_grammar_makes_no_guesses_and_one_that_outspends_its_tokens_ends():
    masks, dear, dearer = Masks(), Slow(0.003), Slow(0.06)
    for written in range(8):
        rows = [(dear, ()), (dearer, ()), (dear, (1,))]
        made = masks.make([Job(each, [1] * written, 0, None, guess) for each, guess in rows])
    assert (made, dear.asked, dearer.given_up) == ([b"1", b"0", b"0"], 8, True)


def test_after_one_failure_that_key_alone_has_less_time_to_spare():
    masks, guides = Masks(), [Slow(0.1), Slow(1e9), Slow(0.1), Slow(0.1), Slow(0.001)]
    jobs = [Job(each, [], 0, None, (), key) for each, key in zip(guides, "aaaba", strict=True)]
    assert masks.make(jobs) == [b"1", b"0", b"0", b"1", b"1"]


def test_an_ambiguous_schema_fails_alone(smol):
    arrays = [{"type": "array", "items": {"$ref": "#"}, "minItems": n} for n in range(300)]
    opening = smol.json("/tokenize", {"prompt": "["})["tokens"][0]
    body = {"prompt": "a", "guided_json": {"anyOf": arrays}, "logit_bias": {opening: 100}}
    status, _, text = smol.call("/v1/completions", body)
    assert status == 400 and "takes too long" in text
    assert smol.text("a", guided_regex="bc") == "bc"
