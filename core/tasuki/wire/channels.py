"""Channels and servers for internal calls, which prove themselves with the cluster secret."""

import asyncio
import hmac
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar, cast

import grpc

from tasuki.errors import first_cause
from tasuki.wire.v1 import worker_pb2 as pb
from tasuki.wire.v1.worker_pb2_grpc import WorkerStub

if TYPE_CHECKING:
    from tasuki.wire.v1.worker_pb2_grpc import WorkerAsyncStub

Reply = TypeVar("Reply")

# All the ways in which a call can fail. Writing to one that has just ended raises the last.
CALL_FAILURES = (grpc.RpcError, OSError, asyncio.InvalidStateError)

SECRET_KEY = "tasuki-secret"
LARGEST_MESSAGE = 64 << 20  # above the largest tokenizer, and a batch of the longest prompts
RETRY_S = 0.2

# Without these a server ends a long, quiet call because its client pings.
TOLERATE_PINGS = [
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.http2.max_ping_strikes", 0),
]
# Pings are how either end notices that the other is frozen, and so lets go of its pages.
_INTERNAL = [
    ("grpc.keepalive_time_ms", 2_000),
    ("grpc.keepalive_timeout_ms", 5_000),
    ("grpc.http2.ping_timeout_ms", 5_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.max_receive_message_length", LARGEST_MESSAGE),
]


class Connection:
    """A TCP connection of its own to one worker."""

    def __init__(self, address: str, secret: str) -> None:
        own = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        self.channel = grpc.aio.insecure_channel(address, options=_INTERNAL + own)
        self.worker: WorkerAsyncStub = WorkerStub(self.channel)
        self.metadata = ((SECRET_KEY, secret),)


@dataclass(frozen=True)
class Attachment:
    """A connection that knows whom it has reached."""

    connection: Connection
    identity: pb.Identity
    lost: Callable[[], Awaitable[object]]  # raises when the worker has gone


@asynccontextmanager
async def attach(address: str, secret: str) -> AsyncIterator[Attachment]:
    connection = Connection(address, secret)
    async with connection.channel:
        call = connection.worker.Attach(pb.Nothing(), metadata=connection.metadata)
        yield Attachment(connection, await read_message(call), lambda: read_message(call))


async def read_message(
    call: "grpc.aio.UnaryStreamCall[Any, Reply] | grpc.aio.StreamStreamCall[Any, Reply]",
) -> Reply:
    """The next message of a call that must have one."""
    message = await call.read()
    if message is grpc.aio.EOF:
        raise ConnectionError("the worker ended the call")
    return cast(Reply, message)


def describe_failure(error: BaseException) -> str:
    error = first_cause(error)
    if isinstance(error, grpc.aio.AioRpcError):
        return f"{error.code().name}: {error.details()}"
    return str(error)


def internal_server(secret: str) -> grpc.aio.Server:
    options = [*_INTERNAL, *TOLERATE_PINGS, ("grpc.so_reuseport", 0)]
    return grpc.aio.server(interceptors=[_RequireSecret(secret)], options=options)


class _RequireSecret(grpc.aio.ServerInterceptor):
    def __init__(self, secret: str) -> None:
        self._secret = secret.encode()

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        given = dict(handler_call_details.invocation_metadata).get(SECRET_KEY, "")
        if hmac.compare_digest(given.encode(), self._secret):
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(_: Any, context: Any) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the cluster secret is missing or wrong")
