"""The text model's tensors in a checkpoint's files, under the names that a plain one gives them."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tasuki.errors import StartupError
from tasuki.model import fp8
from tasuki.model.files import weight_files, weight_map

# Where multimodal checkpoints keep their text model.
TEXT_PREFIXES = {
    "model.language_model.": "model.",
    "language_model.model.": "model.",
    "language_model.lm_head.": "lm_head.",
    "lm_head.": "lm_head.",
}
# RoPE's frequencies follow from the config, and layers that predict further tokens are not run.
UNUSED = re.compile(r"rotary_emb\.inv_freq$|^mtp\.")
FUSED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
FP8 = "F8_E4M3"
PLAIN_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
TYPES = PLAIN_TYPES | {FP8: torch.float8_e4m3fn}
LENGTH_BYTES = 8  # before a file's header


@dataclass(frozen=True, slots=True)
class Entry:
    file: Path
    offset: int
    shape: tuple[int, ...]
    dtype: str
    scales: "Scales | None" = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * TYPES[self.dtype].itemsize

    def read(self) -> Tensor:
        """A mapping of its own lets its pages go as soon as they have been copied. `safe_open`
        would do that only by parsing the whole header again for each tensor."""
        content = np.memmap(self.file, np.uint8, "c", self.offset, self.nbytes)
        return torch.from_numpy(content).view(TYPES[self.dtype]).view(self.shape)

    def part(self, number: int, shape: tuple[int, ...]) -> "Entry":
        """Of the equal parts with that shape, which lie end to end."""
        first = replace(self, shape=shape)
        return replace(first, offset=self.offset + number * first.nbytes)


@dataclass(frozen=True, slots=True)
class Scales:
    grid: Entry  # one for each tile, in rows and columns
    tile: tuple[int, int]
    top: int = 0  # rows that the grid covers above this matrix: a tile can span two fused ones

    def read(self, rows: int) -> Tensor:
        """float32, with a row for each of the matrix's."""
        return self.grid.read().float()[torch.arange(self.top, self.top + rows) // self.tile[0]]


def list_tensors(folder: Path, fp8_block: tuple[int, int] | None) -> dict[str, Entry]:
    """Where there is an index it alone says which file a tensor is in, so stale copies are moot."""
    index = weight_map(folder)
    entries = _of_text_model(
        {
            name: entry
            for path in weight_files(folder)
            for name, entry in _read_header(path)
            if index is None or index.get(name) == path
        }
    )
    _attach_scales(entries, fp8_block)
    return dict(each for name, entry in entries.items() for each in _unfused(name, entry))


def _read_header(path: Path) -> Iterator[tuple[str, Entry]]:
    try:
        # The library checks the header against the file, but does not tell where tensors lie.
        with safe_open(path, "pt"), path.open("rb") as file:
            length = int.from_bytes(file.read(LENGTH_BYTES), "little")
            header = json.loads(file.read(length))
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{path} is not a whole safetensors file: {error}") from None
    header.pop("__metadata__", None)
    for name, each in header.items():
        offset = LENGTH_BYTES + length + each["data_offsets"][0]
        yield name, Entry(path, offset, tuple(each["shape"]), each["dtype"])


def _of_text_model(entries: dict[str, Entry]) -> dict[str, Entry]:
    used = {name: entry for name, entry in entries.items() if not UNUSED.search(name)}
    if not any("language_model." in name for name in used):
        return used
    return {
        plain + name.removeprefix(prefix): entry
        for name, entry in used.items()
        for prefix, plain in TEXT_PREFIXES.items()
        if name.startswith(prefix)
    }


def _attach_scales(entries: dict[str, Entry], block: tuple[int, int] | None) -> None:
    """Afterwards no scale has an entry of its own."""
    for name, entry in list(entries.items()):
        if block and name.endswith(fp8.UNUSED_SUFFIXES):
            del entries[name]
        elif entry.dtype == FP8:
            if not block:
                raise StartupError(
                    f"tensor {name} is FP8, but config.json has no quantization_config"
                )
            named = (name + suffix for suffix in fp8.SCALE_SUFFIXES)
            grid = entries.pop(next(filter(entries.__contains__, named), ""), None)
            if not (scales := grid and _fitted(name, entry, grid, block)):
                raise StartupError(f"tensor {name} is FP8, but has no scales that fit it")
            entries[name] = replace(entry, scales=scales)


def _fitted(name: str, entry: Entry, grid: Entry, block: tuple[int, int]) -> Scales | None:
    experts, matrix = entry.shape[:-2], entry.shape[-2:]
    if len(matrix) < 2 or grid.dtype not in PLAIN_TYPES or grid.shape[: len(experts)] != experts:
        return None
    parts = len(_fused_parts(name, entry)) or 1
    if not (tile := fp8.tile_of(matrix, grid.shape[len(experts) :], block, parts)):
        return None
    return Scales(replace(grid, shape=experts + fp8.grid_of(matrix, tile)), tile)


def _fused_parts(name: str, entry: Entry) -> tuple[str, ...]:
    """Of a tensor that has every expert's matrices."""
    module, _, last = name.rpartition(".")
    fused = module.endswith(".experts") and len(entry.shape) == 3 and entry.dtype in TYPES
    parts = FUSED.get(last, ()) if fused else ()
    return parts if parts and not entry.shape[1] % len(parts) else ()


def _unfused(name: str, entry: Entry) -> Iterator[tuple[str, Entry]]:
    if not (parts := _fused_parts(name, entry)):
        yield name, entry
        return
    module, rows, scales = name.rpartition(".")[0], entry.shape[1] // len(parts), entry.scales
    for expert in range(entry.shape[0]):
        for number, part in enumerate(parts):
            one = entry.part(expert * len(parts) + number, (rows, entry.shape[2]))
            if scales:
                grid = scales.grid.part(expert, scales.grid.shape[1:])
                one = replace(one, scales=Scales(grid, scales.tile, number * rows))
            yield f"{module}.{expert}.{part}.weight", one
