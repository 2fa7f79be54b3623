"""A checkpoint's tensors, each of them accounted for before any is read."""

import functools
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tasuki.errors import StartupError
from tasuki.kernels.interface import StoredMatrix
from tasuki.model.files import weight_files, weight_map
from tasuki.model.spec import ModelSpec

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class _Entry:
    file: Path
    shape: tuple[int, ...]
    dtype: str


class Checkpoint:
    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        self._entries = _list_tensors(folder)
        expected = spec.tensor_shapes()
        if spec.tie_word_embeddings and HEAD in self._entries:
            expected[HEAD] = expected[EMBEDDING]
        _account_for(self._entries, expected)
        # A head that differs from the embedding is real, whatever the config says of tying.
        tied = spec.tie_word_embeddings and HEAD in self._entries
        if tied and self.read(HEAD).equal(self.read(EMBEDDING)):
            del self._entries[HEAD]

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self._entries[EMBEDDING].dtype]

    def read(self, *names: str) -> Tensor:
        """The tensors, one after another along their first axis."""
        tensors = []
        for name in names:
            # Opening the file each time lets its pages go as soon as they have been copied.
            with safe_open(self._entries[name].file, "pt") as file:
                tensors.append(file.get_tensor(name))
        return torch.cat(tensors) if len(tensors) > 1 else tensors[0]

    def matrix(self, *names: str) -> StoredMatrix:
        entries = [self._entries[name] for name in names]
        return StoredMatrix(
            outputs=sum(entry.shape[0] for entry in entries),
            inputs=entries[0].shape[1],
            dtype=functools.reduce(torch.promote_types, (DTYPES[each.dtype] for each in entries)),
            read=lambda: self.read(*names),
        )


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
