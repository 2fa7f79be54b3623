"""The workloads that have names."""

from functools import partial

from tasuki_loadtest.options import Load
from tasuki_loadtest.work.calls import Call, Round
from tasuki_loadtest.work.workload import Draws, Workload

APPS = 4
QUESTIONS_FOR_EACH_PROMPT = 4
ONE_DOCUMENT_IN = 6


def alike(tokens_in: int, tokens_out: int, draws: Draws, count: int) -> Round:
    return Round([Call(draws.passage(tokens_in), draws.length(tokens_out)) for _ in range(count)])


def _long(draws: Draws, count: int) -> Round:
    calls: list[Call] = []
    while len(calls) < count:
        system = draws.passage(2000)
        for kind in ("cold", *["cached"] * (QUESTIONS_FOR_EACH_PROMPT - 1)):
            calls.append(Call(system + draws.passage(50), draws.length(100), kind))
    return Round(calls[:count])


def _stall(draws: Draws, count: int) -> Round:
    documents = [Call(draws.passage(1700), 4) for _ in range(count)]
    return Round(documents, bystanders=[Call(draws.passage(30), 1500) for _ in range(3)])


def _mixed(draws: Draws, count: int) -> Round:
    calls: list[Call] = []
    while len(calls) < count:
        document = draws.lengths.randrange(ONE_DOCUMENT_IN)
        for place in range(ONE_DOCUMENT_IN):
            prompt, kind = draws.passage(30, 300), "question"
            if place == document:
                prompt, kind = draws.passage(1000, 1800) + prompt, "document"
            calls.append(Call(prompt, draws.length(40, 160), kind))
    return Round(calls[:count])


def _chat(draws: Draws, count: int) -> Round:
    # Like a real app's, these stay the same from one load to the next.
    systems = [draws.prose.passage(draws.length(1100, 1500), draws.lengths) for _ in range(APPS)]
    calls = [
        Call(draws.lengths.choice(systems) + draws.passage(15, 60), draws.length(40, 120))
        for _ in range(count)
    ]
    return Round(calls, primers=[Call(system + draws.passage(20), 2) for system in systems])


ALONE = Load(concurrency=1)
NAMED = {
    each.name: each
    for each in (
        Workload("single", partial(alike, 250, 100), ALONE, requests=4, rounds=3),
        Workload("long", _long, ALONE, requests=QUESTIONS_FOR_EACH_PROMPT, rounds=3),
        Workload("batch", partial(alike, 100, 130), Load(concurrency=16), requests=16, rounds=3),
        Workload("stall", _stall, ALONE, requests=1, rounds=3),
        Workload("mixed", _mixed, Load(rate=1), requests=50),
        Workload("chat", _chat, Load(rate=1), requests=50),
    )
}
