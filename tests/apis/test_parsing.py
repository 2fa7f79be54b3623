"""Reasoning and tool calls, in each format, however the text is cut into tokens."""

# ruff: noqa: E501 - a sample is clearest on one line

import json
import random
from dataclasses import replace

import jsonschema
import pytest

from tasuki.model.grammars import Grammars
from tasuki.model.spellings import Spellings
from tasuki.request import Finish
from tasuki_gateway.ask import PastCall, Tool, Turn
from tasuki_gateway.deltas import gather
from tasuki_gateway.errors import BadField
from tasuki_gateway.text import schemas
from tasuki_gateway.text.call_formats import (
    GEMMA_4,
    HERMES,
    LLAMA_3,
    MISTRAL,
    MISTRAL_LIST,
    QWEN_XML,
)
from tasuki_gateway.text.chat import THINKING, ChatTemplate
from tasuki_gateway.text.grammar import answer_grammar
from tasuki_gateway.text.parser import Markup, Parser
from tasuki_gateway.text.scribe import Scribe
from tasuki_gateway.text.writer import TextWriter
from tests.support import templates

SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "unit": {"type": "string", "enum": ["C", "F"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "code": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
        "flags": {"$ref": "#/$defs/flags"},
    },
    "required": ["text", "days"],
    "$defs": {"flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}},
}
TOOLS = Tool("f", "Does it.", SCHEMA), Tool("g")
FORMATS = {
    "hermes": (HERMES, templates.HERMES),
    "xml": (QWEN_XML, templates.QWEN_XML),
    "llama": (LLAMA_3, templates.LLAMA_3),
    "mistral list": (MISTRAL_LIST, templates.MISTRAL_LIST),
    "mistral": (MISTRAL, templates.MISTRAL),
    "gemma": (GEMMA_4, templates.GEMMA_4),
}
AWKWARD = {"text": 'a "}" \\ </tool_call> é🌶\n', "days": 3}
ARGUMENTS = json.dumps(AWKWARD, ensure_ascii=False)
BOTH = [("f", AWKWARD), ("g", {})]
XML_F = f"<function=f>\n<parameter=text>\n{AWKWARD['text']}\n</parameter>\n"
XML_F += "<parameter=days>\n3\n</parameter>\n</function>\n"


def hermes(name="g", arguments="{}"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def xml(**values):
    written = "".join(f"<parameter={key}>{value}</parameter>" for key, value in values.items())
    return f"<function=f>{written}</function>"


def gemma(name="g", members=""):
    return f"<|tool_call>call:{name}{{{members}}}<tool_call|>".replace("`", '<|"|>')


def thinking_of(format):
    return THINKING[2 if format is GEMMA_4 else 0]


# The format, the answer, and then its reasoning, text and calls.
SAMPLES = [
    (HERMES, "<think>a</think>b", "a", "b", []),
    (HERMES, "\n<think>\n a < b\n</think>\n\n b <think> <tool ", "a < b", "b <think> <tool ", []),
    (HERMES, " <thin air", "", " <thin air", []),
    (HERMES, f"Both.\n{hermes('f', ARGUMENTS)}\n{hermes()}\n", "", "Both.", BOTH),
    (HERMES, f"<think>So {hermes()}</think>", "So", "", [("g", {})]),
    (HERMES, '<tool_call>{"arguments": {"a": 1}, "id": 5, "name": "h"}', "", "", [("h", {"a": 1})]),
    (HERMES, '<tool_call>{"name": "g"}</tool_call> Done.', "", "Done.", [("g", {})]),
    (HERMES, hermes("f", json.dumps(ARGUMENTS)), "", "", BOTH[:1]),
    (HERMES, f"Use <tool_call> so: {hermes()}", "", "Use <tool_call> so:", [("g", {})]),
    (QWEN_XML, f"<tool_call>\n{XML_F}</tool_call>\n<tool_call><function=g></function>", "", "", BOTH),
    (QWEN_XML, f"<think>So <tool_call>{XML_F}<function=g></function></tool_call>", "So", "", BOTH),
    (QWEN_XML, xml(text=12, code=12), "", "", [("f", {"text": "12", "code": "12"})]),
    (QWEN_XML, xml(code='"a\\n"'), "", "", [("f", {"code": '"a\\n"'})]),
    (QWEN_XML, xml(code=None, flags="[true]"), "", "", [("f", {"code": None, "flags": [True]})]),
    (QWEN_XML, xml(days="many", new=True), "", "", [("f", {"days": "many", "new": True})]),
    (LLAMA_3, f'{{"name": "f", "parameters": {ARGUMENTS}}}; {{"name":"g","parameters":{{}}}}', "", "", BOTH),
    (LLAMA_3, '{"type": "function", "name": "g", "parameters": {}}', "", "", [("g", {})]),
    (LLAMA_3, ' {"name": "Ada", "age": 36}', "", ' {"name": "Ada", "age": 36}', []),
    (
        MISTRAL_LIST,
        f'[TOOL_CALLS] [{{"name": "f", "arguments": {ARGUMENTS}, "id": "a"}}, {{"name": "g"}}]',
        *("", "", BOTH),
    ),
    (MISTRAL, f"[1][TOOL_CALLS]f[ARGS]{ARGUMENTS}[TOOL_CALLS]g[CALL_ID]a[ARGS]{{}}", "", "[1]", BOTH),
    (GEMMA_4, "<|channel>thought\na < b\n<channel|>c <|tool", "a < b", "c <|tool", []),
    (GEMMA_4, f"<|channel>thought\n<channel|>Both.{gemma('f', 'days:3,text:`' + AWKWARD['text'] + '`')}{gemma()}", "", "Both.", BOTH),
    (GEMMA_4, f"<|channel>thought\nSo {gemma()}", "So", "", [("g", {})]),
    (GEMMA_4, gemma("a:b", "a:[[],{},-1.5e3,`<tool_call|><|`],b c:{d:[true,None]},e:``"), "", "", [("a:b", {"a": [[], {}, -1500, "<tool_call|><|"], "b c": {"d": [True, None]}, "e": ""})]),
    (GEMMA_4, gemma("f", """ `a:`: 'x' ,\n"b\\n": {"c": "\\"}"},'d':[1,],"""), "", "", [("f", {"a:": "x", "b\n": {"c": '"}'}, "d": [1]})]),
    (GEMMA_4, gemma("f", "text:12,unit:C,new:{text:12},days:NaN"), "", "", [("f", {"text": "12", "unit": "C", "new": {"text": 12}, "days": "NaN"})]),
    (GEMMA_4, f"Use <|tool_call> so: {gemma()} Done.", "", "Use <|tool_call> so:Done.", [("g", {})]),
]  # fmt: skip


def written(markup, pieces, stops=(), finish=Finish.STOP):
    pieces = [*pieces, b""]
    writer = TextWriter(stops, b"", trim_space=False)
    scribe, deltas = Scribe(0, Spellings(pieces, frozenset(), False), writer, Parser(markup)), []
    for token in range(len(pieces)):
        if not scribe.ending:
            deltas += scribe.write(token, finish if token == len(pieces) - 1 else None, None)
    said = gather(deltas)[0]
    assert [part.call.index for part in said.calls] == list(range(len(said.calls)))
    assert len({part.call.id for part in said.calls}) == len(said.calls)
    calls = [(part.call.tool.name, part.arguments) for part in said.calls]
    return said.reasoning, said.text, calls, said.ending.finish


def groupings(text, rng):
    whole = text.encode()
    yield [whole]
    yield [bytes([byte]) for byte in whole]
    for _ in range(10):
        cuts = sorted(rng.choices(range(len(whole) + 1), k=rng.randint(1, 9)))
        yield [whole[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


@pytest.mark.parametrize(("format", "answer", "reasoning", "text", "calls"), SAMPLES)
def test_samples_split_at_every_position(format, answer, reasoning, text, calls):
    whole, markup = answer.encode(), Markup(thinking_of(format), format, TOOLS)
    for cut in range(len(whole)):
        *said, made, finish = written(markup, [whole[:cut], whole[cut:]], stops=["zzzzzzzzzz"])
        assert (*said, [(name, json.loads(x)) for name, x in made]) == (reasoning, text, calls)
        assert finish is (Finish.TOOL_CALLS if calls else Finish.STOP)


def test_even_broken_answers_read_the_same_however_they_are_grouped():
    rng = random.Random(0)
    for _ in range(2000):
        format, answer, *_ = rng.choice(SAMPLES)
        for _ in range(rng.randint(1, 3)):
            start, other = rng.randrange(len(answer) + 1), rng.choice(SAMPLES)[1]
            graft = other[rng.randrange(len(other)) :][: rng.randint(0, 14)]
            answer = answer[:start] + graft + answer[start + rng.choice([0, 1, 5, 999]) :]
        thinking = thinking_of(format)._replace(begun=rng.random() < 0.2)
        markup = Markup(thinking, format, TOOLS, parallel=rng.random() < 0.8)
        stops, finish = (
            rng.choice([[], [], ["days"], ["é🌶"]]),
            rng.choice([Finish.STOP, Finish.LENGTH]),
        )
        first, *others = (written(markup, each, stops, finish) for each in groupings(answer, rng))
        if markup.parallel:  # otherwise the first call ends it, unless its token was the last
            assert all(other == first for other in others), answer
        assert all(other[:3] == first[:3] for other in others), answer


@pytest.mark.parametrize(
    ("format", "start"),
    [(QWEN_XML, "<function=f>\n<parameter=text>\n"), (GEMMA_4, '<|tool_call>call:f{text:<|"|>')],
)
def test_arguments_that_are_not_json_are_sent_as_they_come(format, start):
    parts = Parser(Markup(None, format, TOOLS)).feed(f"{start}So far")
    assert "".join(text for _, text, _ in parts) == '{"text": "So far'


def test_a_broken_gemma_call_is_not_complete_and_its_closer_is_not_text():
    answer = gemma("f", "days:3").replace("}", "").encode()
    assert written(Markup(None, GEMMA_4, TOOLS), [answer]) == (
        "",
        "",
        [("f", '{"days": ')],
        Finish.STOP,
    )


def test_gemma_arguments_may_nest_deeper_than_the_stack():
    nested = "[" * 3000 + "]" * 3000
    calls = written(Markup(None, GEMMA_4, TOOLS), [gemma("g", f"a:{nested}").encode()])[2]
    assert calls == [("g", f'{{"a": {nested}}}')]


def test_a_schema_that_refers_to_itself_in_every_way_is_walked_only_so_far(monkeypatch):
    followed, referred = [], schemas.referred
    monkeypatch.setattr(schemas, "referred", lambda *given: followed.append(1) or referred(*given))
    knot = {"properties": {"days": {"$ref": "#"}}, "type": "integer", "$ref": "#"}
    knot |= dict.fromkeys(schemas.COMBINERS, [{"$ref": "#"}] * 8)
    calls = written(Markup(None, QWEN_XML, (Tool("f", None, knot),)), [xml(days=3).encode()])[2]
    assert calls == [("f", '{"days": 3}')] and len(followed) < 500


def test_without_parallel_calls_the_first_ends_the_answer():
    markup = Markup(None, HERMES, TOOLS, parallel=False)
    assert written(markup, [hermes().encode()] * 2) == ("", "", [("g", "{}")], Finish.TOOL_CALLS)


def allows(grammar, text):
    return any(Grammars.of_bytes().compile(grammar).read([*text.encode(), 256]).allowed())


def wander(grammar, rng):
    """A random text that it allows, and which tends to its end."""
    compiled, tokens = Grammars.of_bytes().compile(grammar), []
    matcher, read = compiled.copy(), 0
    thought = next((x.closer.encode() for x in THINKING if x.closer in grammar), b"")
    text_end = b'<|"|>' if "<|tool_call>" in grammar else b"</parameter>"
    while tokens[-1:] != [256]:
        bits, read = int.from_bytes(matcher.read(tokens[read:]).allowed(), "little"), len(tokens)
        allowed = [token for token in (*range(128), 256) if bits >> token & 1]
        tokens.append(rng.choice(allowed))
        if len(allowed) > 50 and rng.random() < 0.3 and tokens[-1] != ord('"'):
            text = bytes(tokens[:-1])
            in_json = not bits >> ord("\n") & 1
            closer = b'"' if in_json else text_end if thought in text else thought
            if any(compiled.copy().read(text + closer).allowed()):
                tokens[-1:] = closer
    return bytes(tokens[:-1])


@pytest.mark.parametrize("name", FORMATS)
def test_whatever_a_forced_grammar_allows_is_a_valid_call_unless_it_is_cut_off(name):
    rng, schemas = random.Random(0), {"f": SCHEMA, "g": {"maxProperties": 0}}
    for number in range(30):
        thinking = thinking_of(FORMATS[name][0])._replace(begun=True) if number % 3 == 0 else None
        markup = Markup(thinking, FORMATS[name][0], TOOLS, held=True, guided=True)
        answer = wander(answer_grammar(None, markup, TOOLS, forced=True), rng)
        _, text, calls, finish = written(markup, [answer])
        assert (text, finish) == ("", Finish.TOOL_CALLS), answer
        for tool, arguments in calls:
            jsonschema.validate(json.loads(arguments), schemas[tool])
        for limit in range(len(answer) if number < 4 else 0):
            _, text, _, finish = written(markup, [answer[:limit]], finish=Finish.LENGTH)
            assert (text, finish) == ("", Finish.LENGTH), answer[:limit]


DAYS = {
    "properties": {"days": SCHEMA["properties"]["days"]},
    "required": ["days"],
    "additionalProperties": False,
}
GENERATED = {
    "a root reference": {"$ref": "#/$defs/a", "$defs": {"a": DAYS}},
    "alternatives": {"anyOf": [DAYS, {"properties": {"on": {"const": True}}, "required": ["on"], "additionalProperties": False}]},
    "parts": {"properties": {}, "allOf": [DAYS]},
    "a sibling": {"properties": DAYS["properties"] | {"b": {"$ref": "#/properties/days"}}, "required": ["b"]},
    "remarks": {"properties": {"a": {"type": "string", "format": "path", "maxLength": 2}}, "required": ["a"], "propertyNames": {"type": "string"}},
    "a tree": {"properties": {"kids": {"type": "array", "items": {"$ref": "#"}, "maxItems": 1}, "n": {"type": ["integer", "null"], "multipleOf": 5}}, "type": "object"},
    "a map": {"properties": {"a": {"type": "boolean"}, "b: }": {"const": "x"}}, "additionalProperties": {"type": "null"}, "required": ["b: }"]},
    "anything": {"properties": {"a": {}, "b": True, "c": {"type": "object"}}, "required": ["a", "b", "c"]},
    "limits": {"properties": {"a": {"type": "array", "minItems": 2, "maxItems": 3, "items": {"type": "string", "minLength": 2, "maxLength": 4, "pattern": r"^\d[/^]"}}}, "required": ["a"]},
    "constants": {"properties": {"a": {"type": "string", "enum": ["x", None]}, "b": {"enum": [1, "1", [2], '<|"|>']}, "c": False}, "required": ["a", "b"]},
    "rarer keywords": {"properties": {"a": {"anyOf": [{"type": "string", "format": "date"}, {"type": "array", "prefixItems": [{"const": "x"}], "items": False}, {"type": "array", "items": {"type": "null"}}]}}, "required": ["a"]},
}  # fmt: skip


@pytest.mark.parametrize("format", [HERMES, QWEN_XML, GEMMA_4], ids=["json", "xml", "gemma"])
@pytest.mark.parametrize("name", GENERATED)
def test_schemas_as_generators_write_them_are_held(format, name):
    rng, tools = random.Random(0), (Tool("f", None, GENERATED[name], strict=True),)
    markup = Markup(None, format, tools, parallel=False, held=True, guided=True)
    for _ in range(8):
        ((_, arguments),) = written(
            markup, [wander(answer_grammar(None, markup, tools, True), rng)]
        )[2]
        jsonschema.validate(json.loads(arguments), GENERATED[name])


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (SCHEMA, 'code:`é🌶"`,days:3,flags:[true,false],text:`a\n"\\<|`,unit:`C`', "days:3,text:`a`b`"),
        (SCHEMA, "days:9,text:``", "code:`four`,days:9,text:``"),
        (SCHEMA, "code:null,days:1,text:``", "days:1"),
        (GENERATED["a root reference"], "days:3", "days:10"),
        (GENERATED["a tree"], "kids:[{kids:[{n:5}]}]", "kids:[{},{}]"),
        (GENERATED["anything"], "a:[`x`,{k:1}],b:`y`,c:{k:null,l:{}}", "a:1,b:1,c:1"),
        (GENERATED["limits"], "a:[`1/`,`2^ab`]", "a:[`1/`,`a2^`]"),
        ({"properties": {"a": {"pattern": "^(x|y)z"}}}, "a:`yz!`", "a:`!yz`"),
        ({"properties": {"a": {"pattern": "^x|y$"}}}, 'a:"!y"', "a:`!`"),
        (GENERATED["a map"], 'a:true,"b: }":`x`,ab:null', '"b: }":`x`,a:null'),
    ],
)  # fmt: skip
def test_a_held_gemma_call_is_in_the_notation_that_the_model_knows(schema, good, bad):
    grammar = answer_grammar(None, Markup(None, GEMMA_4), [Tool("f", None, schema, True)], True)
    assert allows(grammar, gemma("f", good)) and not allows(grammar, gemma("f", bad))


@pytest.mark.parametrize("format", [HERMES, GEMMA_4], ids=["json", "gemma"])
@pytest.mark.parametrize(
    "part",
    ["b", {"type": "text"}, {"maxLength": "3"}, {"pattern": "("}, {"anyOf": 1}, {"$ref": "#/no"}],
)
def test_a_schema_that_is_not_valid_is_refused(format, part):
    tool = Tool("f", None, {"properties": {"a": part}}, strict=True)
    with pytest.raises(BadField, match="tools"):
        answer_grammar(None, Markup(None, format), [tool], forced=True)


@pytest.mark.parametrize("format", [HERMES, GEMMA_4], ids=["json", "gemma"])
@pytest.mark.parametrize(
    "hard", [{"type": "string", "pattern": r"^(?!\.)a"}, {"type": "number", "maximum": 1.7e308}]
)
def test_only_a_strict_tool_is_refused_for_what_no_grammar_can_enforce(format, hard):
    tool = Tool("h", None, {"properties": {"a": hard}})
    assert '"maximum": 9' in answer_grammar(None, Markup(None, format), [tool, *TOOLS], forced=True)
    with pytest.raises(BadField, match="tools"):
        answer_grammar(None, Markup(None, format), [replace(tool, strict=True)], forced=True)


def test_a_gemma_string_that_nothing_fits_is_refused_before_an_answer_is_stuck_in_it():
    tool = Tool("f", None, {"properties": {"a": {"pattern": "xy", "maxLength": 1}}}, strict=True)
    with pytest.raises(BadField, match="tools"):
        answer_grammar(None, Markup(None, GEMMA_4), [tool], forced=True)


@pytest.mark.parametrize("name", FORMATS)
def test_a_strict_tool_leaves_text_free_but_not_its_calls(name):
    format, strict = FORMATS[name][0], (replace(TOOLS[1], strict=True),)
    grammar = answer_grammar(None, Markup(None, format, strict), strict, forced=False)
    opening = "".join(format.openers[:1]) + format.before
    assert allows(grammar, "No need.")
    for tool, valid in (("g", True), ("h", False)):
        call = (
            format.call[0].replace("NAME", tool)
            + "{}" * (format.notation != "xml")
            + format.call[1]
        )
        assert allows(grammar, opening + call + format.after) == valid


@pytest.mark.parametrize("name", [*FORMATS, "none", "unknown"])
def test_the_format_is_recognised_and_all_of_a_history_reaches_the_prompt(name):
    plain = "{% for m in messages if m.role != 'tool' %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    others = {
        "none": (HERMES, plain),
        "unknown": (HERMES, templates.HERMES.replace("tool_call>", "x>")),
    }
    format, source = (FORMATS | others)[name]
    template = ChatTemplate(source, {})
    calls = PastCall("call_first", "f", {"text": "one"}), PastCall("2", "f", {"text": "two"})
    results = Turn("tool", "1st", call_id="call_first"), Turn("tool", "2nd", call_id="2")
    turns = [Turn("user", "hi"), Turn("assistant", "", calls=calls), *results]
    prompt = template.render(turns, [tool.described() for tool in TOOLS])
    assert template.call_format is format
    assert all(text in prompt for text in ("Does it.", "maxItems", "one", "two", "1st", "2nd"))
    assert "None" not in prompt and '\\"' not in prompt


def test_a_prompt_can_begin_the_reasoning_or_switch_it_off():
    template = ChatTemplate(templates.QWEN_XML, {})
    on, off = (
        template.render([Turn("user", "hi")], (), {"enable_thinking": x}) for x in (True, False)
    )
    assert template.thinking_after(on).begun and template.thinking_after(off) is None
