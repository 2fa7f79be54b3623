"""The public gRPC service, with health and reflection."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from functools import partial
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tasuki.settings import GatewaySettings
from tasuki.wire.channels import TOLERATE_PINGS, Guard, listen
from tasuki.wire.v1 import generation_pb2 as pb
from tasuki.wire.v1.generation_pb2_grpc import GenerationServicer, add_GenerationServicer_to_server
from tasuki_gateway.answer import Answer, reply
from tasuki_gateway.apis import generation
from tasuki_gateway.arrival import Arrival
from tasuki_gateway.ask import Ask
from tasuki_gateway.errors import ApiError, ClientGone, Unauthenticated
from tasuki_gateway.gateway import MOST_OPEN_REQUESTS, Gateway
from tasuki_gateway.grpc_messages import ReadMessages, values_in

SERVICE = pb.DESCRIPTOR.services_by_name["Generation"].full_name
LARGEST_REQUEST = 16 << 20


class GrpcFront:
    def __init__(self, gateway: Gateway, settings: GatewaySettings) -> None:
        self._gateway = gateway
        options = [
            ("grpc.so_reuseport", int(bool(settings.gateways))),
            ("grpc.max_receive_message_length", LARGEST_REQUEST),
            # Or grpc itself cancels some of a burst, before admission can answer them.
            ("grpc.server.max_pending_requests", MOST_OPEN_REQUESTS),
            ("grpc.server.max_pending_requests_hard_limit", MOST_OPEN_REQUESTS),
        ]
        guard = Guard(
            self._admits, "the API key is missing or wrong: send authorization: Bearer KEY"
        )
        self.server = grpc.aio.server(
            interceptors=[guard, ReadMessages(gateway)], options=[*TOLERATE_PINGS, *options]
        )
        self._health = health.aio.HealthServicer()
        add_GenerationServicer_to_server(GenerationService(gateway), self.server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        services = SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME
        reflection.enable_server_reflection(services, self.server)
        listen(self.server, settings.grpc_address, settings.options.tls)

    async def update_health(self) -> None:
        states = health_pb2.HealthCheckResponse
        state = states.SERVING if self._gateway.healthy else states.NOT_SERVING
        for service in ("", SERVICE):
            await self._health.set(service, state)

    def _admits(self, method: str, metadata: dict[str, Any]) -> bool:
        try:
            if not method.startswith(f"/{health.SERVICE_NAME}/"):
                self._gateway.keys.tenant(metadata)
        except Unauthenticated as error:
            self._gateway.metrics.refused(error)
            return False
        return True


class GenerationService(GenerationServicer):
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def Generate(self, request: pb.GenerateRequest, context: Any) -> pb.GenerateResponse:
        async with self._answering(request, context) as answer:
            return await reply(partial(generation.whole, answer.arrival.id), await answer.whole())

    async def GenerateStream(self, request: pb.GenerateRequest, context: Any) -> None:  # type: ignore[override]
        # Written, not yielded: grpc leaves a cancelled generator to the garbage collector.
        async with self._answering(request, context) as answer:
            async for piece in answer.pieces():
                for response in await reply(partial(generation.events, answer.arrival.id), piece):
                    await _write(context, response)

    async def ListModels(
        self, request: pb.ListModelsRequest, context: Any
    ) -> pb.ListModelsResponse:
        async with self._explaining(context):
            served = self._gateway.fleet.models()
        models = [pb.Model(id=name, max_model_len=model.context) for name, model in served.items()]
        return pb.ListModelsResponse(models=models)

    async def Tokenize(self, request: pb.GenerateRequest, context: Any) -> pb.TokenIds:
        async with self._explaining(context):
            with self._gateway.using(request.model, tenant := self._tenant(context)) as model:
                ask = await self._read(request, tenant)
                return pb.TokenIds(ids=await model.tokenize(ask, tenant))

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: Any
    ) -> pb.DetokenizeResponse:
        async with self._explaining(context):
            with self._gateway.using(request.model, tenant := self._tenant(context)) as model:
                text = await model.detokenize(request.ids, "ids", tenant)
                return pb.DetokenizeResponse(text=text)

    async def _read(self, request: pb.GenerateRequest, tenant: str) -> Ask:
        content, read = request.SerializeToString(), partial(generation.read, request)
        values = values_in(pb.GenerateRequest, content)
        return await self._gateway.reading.run(tenant, len(content), values, read)

    def _tenant(self, context: Any) -> str:
        return self._gateway.keys.tenant(dict(context.invocation_metadata()))

    def _arrival(self, context: Any) -> Arrival:
        return Arrival(SERVICE, dict(context.invocation_metadata()), self._tenant(context))

    @asynccontextmanager
    async def _answering(self, request: pb.GenerateRequest, context: Any) -> AsyncIterator[Answer]:
        arrival = self._arrival(context)
        try:
            answer = await self._gateway.start(arrival, await self._read(request, arrival.tenant))
        except asyncio.CancelledError:
            self._gateway.refuse(arrival, ClientGone())
            raise
        except Exception as error:
            await _abort(context, self._gateway.refuse(arrival, error), arrival)
        with closing(answer):
            try:
                yield answer
            except Exception as error:
                await _abort(context, answer.fail(error), arrival)

    @asynccontextmanager
    async def _explaining(self, context: Any) -> AsyncIterator[None]:
        """For a call that asks for no answer, and so is recorded only if the fault is ours."""
        try:
            yield
        except ApiError as error:
            await context.abort(error.grpc_status, str(error))
        except Exception as error:
            arrival = self._arrival(context)
            await _abort(context, self._gateway.refuse(arrival, error), arrival)


async def _write(context: Any, response: pb.GenerateResponse) -> None:
    try:
        await context.write(response)
    except Exception:  # of several private kinds, when the caller hangs up during a write
        raise ClientGone from None


async def _abort(context: Any, error: ApiError, arrival: Arrival) -> None:
    await context.abort(error.grpc_status, str(error), (("x-request-id", arrival.id),))
