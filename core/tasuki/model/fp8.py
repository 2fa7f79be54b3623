"""Checkpoints whose matrices are FP8, with a scale for each matrix, row or block."""

from typing import Any

import msgspec

from tasuki.errors import StartupError

SCALE_SUFFIXES = "_scale", "_scale_inv"  # after a weight's name. Both multiply.
# Inputs and the KV cache get their scales as they are computed, and attention needs none.
UNUSED_SUFFIXES = (
    *("input_scale", "output_scale", "activation_scale"),
    *(".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_scale"),
)
SUPPORTED = "use 16-bit or 32-bit weights, or FP8"


class _Numbers(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    block_structure: tuple[int, int] | None = None


class _Group(msgspec.Struct):
    weights: _Numbers | None = None


class _Config(msgspec.Struct):
    quant_method: str = "unnamed"
    weight_block_size: tuple[int, int] | None = None
    format: str | None = None
    config_groups: dict[str, _Group] | None = None
    transform_config: dict[str, Any] | None = None
    sparsity_config: dict[str, Any] | None = None


def read_block(model: dict[str, Any]) -> tuple[int, int] | None:
    """From config.json: the rows and columns that share a scale, or (0, 0), or None if nothing is
    quantized. Any other format is refused by name."""
    quantization = model.get("quantization_config")
    if not quantization and (older := model.get("compression_config")):
        quantization = {"quant_method": "compressed-tensors"} | older
    if not quantization:
        return None
    config = msgspec.convert(quantization, _Config)
    if config.quant_method == "fp8":
        return config.weight_block_size or (0, 0)
    if config.quant_method != "compressed-tensors":
        raise StartupError(f"{config.quant_method} quantization is not supported: {SUPPORTED}")
    groups = [group.weights for group in (config.config_groups or {}).values() if group.weights]
    blocks = {each.block_structure for each in groups if each.block_structure}
    problems = [
        *(f"{x.type}{x.num_bits} weights" for x in groups if (x.type, x.num_bits) != ("float", 8)),
        *(f"scales by {x.strategy}" for x in groups if x.strategy in ("group", "tensor_group")),
        *("zero points" for each in groups if not each.symmetric),
        *["several block sizes"] * (len(blocks) > 1),
        *["transforms"] * bool(config.transform_config),
        *["sparse storage"] * ((config.sparsity_config or {}).get("format", "dense") != "dense"),
    ]
    if problems:
        raise StartupError(f"compressed-tensors with {problems[0]} is not supported: {SUPPORTED}")
    return next(iter(blocks), (0, 0))


def grid_of(weight: tuple[int, ...], tile: tuple[int, int]) -> tuple[int, int]:
    return -(-weight[0] // tile[0]), -(-weight[1] // tile[1])


def tile_of(
    weight: tuple[int, ...], scales: tuple[int, ...], block: tuple[int, int], parts: int
) -> tuple[int, int] | None:
    """The rows and columns that each of these scales is for, if they fit the weight. It is `parts`
    matrices, one below another, which may each have one row of scales."""
    (rows, columns), grid = weight, scales + (1,) * (2 - len(scales))
    tiles = block, (rows, columns), (1, columns), (rows // parts, block[1] or columns)
    return next((tile for tile in tiles if all(tile) and grid_of(weight, tile) == grid), None)
