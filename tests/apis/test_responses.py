"""The Responses API, through OpenAI's SDK."""

import openai
import pytest

from tests.apis.test_chat import CITY

TOOLS = [
    {"type": "function", "name": "weather", "parameters": CITY},
    {"type": "function", "name": "time", "parameters": None},
    {"type": "custom", "name": "shell", "format": {"type": "grammar", "definition": "start: /.*/"}},
    {"type": "namespace", "name": "files", "tools": [{"type": "function", "name": "list"}]},
    {"type": "web_search"},
]


@pytest.fixture(params=["whole", "streamed"])
def respond(request, agent):
    def response(input, **fields):
        if request.param == "whole":
            return agent.openai.responses.create(model="agent", input=input, **fields)
        with agent.openai.responses.stream(model="agent", input=input, **fields) as stream:
            return stream.get_final_response()

    return response


def test_reasoning_and_text_are_items(respond):
    response = respond(
        "Why?", instructions="Be brief.", store=False, include=["reasoning.encrypted_content"]
    )
    assert [item.type for item in response.output] == ["reasoning", "message"]
    assert (response.output[0].content[0].text, response.output_text) == (
        "Let me see.",
        "It is sunny.",
    )
    assert (response.status, response.usage.output_tokens_details.reasoning_tokens) == (
        "completed",
        4,
    )


def test_logprobs_are_those_of_the_text(respond):
    (part,) = respond("Why?", top_logprobs=1).output[1].content
    assert [each.token for each in part.logprobs] == ["\n\nIt is", " sunny."]


def test_every_kind_of_tool_that_codex_sends(respond):
    _, weather, time = respond("Go!", tools=TOOLS).output
    assert [(x.name, x.arguments, x.status) for x in (weather, time)] == [
        ("weather", '{"city": "Paris"}', "completed"),
        ("time", "{}", "completed"),
    ]
    (shell,) = respond("$", tools=TOOLS).output
    assert (shell.type, shell.name, shell.input) == ("custom_tool_call", "shell", 'ls "a"')
    (listing,) = respond("%", tools=TOOLS).output
    assert (listing.namespace, listing.name) == ("files", "list")


def test_its_own_output_sent_back_is_the_prompt_that_the_chat_api_makes(agent):
    create, history = agent.openai.responses.create, [{"role": "developer", "content": "Why?"}]
    history += create(model="agent", input=history).output[:1]
    history += create(model="agent", input="Go!", tools=TOOLS).output
    history.append(
        {"type": "function_call_output", "call_id": history[-1].call_id, "output": "Why?"}
    )
    calls = [{"function": {"name": x.name, "arguments": x.arguments}} for x in history[3:5]]
    messages = [
        {"role": "system", "content": "Why?"},
        {
            "role": "assistant",
            "content": "Looking.",
            "reasoning": "Let me see.",
            "tool_calls": calls,
        },
        {"role": "tool", "content": "Why?"},
    ]
    count = agent.json("/v1/chat/completions", {"messages": messages})["usage"]["prompt_tokens"]
    usage = create(model="agent", input=history).usage
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (
        count,
        (count - 1) // 16 * 16,
    )


def test_each_item_is_announced_then_grows_and_is_finished(agent):
    events = list(
        agent.openai.responses.create(model="agent", input="Go!", tools=TOOLS, stream=True)
    )
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    for index, item in enumerate(events[-1].response.output):
        added, *middle, done = (x for x in events if getattr(x, "output_index", None) == index)
        assert (added.type, added.item.id, done.item) == (
            "response.output_item.added",
            item.id,
            item,
        )
        assert {event.item_id for event in middle} == {item.id}
        grown = "".join(event.delta for event in middle if event.type.endswith(".delta"))
        assert grown == (item.content[0].text if item.type == "message" else item.arguments)


def test_an_answer_that_is_cut_off_or_fails_says_so(agent):
    fields = {"model": "agent", "input": "Go!", "tools": TOOLS, "max_output_tokens": 4}
    *_, last = agent.openai.responses.create(stream=True, **fields)
    assert (last.type, last.response.output[-1].status) == ("response.incomplete", "incomplete")
    assert agent.openai.responses.create(**fields).incomplete_details.reason == "max_output_tokens"
    with pytest.raises(openai.APIError, match="not finite"):
        list(agent.openai.responses.create(model="agent", input="#", stream=True))
    assert agent.events("/v1/responses", model="agent", input="#")[-1]["type"] == "response.failed"
