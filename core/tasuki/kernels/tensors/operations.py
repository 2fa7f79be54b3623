"""The operations that have more than one implementation on tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor

from tasuki.kernels.interface import Activation, DeltaRule, Experts, HeadNorms, Linear, Norm
from tasuki.kernels.tensors.paging import Cells, Pages

NO_SLOT = -1  # a row of padding, whose key and value are stored nowhere
# Tokens. In a longer step the GPU is slower than the launches, and padding would only cost time.
LONGEST_GRAPH = 1024


@dataclass(frozen=True)
class Spans:
    """Sequences whose queries lie end to end, each at the end of its context. All int32.

    In a graph's padding, a sequence may have no queries.
    """

    starts: Tensor  # [sequences + 1] each one's first query
    lengths: Tensor  # [sequences] positions in the cache, those of the queries included
    context_starts: Tensor  # [sequences + 1] the running sum of `lengths`
    page_table: Tensor  # [sequences, pages], with groups between the two in `Inputs`
    # Bounds, which hold for every replay of a graph.
    longest_query: int
    longest_context: int
    most_sequences: int  # in any step


@dataclass(frozen=True)
class Runs:
    """Every sequence of a batch, for its recurrent layers."""

    starts: Tensor
    states: Tensor  # as in `Batch`
    longest: int


# (x, residual, norm) gives the normed sum, and the sum.
AddNorm: TypeAlias = Callable[[Tensor, Tensor | None, Norm], tuple[Tensor, Tensor]]
# (qkv, rotation, head norms, slots, pages) gives queries, [tokens, heads, head dim]. With no slots,
# it has only queries.
RotateStore: TypeAlias = Callable[[Tensor, Tensor, HeadNorms | None, Tensor | None, Pages], Tensor]
Attention: TypeAlias = Callable[[Tensor, Pages, Spans], Tensor]
Multiply: TypeAlias = Callable[[Tensor, Linear], Tensor]
Gate: TypeAlias = Callable[[Tensor, Activation, Tensor], Tensor]
Recur: TypeAlias = Callable[[Tensor, DeltaRule, Cells, Runs], Tensor]
Mix: TypeAlias = Callable[[Tensor, Tensor, Experts], Tensor]  # as `Ops.experts`
# (logits, a row of `Draw.settings` for each, a noise key for each) gives int32 tokens.
Sample: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Operations:
    description: str
    capturable: bool  # no forward operation waits for the device, so a graph can hold them
    linear: Multiply
    add_norm: AddNorm
    rotate_store: RotateStore
    attend_streams: Attention  # one query a sequence
    attend_mixed: Attention  # up to LONGEST_GRAPH
    attend_prompts: Attention  # more
    recur: Recur
    experts: Mix
    gate: Gate
    sample: Sample
