"""The `tasuki` command."""

import sys
from importlib.metadata import version
from typing import Annotated, Any

import msgspec
import typer

from tasuki.errors import StartupError
from tasuki.launcher.serve import Deployment
from tasuki.launcher.serve import serve as launch
from tasuki.logs import configure_logs
from tasuki.settings import EngineOptions, GatewayOptions, KernelChoice, Split, TransportChoice
from tasuki.sizes import parse_size

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _gateway(help: str, **settings: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="Gateway", **settings)


def _workers(help: str, **settings: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="Workers", **settings)


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def _sampling_defaults(text: str) -> dict[str, float]:
    try:
        return msgspec.json.decode(text, type=dict[str, float])
    except msgspec.DecodeError as error:
        message = f"--override-generation-config must be a JSON object of numbers: {error}"
        raise StartupError(message) from None


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"tasuki {version('tasuki')}")
        raise typer.Exit


@app.callback()
def tasuki(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """An LLM server that splits prefill from decode."""


@app.command(context_settings={"auto_envvar_prefix": "TASUKI"})
def serve(
    model: Annotated[
        str, typer.Argument(envvar="TASUKI_MODEL", help="A Hugging Face name, or a folder.")
    ] = DEFAULT_MODEL,
    host: Annotated[str, _gateway("The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _gateway("For HTTP. 0 takes a free one.", min=0, max=65535)] = 8000,
    grpc_port: Annotated[int, _gateway("For gRPC. 0 takes a free one.", min=0, max=65535)] = 50051,
    served_model_name: Annotated[
        list[str] | None, _gateway("The model's name in the API. Repeat it for aliases.")
    ] = None,
    override_generation_config: Annotated[
        str, _gateway("""Sampling defaults, such as '{"temperature": 0.7}'.""", metavar="JSON")
    ] = "{}",
    sse_keep_alive: Annotated[
        float, _gateway("Seconds of silence before an SSE comment. 0 sends none.", min=0)
    ] = GatewayOptions.sse_keep_alive,
    prefill: Annotated[int, _workers("Prefill workers. 0 is a combined server.", min=0)] = 1,
    decode: Annotated[int, _workers("Decode workers.", min=1)] = 1,
    device: Annotated[str, _workers("A torch device, such as cuda.")] = EngineOptions.device,
    kernels: Annotated[
        KernelChoice, _workers("`reference` is plain torch, in float32 on a CPU.")
    ] = EngineOptions.kernels,
    max_model_len: Annotated[
        int | None, _workers("The context limit.", min=2, show_default="the most that fits")
    ] = None,
    kv_cache_size: Annotated[
        int | None,
        _workers("For each worker.", parser=_size, metavar="SIZE", show_default="2GiB on a CPU"),
    ] = None,
    max_num_seqs: Annotated[
        int, _workers("Requests that a worker runs at once.", min=1, max=4096)
    ] = EngineOptions.max_num_seqs,
    max_num_batched_tokens: Annotated[
        int | None,
        _workers("Prompt tokens in one step.", min=1, max=1 << 16, show_default="192 on a CPU"),
    ] = None,
    split: Annotated[
        Split, _workers("`always` sends even short prompts to a prefill worker.")
    ] = EngineOptions.split,
    transport: Annotated[
        TransportChoice, _workers("How pages move between workers.")
    ] = EngineOptions.transport,
) -> None:
    """Serve a model through a gateway, prefill workers and decode workers."""
    engine = EngineOptions(
        device=device,
        kernels=kernels,
        max_model_len=max_model_len,
        kv_cache_size=kv_cache_size,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        split=split,
        transport=transport,
    )
    gateway = GatewayOptions(
        served_model_names=tuple(served_model_name or ()),
        sampling_defaults=_sampling_defaults(override_generation_config),
        sse_keep_alive=sse_keep_alive,
    )
    launch(Deployment(model, host, port, grpc_port, prefill, decode, engine, gateway))


def main() -> None:
    configure_logs()
    try:
        app()
    except StartupError as error:
        sys.exit(f"tasuki: {error}")
