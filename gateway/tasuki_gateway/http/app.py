"""The routes."""

from collections.abc import Awaitable, Callable
from functools import partial

from msgspec import Struct
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from tasuki.monitoring.exposition import CONTENT_TYPE
from tasuki.monitoring.sharing import Collect
from tasuki.settings import GatewayOptions
from tasuki_gateway.apis import chat, completions, messages, messages_input, openai, responses
from tasuki_gateway.apis.interface import Api
from tasuki_gateway.arrival import Arrival
from tasuki_gateway.ask import Ask
from tasuki_gateway.errors import (
    ApiError,
    BadRequest,
    Unauthenticated,
)
from tasuki_gateway.fields import Json, parse
from tasuki_gateway.gateway import Gateway
from tasuki_gateway.http.bodies import read_json
from tasuki_gateway.http.page import page_routes
from tasuki_gateway.http.sending import (
    AnswerResponse,
    EventStreamResponse,
    JsonResponse,
    error_response,
)

Endpoint = Callable[[Request], Awaitable[Response]]

APIS = {
    "/v1/chat/completions": chat.API,
    "/v1/completions": completions.API,
    "/v1/responses": responses.API,
    "/v1/messages": messages.API,
}


def make_app(gateway: Gateway, options: GatewayOptions, collect: Collect) -> Starlette:
    front = HttpFront(gateway, options)
    posts: dict[str, Endpoint] = {
        **{path: partial(front.generate, api) for path, api in APIS.items()},
        "/v1/messages/count_tokens": front.count_tokens,
        "/tokenize": front.tokenize,
        "/detokenize": front.detokenize,
    }
    gets: dict[str, Endpoint] = {
        "/tokenizer_info": front.tokenizer_info,
        "/v1/models": front.models,
        "/v1/models/{name:path}": front.model,
        "/status": front.status,
        "/metrics": partial(_metrics, collect),
    }
    routes = [
        Route(path, partial(front.explaining, path, endpoint), methods=[method])
        for method, endpoints in (("POST", posts), ("GET", gets))
        for path, endpoint in endpoints.items()
    ]
    handlers = {HTTPException: _no_such_route}
    public = [Route("/health", front.health), *page_routes()]
    guard = Middleware(RequireKey, gateway, {route.path for route in public})
    return Starlette(routes=routes + public, exception_handlers=handlers, middleware=[guard])


class RequireKey:
    """Before routing, so that a new route is guarded unless someone decides otherwise."""

    def __init__(self, app: ASGIApp, gateway: Gateway, public_paths: set[str]) -> None:
        self._app = app
        self._public_paths = public_paths
        self._gateway = gateway

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        try:
            if scope["path"] not in self._public_paths:
                scope["tenant"] = self._gateway.keys.tenant(Headers(scope=scope))
        except Unauthenticated as error:
            self._gateway.metrics.refused(error)
            app = error_response(_api_at(scope["path"]), error)
        await app(scope, receive, send)


class Tokens(Struct):
    tokens: list[int]
    model: str = ""


class HttpFront:
    def __init__(self, gateway: Gateway, options: GatewayOptions) -> None:
        self._gateway = gateway
        self._options = options

    async def explaining(self, path: str, endpoint: Endpoint, request: Request) -> Response:
        """A request that asks for no answer is recorded only if the fault is ours."""
        try:
            return await endpoint(request)
        except ApiError as error:
            return error_response(_api_at(path), error)
        except Exception as error:
            arrival = _arrival(path, request)
            told = self._gateway.refuse(arrival, error)
            return _with_id(error_response(_api_at(path), told), arrival)

    async def generate(self, api: Api, request: Request) -> Response:
        arrival = _arrival(request.scope["path"], request)
        try:
            response = await self._start(api, request, arrival)
        except Exception as error:
            response = error_response(api, self._gateway.refuse(arrival, error))
        return _with_id(response, arrival)

    async def count_tokens(self, request: Request) -> Response:
        ask = await read_json(request, self._gateway, messages_input.read_uncapped)
        with self._gateway.using(ask.options.model, tenant := request.scope["tenant"]) as model:
            return JsonResponse({"input_tokens": len(await model.tokenize(ask, tenant))})

    async def tokenize(self, request: Request) -> Response:
        ask = await read_json(request, self._gateway, _chat_or_prompt)
        with self._gateway.using(ask.options.model, tenant := request.scope["tenant"]) as model:
            tokens = await model.tokenize(ask, tenant)
        return JsonResponse(
            {"count": len(tokens), "max_model_len": model.context, "tokens": tokens}
        )

    async def detokenize(self, request: Request) -> Response:
        given = await read_json(request, self._gateway, partial(parse, shape=Tokens))
        with self._gateway.using(given.model, tenant := request.scope["tenant"]) as model:
            return JsonResponse({"prompt": await model.detokenize(given.tokens, "tokens", tenant)})

    async def tokenizer_info(self, request: Request) -> Response:
        _, team = self._gateway.fleet.find_model(request.query_params.get("model", ""))
        return JsonResponse(team.model.special_tokens)

    async def models(self, request: Request) -> Response:
        served = self._gateway.fleet.models()
        listed = [openai.model_body(model, name) for name, model in served.items()]
        return JsonResponse({"object": "list", "data": listed})

    async def model(self, request: Request) -> Response:
        name, team = self._gateway.fleet.find_model(request.path_params["name"])
        return JsonResponse(openai.model_body(team.model, name))

    async def health(self, request: Request) -> Response:
        if self._gateway.healthy:
            return JsonResponse({"status": "ok"})
        return JsonResponse(
            {"status": "draining" if self._gateway.draining else "no decode worker is running"}, 503
        )

    async def status(self, request: Request) -> Response:
        return JsonResponse(await self._gateway.status())

    async def _start(self, api: Api, request: Request, arrival: Arrival) -> Response:
        body, ask = await read_json(request, self._gateway, lambda body: (body, api.read(body)))
        delivery = parse(body, openai.Delivery)
        answer = await self._gateway.start(arrival, ask)
        try:
            replies = api.replies(answer, ask, body)
        except Exception as error:
            return error_response(api, answer.fail(error))
        if delivery.stream:
            return EventStreamResponse(answer, api, replies, self._options.sse_keep_alive)
        return AnswerResponse(answer, api, replies)


def _chat_or_prompt(body: Json) -> Ask:
    return chat.read(body) if body.get("messages") else completions.read(body)


async def _metrics(collect: Collect, request: Request) -> Response:
    return Response(await collect(), media_type=CONTENT_TYPE)


def _api_at(path: str) -> Api:
    """For the shape of its errors."""
    return messages.API if path.startswith("/v1/messages") else chat.API


def _arrival(path: str, request: Request) -> Arrival:
    return Arrival(f"{request.method} {path}", request.headers, request.scope["tenant"])


def _with_id(response: Response, arrival: Arrival) -> Response:
    response.raw_headers.append((b"x-request-id", arrival.id.encode()))
    return response


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.scope["path"]
    body = _api_at(path).error_body(BadRequest(error.detail, quoting=f"{request.method} {path}"))
    return JsonResponse(body, error.status_code, error.headers)
