"""Valid requests to every route, and ways to spoil them that keep most of their structure."""

import copy
import functools
import json
import math

from google.protobuf.descriptor import FieldDescriptor

from tasuki.wire.v1 import generation_pb2 as pb

PRIVATE = "zebra"  # is in texts, keys and patterns, and so must not be in any log
SCHEMA = {
    "type": "object",
    "properties": {
        PRIVATE: {"type": "string", "pattern": f"^{PRIVATE}[a-c]+$", "maxLength": 9},
        "unit": {"type": ["string", "null"], "enum": ["C", None]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "either": {"anyOf": [{"$ref": "#/$defs/flags"}, {"type": "null"}]},
    },
    "required": ["days"],
    "$defs": {"flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}},
}
FUNCTION = {"name": "weather", "description": PRIVATE, "parameters": SCHEMA, "strict": False}
ARGUMENTS = {PRIVATE: [1, {"a": None}]}
PAST = {"name": "weather", "arguments": json.dumps(ARGUMENTS)}
OPTIONS = {"model": "agent", "max_tokens": 9, "min_tokens": 1, "seed": 1, "stop": [PRIVATE]}
OPTIONS |= {"temperature": 0.5, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "priority": 0}
OPTIONS |= {"repetition_penalty": 1.1, "logit_bias": {"65": 1}, "stop_token_ids": [66]}
OPTIONS |= {"stream_options": {"include_usage": True}, "ignore_eos": False}
CHAT = {
    "messages": [
        {"role": "developer", "content": [{"type": "text", "text": PRIVATE}]},
        {"role": "user", "content": PRIVATE},
        {"role": "assistant", "reasoning": "a", "tool_calls": [{"id": "c", "function": PAST}]},
        {"role": "tool", "tool_call_id": "c", "content": PRIVATE},
        {"role": "user", "content": "!"},
    ],
    "tools": [{"function": FUNCTION}, {"type": "custom", "custom": {"name": "shell"}}],
    "chat_template_kwargs": {"enable_thinking": True},
    "reasoning_effort": "low",
}
RESPONSES = {
    "instructions": PRIVATE,
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": PRIVATE}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}]},
        {"type": "function_call", "call_id": "c", "namespace": "files"} | PAST,
        {"type": "function_call_output", "call_id": "c", "output": PRIVATE},
        {"role": "user", "content": "$"},
    ],
    "tools": [
        {"type": "namespace", "name": "files", "tools": [FUNCTION]},
        {"type": "custom", "name": "shell", "format": {"type": "grammar", "grammar": PRIVATE}},
    ],
    "reasoning": {"effort": "low"},
    "top_logprobs": 2,
}
USE = {"type": "tool_use", "id": "c", "name": "weather", "input": ARGUMENTS}
MESSAGES = {
    "system": [{"type": "text", "text": PRIVATE}],
    "messages": [
        {"role": "user", "content": PRIVATE},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}, USE]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "?"}]},
    ],
    "tools": [{"name": "weather", "input_schema": SCHEMA, "strict": True}],
    "thinking": {"type": "enabled"},
    "stop_sequences": ["sunny"],
}
FORMAT = {"type": "json_schema", "schema": SCHEMA}
ALLOWED = {"type": "allowed_tools", "mode": "required", "tools": [{"name": "weather"}]}
VALID = [
    ("/v1/chat/completions", CHAT | {"n": 2, "logprobs": True, "top_logprobs": 2}),
    ("/v1/chat/completions", CHAT | {"tool_choice": "required", "parallel_tool_calls": False}),
    ("/v1/chat/completions", CHAT | {"tool_choice": ALLOWED}),
    ("/v1/chat/completions", {"messages": CHAT["messages"], "response_format": FORMAT}),
    ("/v1/completions", {"prompt": [PRIVATE, [65, 66]], "echo": True, "logprobs": 2, "n": 2}),
    ("/v1/completions", {"prompt": PRIVATE, "guided_regex": f"({PRIVATE}|[a-c]{{2,5}})+"}),
    ("/v1/completions", {"prompt": [65], "structured_outputs": {"choice": [PRIVATE, "b"]}}),
    ("/v1/responses", RESPONSES),
    ("/v1/responses", RESPONSES | {"text": {"format": FORMAT}, "tool_choice": "required"}),
    ("/v1/messages", MESSAGES | {"tool_choice": {"type": "tool", "name": "weather"}}),
    ("/v1/messages", MESSAGES | {"output_config": {"format": FORMAT}}),
    ("/v1/messages/count_tokens", MESSAGES),
    ("/tokenize", CHAT),
    ("/tokenize", {"prompt": PRIVATE, "add_special_tokens": False}),
    ("/detokenize", {"tokens": [65, 200, 257]}),
]

NUMBERS = [0, 1, -1, 2, 20, 255, 288, 2**31 - 1, 2**31, 2**32, 2**63, -(2**63), 2**64, 10**400]
NUMBERS += [0.5, -0.0, 1e-40, 5e-324, 1e18, 1e308, -1e308, math.nan, math.inf, -math.inf]
TEXTS = ["", " ", "\0", "\n", "\x7f", "\ud83d", "\udc00a", "é🌶", "\u2028", "\ufdd0", "a" * 3000]
TEXTS += ["(", "[", "\\", "/", '"', "{", "^", "$", "a{999999999}", "(?i)a", "(" * 3000, "{{ x }}"]
TEXTS += ["<|end|>", '<|"|>', "<tool_call>", "</think>", "#", "#/$defs/flags", "#/properties"]
TEXTS += ["system", "assistant", "tool", "none", "auto", "function", "custom", "namespace", "text"]
TEXTS += ["object", "array", "string", "number", "integer", "null", "date", "json_object", "{}"]
KEYS = ["type", "enum", "const", "$ref", "anyOf", "allOf", "oneOf", "not", "items", "prefixItems"]
KEYS += ["properties", "patternProperties", "additionalProperties", "required", "pattern", "format"]
KEYS += ["minLength", "maxLength", "minItems", "maxItems", "minimum", "maximum", "multipleOf"]
KEYS += ["$defs", "$id", "$schema", "x-guidance", "minProperties", "exclusiveMaximum", "strict"]
KEYS += ["role", "content", "name", "tool_calls", "continue_final_message", "echo", "n", "\ud83d"]
HEADERS = ["Host", "Content-Type", "Content-Encoding", "Authorization", "X-Api-Key", "Expect"]
HEADERS += ["X-Request-Id", "traceparent", "Upgrade", "Connection", "Accept", "X-Forwarded-For"]
HEADER_VALUES = ["", "[", "a:b:c", "\xff\xfe", "a" * 9000, "00-" + "0" * 32, "upgrade", "gzip"]


def _places(value):
    """Every container within it, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def _other(old, places, rng):
    """Most often of the same type, since that gets further."""
    if isinstance(old, str) and rng.random() < 0.6:
        at = rng.randint(0, len(old))
        return rng.choice([rng.choice(TEXTS), old[:at] + rng.choice(TEXTS) + old[at:], old[:at]])
    if isinstance(old, int | float) and rng.random() < 0.6:
        return not old if isinstance(old, bool) else rng.choice(NUMBERS)
    container, key = rng.choice(places)
    wrap = rng.choice([lambda x, _: [x], lambda x, _: {"items": x}, lambda x, _: {"anyOf": [x]}])
    nested = functools.reduce(wrap, range(rng.choice([1, 1, 25, 58, 70])), old)
    plain = rng.choice([None, True, False, [], {}, [old] * 3, {PRIVATE: old}])
    ways = rng.choice(NUMBERS), rng.choice(TEXTS), container[key], nested, plain, plain
    return json.loads(json.dumps(rng.choice(ways)))


def spoilt(value, rng):
    value = json.loads(json.dumps(value))
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        if not (places := list(_places(value))):
            break
        (container, key), way = rng.choice(places), rng.random()
        if way < 0.1:
            del container[key]
        elif way < 0.35 and isinstance(container, dict):
            container[rng.choice(KEYS)] = _other(rng.choice([1, "a", {}]), places, rng)
        else:
            container[key] = _other(container[key], places, rng)
    return value


def spoilt_request(rng):
    route, body = rng.choice(VALID)
    body = body | {"stream": rng.random() < 0.5}
    body = spoilt(OPTIONS | body, rng) if rng.random() < 0.3 else OPTIONS | spoilt(body, rng)
    limit = body.get("max_tokens")
    if limit is None or (isinstance(limit, int | float) and limit > 300):
        body["max_completion_tokens"] = 9  # or a valid request could take minutes
    return route, body


def spoilt_bytes(content, rng):
    at = rng.randint(0, len(content))
    graft = rng.choice([b"", rng.randbytes(2), b"[" * 2000, b"9" * 5000, b"\\u", b"\xed\xa0\xbd"])
    return content[:at] + graft + rng.choice([b"", content[at:], content[at + 1 :]])


def odd_headers(rng):
    return {name: rng.choice(HEADER_VALUES) for name in rng.sample(HEADERS, 2)}


_CHAT = {
    "messages": [
        {"role": "assistant", "reasoning": "a", "tool_calls": [{"id": "c"} | PAST]},
        {"role": "tool", "tool_call_id": "c", "content": f"{PRIVATE}!"},
    ],
    "tools": [FUNCTION | {"parameters": json.dumps(SCHEMA)}],
    "chat_template_kwargs": json.dumps(ARGUMENTS),
}
VALID_MESSAGES = [
    pb.GenerateRequest(chat=_CHAT, n=2, logprobs=2, stop=[PRIVATE]),
    pb.GenerateRequest(chat=_CHAT | {"forced_tool": "weather"}),
    pb.GenerateRequest(prompt=PRIVATE, json_schema=json.dumps(SCHEMA)),
    pb.GenerateRequest(prompt_tokens={"ids": [65]}, regex=PRIVATE, logit_bias={65: 1}),
    pb.GenerateRequest(prompts={"prompts": [{"text": PRIVATE}]}, echo=True, logprobs=1),
]


def spoilt_message(rng):
    message = copy.deepcopy(rng.choice(VALID_MESSAGES))
    for _ in range(rng.randint(1, 2)):
        _spoil_field(message, rng)
    message.max_tokens = min(message.max_tokens or 9, 20)
    return message


def _spoil_field(message, rng):
    stated = [field for field, _ in message.ListFields()]
    field = rng.choice(rng.choice([stated or message.DESCRIPTOR.fields, message.DESCRIPTOR.fields]))
    old = getattr(message, field.name)
    try:
        if field.name == "logit_bias":
            old[rng.choice(NUMBERS)] = rng.choice(NUMBERS)
        elif field.message_type:
            _spoil_field(rng.choice([*old] or [old.add()]) if field.is_repeated else old, rng)
        elif field.is_repeated:
            old.append(rng.choice(TEXTS if field.type == FieldDescriptor.TYPE_STRING else NUMBERS))
        elif isinstance(old, str) and old.startswith('{"') and old.endswith("}}"):
            setattr(message, field.name, json.dumps(spoilt(json.loads(old), rng)))
        else:
            setattr(message, field.name, rng.choice(TEXTS if isinstance(old, str) else NUMBERS))
    except (ValueError, TypeError, OverflowError):  # protobuf cannot carry that value
        message.ClearField(field.name)
