"""The replies of Anthropic's POST /v1/messages."""

from dataclasses import asdict
from typing import Any

from tasuki.request import Finish
from tasuki_gateway.answer import Answer
from tasuki_gateway.apis import messages_input
from tasuki_gateway.apis.blocks import Blocks
from tasuki_gateway.apis.interface import Api
from tasuki_gateway.ask import Ask, parse_arguments
from tasuki_gateway.deltas import Delta, Ending, Kind, Summary, Usage
from tasuki_gateway.errors import ApiError
from tasuki_gateway.fields import Json

STOP_REASONS = {Finish.STOP: "end_turn", Finish.LENGTH: "max_tokens", Finish.TOOL_CALLS: "tool_use"}
ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
SIGNATURE = "unsigned"  # clients insist on one. We take back any thinking, so it proves nothing


class MessageReplies(Blocks):
    def __init__(self, answer: Answer, ask: Ask, body: Json) -> None:
        super().__init__()
        self._answer = answer
        self._content: list[Json] = []

    def failure(self, error: ApiError) -> list[Json]:
        return [error_body(error)]

    def _about_block(self, type: str, **fields: Any) -> None:
        self._events.append(
            {"type": f"content_block_{type}", "index": len(self._content), **fields}
        )

    def _start(self) -> None:
        """With the first token, by when it is known how much was cached."""
        self._reply = {
            "id": f"msg_{self._answer.arrival.id}",
            "type": "message",
            "role": "assistant",
            "model": self._answer.model,
            "content": [],
            "usage": _usage(self._answer.usage),
        } | dict.fromkeys(("stop_reason", "stop_sequence", "stop_details", "container"))
        self._events.append({"type": "message_start", "message": self._reply})

    def _begin(self, first: Delta) -> None:
        self._about_block("start", content_block=_block(first, ""))

    def _grow(self, first: Delta, delta: Delta) -> None:
        kind, key = ("thinking",) * 2 if first.kind is Kind.REASONING else ("text",) * 2
        if first.call:
            kind, key = "input_json", "partial_json"
        self._about_block("delta", delta={"type": f"{kind}_delta", key: delta.text})

    def _close(self, first: Delta, text: str, ending: Ending | None) -> None:
        if first.kind is Kind.REASONING:
            self._about_block("delta", delta={"type": "signature_delta", "signature": SIGNATURE})
        self._about_block("stop")
        self._content.append(_block(first, text))

    def _finish(self, ending: Ending, summary: Summary) -> None:
        reason = "stop_sequence" if ending.stop else STOP_REASONS[ending.finish]
        stop = {
            "stop_reason": reason,
            "stop_sequence": ending.stop,
            "stop_details": None,
            "container": None,
        }
        totals = {"usage": _usage(summary.usage), "timings": asdict(summary.timings)}
        self._reply = self._reply | stop | totals | {"content": self._content}
        self._events += {"type": "message_delta", "delta": stop} | totals, {"type": "message_stop"}


def _block(first: Delta, text: str) -> Json:
    if call := first.call:
        use = {"id": call.id, "name": call.tool.name, "input": parse_arguments(text) or {}}
        return {"type": "tool_use", **use, "caller": {"type": "direct"}}
    if first.kind is Kind.REASONING:
        return {"type": "thinking", "thinking": text, "signature": text and SIGNATURE}
    return {"type": "text", "text": text, "citations": None}


def _usage(usage: Usage) -> Json:
    """Unlike OpenAI's, this count of input leaves out what was cached."""
    unused = "cache_creation", "inference_geo", "server_tool_use", "service_tier"
    return dict.fromkeys((*unused, "output_tokens_details")) | {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }


def error_body(error: ApiError) -> Json:
    kind = ERROR_TYPES.get(error.http_status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}, "request_id": None}


API = Api(messages_input.read, MessageReplies, error_body, named_events=True)
