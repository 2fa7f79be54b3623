"""The operations that have more than one implementation on tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor

from tasuki.kernels.interface import Activation, DeltaRule, HeadNorms, Linear, Norm
from tasuki.kernels.tensors.paging import Cells, Pages

NO_SLOT = -1  # a row of padding, whose key and value are stored nowhere


@dataclass(frozen=True)
class Spans:
    """Sequences whose queries lie end to end, each at the end of its context. All int32."""

    starts: Tensor  # [sequences + 1] each one's first query
    lengths: Tensor  # [sequences] positions in the cache, those of the queries included
    context_starts: Tensor  # [sequences + 1] the running sum of `lengths`
    page_table: Tensor  # [sequences, pages], with groups between the two in `Inputs`
    longest_query: int
    longest_context: int  # a bound, which holds for every replay of a graph


@dataclass(frozen=True)
class Runs:
    """Every sequence of a batch, for its recurrent layers."""

    starts: Tensor
    states: Tensor  # as in `Batch`


# (x, residual, norm) gives the normed sum, and the sum.
AddNorm: TypeAlias = Callable[[Tensor, Tensor | None, Norm], tuple[Tensor, Tensor]]
# (qkv, rotation, head norms, slots, pages) gives queries, [tokens, heads, head dim]. With no slots,
# it has only queries.
RotateStore: TypeAlias = Callable[[Tensor, Tensor, HeadNorms | None, Tensor | None, Pages], Tensor]
Attention: TypeAlias = Callable[[Tensor, Pages, Spans], Tensor]
Quantize: TypeAlias = Callable[[Tensor], tuple[Tensor, Tensor]]  # to FP8, and a scale a row
Gate: TypeAlias = Callable[[Tensor, Activation, Tensor], Tensor]
Recur: TypeAlias = Callable[[Tensor, DeltaRule, Cells, Runs], Tensor]
# (rows in the order of their experts, the stacked weights, where each expert's rows end)
Grouped: TypeAlias = Callable[[Tensor, Linear, Tensor], Tensor]
# (logits, a row of `Draw.settings` for each, a noise key for each) gives int32 tokens.
Sample: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Operations:
    description: str
    capturable: bool  # no forward operation waits for the device, so a graph can hold them
    add_norm: AddNorm
    rotate_store: RotateStore
    attend_prompts: Attention
    attend_streams: Attention  # one query a sequence
    recur: Recur
    multiply_grouped: Grouped
    gate: Gate
    quantize: Quantize
    sample: Sample
