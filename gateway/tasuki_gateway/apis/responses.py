"""The replies of POST /v1/responses."""

import itertools
import time
from dataclasses import asdict
from typing import Any

from tasuki.request import Finish
from tasuki_gateway.answer import Answer
from tasuki_gateway.apis import openai, responses_input
from tasuki_gateway.apis.blocks import Blocks
from tasuki_gateway.apis.interface import Api
from tasuki_gateway.ask import Ask, Chat, Tool
from tasuki_gateway.deltas import Call, Delta, Ending, Kind, Summary
from tasuki_gateway.errors import ApiError
from tasuki_gateway.fields import Json


class ResponseReplies(Blocks):
    def __init__(self, answer: Answer, ask: Ask, body: Json) -> None:
        super().__init__()
        self._id = answer.arrival.id
        self._numbers = itertools.count()
        self._output: list[Json] = []
        self._logprobs: list[Json] = []
        self._reply = _opening(answer, ask, body)

    def failure(self, error: ApiError) -> list[Json]:
        """The SDK raises on the first of these, and Codex reads the second."""
        if not self._started:
            self._start()
        detail = openai.error_body(error)["error"]
        self._say("error", error=detail, message=str(error), code=error.code, param=error.param)
        problem = {"code": error.code or error.type, "message": str(error)}
        failed = {"status": "failed", "error": problem, "output": self._output}
        self._say("response.failed", response=self._reply | failed)
        return self._take_events()

    def _say(self, type: str, **fields: Any) -> None:
        self._events.append({"type": type, "sequence_number": next(self._numbers), **fields})

    def _about_item(self, type: str, **fields: Any) -> None:
        self._say(
            f"response.{type}", item_id=self._item_id, output_index=len(self._output), **fields
        )

    @property
    def _item_id(self) -> str:
        return f"item_{self._id}_{len(self._output)}"

    def _start(self) -> None:
        self._say("response.created", response=self._reply)
        self._say("response.in_progress", response=self._reply)

    def _begin(self, first: Delta) -> None:
        self._logprobs = []
        item = self._item(first, None, "in_progress")
        self._say("response.output_item.added", output_index=len(self._output), item=item)
        if not first.call:
            self._about_item("content_part.added", content_index=0, part=self._part(first, ""))

    def _grow(self, first: Delta, delta: Delta) -> None:
        if first.call:
            self._about_item(f"{_arguments(first.call)[0]}.delta", delta=delta.text)
        elif first.kind is Kind.REASONING:
            self._about_item("reasoning_text.delta", content_index=0, delta=delta.text)
        else:
            self._logprobs += (logprobs := list(map(openai.logprob_body, delta.logprobs)))
            self._about_item(
                "output_text.delta", content_index=0, delta=delta.text, logprobs=logprobs
            )

    def _close(self, first: Delta, text: str, ending: Ending | None) -> None:
        if first.call:
            event, key = _arguments(first.call)
            self._about_item(f"{event}.done", name=first.call.tool.name, **{key: text})
        else:
            part = self._part(first, text)
            self._about_item(
                f"{part['type']}.done", content_index=0, text=text, logprobs=self._logprobs
            )
            self._about_item("content_part.done", content_index=0, part=part)
        whole = not ending or ending.finish in (
            Finish.TOOL_CALLS,
            None if first.call else Finish.STOP,
        )
        item = self._item(first, text, "completed" if whole else "incomplete")
        self._say("response.output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)

    def _finish(self, ending: Ending, summary: Summary) -> None:
        usage, cut_off = summary.usage, ending.finish is Finish.LENGTH
        self._reply = self._reply | {
            "status": "incomplete" if cut_off else "completed",
            "completed_at": None if cut_off else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
            "output": self._output,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
            "timings": asdict(summary.timings),
        }
        self._say(f"response.{self._reply['status']}", response=self._reply)

    def _item(self, first: Delta, text: str | None, status: str) -> Json:
        item: Json = {"id": self._item_id, "status": status}
        if call := first.call:
            kind = "custom_tool_call" if call.tool.custom else "function_call"
            item |= {"type": kind, "call_id": call.id, _arguments(call)[1]: text or ""}
            return item | _named(call.tool)
        item["content"] = [] if text is None else [self._part(first, text)]
        if first.kind is Kind.REASONING:
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _part(self, first: Delta, text: str) -> Json:
        if first.kind is Kind.REASONING:
            return {"type": "reasoning_text", "text": text}
        return {
            "type": "output_text",
            "text": text,
            "annotations": [],
            "logprobs": [*self._logprobs],
        }


def _arguments(call: Call) -> tuple[str, str]:
    """The name of their events, and of their field."""
    if call.tool.custom:
        return "custom_tool_call_input", "input"
    return "function_call_arguments", "arguments"


def _named(tool: Tool) -> Json:
    return {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})


def _opening(answer: Answer, ask: Ask, body: Json) -> Json:
    """A response repeats its request, as that was understood."""
    assert isinstance(ask.input, Chat)
    sampling, choice = answer.groups[0][0].request.sampling, ask.input.tool_choice
    tools = [
        {
            "type": "function",
            "description": x.description,
            "parameters": x.parameters,
            "strict": x.strict,
        }
        | _named(x)
        for x in ask.input.tools
    ]
    format: Json = {"type": "text"}
    if ask.shape and ask.shape.kind == "json":
        format = {"type": "json_schema", "name": "", "description": None, "strict": True}
        format["schema"] = ask.shape.value
    unset = "completed_at", "incomplete_details", "previous_response_id", "error", "usage"
    unused = "reasoning", "max_tool_calls", "safety_identifier", "prompt_cache_key"
    return dict.fromkeys(unset + unused) | {
        "id": f"resp_{answer.arrival.id}",
        "object": "response",
        "created_at": int(time.time()),
        "status": "in_progress",
        "model": answer.model,
        "output": [],
        "instructions": body.get("instructions"),
        "tools": tools,
        "tool_choice": choice.mode,
        "parallel_tool_calls": choice.parallel,
        "text": {"format": format},
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "top_logprobs": ask.logprobs or 0,
        "max_output_tokens": ask.options.max_tokens and answer.groups[0][0].request.max_tokens,
        "truncation": "disabled",
        "store": False,
        "background": False,
        "service_tier": "default",
        "metadata": {},
    }


API = Api(responses_input.read, ResponseReplies, openai.error_body, named_events=True)
