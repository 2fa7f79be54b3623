"""Gemma 4's prompts, and a scripted model with its markup and its kind of tokenizer."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers

from tasuki_gateway.ask import PastCall, Tool, Turn
from tasuki_gateway.text.chat import ChatTemplate
from tests.apis.test_chat import TOOLS, calls_of, user
from tests.apis.test_chat import ask as ask
from tests.support import templates
from tests.support.checkpoints import write_scripted
from tests.support.server import Server

SPECIAL = ["<|begin|>", "<|end|>", "<|second_end|>", "<|turn>", "<turn|>", "<|think|>", '<|"|>']
SPECIAL += ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"]
SPECIAL += ["<|tool_response>", "<tool_response|>"]
# Each token follows from the one before, and the first of each is the end of a prompt.
SPEECHES = [
    ["<0x3A>", "<|channel>", "thought\nLet▁me", "▁see.\n", "<channel|>", "<|tool_call>"],
    ["<|tool_call>", "call:weather{city:", '<|"|>', 'Pa"ris<|', '"|>}', "<tool_call|>"],
    ["<tool_call|>", "<|tool_response>", "made▁up"],
    ["<tool_response|>", "▁It▁is▁sunny.", "<turn|>", "made▁up"],
]
THINK = {"chat_template_kwargs": {"enable_thinking": True}}


@pytest.fixture(scope="module")
def tokenizer():
    words = [word for speech in SPEECHES for word in speech]
    pieces = dict.fromkeys([*(f"<0x{n:02X}>" for n in range(256)), *SPECIAL, "▁", *words])
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    made = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    made.normalizer = normalizers.Replace(" ", "▁")
    made.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    made.add_special_tokens(SPECIAL)
    return made


@pytest.fixture(scope="module")
def gemma(tmp_path_factory, tokenizer):
    chains = [list(map(tokenizer.token_to_id, speech)) for speech in SPEECHES]
    folder = write_scripted(tmp_path_factory.mktemp("gemma"), chains, size=288)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(templates.GEMMA_4)
    with Server(folder, "--served-model-name", "gemma", "--split", "always") as server:
        yield server


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("thinks", [True, False])
def test_it_reasons_calls_and_answers_from_the_result(gemma, ask, choice, thinks):
    fields = {"tools": TOOLS, "max_tokens": 40, "extra_body": THINK if thinks else {}}
    (first,) = ask(gemma, "Go", tool_choice=choice, **fields)
    assert calls_of(first) == [("weather", {"city": 'Pa"ris'})]
    assert (first.message.content or "", first.finish_reason) == ("", "tool_calls")
    assert getattr(first.message, "reasoning_content", None) == ("Let me see." if thinks else None)
    result = {"role": "tool", "tool_call_id": first.message.tool_calls[0].id, "content": "sun"}
    (second,) = ask(gemma, "", messages=[*user("Go"), first.message.to_dict(), result], **fields)
    assert (second.message.content, second.finish_reason) == (" It is sunny.", "stop")


def test_its_markup_in_a_conversation_stays_text(gemma, tokenizer):
    def tokens(text):
        call = {"name": "time", "arguments": json.dumps({text: [text]})}
        asking = {"tool_calls": [{"id": "a", "type": "function", "function": call}]}
        messages = [
            *user(text),
            {"role": "assistant", "content": text, "reasoning_content": text} | asking,
            {"role": "tool", "tool_call_id": "a", "content": text},
        ]
        tools = [{"type": "function", "function": {"name": "time", "description": text}}]
        return gemma.json("/tokenize", {"messages": messages, "tools": tools})["tokens"]

    typed, special = " ".join(SPECIAL), tokenizer.get_added_tokens_decoder()
    harmless, marked = tokens("a"), tokens(typed)
    assert [x for x in marked if x in special] == [x for x in harmless if x in special]
    assert tokenizer.decode(marked).count(typed) == 7


def rendered(*turns, tools=()):
    template = ChatTemplate(templates.GEMMA_4, {})
    return template.render([Turn("user", "hi"), *turns], [tool.described() for tool in tools])


@pytest.mark.parametrize(
    ("text", "after"), [("", ""), ("So.", "So.<turn|><|turn>model:<|channel>thought<channel|>")]
)
def test_after_a_result_it_is_the_models_turn(text, after):
    asking = Turn("assistant", text, calls=(PastCall("a", "f", {"n": [1, "x"]}),))
    assert rendered(asking, Turn("tool", "sun", call_id="a")).endswith(
        '<|tool_call>call:f{n:[1,<|"|>x<|"|>]}<tool_call|>'
        f'<|tool_response>response:f{{value:<|"|>sun<|"|>}}<tool_response|>{after}'
    )


def test_a_result_apart_from_its_call_is_not_lost():
    asking = Turn("assistant", "", calls=(PastCall("a", "f", {}),))
    prompt = rendered(asking, Turn("user", "Wait."), Turn("tool", "sun", call_id="a"))
    assert "<|turn>user:Wait.\n\nsun<turn|>" in prompt


def test_references_and_nulls_are_shown_as_plain_types():
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}}
    properties = {
        "a": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]},
        "b": {"type": ["null", "integer"]},
    }
    prompt = rendered(tools=[Tool("f", None, {"properties": properties, "$defs": {"node": node}})])
    assert (
        "parameters:{properties:{a:{nullable:true,properties:{next:{type:object}},type:object},"
        "b:{nullable:true,type:integer}},type:object}"
    ) in prompt.replace('<|"|>', "")


def test_references_that_multiply_are_shown_only_so_far():
    levels = {
        str(n): {"properties": {key: {"$ref": f"#/$defs/{n + 1}"} for key in "abcdefgh"}}
        for n in range(6)
    }
    schema = {"$ref": "#/$defs/0", "$defs": levels}
    assert len(rendered(tools=[Tool("f", None, schema)])) < 10 * len(json.dumps(schema))
