"""The public gRPC service's messages. A request is read as the OpenAI body that it stands for."""

from dataclasses import asdict

from tasuki.wire.convert import FINISH_TO_WIRE, stated_fields
from tasuki.wire.v1 import generation_pb2 as pb
from tasuki_gateway.apis import chat, completions
from tasuki_gateway.ask import MOST_MESSAGES, MOST_TOOLS, Ask
from tasuki_gateway.deltas import CallPart, Logprob, Piece, Said, gather
from tasuki_gateway.errors import BadField
from tasuki_gateway.fields import Json, load_json


def read(request: pb.GenerateRequest) -> Ask:
    body = stated_fields(request) | stated_fields(request.sampling)
    body |= {"stop": list(request.stop), "stop_token_ids": list(request.stop_token_ids)}
    body |= {"logit_bias": {str(token): bias for token, bias in request.logit_bias.items()}}
    body["structured_outputs"] = {
        "json_object": request.json_object,
        "regex": body.get("regex"),
        "choice": list(request.choice.values) if request.HasField("choice") else None,
    }
    match request.WhichOneof("input"):
        case "chat":
            scoring = {"logprobs": request.HasField("logprobs"), "top_logprobs": request.logprobs}
            return chat.read(body | scoring | _chat_body(request.chat))
        case "prompt_tokens":
            body["prompt"] = list(request.prompt_tokens.ids)
        case "prompts":
            listed = request.prompts.prompts
            body["prompt"] = [
                list(x.tokens.ids) if x.HasField("tokens") else x.text for x in listed
            ]
        case None:
            raise BadField("input", "one of chat, prompt, prompt_tokens and prompts is required")
    return completions.read(body, usual_limit=None)


def _chat_body(given: pb.Chat) -> Json:
    """One past a limit is enough to be refused."""
    forced = {"name": given.forced_tool} if given.HasField("forced_tool") else None
    return {
        "messages": [
            stated_fields(message)
            | {"content": message.content, "tool_calls": list(map(_past_call, message.tool_calls))}
            for message in given.messages[: MOST_MESSAGES + 1]
        ],
        "tools": [
            stated_fields(tool) | {"parameters": load_json(tool.parameters or "null", "tools")}
            for tool in given.tools[: MOST_TOOLS + 1]
        ],
        "tool_choice": forced or given.tool_choice or None,
        "parallel_tool_calls": given.parallel_tool_calls
        or not given.HasField("parallel_tool_calls"),
        "chat_template_kwargs": load_json(
            given.chat_template_kwargs or "{}", "chat_template_kwargs"
        ),
        "continue_final_message": given.continue_final_message,
    }


def _past_call(call: pb.ToolCall) -> Json:
    return {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}


def whole(id: str, piece: Piece) -> pb.GenerateResponse:
    first, *others = (_response(id, *each) for each in sorted(gather(piece.deltas).items()))
    first.other_choices.extend(others)
    return _with_summary(first, piece)


def events(id: str, piece: Piece) -> list[pb.GenerateResponse]:
    *others, last = (_response(id, *each) for each in gather(piece.deltas).items())
    return [*others, _with_summary(last, piece)]


def _response(id: str, index: int, said: Said) -> pb.GenerateResponse:
    return pb.GenerateResponse(
        id=id,
        index=index,
        text=said.text,
        reasoning=said.reasoning,
        tool_calls=map(_call, said.calls),
        logprobs=map(_logprob, said.logprobs),
        finish_reason=FINISH_TO_WIRE[said.ending.finish if said.ending else None],
    )


def _call(part: CallPart) -> pb.ToolCall:
    call = pb.ToolCall(index=part.call.index, arguments=part.arguments)
    if part.opens:
        call.id, call.name = part.call.id, part.call.tool.name
    return call


def _logprob(each: Logprob) -> pb.Logprob:
    rivals = map(_logprob, each.rivals)
    return pb.Logprob(token=each.token, text=each.spelling, logprob=each.value, top=rivals)


def _with_summary(response: pb.GenerateResponse, piece: Piece) -> pb.GenerateResponse:
    if piece.summary:
        response.usage.CopyFrom(pb.Usage(**asdict(piece.summary.usage)))
        response.timings.CopyFrom(pb.Timings(**asdict(piece.summary.timings)))
    return response
