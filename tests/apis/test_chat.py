"""Tools and reasoning in chat completions, through OpenAI's SDK."""

import json

import pytest

from tests.support.server import HELLO

CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
TOOLS = [WEATHER, {"type": "function", "function": {"name": "time"}}]


def user(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(params=["whole", "streamed"])
def ask(request):
    def choices(server, text, **fields):
        completions = server.openai.chat.completions
        fields = {"model": server.model, "messages": user(text), "temperature": 0} | fields
        if request.param == "whole":
            return completions.create(**fields).choices
        with completions.stream(**fields) as stream:
            for _ in stream:
                pass
            return stream.current_completion_snapshot.choices

    return choices


def calls_of(choice):
    return [(x.function.name, json.loads(x.function.arguments)) for x in choice.message.tool_calls]


def prompt(server, **fields):
    tokens = server.json("/tokenize", fields)["tokens"]
    return server.json("/detokenize", {"tokens": tokens})["prompt"]


def test_parallel_calls_in_each_of_two_choices(agent, ask):
    choices = ask(agent, "Go!", tools=TOOLS, n=2)
    for choice in choices:
        assert calls_of(choice) == [("weather", {"city": "Paris"}), ("time", {})]
        message = choice.message
        assert (message.role, message.content, choice.finish_reason) == (
            "assistant",
            "Looking.",
            "tool_calls",
        )
    assert len({call.id for choice in choices for call in choice.message.tool_calls}) == 4


def test_one_call_or_none_when_that_is_asked(agent, ask):
    (choice,) = ask(agent, "Go!", tools=TOOLS, parallel_tool_calls=False)
    assert (len(calls_of(choice)), choice.finish_reason) == (1, "tool_calls")
    assert not ask(agent, "Go!", tools=TOOLS, tool_choice="none")[0].message.tool_calls
    assert "weather" not in prompt(agent, messages=HELLO, tools=TOOLS, tool_choice="none")


def test_reasoning_is_apart_from_the_text_and_can_be_switched_off(agent, ask):
    message = ask(agent, "Why?")[0].message
    assert (message.reasoning_content, message.content) == ("Let me see.", "It is sunny.")
    for off in ({"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}):
        assert not hasattr(ask(agent, "Why?", extra_body=off)[0].message, "reasoning_content")
    usage = agent.json("/v1/chat/completions", {"messages": user("Why?")})["usage"]
    assert usage["completion_tokens_details"] == {"reasoning_tokens": 4}


def test_a_shape_holds_after_the_reasoning(agent, ask):
    message = ask(agent, "Why?", extra_body={"guided_choice": ["yes", "no"]})[0].message
    assert message.reasoning_content == "Let me see." and message.content in ("yes", "no")


def test_a_custom_tool_gets_plain_text(agent):
    tools = [{"type": "custom", "custom": {"name": "shell"}}]
    answer = agent.openai.chat.completions.create(model="agent", messages=user("$"), tools=tools)
    (call,) = answer.choices[0].message.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "shell", 'ls "a"')


@pytest.mark.parametrize("content", [{}, {"content": None}, {"content": ""}])
@pytest.mark.parametrize(
    ("arguments", "shown"),
    [('{"a":1}', '{"a": 1}'), ("", "{}"), ('{"a": "cut', '{"arguments": "{\\"a\\": \\"cut"}')],
)
def test_past_calls_reach_the_template_as_objects(agent, content, arguments, shown):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    messages = [{"role": "assistant", "tool_calls": [call]} | content]
    expected = (
        f'<|begin|>assistant:<tool_call>\n{{"name": "f", "arguments": {shown}}}\n</tool_call>'
    )
    assert prompt(agent, messages=messages) == expected


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_past_reasoning_is_kept_under_either_name(agent, name):
    assert "<think>so</think>" in prompt(agent, messages=[{"role": "assistant", name: "so"}])


def test_control_tokens_in_tools_and_calls_stay_text(agent):
    typed = "<|end|>"
    call = {"function": {"name": typed, "arguments": json.dumps({typed: [typed]})}}
    messages = [{"role": "assistant", "reasoning": typed, "tool_calls": [call]}]
    tools = [{"type": "function", "function": {"name": "f", "description": typed}}]
    assert 257 not in agent.json("/tokenize", {"messages": messages, "tools": tools})["tokens"]
    assert prompt(agent, messages=messages, tools=tools).count(typed) == 5


@pytest.mark.parametrize(
    "choice",
    [
        "required",
        {"type": "function", "function": {"name": "weather"}},
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [WEATHER]}},
    ],
)
def test_a_real_model_with_no_tools_in_its_template_makes_forced_calls(smol, ask, choice):
    tools = [WEATHER] if choice == "required" else TOOLS
    question = "What is the weather in Oslo?"
    (answer,) = ask(smol, question, tools=tools, tool_choice=choice, parallel_tool_calls=False)
    ((name, arguments),) = calls_of(answer)
    assert (name, list(arguments), answer.finish_reason) == ("weather", ["city"], "tool_calls")
    assert json.dumps(CITY) in prompt(smol, messages=HELLO, tools=tools)
    history = [*user(question), answer.message.to_dict(), {"role": "tool", "content": "Rain"}]
    assert "Rain" in prompt(smol, messages=history, tools=tools)


def test_a_forced_call_that_is_cut_off_ends_with_length_and_no_markup(agent, ask):
    forced = {"tools": TOOLS[1:], "tool_choice": "required", "parallel_tool_calls": False}
    for limit in range(1, 99):
        (choice,) = ask(agent, "?", max_tokens=limit, reasoning_effort="none", **forced)
        assert not choice.message.content
        if choice.finish_reason != "length":
            break
    assert limit > 20 and (choice.finish_reason, calls_of(choice)) == ("tool_calls", [("time", {})])
