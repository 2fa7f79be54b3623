"""Groups of options, which several commands share. Each is checked and made into one value."""

import functools
import inspect
import os
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import urlsplit

import msgspec
import typer

from tasuki import addresses
from tasuki.errors import StartupError
from tasuki.launcher.gateways import Front
from tasuki.launcher.placement import Wishes
from tasuki.settings import (
    ClusterOptions,
    EightBit,
    Endpoint,
    EngineOptions,
    GatewayOptions,
    KernelChoice,
    Split,
    Tls,
    TransportChoice,
)
from tasuki.sizes import parse_size

BLOCK_SIZES = (16, 32, 64, 128, 256, 512)
COUNT = "1, or enough to fill the GPUs"
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

Model = Annotated[
    str, typer.Argument(envvar="TASUKI_MODEL", help="A Hugging Face name, or a folder.")
]


def with_groups(
    **groups: Callable[..., Any],
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Replace each named parameter of a command with the options of the function that makes it."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        options = {name: inspect.signature(make).parameters for name, make in groups.items()}
        own = [p for name, p in inspect.signature(command).parameters.items() if name not in groups]
        every = own + [parameter for group in options.values() for parameter in group.values()]

        @functools.wraps(command)
        def run(**given: Any) -> None:
            made = {
                name: groups[name](**{x: given.pop(x) for x in options[name]}) for name in groups
            }
            command(**made, **given)

        keywords = [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in every]
        run.__dict__["__signature__"] = inspect.Signature(keywords)
        run.__annotations__ = {each.name: each.annotation for each in every}
        return run

    return decorate


def panel(title: str) -> Callable[..., Any]:
    return lambda help, *names, **more: typer.Option(
        *names, help=help, rich_help_panel=title, **more
    )


_gateway, _workers, _cluster = map(panel, ("Gateway", "Workers", "Cluster"))


def front(
    host: Annotated[str, _gateway("The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _gateway("For HTTP. 0 takes a free one.", min=0, max=65535)] = 8000,
    grpc_port: Annotated[int, _gateway("For gRPC. 0 takes a free one.", min=0, max=65535)] = 50051,
    gateways: Annotated[int, _gateway("Processes that share those ports.", min=1, max=256)] = 1,
    api_key: Annotated[list[str] | None, _gateway("Repeat it for each tenant.")] = None,
    allow_unauthenticated: Annotated[
        bool, _gateway("Serve a public address with no key.", "--allow-unauthenticated")
    ] = False,
    ssl_certfile: Annotated[str | None, _gateway("TLS on both ports.", metavar="PEM")] = None,
    ssl_keyfile: Annotated[str | None, _gateway("Its private key.", metavar="PEM")] = None,
    served_model_name: Annotated[
        list[str] | None, _gateway("The model's name in the API. Repeat it for aliases.")
    ] = None,
    override_generation_config: Annotated[
        str, _gateway("""Sampling defaults, such as '{"temperature": 0.7}'.""", metavar="JSON")
    ] = "{}",
    sse_keep_alive: Annotated[
        float, _gateway("Seconds of silence before an SSE comment. 0 sends none.", min=0, max=3600)
    ] = GatewayOptions.sse_keep_alive,
    max_queued: Annotated[
        int | None, _gateway("Requests that may wait.", min=0, show_default="3 for each that runs")
    ] = None,
    max_queue_time: Annotated[
        float, _gateway("Seconds of prompts that may wait.", min=0, max=86_400)
    ] = GatewayOptions.max_queue_time,
) -> Front:
    host, keys = host.strip("[]"), tuple(key.strip() for key in api_key or ())
    if not keys and "TASUKI_API_KEY" in os.environ:  # typically, a secret that failed to arrive
        raise StartupError("TASUKI_API_KEY is set, but empty")
    if not all(key and key.isascii() and key.isprintable() for key in keys):
        raise StartupError("an --api-key is empty, or has characters that a header cannot carry")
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
        str | None, _cluster("redis://:PASSWORD@HOST, or rediss://.", metavar="URL")
    ] = None,
    cluster_secret: Annotated[str, _cluster("Shared by every service.", show_default=False)] = "",
    cluster_certfile: Annotated[
        str | None, _cluster("TLS between services.", metavar="PEM")
    ] = None,
    cluster_keyfile: Annotated[str | None, _cluster("Its private key.", metavar="PEM")] = None,
    cluster_ca: Annotated[str | None, _cluster("What signed them all.", metavar="PEM")] = None,
    drain_timeout: Annotated[
        float, _cluster("Seconds that streams may go on after SIGTERM.", min=0, max=86_400)
    ] = ClusterOptions.drain_timeout,
    metrics_port: Annotated[
        int | None, _cluster("For metrics and probes, with no key.", min=1, max=65535)
    ] = None,
    otlp_traces_endpoint: Annotated[
        str | None, _cluster("Such as http://HOST:4318/v1/traces.", metavar="URL")
    ] = None,
) -> ClusterOptions:
    names = "--cluster-certfile, --cluster-keyfile and --cluster-ca"
    tls = _tls(names, cluster_certfile, cluster_keyfile, cluster_ca)
    if otlp_traces_endpoint and not otlp_traces_endpoint.startswith(("http://", "https://")):
        raise StartupError("--otlp-traces-endpoint must be like http://HOST:4318/v1/traces")
    return ClusterOptions(
        redis, cluster_secret.strip(), tls, drain_timeout, metrics_port, otlp_traces_endpoint
    )


def engine(
    kernels: Annotated[
        KernelChoice, _workers("`triton` leaves out flash-attn, and `reference` is plain torch.")
    ] = EngineOptions.kernels,
    enforce_eager: Annotated[bool, _workers("Use no CUDA graphs.", "--enforce-eager")] = False,
    random_weights: Annotated[
        bool, _workers("For measuring speed: only config.json is needed.", "--random-weights")
    ] = False,
    quantize: Annotated[
        EightBit | None, _workers("8-bit weights: `int8` on a CPU, or `fp8` on a GPU.")
    ] = None,
    kv_dtype: Annotated[
        EightBit | None, _workers("An 8-bit KV cache. `fp8` is only for a GPU.")
    ] = None,
    speculate: Annotated[
        str, _workers("Where guesses come from.", metavar="ngram|off|DRAFT_MODEL")
    ] = EngineOptions.speculate,
    tensor_parallel: Annotated[
        int, _workers("Ranks in each worker: a GPU each, and a share of the model.", min=1, max=32)
    ] = EngineOptions.tensor_parallel,
    block_size: Annotated[
        int | None, _workers("Tokens in a KV page.", show_default="16, or 128 on a GPU")
    ] = None,
    max_model_len: Annotated[
        int | None, _workers("The context limit.", min=2, show_default="the most that fits")
    ] = None,
    kv_cache_size: Annotated[
        str | None,
        _workers(
            "For each worker, or each of its ranks.", metavar="SIZE", show_default="2GiB on a CPU"
        ),
    ] = None,
    max_num_seqs: Annotated[
        int | None,
        _workers("Requests run at once.", min=1, max=8192, show_default="64, or 256 on a GPU"),
    ] = None,
    max_num_batched_tokens: Annotated[
        int | None,
        _workers(
            "Prompt tokens in a step.", min=1, max=65536, show_default="256, or 4096 on a GPU"
        ),
    ] = None,
    split: Annotated[
        Split, _workers("`always` sends even short prompts to a prefill worker.")
    ] = EngineOptions.split,
    transport: Annotated[
        TransportChoice, _workers("How pages move between workers.")
    ] = EngineOptions.transport,
    watchdog_timeout: Annotated[
        float, _workers("Seconds after which a step counts as wedged.", min=0.1, max=86_400)
    ] = EngineOptions.watchdog_timeout,
) -> EngineOptions:
    if block_size not in (None, *BLOCK_SIZES):
        raise StartupError(f"--block-size must be one of {', '.join(map(str, BLOCK_SIZES))}")
    try:
        cache_bytes = None if kv_cache_size is None else parse_size(kv_cache_size)
    except ValueError as error:
        raise StartupError(f"--kv-cache-size: {error}") from None
    return EngineOptions(
        kernels=kernels,
        enforce_eager=enforce_eager,
        random_weights=random_weights,
        quantize=quantize,
        kv_dtype=kv_dtype,
        speculate=speculate,
        tensor_parallel=tensor_parallel,
        block_size=block_size,
        max_model_len=max_model_len,
        kv_cache_size=cache_bytes,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        split=split,
        transport=transport,
        watchdog_timeout=watchdog_timeout,
    )


def wishes(
    prefill: Annotated[
        int | None, _workers("Prefill workers. 0 is a combined server.", min=0, show_default=COUNT)
    ] = None,
    decode: Annotated[int | None, _workers("Decode workers.", min=1, show_default=COUNT)] = None,
    device: Annotated[str, _workers("`auto` takes the GPUs, if there are any.")] = Wishes.device,
    prefill_devices: Annotated[str, _workers("A GPU for each worker or rank.", metavar="0,1")] = "",
    decode_devices: Annotated[str, _workers("A GPU for each worker or rank.", metavar="2,3")] = "",
) -> Wishes:
    return Wishes(device, prefill, decode, _gpus(prefill_devices), _gpus(decode_devices))


@dataclass(frozen=True)
class Post:
    """A worker that runs on its own."""

    endpoint: Endpoint
    device: str
    names: tuple[str, ...]


def post(
    host: Annotated[str, _workers("The address to listen on.")] = Endpoint.host,
    port: Annotated[int, _workers("0 takes a free one.", min=0, max=65535)] = Endpoint.port,
    advertise: Annotated[
        str | None, _workers("Where others reach it, if not there.", metavar="HOST[:PORT]")
    ] = None,
    device: Annotated[str, _workers("`auto` takes the first GPU, if there is one.")] = "auto",
    served_model_name: Annotated[
        list[str] | None, _workers("The model's name in the API. Repeat it for aliases.")
    ] = None,
) -> Post:
    try:
        parts = urlsplit(f"//{advertise or 'unset'}")
        valid = parts.hostname and parts.port != 0 and not parts.path
    except ValueError:
        valid = False
    if not valid:
        raise StartupError("--advertise must be HOST or HOST:PORT, with an IPv6 host in brackets")
    return Post(Endpoint(host.strip("[]"), port, advertise), device, tuple(served_model_name or ()))


def _gpus(text: str) -> tuple[int, ...]:
    numbers = [each.removeprefix("cuda:") for each in text.replace(",", " ").split()]
    if not all(each.isdecimal() for each in numbers):
        raise StartupError(f"{text!r} is not a list of GPUs, such as 0,1")
    return tuple(map(int, numbers))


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
