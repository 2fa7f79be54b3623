"""The text model's tensors in a checkpoint's files, under the names that a plain one gives them."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from tasuki.errors import StartupError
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


@dataclass(frozen=True)
class Entry:
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str
    within: tuple[int, int] | None = None  # of a tensor of all experts: which, and its first row

    def read(self) -> Tensor:
        # Opening the file each time lets its pages go as soon as they have been copied.
        with safe_open(self.file, "pt") as file:
            tensor: Tensor = file.get_tensor(self.name)
        return (
            tensor[self.within[0]].narrow(0, self.within[1], self.shape[0])
            if self.within
            else tensor
        )


def list_tensors(folder: Path) -> dict[str, Entry]:
    """Where there is an index it alone says which file a tensor is in, so stale copies are moot."""
    index, entries = weight_map(folder), []
    for path in weight_files(folder):
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 - it is not iterable
                    if index is None or index.get(name) == path:
                        tensor = file.get_slice(name)
                        shape = tuple(tensor.get_shape())
                        entries.append(Entry(path, name, shape, tensor.get_dtype()))
        except (SafetensorError, OSError) as error:
            raise StartupError(f"{path} is not a whole safetensors file: {error}") from None
    return plainly_named(entries)


def plainly_named(entries: list[Entry]) -> dict[str, Entry]:
    named = {entry.name: entry for entry in entries if not UNUSED.search(entry.name)}
    if any("language_model." in name for name in named):
        named = {
            plain + name.removeprefix(prefix): entry
            for name, entry in named.items()
            for prefix, plain in TEXT_PREFIXES.items()
            if name.startswith(prefix)
        }
    for name, entry in list(named.items()):
        module, _, last = name.rpartition(".")
        if module.endswith(".experts") and last in FUSED and len(entry.shape) == 3:
            del named[name]
            experts, rows = entry.shape[0], entry.shape[1] // len(FUSED[last])
            for expert in range(experts):
                for number, part in enumerate(FUSED[last]):
                    one = replace(
                        entry, shape=(rows, entry.shape[2]), within=(expert, number * rows)
                    )
                    named[f"{module}.{expert}.{part}.weight"] = one
    return named
