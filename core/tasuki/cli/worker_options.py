"""Which model the workers run, on which devices, and how."""

from typing import Annotated

import typer

from tasuki.cli.groups import option
from tasuki.errors import StartupError
from tasuki.launcher.placement import Wishes
from tasuki.settings import (
    EightBit,
    EngineOptions,
    KernelChoice,
    Split,
    TransportChoice,
)
from tasuki.sizes import parse_size

BLOCK_SIZES = (16, 32, 64, 128, 256, 512)
COUNT = "1, or enough to fill the GPUs"
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

Model = Annotated[
    str, typer.Argument(envvar="TASUKI_MODEL", help="A Hugging Face name, or a folder.")
]


def engine(
    kernels: Annotated[
        KernelChoice, option("`triton` leaves out flash-attn, and `reference` is plain torch.")
    ] = EngineOptions.kernels,
    enforce_eager: Annotated[bool, option("Use no CUDA graphs.", "--enforce-eager")] = False,
    random_weights: Annotated[
        bool, option("For measuring speed: only config.json is needed.", "--random-weights")
    ] = False,
    quantize: Annotated[
        EightBit | None, option("8-bit weights: `int8` on a CPU, or `fp8` on a GPU.")
    ] = None,
    kv_dtype: Annotated[
        EightBit | None, option("An 8-bit KV cache. `fp8` is only for a GPU.")
    ] = None,
    speculate: Annotated[
        str, option("Where guesses come from.", metavar="ngram|off|DRAFT_MODEL")
    ] = EngineOptions.speculate,
    tensor_parallel: Annotated[
        int, option("Ranks in each worker: a GPU each, and a share of the model.", min=1, max=32)
    ] = EngineOptions.tensor_parallel,
    block_size: Annotated[
        int | None, option("Tokens in a KV page.", show_default="16, or 128 on a GPU")
    ] = None,
    max_model_len: Annotated[
        int | None, option("The context limit.", min=2, show_default="the most that fits")
    ] = None,
    kv_cache_size: Annotated[
        str | None,
        option(
            "For each worker, or each of its ranks.", metavar="SIZE", show_default="2GiB on a CPU"
        ),
    ] = None,
    max_num_seqs: Annotated[
        int | None,
        option("Requests run at once.", min=1, max=8192, show_default="64, or 256 on a GPU"),
    ] = None,
    max_num_batched_tokens: Annotated[
        int | None,
        option("Prompt tokens in a step.", min=1, max=65536, show_default="256, or 4096 on a GPU"),
    ] = None,
    split: Annotated[
        Split, option("`always` sends even short prompts to a prefill worker.")
    ] = EngineOptions.split,
    transport: Annotated[
        TransportChoice, option("How pages move between workers.")
    ] = EngineOptions.transport,
    watchdog_timeout: Annotated[
        float, option("Seconds after which a step counts as wedged.", min=0.1, max=86_400)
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
        int | None, option("Prefill workers. 0 is a combined server.", min=0, show_default=COUNT)
    ] = None,
    decode: Annotated[int | None, option("Decode workers.", min=1, show_default=COUNT)] = None,
    device: Annotated[str, option("`auto` takes the GPUs, if there are any.")] = Wishes.device,
    prefill_devices: Annotated[str, option("A GPU for each worker or rank.", metavar="0,1")] = "",
    decode_devices: Annotated[str, option("A GPU for each worker or rank.", metavar="2,3")] = "",
) -> Wishes:
    return Wishes(device, prefill, decode, _gpus(prefill_devices), _gpus(decode_devices))


def _gpus(text: str) -> tuple[int, ...]:
    numbers = [each.removeprefix("cuda:") for each in text.replace(",", " ").split()]
    if not all(each.isdecimal() for each in numbers):
        raise StartupError(f"{text!r} is not a list of GPUs, such as 0,1")
    return tuple(map(int, numbers))
