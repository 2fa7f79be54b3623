"""tasuki's public gRPC service."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import grpc

from tasuki.wire.channels import describe_failure
from tasuki.wire.v1 import generation_pb2 as pb
from tasuki.wire.v1.generation_pb2_grpc import GenerationStub
from tasuki_loadtest.clients.interface import Clock, Failure, Reply, options_of, prompt_of
from tasuki_loadtest.options import Asking
from tasuki_loadtest.work.own_prompts import message_text
from tasuki_loadtest.work.prose import Spelling

if TYPE_CHECKING:
    from tasuki.wire.v1.generation_pb2_grpc import GenerationAsyncStub


class GenerationClient:
    def __init__(self, address: str, tls: bool, asking: Asking) -> None:
        options = [("grpc.enable_http_proxy", 0)]
        self._channel = (
            grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(), options)
            if tls
            else grpc.aio.insecure_channel(address, options)
        )
        self._stub: GenerationAsyncStub = GenerationStub(self._channel)
        self._asking = asking
        self._model = asking.model
        self._metadata = (("authorization", f"Bearer {asking.api_key}"),) if asking.api_key else ()

    async def find_model(self) -> str:
        if not self._model:
            with _translating_errors():
                listed = await self._stub.ListModels(
                    pb.ListModelsRequest(), metadata=self._metadata
                )
            self._model = listed.models[0].id
        return self._model

    async def send(self, reply: Reply, spelling: Spelling, clock: Clock) -> None:
        with _translating_errors():
            call = self._stub.GenerateStream(
                self._request(reply, spelling), metadata=self._metadata
            )
            try:
                async for piece in call:
                    if piece.text:
                        reply.arrivals.append(clock.now())
                    if piece.finish_reason:
                        reply.prompt_tokens = piece.usage.prompt_tokens
                        reply.completion_tokens = piece.usage.completion_tokens
                        reply.cached_tokens = piece.usage.cached_tokens
            finally:
                call.cancel()
        if reply.completion_tokens is None:
            raise Failure("the stream ended with no finish_reason")

    async def aclose(self) -> None:
        await self._channel.close()

    def _request(self, reply: Reply, spelling: Spelling) -> pb.GenerateRequest:
        fields: dict[str, Any] = options_of(reply.call, self._asking)
        sampling = {x: fields.pop(x) for x in pb.Sampling.DESCRIPTOR.fields_by_name if x in fields}
        match prompt_of(reply.call, spelling, self._asking):
            case {"messages": messages}:
                turns = [{"role": each["role"], "content": message_text(each)} for each in messages]
                fields["chat"] = {"messages": turns}
            case {"prompt": str(text)}:
                fields["prompt"] = text
            case {"prompt": ids}:
                fields["prompt_tokens"] = {"ids": ids}
        return pb.GenerateRequest(
            model=self._model or "", sampling=pb.Sampling(**sampling), **fields
        )


@contextmanager
def _translating_errors() -> Iterator[None]:
    try:
        yield
    except (grpc.RpcError, ValueError, TypeError) as error:  # the last two from --extra-body
        raise Failure(describe_failure(error)) from None
