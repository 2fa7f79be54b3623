"""Anthropic's Messages API, through its SDK."""

import anthropic
import pytest

from tests.apis.test_chat import CITY, user

TOOLS = [
    {"name": "weather", "input_schema": CITY},
    {"name": "time", "input_schema": {"type": "object"}},
    {"type": "web_search_20250305", "name": "web_search"},
]
THINKING = {"type": "enabled", "budget_tokens": 1024}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.fixture(params=["whole", "streamed"])
def send(request, agent):
    def message(messages, **fields):
        fields = {"model": "agent", "max_tokens": 2000, "messages": messages} | fields
        fields["extra_body"] = {"temperature": 0}
        if request.param == "whole":
            return agent.anthropic.messages.create(**fields)
        with agent.anthropic.beta.messages.stream(betas=["anything"], **fields) as stream:
            return stream.get_final_message()

    return message


def test_thinking_is_a_signed_block_and_is_off_unless_asked_for(send):
    message = send(user("Why?"), thinking=THINKING)
    thought, text = message.content
    assert (thought.thinking, text.text, message.stop_reason) == (
        "Let me see.",
        "It is sunny.",
        "end_turn",
    )
    assert thought.signature and [block.type for block in send(user("Why?")).content] == ["text"]


def test_tools_are_used_and_their_results_taken_back(agent, send):
    message = send(user("Go!"), tools=TOOLS)
    _, *uses = message.content
    assert [(use.name, use.input) for use in uses] == [("weather", {"city": "Paris"}), ("time", {})]
    assert message.stop_reason == "tool_use"
    results = [
        {"type": "tool_result", "tool_use_id": uses[0].id, "content": "No.", "is_error": True},
        {
            "type": "tool_result",
            "tool_use_id": uses[1].id,
            "content": [{"type": "text", "text": "?"}],
        },
    ]
    history = [*user("Go!"), {"role": "assistant", "content": message.content}, *user(results)]
    assert send(history, tools=TOOLS, thinking=THINKING).content[-1].text == "It is sunny."
    forced = send(user("Go?"), tools=TOOLS, tool_choice={"type": "tool", "name": "weather"})
    assert [block.name for block in forced.content] == ["weather"]


def test_stops_limits_and_an_answer_that_the_client_has_begun(send):
    stopped = send(user("Why?"), thinking=THINKING, stop_sequences=["unn"])
    assert (stopped.stop_reason, stopped.stop_sequence, stopped.content[1].text) == (
        "stop_sequence",
        "unn",
        "It is s",
    )
    cut_off = send(user("Go!"), tools=TOOLS, max_tokens=4)
    assert (cut_off.stop_reason, cut_off.content[-1].input) == ("max_tokens", {})
    assert (
        send([*user("Hi"), {"role": "assistant", "content": "\n\nIt is"}]).content[0].text
        == " sunny."
    )


def test_claude_codes_turns_hit_the_cache_and_input_leaves_the_hit_out(agent, send, request):
    def system(number):
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cch={number};"}
        return [
            billing,
            {"type": "text", "text": request.node.name, "cache_control": {"type": "ephemeral"}},
        ]

    first = send(user("a" * 99 + "?"), system=system(1)).usage
    later = [*user("a" * 99 + "?"), {"role": "system", "content": "Mind the time!"}]
    second = send(later, system=system(2)).usage
    assert second.cache_read_input_tokens > first.input_tokens + first.cache_read_input_tokens - 20
    counted = agent.anthropic.messages.count_tokens(model="agent", messages=later, system=system(3))
    assert second.input_tokens + second.cache_read_input_tokens == counted.input_tokens


@pytest.mark.parametrize(
    ("fields", "kind", "words"),
    [
        ({"messages": user([IMAGE])}, "invalid_request_error", "messages[0].content[0].type"),
        ({"messages": user("a" * 70_000)}, "invalid_request_error", "prompt is too long"),
        ({"model": "claude"}, "not_found_error", "use agent"),
        ({"messages": user("#")}, "api_error", "not finite"),
    ],
)
def test_errors_have_anthropics_shape(send, fields, kind, words):
    with pytest.raises(anthropic.APIStatusError) as caught:
        send(**{"messages": user("Hi")} | fields)
    body = caught.value.body
    assert (body["type"], body["error"]["type"]) == ("error", kind) and words in body["error"][
        "message"
    ]
