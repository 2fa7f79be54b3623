"""Where each service listens, how it finds the others, and whom it lets in."""

import os
import ssl
from dataclasses import dataclass
from typing import Annotated

import msgspec

from tasuki import addresses
from tasuki.cli.groups import option
from tasuki.errors import StartupError
from tasuki.launcher.gateways import Front
from tasuki.settings import (
    ClusterOptions,
    Endpoint,
    GatewayOptions,
    Tls,
)


def front(
    host: Annotated[str, option("The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, option("For HTTP. 0 takes a free one.", min=0, max=65535)] = 8000,
    grpc_port: Annotated[int, option("For gRPC. 0 takes a free one.", min=0, max=65535)] = 50051,
    gateways: Annotated[int, option("Processes that share those ports.", min=1, max=256)] = 1,
    api_key: Annotated[list[str] | None, option("Repeat it for each tenant.")] = None,
    allow_unauthenticated: Annotated[
        bool, option("Serve a public address with no key.", "--allow-unauthenticated")
    ] = False,
    ssl_certfile: Annotated[str | None, option("TLS on both ports.", metavar="PEM")] = None,
    ssl_keyfile: Annotated[str | None, option("Its private key.", metavar="PEM")] = None,
    served_model_name: Annotated[
        list[str] | None, option("The model's name in the API. Repeat it for aliases.")
    ] = None,
    override_generation_config: Annotated[
        str, option("""Sampling defaults, such as '{"temperature": 0.7}'.""", metavar="JSON")
    ] = "{}",
    sse_keep_alive: Annotated[
        float, option("Seconds of silence before an SSE comment. 0 sends none.", min=0, max=3600)
    ] = GatewayOptions.sse_keep_alive,
    max_queued: Annotated[
        int | None, option("Requests that may wait.", min=0, show_default="3 for each that runs")
    ] = None,
    max_queue_time: Annotated[
        float, option("Seconds of prompts that may wait.", min=0, max=86_400)
    ] = GatewayOptions.max_queue_time,
) -> Front:
    host, keys = host.strip("[]"), tuple(map(checked_key, api_key or ()))
    if not keys and "TASUKI_API_KEY" in os.environ:  # typically, a secret that failed to arrive
        raise StartupError("TASUKI_API_KEY is set, but empty")
    if not (keys or allow_unauthenticated or addresses.is_loopback(host)):
        raise StartupError(
            f"others can reach {host}: give an --api-key, or say --allow-unauthenticated"
        )
    try:
        defaults = msgspec.json.decode(override_generation_config, type=dict[str, float])
    except msgspec.DecodeError as error:
        message = f"--override-generation-config must be a JSON object of numbers: {error}"
        raise StartupError(message) from None
    options = GatewayOptions(
        served_model_names=tuple(served_model_name or ()),
        sampling_defaults=defaults,
        sse_keep_alive=sse_keep_alive,
        api_keys=keys,
        tls=_tls("--ssl-certfile and --ssl-keyfile", ssl_certfile, ssl_keyfile),
        max_queued=max_queued,
        max_queue_time=max_queue_time,
    )
    return Front(host, port, grpc_port, gateways, options)


def cluster(
    redis: Annotated[
        str | None, option("redis://:PASSWORD@HOST, or rediss://.", metavar="URL")
    ] = None,
    cluster_secret: Annotated[str, option("Shared by every service.", show_default=False)] = "",
    cluster_certfile: Annotated[str | None, option("TLS between services.", metavar="PEM")] = None,
    cluster_keyfile: Annotated[str | None, option("Its private key.", metavar="PEM")] = None,
    cluster_ca: Annotated[str | None, option("What signed them all.", metavar="PEM")] = None,
    drain_timeout: Annotated[
        float, option("Seconds that streams may go on after SIGTERM.", min=0, max=86_400)
    ] = ClusterOptions.drain_timeout,
    metrics_port: Annotated[
        int | None, option("For metrics and probes, with no key.", min=1, max=65535)
    ] = None,
    otlp_traces_endpoint: Annotated[
        str | None, option("Such as http://HOST:4318/v1/traces.", metavar="URL")
    ] = None,
) -> ClusterOptions:
    names = "--cluster-certfile, --cluster-keyfile and --cluster-ca"
    tls = _tls(names, cluster_certfile, cluster_keyfile, cluster_ca)
    if otlp_traces_endpoint and not otlp_traces_endpoint.startswith(("http://", "https://")):
        raise StartupError("--otlp-traces-endpoint must be like http://HOST:4318/v1/traces")
    return ClusterOptions(
        redis, cluster_secret.strip(), tls, drain_timeout, metrics_port, otlp_traces_endpoint
    )


@dataclass(frozen=True)
class Post:
    """A worker that runs on its own."""

    endpoint: Endpoint
    device: str
    names: tuple[str, ...]


def post(
    host: Annotated[str, option("The address to listen on.")] = Endpoint.host,
    port: Annotated[int, option("0 takes a free one.", min=0, max=65535)] = Endpoint.port,
    advertise: Annotated[
        str | None, option("Where others reach it, if not there.", metavar="HOST[:PORT]")
    ] = None,
    device: Annotated[str, option("`auto` takes the first GPU, if there is one.")] = "auto",
    served_model_name: Annotated[
        list[str] | None, option("The model's name in the API. Repeat it for aliases.")
    ] = None,
) -> Post:
    parts = addresses.split_url(f"grpc://{advertise}", "grpc")
    if advertise and (not parts or parts.path):
        raise StartupError("--advertise must be HOST or HOST:PORT, with an IPv6 host in brackets")
    return Post(Endpoint(host.strip("[]"), port, advertise), device, tuple(served_model_name or ()))


def checked_key(given: str) -> str:
    key = given.strip()
    if not (key and key.isascii() and key.isprintable()):
        raise StartupError("an --api-key is empty, or has characters that a header cannot carry")
    return key


def _tls(options: str, *files: str | None) -> Tls | None:
    given = [file for file in files if file]
    if not given:
        return None
    if len(given) < len(files):
        raise StartupError(f"{options} must be given together")
    tls, context = Tls(*given), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(tls.certificate, tls.key, password="")
        if tls.authority:
            context.load_verify_locations(tls.authority)
    except OSError as error:
        raise StartupError(f"{options} must be PEM files that belong together: {error}") from None
    return tls
