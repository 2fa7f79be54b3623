"""An answer's place in its grammar, beside guesses and other answers."""

import random

from tasuki.model.grammars import Grammars
from tasuki.model.text_files import read_text_files
from tasuki.worker.guiding import Guides

BYTES = Grammars.of_bytes()


def test_a_wrong_guess_leaves_nothing_behind():
    grammar = 'start: "a" DIGITS "x" | "b" DIGITS "y"\nDIGITS: /[0-9]+/'
    matcher = BYTES.compile(grammar)
    assert matcher.allowed([], 0, None, b"a1") == BYTES.compile(grammar).allowed(b"a1", 0, None)
    assert matcher.allowed(b"b1", 0, None) == BYTES.compile(grammar).allowed(b"b1", 0, None)


def test_a_lexer_that_many_answers_have_filled_is_known_to_be_spoiled():
    compiled, rng = BYTES.compile("start: /[a-z]*a[a-z]{24}/"), random.Random(0)
    failed = compiled.copy()
    assert not any(failed.allowed(b"!", 0, None)) and not compiled.spoiled
    for _ in range(1000):
        matcher = compiled.copy()
        matcher.allowed([], 0, None)
        if not any(matcher.allowed(rng.choices(b"ab", k=1000), 0, None)):
            break
    assert compiled.spoiled


async def test_a_worker_compiles_a_spoiled_grammar_again(tiny):
    guides, rng = Guides(read_text_files(tiny("llama"), True), 301), random.Random(0)
    grammar = "start: /[a-z]*a[a-z]{24}/"
    letters = [guides._grammars._tokenizer.greedy_tokenize(letter)[0] for letter in "ab"]
    for _ in range(1000):
        matcher = await guides.make(grammar)
        assert any(matcher.allowed([], 0, None))
        if not any(matcher.allowed(rng.choices(letters, k=1000), 0, None)):
            break
    assert matcher.spoiled and not (await guides.make(grammar)).spoiled
