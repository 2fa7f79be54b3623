"""Workloads, and the files that users bring."""

import json
import statistics
from itertools import pairwise

import pytest

from tasuki.errors import StartupError
from tasuki_loadtest.options import Load, Method
from tasuki_loadtest.work.named import NAMED
from tasuki_loadtest.work.own_prompts import OwnPrompt, prompts_workload, read_prompts
from tasuki_loadtest.work.prose import Prose, Words
from tasuki_loadtest.work.traces import read_trace, trace_workload
from tasuki_loadtest.work.workload import RoundMaker

PROSE = Prose(Words())
AZURE = """TIMESTAMP,ContextTokens,GeneratedTokens
2023-11-16 18:15:46.5000000,374,44
2023-11-16 18:15:50.7500000,1313,109
"""
MOONCAKE = """{"timestamp": 1000, "input_length": 1100, "output_length": 50, "hash_ids": [0, 1, 2]}
{"timestamp": 4000, "input_length": 1030, "output_length": 0, "hash_ids": [0, 1, 3]}
"""
PROMPTS = """{"prompt": "one\u2028two", "max_tokens": 7}
{"messages": [{"role": "user", "content": "three"}]}
"""


def make(workload, load=None, requests=None, scale=1, first=True):
    return RoundMaker(PROSE, Method(1, requests=requests), scale).make(
        workload, load or workload.load, 0, first
    )


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (path := tmp_path / "file").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return path

    return save


def test_arrivals_are_poisson_at_the_rate_asked():
    calls = make(NAMED["single"], Load(20), requests=3000, scale=0.1).calls
    gaps = [later.at - earlier.at for earlier, later in pairwise(calls)]
    assert statistics.fmean(gaps) == pytest.approx(0.05, rel=0.01)
    assert statistics.stdev(gaps) == pytest.approx(0.05, rel=0.08)


def test_the_named_workloads_have_their_shapes():
    assert [(len(x.tokens), x.reusable) for x in make(NAMED["long"]).calls] == [
        (2050, reusable) for reusable in (0, 2000, 2000, 2000)
    ]
    mixed = make(NAMED["mixed"], requests=60).calls
    assert sum(len(call.tokens) > 1000 for call in mixed) == 10
    assert not any(call.reusable for call in mixed)
    assert all(x.reusable > max(1000, len(x.tokens) - 80) for x in make(NAMED["chat"]).calls)


def test_another_load_has_the_same_lengths_but_new_text():
    slow, fast = (make(NAMED["mixed"], Load(rate)).calls for rate in (0.5, 1))
    assert [len(call.tokens) for call in slow] == [len(call.tokens) for call in fast]
    assert not {bytes(x.tokens[:16]) for x in slow} & {bytes(x.tokens[:16]) for x in fast}


def test_a_trace_is_scaled_in_time_and_length_and_keeps_its_shared_blocks(saved):
    workload = trace_workload(saved(MOONCAKE), speed=2)
    calls = make(workload, scale=0.25).calls
    facts = [(call.at, len(call.tokens), call.max_tokens, call.reusable) for call in calls]
    assert facts == [(0, 275, 12, 0), (1.5, 258, 1, 256)]
    assert make(workload, Load(rate=4)).calls[1].at == 0.5


def test_own_prompts_are_verbatim_once_and_then_made_new(saved):
    workload = prompts_workload(saved(PROMPTS))
    first, _, again, chat = (call.content for call in make(workload, requests=4).calls)
    assert first == "one\u2028two" != again and again.endswith(first)
    assert chat[0]["content"] == again.removesuffix(first) + "three"
    assert make(workload, first=False).calls[0].content != first


SAVINGS = {
    "clean": lambda text: text,
    "bom and crlf": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n"),
    "no final newline": str.rstrip,
}
TABLES = {
    "lower case": str.lower,
    "semicolons": lambda text: "sep=;\n" + text.replace(",", ";").replace(".", ",") + ";;\n",
    "tabs": lambda text: text.replace(",", "\t"),
    "spaces": lambda text: text.replace(",", " , ").replace("tT", "t T"),
    "quotes": lambda text: "\n".join('"' + x.replace(",", '","') + '"' for x in text.splitlines()),
    "exponents": lambda text: text.replace("1313", "1.313E+03").replace("374", "374.0"),
    "a title": lambda text: "Requests, November\n\n" + text,
    "backwards": lambda text: "\n".join(text.splitlines()[i] for i in (0, 2, 1)),
}


@pytest.mark.parametrize("change", (SAVINGS | TABLES).values(), ids=SAVINGS | TABLES)
def test_a_table_as_people_save_it(saved, change):
    first, second = read_trace(saved(change(AZURE)))
    lengths = first.tokens_in, first.tokens_out, second.tokens_in, second.tokens_out
    assert (second.seconds - first.seconds, *lengths) == (4.25, 374, 44, 1313, 109)


@pytest.mark.parametrize("change", SAVINGS.values(), ids=SAVINGS)
def test_json_lines_as_people_save_them(saved, change):
    assert read_trace(saved(change(MOONCAKE).upper())) == read_trace(saved(MOONCAKE))
    typed = PROMPTS.replace("prompt", "Prompt").replace('"role": "user"', '"Role": "User"')
    assert read_prompts(saved(change(typed))) == [
        OwnPrompt("one\u2028two", 7),
        OwnPrompt([{"role": "user", "content": "three"}], 256),
    ]


@pytest.mark.parametrize(
    ("read", "content", "message"),
    [
        (read_trace, AZURE.replace("1313", '"1,313"'), "line 3: ContextTokens is '1,313'"),
        (read_trace, AZURE.replace("1313", "1,313"), "line 3: there are more cells"),
        (read_trace, AZURE.replace(",109", ""), "line 3: GeneratedTokens is missing"),
        (read_trace, AZURE.replace("2023-11-16", "01/02/2023"), "line 2: TIMESTAMP is"),
        (read_trace, AZURE.replace("Context", "Prompt"), "a CSV header with"),
        (read_trace, AZURE.encode("utf-16"), "line 1: this is not UTF-8"),
        (read_trace, AZURE.splitlines()[0], "no requests"),
        (read_trace, "\n" + MOONCAKE.replace("4000", "NaN"), "line 3: timestamp is nan"),
        (read_trace, MOONCAKE.replace("1030", "-1"), "line 2: input_length is -1"),
        (read_prompts, " \n", "is empty"),
        (read_prompts, PROMPTS + '{"text": "a"}', "line 3: expected either `prompt`"),
        (read_prompts, PROMPTS + '{"prompt": "\\ud83d"}', "line 3: it has half of a surrogate"),
        (read_prompts, json.dumps([{"prompt": "a"}], indent=1), "line 1: each line must be one"),
    ],
)
def test_a_faulty_file_names_its_line(saved, read, content, message):
    with pytest.raises(StartupError, match=message):
        read(saved(content))
