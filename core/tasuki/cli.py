"""The `tasuki` command."""

import signal
import sys
from importlib.metadata import version
from typing import Annotated, Any

import msgspec
import typer

from tasuki.errors import StartupError
from tasuki.launcher.placement import Wishes
from tasuki.launcher.serve import Deployment
from tasuki.launcher.serve import serve as launch
from tasuki.logs import configure_logs
from tasuki.settings import EngineOptions, GatewayOptions, KernelChoice, Split, TransportChoice
from tasuki.sizes import parse_size

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
COUNT = "1, or enough to fill the GPUs"
BLOCK_SIZES = (16, 32, 64, 128, 256, 512)

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _gateway(help: str, **settings: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="Gateway", **settings)


def _workers(help: str, **settings: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="Workers", **settings)


def _flag(name: str, help: str) -> Any:
    return typer.Option(name, help=help, rich_help_panel="Workers")


def _gpus(text: str) -> tuple[int, ...]:
    numbers = [each.removeprefix("cuda:") for each in text.replace(",", " ").split()]
    if not all(each.isdecimal() for each in numbers):
        raise StartupError(f"{text!r} is not a list of GPUs, such as 0,1")
    return tuple(map(int, numbers))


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
        float, _gateway("Seconds of silence before an SSE comment. 0 sends none.", min=0, max=3600)
    ] = GatewayOptions.sse_keep_alive,
    prefill: Annotated[
        int | None, _workers("Prefill workers. 0 is a combined server.", min=0, show_default=COUNT)
    ] = None,
    decode: Annotated[int | None, _workers("Decode workers.", min=1, show_default=COUNT)] = None,
    device: Annotated[str, _workers("`auto` takes the GPUs, if there are any.")] = Wishes.device,
    prefill_devices: Annotated[str, _workers("A GPU for each worker.", metavar="0,1")] = "",
    decode_devices: Annotated[str, _workers("A GPU for each worker.", metavar="2,3")] = "",
    kernels: Annotated[
        KernelChoice, _workers("`triton` leaves out flash-attn, and `reference` is plain torch.")
    ] = EngineOptions.kernels,
    enforce_eager: Annotated[bool, _flag("--enforce-eager", "Use no CUDA graphs.")] = False,
    random_weights: Annotated[
        bool, _flag("--random-weights", "For measuring speed: only config.json is needed.")
    ] = False,
    block_size: Annotated[
        int | None, _workers("Tokens in a KV page.", show_default="16, or 128 on a GPU")
    ] = None,
    max_model_len: Annotated[
        int | None, _workers("The context limit.", min=2, show_default="the most that fits")
    ] = None,
    kv_cache_size: Annotated[
        int | None,
        _workers("For each worker.", parser=_size, metavar="SIZE", show_default="2GiB on a CPU"),
    ] = None,
    max_num_seqs: Annotated[
        int | None,
        _workers("Requests run at once.", min=1, max=4096, show_default="64, or 256 on a GPU"),
    ] = None,
    max_num_batched_tokens: Annotated[
        int | None,
        _workers(
            "Prompt tokens in one step.", min=1, max=1 << 16, show_default="192, or 4096 on a GPU"
        ),
    ] = None,
    split: Annotated[
        Split, _workers("`always` sends even short prompts to a prefill worker.")
    ] = EngineOptions.split,
    transport: Annotated[
        TransportChoice, _workers("How pages move between workers.")
    ] = EngineOptions.transport,
) -> None:
    """Serve a model through a gateway, prefill workers and decode workers."""
    if block_size not in (None, *BLOCK_SIZES):
        raise StartupError(f"--block-size must be one of {', '.join(map(str, BLOCK_SIZES))}")
    engine = EngineOptions(
        kernels=kernels,
        max_model_len=max_model_len,
        kv_cache_size=kv_cache_size,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        block_size=block_size,
        enforce_eager=enforce_eager,
        random_weights=random_weights,
        split=split,
        transport=transport,
    )
    gateway = GatewayOptions(
        served_model_names=tuple(served_model_name or ()),
        sampling_defaults=_sampling_defaults(override_generation_config),
        sse_keep_alive=sse_keep_alive,
    )
    wishes = Wishes(device, prefill, decode, _gpus(prefill_devices), _gpus(decode_devices))
    launch(Deployment(model, host.strip("[]"), port, grpc_port, wishes, engine, gateway))


def main() -> None:
    configure_logs()
    # Python would wait for a download's threads. `serve` sets its own handler once it has children.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        app()
    except StartupError as error:
        sys.exit(f"tasuki: {error}")
