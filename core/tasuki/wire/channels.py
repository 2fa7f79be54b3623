"""Channels and servers for internal calls, which prove themselves with the cluster secret."""

import asyncio
import functools
import hmac
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import grpc

from tasuki.errors import StartupError, first_cause
from tasuki.settings import ClusterOptions, Registration, Tls
from tasuki.wire.v1 import worker_pb2 as pb
from tasuki.wire.v1.worker_pb2_grpc import WorkerStub

if TYPE_CHECKING:
    from tasuki.wire.v1.worker_pb2_grpc import WorkerAsyncStub

Reply = TypeVar("Reply")

# All the ways in which a call can fail. Writing to one that has just ended raises the last.
CALL_FAILURES = (grpc.RpcError, OSError, asyncio.InvalidStateError)

SECRET_KEY = "tasuki-secret"
LARGEST_MESSAGE = 64 << 20  # above the largest tokenizer, and a batch of the longest prompts
ATTACH_DEADLINE_S = 5.0
CLUSTER_NAME = "tasuki"  # in every internal certificate, since workers' addresses come and go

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

    def __init__(self, address: str, cluster: ClusterOptions) -> None:
        options = [*_INTERNAL, ("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        if cluster.tls:
            certificate, key, authority = _read(cluster.tls)
            credentials = grpc.ssl_channel_credentials(authority, key, certificate)
            name = ("grpc.ssl_target_name_override", CLUSTER_NAME)
            self.channel = grpc.aio.secure_channel(address, credentials, [*options, name])
        else:
            self.channel = grpc.aio.insecure_channel(address, options)
        self.worker: WorkerAsyncStub = WorkerStub(self.channel)
        self.metadata = ((SECRET_KEY, _proof(cluster)),)


@dataclass(frozen=True)
class Attachment:
    """A connection that knows whom it has reached."""

    connection: Connection
    identity: pb.Identity
    lost: Callable[[], Awaitable[object]]  # raises when the worker has gone


@asynccontextmanager
async def attach(worker: Registration, cluster: ClusterOptions) -> AsyncIterator[Attachment]:
    connection = Connection(worker.address, cluster)
    async with connection.channel:
        call = connection.worker.Attach(pb.Nothing(), metadata=connection.metadata)
        async with asyncio.timeout(ATTACH_DEADLINE_S):
            identity = await read_message(call)
        if identity.id != worker.id:
            raise ConnectionError("another worker has its address")
        yield Attachment(connection, identity, lambda: read_message(call))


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
    return str(error) or type(error).__name__


def internal_server(cluster: ClusterOptions) -> grpc.aio.Server:
    options = [*_INTERNAL, *TOLERATE_PINGS, ("grpc.so_reuseport", 0)]
    proof = _proof(cluster).encode()

    def admits(_method: str, metadata: dict[str, Any]) -> bool:
        return hmac.compare_digest(metadata.get(SECRET_KEY, "").encode(), proof)

    guard = Guard(admits, "the cluster secret is missing or wrong")
    return grpc.aio.server(interceptors=[guard], options=options)


def listen(server: grpc.aio.Server, address: str, tls: Tls | None) -> int:
    """Returns the port."""
    try:
        if not tls:
            return server.add_insecure_port(address)
        certificate, key, authority = _read(tls)
        credentials = grpc.ssl_server_credentials([(key, certificate)], authority, bool(authority))
        return server.add_secure_port(address, credentials)
    except RuntimeError:
        raise StartupError(f"cannot listen on {address}: choose another port") from None


class Guard(grpc.aio.ServerInterceptor):
    """Refuses every call that `admits` does not, whatever its method."""

    def __init__(self, admits: Callable[[str, dict[str, Any]], bool], reason: str) -> None:
        self._admits = admits
        self._reason = reason

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        details = handler_call_details
        if self._admits(details.method, dict(details.invocation_metadata)):
            return await continuation(details)
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    async def _refuse(self, _: Any, context: Any) -> None:
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, self._reason)


def _proof(cluster: ClusterOptions) -> str:
    """What is sent in place of the secret, which also signs registrations and so stays at home."""
    return hmac.new(cluster.secret.encode(), b"call", "sha256").hexdigest()


@functools.cache
def _read(tls: Tls) -> tuple[bytes, bytes, bytes | None]:
    authority = Path(tls.authority).read_bytes() if tls.authority else None
    return Path(tls.certificate).read_bytes(), Path(tls.key).read_bytes(), authority
