"""Where weights come from. A checkpoint's tensors are all accounted for before any is read."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tasuki.errors import StartupError
from tasuki.model.files import weight_files, weight_map, weights_identity
from tasuki.model.spec import ModelSpec, read_config

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
RANDOM_PERIOD = 1_000_003  # a prime, so that no two rows of a matrix begin alike


@dataclass(frozen=True)
class _Entry:
    file: Path
    shape: tuple[int, ...]
    dtype: str


class Weights(Protocol):
    """A model's tensors, by their names in a checkpoint."""

    @property
    def identity(self) -> bytes:
        """A digest of all that decides the KV cache's values. Copies of a model have the same."""

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def tensors(self) -> Mapping[str, tuple[tuple[int, ...], torch.dtype]]: ...

    def read(self, name: str) -> Tensor: ...


class Checkpoint:
    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        self._entries = _list_tensors(folder)
        expected = spec.tensor_shapes()
        spare_head = spec.tie_word_embeddings and HEAD in self._entries
        if spare_head:
            expected[HEAD] = expected[EMBEDDING]
        _account_for(self._entries, expected)
        # A head that differs from the embedding is real, whatever the config says of tying.
        if spare_head and self.read(HEAD).equal(self.read(EMBEDDING)):
            del self._entries[HEAD]
        self.tensors = {name: (it.shape, DTYPES[it.dtype]) for name, it in self._entries.items()}
        self.dtype = self.tensors[EMBEDDING][1]
        self.identity = weights_identity(folder, weight_files(folder))

    def read(self, name: str) -> Tensor:
        # Opening the file each time lets its pages go as soon as they have been copied.
        with safe_open(self._entries[name].file, "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor


class RandomWeights:
    """Stand-ins of the right shapes, for measuring speed. They are the same on every device."""

    def __init__(self, folder: Path, spec: ModelSpec, device: torch.device) -> None:
        config = read_config(folder)
        named = str(config.get("dtype", config.get("torch_dtype")))
        self.dtype = {"float16": torch.float16, "float32": torch.float32}.get(named, torch.bfloat16)
        self.tensors = {name: (shape, self.dtype) for name, shape in spec.tensor_shapes().items()}
        self.identity = weights_identity(folder, [])
        # Drawing billions of numbers would take minutes, so a few are repeated.
        numbers = torch.randn(RANDOM_PERIOD, generator=torch.Generator().manual_seed(0))
        self._numbers: Tensor = (numbers / spec.hidden_size**0.5).to(device, self.dtype)

    def read(self, name: str) -> Tensor:
        shape, _ = self.tensors[name]
        size, start = math.prod(shape), zlib.crc32(name.encode()) % RANDOM_PERIOD
        values = self._numbers.repeat(2 + size // RANDOM_PERIOD)[start : start + size].view(shape)
        return values + 1 if name.endswith("norm.weight") else values


def _list_tensors(folder: Path) -> dict[str, _Entry]:
    """Where there is an index it alone says which file a tensor is in, so stale copies are moot."""
    index = weight_map(folder)
    entries = {}
    for path in weight_files(folder):
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 - it is not iterable
                    if index is None or index.get(name) == path:
                        tensor = file.get_slice(name)
                        entries[name] = _Entry(path, tuple(tensor.get_shape()), tensor.get_dtype())
        except (SafetensorError, OSError) as error:
            raise StartupError(f"{path} is not a whole safetensors file: {error}") from None
    # Older checkpoints saved RoPE's frequencies, which follow from the config.
    return {
        name: each for name, each in entries.items() if not name.endswith("rotary_emb.inv_freq")
    }


def _account_for(entries: dict[str, _Entry], expected: dict[str, tuple[int, ...]]) -> None:
    for problem, names in (
        ("lacks", expected.keys() - entries.keys()),
        ("has, but config.json has no use for,", entries.keys() - expected.keys()),
    ):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise StartupError(f"the checkpoint {problem} tensor {min(names)}{more}")
    for name, entry in entries.items():
        if entry.dtype not in DTYPES:
            raise StartupError(f"tensor {name} is of type {entry.dtype}, which is not supported")
        if entry.shape != expected[name]:
            raise StartupError(
                f"tensor {name} has shape {entry.shape}, but config.json implies {expected[name]}"
            )
