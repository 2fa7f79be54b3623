"""What a set of kernels provides, and the values that cross that boundary."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tasuki.request import Sampling, Score

Indices: TypeAlias = NDArray[np.int32]
Rows = TypeVar("Rows")  # activations, one row a token, in whatever form the kernels keep them


@dataclass(frozen=True)
class AttentionShape:
    layers: int
    heads: int
    kv_heads: int
    head_dim: int


@dataclass(frozen=True)
class Capacity:
    """The largest batch that will be run."""

    tokens: int
    sequences: int
    context: int
    vocabulary: int


@dataclass(frozen=True, slots=True)
class Batch:
    """One step's input: consecutive tokens from each of several sequences, end to end."""

    tokens: Indices  # [tokens]
    positions: Indices  # [tokens] within the token's sequence
    slots: Indices  # [tokens] page * page size + offset, where the token's key and value go
    starts: Indices  # [sequences + 1] each sequence's first row
    page_table: Indices  # [sequences, pages]
    picks: Indices  # the rows whose logits are wanted
    # [2, n] rows of `tokens` that the host has not read yet, and where each is among the tokens
    # that the step before sampled. Empty if that step was done.
    carried: Indices


@dataclass(frozen=True)
class StoredMatrix:
    """A weight matrix that has not been read yet."""

    outputs: int
    inputs: int
    dtype: torch.dtype
    read: Callable[[], Tensor]
    of_vocabulary: bool = False  # it is the embedding, or the head
    # [outputs, 1], if it was stored in FP8 and each row has one scale.
    read_scales: Callable[[], Tensor] | None = None


@dataclass(frozen=True)
class Linear:
    weight: Tensor  # in the layout of the kernels that placed it
    outputs: int
    inputs: int
    bias: Tensor | None = None
    scales: Tensor | None = None  # [1, outputs] float32, of FP8 weights


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    epsilon: float


@dataclass(frozen=True)
class Rotary:
    frequencies: Tensor  # [head_dim / 2] float32 radians a position
    scale: float


@dataclass(frozen=True, slots=True)
class Draw:
    """One token to sample. Its randomness comes from the seed and the position alone."""

    sampling: Sampling
    position: int

    @property
    def settings(self) -> tuple[float, float, float, float]:
        """As kernels take them: a temperature of 0 is greedy."""
        chosen = self.sampling
        return 0 if chosen.greedy else chosen.temperature, chosen.top_k, chosen.top_p, chosen.min_p


TEMPERATURE, TOP_K, TOP_P, MIN_P = range(4)  # the order of `Draw.settings`


class Ops(Protocol[Rows]):
    """The operations of one step, which already know its batch and the KV pages."""

    def embed(self, table: Linear) -> Rows: ...

    def rotation(self, rotary: Rotary) -> Rows:
        """Each token's cosines, then its sines."""

    def linear(self, x: Rows, layer: Linear) -> Rows: ...

    def add_norm(self, x: Rows, residual: Rows | None, norm: Norm) -> tuple[Rows, Rows]:
        """The RMS-normed sum, and the sum itself."""

    def rotate_store(
        self, qkv: Rows, rotation: Rows, head_norms: tuple[Norm, Norm] | None, layer: int
    ) -> Rows:
        """Norm and rotate queries and keys, write keys and values to their slots; the queries."""

    def attend(self, queries: Rows, layer: int) -> Rows:
        """Causal attention over each sequence's pages."""

    def gate(self, gate_up: Rows) -> Rows:
        """SiLU of the first half, times the second half."""

    def pick(self, x: Rows) -> Rows:
        """The rows whose logits are wanted."""


Forward: TypeAlias = Callable[[Ops[Any]], Any]


NOT_FINITE = -1  # what a sampling kernel writes in place of a token


@dataclass(frozen=True, slots=True)
class Sampled:
    """A step's tokens, which the device may still be working on."""

    tokens: Tensor  # on the device
    done: Callable[[], bool]
    wait: Callable[[], Tensor]  # for the same tokens on the host

    def read(self) -> list[int | None]:
        """Waits for the whole step. None stands where the logits were not finite."""
        return [None if token == NOT_FINITE else token for token in self.wait().tolist()]


class Wanted(NamedTuple):
    """A row of logits that is to give a score."""

    row: int
    rivals: int
    token: int | None  # None for the one that will be sampled from this row


Scoring: TypeAlias = Callable[[Tensor], Callable[[], list[Score]]]  # given the sampled tokens


class Model(Protocol):
    """A decoder that is bound to its kernels and its pages. Its calls need not wait for them."""

    def forward(self, batch: Batch) -> Tensor:
        """The picked rows' float32 logits, which may be changed in place before `sample`."""

    def score(self, wanted: Sequence[Wanted]) -> Scoring:
        """From the last logits as they are now. Rows are in order, and sampled ones come first."""

    def keep_only(self, allowed: Mapping[int, bytes]) -> None:
        """Each of these rows of the last logits has a bit for each token."""

    def sample(self, draws: Sequence[Draw]) -> Sampled:
        """A token for each of the first rows of the last logits."""

    def rest(self) -> float | None:
        """There is no work for now, so other workers may have the hardware. If the model has chores
        for such a time, it does a little, and says in how many seconds to call it again."""


class Kernels(Protocol):
    @property
    def device(self) -> torch.device: ...

    @property
    def page_size(self) -> int:
        """Tokens in a page."""

    @property
    def page_bytes(self) -> int: ...

    @property
    def page_format(self) -> str:
        """Names the layout. Workers exchange pages only if theirs is the same."""

    @property
    def description(self) -> str:
        """Which kernels these are, for the operator."""

    def placed_bytes(self, matrix: StoredMatrix) -> int: ...

    def place_matrices(self, matrices: Mapping[str, StoredMatrix]) -> dict[str, Linear]: ...

    def place_vector(self, vector: Tensor) -> Tensor: ...

    def bind(self, forward: Forward, pages: Tensor, capacity: Capacity) -> Model:
        """`pages` is zeroed memory on the device, [pages, page_bytes] uint8."""
