"""The routes."""

import json
from collections.abc import Callable
from functools import partial

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from tasuki.settings import GatewayOptions
from tasuki_gateway.answer import Arrival
from tasuki_gateway.ask import ChatAsk, CompletionAsk, parse
from tasuki_gateway.errors import (
    ApiError,
    BadField,
    BadRequest,
    BodyTooLarge,
    ClientGone,
    Unauthenticated,
)
from tasuki_gateway.gateway import Gateway, arrive
from tasuki_gateway.http import openai
from tasuki_gateway.http.openai import Delivery, Json, Replies
from tasuki_gateway.http.responses import (
    AnswerResponse,
    EventStreamResponse,
    JsonResponse,
    error_response,
)
from tasuki_gateway.keys import Keys

Reader = Callable[[Json], ChatAsk | CompletionAsk]


def make_app(gateway: Gateway, options: GatewayOptions) -> Starlette:
    front = HttpFront(gateway, options)
    routes = [
        Route("/v1/chat/completions", partial(front.generate, openai.read_chat), methods=["POST"]),
        Route("/v1/completions", partial(front.generate, openai.read_completion), methods=["POST"]),
        Route("/v1/models", front.models),
        Route("/v1/models/{name:path}", front.model),
        Route("/health", front.health),
        Route("/status", front.status),
    ]
    handlers = dict.fromkeys((ApiError, HTTPException, Exception), _explain)
    guard = Middleware(RequireKey, gateway.keys)
    return Starlette(routes=routes, exception_handlers=handlers, middleware=[guard])


class RequireKey:
    """Before routing, so that a new route is guarded unless someone decides otherwise."""

    def __init__(self, app: ASGIApp, keys: Keys) -> None:
        self._app = app
        self._keys = keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        try:
            if scope["path"] != "/health":
                scope["tenant"] = self._keys.tenant(Headers(scope=scope))
        except Unauthenticated as error:
            app = error_response(error)
        await app(scope, receive, send)


class HttpFront:
    def __init__(self, gateway: Gateway, options: GatewayOptions) -> None:
        self._gateway = gateway
        self._options = options

    async def generate(self, read: Reader, request: Request) -> Response:
        arrival = arrive(request.headers.get("x-request-id"), request.scope["tenant"])
        try:
            response = await self._start(read, request, arrival)
        except ApiError as error:
            arrival.log("refused", status=error.http_status, why=str(error))
            response = error_response(error)
        response.raw_headers.append((b"x-request-id", arrival.id.encode()))
        return response

    async def models(self, request: Request) -> Response:
        listed = [openai.model_body(model, name) for name, model in self._gateway.models().items()]
        return JsonResponse({"object": "list", "data": listed})

    async def model(self, request: Request) -> Response:
        name, team = self._gateway.find_model(request.path_params["name"])
        return JsonResponse(openai.model_body(team.model, name))

    async def health(self, request: Request) -> Response:
        if self._gateway.healthy:
            return JsonResponse({"status": "ok"})
        return JsonResponse(
            {"status": "draining" if self._gateway.draining else "no decode worker is running"}, 503
        )

    async def status(self, request: Request) -> Response:
        return JsonResponse(await self._gateway.status())

    async def _start(self, read: Reader, request: Request, arrival: Arrival) -> Response:
        body = await _read_json(request, self._gateway.largest_body)
        ask, delivery = read(body), parse(body, Delivery)
        answer = await self._gateway.start(arrival, ask)
        replies = Replies.of(answer.job, isinstance(ask, ChatAsk), delivery)
        if delivery.stream:
            return EventStreamResponse(answer, replies, self._options.sse_keep_alive)
        return AnswerResponse(answer, replies)


async def _read_json(request: Request, limit: int) -> Json:
    content = bytearray()
    try:
        async for chunk in request.stream():
            content += chunk
            if len(content) > limit:
                raise BodyTooLarge(f"body: the limit is {limit} bytes", "body")
    except ClientDisconnect:
        raise ClientGone("the client left") from None
    try:
        body = json.loads(content, parse_float=_number)
    except (ValueError, RecursionError) as error:
        raise BadField("body", f"is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise BadField("body", "must be a JSON object")
    return body


def _number(text: str) -> float:
    """JSON has one kind of number, and some clients write 4 as 4.0."""
    number = float(text)
    return int(number) if number.is_integer() else number


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        body = openai.error_body(BadRequest(f"{error.detail}: {request.method} {request.url.path}"))
        return JsonResponse(body, error.status_code, error.headers)
    return error_response(error if isinstance(error, ApiError) else ApiError("internal error"))
