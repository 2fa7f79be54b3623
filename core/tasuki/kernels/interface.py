"""What a set of kernels provides, and the values that cross that boundary."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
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
    """Of a group of layers, whose keys and values share pages."""

    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    window: int = 0  # positions that a token sees, its own included, or 0 for all


@dataclass(frozen=True)
class DeltaShape:
    """Of the recurrent layers. Their state is a float32 cell for each layer and value head, which
    has a matrix, [key_dim, row], and then the last inputs of that head's query, key and value."""

    layers: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int

    @property
    def row(self) -> int:
        return self.value_dim + -self.value_dim % 32

    @property
    def cell(self) -> int:
        floats = self.key_dim * self.row + HISTORY * (2 * self.key_dim + self.value_dim)
        return floats + -floats % 16

    def pages(self, page_bytes: int) -> int:
        return -(-self.layers * self.value_heads // (page_bytes // (4 * self.cell)))


HISTORY = 3  # inputs before its own that the convolution has for a token


@dataclass(frozen=True)
class CacheShape:
    groups: tuple[AttentionShape, ...]
    delta: DeltaShape | None = None

    def page_bytes(self, of_group: Callable[[AttentionShape], int]) -> int:
        size = max(4 * self.delta.cell if self.delta else 0, *map(of_group, self.groups))
        return size + -size % 64


class Store(NamedTuple):
    """Where a layer's keys and values are. A recurrent layer has only a `layer`."""

    group: int
    layer: int


class Origin(IntEnum):
    """Of the recurrent state that a sequence's rows begin with."""

    LEADER = 0  # it goes on from another, as its follower. Padding is so too, and follows none.
    NOTHING = 1
    SOURCE = 2


ORIGIN, FOLLOWER, STATES = range(3)  # then the pages of the source, and those of the target
NO_FOLLOWER = -1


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
    slots: Indices  # [groups, tokens] page * page size + offset, where a key and value go
    starts: Indices  # [sequences + 1] each sequence's first row
    page_table: Indices  # [groups, sequences, pages]
    picks: Indices  # the rows whose logits are wanted
    # [2, n] rows of `tokens` that the host has not read yet, and where each is among the tokens
    # that the step before sampled. Empty if that step was done.
    carried: Indices
    states: Indices  # [sequences, STATES + 2 * pages of a state]


@dataclass(frozen=True)
class StoredMatrix:
    """A weight matrix that has not been read yet."""

    outputs: int
    inputs: int
    dtype: torch.dtype
    read: Callable[[int], Tensor]  # one of the stack
    stack: int = 1  # one for each expert
    of_vocabulary: bool = False  # it is an embedding, or the head
    delicate: bool = False  # it is never quantized
    # [outputs, 1], if it was stored in FP8 and each row has one scale.
    read_scales: Callable[[int], Tensor] | None = None


@dataclass(frozen=True)
class Linear:
    weight: Tensor  # in the layout of the kernels that placed it
    outputs: int
    inputs: int
    bias: Tensor | None = None
    scales: Tensor | None = None  # [stack, outputs] float32, of FP8 weights
    partial: bool = False  # with several ranks, its product is one term of a sum
    within: tuple[int, int] | None = None  # of a table: its first column, and how many there are


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    epsilon: float


class HeadNorms(NamedTuple):
    query: Norm
    key: Norm
    values: bool = False  # they are normed too, with no weight


@dataclass(frozen=True, eq=False)
class Rotary:
    frequencies: Tensor  # [head_dim / 2] float32 radians a position
    scales: Tensor  # likewise, of each pair


class Activation(IntEnum):
    SILU = 0
    GELU = 1  # its approximation by tanh
    SIGMOID = 2


GELU_SLOPE, GELU_BEND = 2 * (2 / np.pi) ** 0.5, 0.044715  # x * sigmoid(slope * (x + bend * x ** 3))


@dataclass(frozen=True)
class Experts:
    gate_up: Linear
    activation: Activation
    down: Linear
    chosen: int  # for each token
    renormalised: bool  # their weights are made to add up to 1
    scales: Tensor  # [experts] of those weights


@dataclass(frozen=True)
class DeltaRule:
    taps: Tensor  # [HISTORY + 1, channels] of the convolution, oldest first
    rates: Tensor  # [value heads] of decay
    biases: Tensor  # [value heads] of its input
    norm: Norm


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
        self, qkv: Rows, rotation: Rows, norms: HeadNorms | None, store: Store
    ) -> Rows:
        """Norm and rotate queries and any keys, and store keys and values. Gives the queries."""

    def attend(self, queries: Rows, store: Store) -> Rows:
        """Causal attention over each sequence's pages."""

    def recur(self, x: Rows, rule: DeltaRule, store: Store) -> Rows:
        """Gated DeltaNet, from its convolution to its gated norm. A row of `x` is the queries,
        keys, values and gates, and then for each value head a strength and an input of decay."""

    def gate(self, gates: Rows, activation: Activation, ups: Rows | None = None) -> Rows:
        """With no `ups`, they are the second half of `gates`. One gate may serve a whole row."""

    def experts(self, x: Rows, scores: Rows, experts: Experts) -> Rows:
        """The sum of each row's best experts, weighted by the softmax of its scores."""

    def combine(self, x: Rows, x_scale: float, y: Rows, y_scale: float) -> Rows: ...

    def cap(self, x: Rows, limit: float) -> Rows:
        """Softly, by tanh."""

    def pick(self, x: Rows) -> Rows:
        """The rows whose logits are wanted."""


Forward: TypeAlias = Callable[[Ops[Any]], Any]


Reduce: TypeAlias = Callable[[Tensor], object]  # sums a tensor over the ranks, in place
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

    def place_vector(self, vector: Tensor) -> Tensor:
        """As float32."""

    def place_bias(self, bias: Tensor) -> Tensor: ...

    def bind(
        self, forward: Forward, pages: Tensor, capacity: Capacity, reduce: Reduce | None = None
    ) -> Model:
        """`pages` is zeroed memory on the device, [pages, page_bytes] uint8."""
