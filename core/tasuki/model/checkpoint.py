"""Where weights come from. A checkpoint's tensors are all accounted for before any is read."""

import math
import re
import zlib
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from tasuki.errors import StartupError
from tasuki.kernels.tensors.eight_bit import quantize
from tasuki.model.files import weight_files, weights_identity
from tasuki.model.inventory import EMBEDDING, HEAD, Inventory
from tasuki.model.spec import ModelSpec, read_config
from tasuki.model.tensor_files import PLAIN_TYPES, Entry, list_tensors
from tasuki.settings import Shard

NEAR_ONE = re.compile(r"norm(_\d)?\.weight$|scalar$|scale$")
RANDOM_PERIOD = 1_000_003  # a prime, so that no two rows of a matrix begin alike


class Weights(Protocol):
    """A model's tensors, by their names in a checkpoint."""

    @property
    def identity(self) -> bytes:
        """A digest of all that decides the KV cache's values. Copies of a model have the same."""

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def tensors(self) -> Mapping[str, tuple[tuple[int, ...], torch.dtype]]: ...

    @property
    def scaled_by_row(self) -> Set[str]:
        """Matrices that were stored in FP8, with one scale all along each row."""

    def read(self, name: str) -> Tensor: ...

    def read_scales(self, name: str) -> Tensor:
        """Of an FP8 matrix: float32, with a row for each of its own."""


class Checkpoint:
    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        self._entries = list_tensors(folder, spec.fp8_block)
        spare_head = spec.tie_word_embeddings and HEAD in self._entries
        inventory = Inventory(spec, Shard(), spare_head)
        for name in inventory.optional:
            self._entries.pop(name, None)
        _account_for(self._entries, inventory.shapes())
        self.dtype = PLAIN_TYPES.get(self._entries[EMBEDDING].dtype, torch.bfloat16)
        # A head that differs from the embedding is real, whatever the config says of tying.
        if spare_head and self.read(HEAD).equal(self.read(EMBEDDING)):
            del self._entries[HEAD]
        self.tensors = {
            name: (entry.shape, PLAIN_TYPES.get(entry.dtype, self.dtype))
            for name, entry in self._entries.items()
        }
        self.scaled_by_row = {
            name
            for name, entry in self._entries.items()
            if entry.scales and entry.scales.grid.shape[1] == 1
        }
        self.identity = weights_identity(folder, weight_files(folder))

    def read(self, name: str) -> Tensor:
        """An FP8 matrix is given the type of the others."""
        entry = self._entries[name]
        if not entry.scales:
            return entry.read()
        scales = self.read_scales(name).repeat_interleave(entry.scales.tile[1], 1)
        return entry.read().float().mul_(scales[:, : entry.shape[1]]).to(self.dtype)

    def read_scales(self, name: str) -> Tensor:
        entry = self._entries[name]
        assert entry.scales
        return entry.scales.read(entry.shape[0])


class RandomWeights:
    """Stand-ins of the right shapes, for measuring speed. They are the same on every device."""

    def __init__(self, folder: Path, spec: ModelSpec, device: torch.device) -> None:
        config = read_config(folder)
        named = str(config.get("dtype", config.get("torch_dtype")))
        self.dtype = {"float16": torch.float16, "float32": torch.float32}.get(named, torch.bfloat16)
        shapes = Inventory(spec, Shard()).shapes()
        self.tensors = {name: (shape, self.dtype) for name, shape in shapes.items()}
        self._offset = 1 - spec.traits.norm_offset
        self.identity = weights_identity(folder, [])
        layers = (name for name in self.tensors if name.endswith("_proj.weight"))
        self.scaled_by_row = set(layers if spec.fp8_block == (0, 0) else ())
        # Drawing billions of numbers would take minutes, so a few are repeated.
        numbers = torch.randn(RANDOM_PERIOD, generator=torch.Generator().manual_seed(0))
        self._numbers: Tensor = (numbers / spec.hidden_size**0.5).to(device, self.dtype)

    def read(self, name: str) -> Tensor:
        shape, _ = self.tensors[name]
        size, start = math.prod(shape), zlib.crc32(name.encode()) % RANDOM_PERIOD
        values = self._numbers.repeat(2 + size // RANDOM_PERIOD)[start : start + size].view(shape)
        return values + self._offset if NEAR_ONE.search(name) else values

    def read_scales(self, name: str) -> Tensor:
        return quantize(self.read(name))[1]


def _account_for(entries: dict[str, Entry], expected: dict[str, tuple[int, ...]]) -> None:
    for problem, names in (
        ("lacks", expected.keys() - entries.keys()),
        ("has, but config.json has no use for,", entries.keys() - expected.keys()),
    ):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise StartupError(f"the checkpoint {problem} tensor {min(names)}{more}")
    for name, entry in entries.items():
        if entry.dtype not in PLAIN_TYPES and not (entry.scales and len(entry.shape) == 2):
            raise StartupError(f"tensor {name} is of type {entry.dtype}, which is not supported")
        if entry.shape != expected[name]:
            raise StartupError(
                f"tensor {name} has shape {entry.shape}, but config.json implies {expected[name]}"
            )
