"""The operations that have more than one implementation on tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor

from tasuki.kernels.interface import Norm
from tasuki.kernels.tensors.paging import Pages

NO_SLOT = -1  # a row of padding, whose key and value are stored nowhere


@dataclass(frozen=True)
class Spans:
    """Sequences whose queries lie end to end, each at the end of its context. All int32."""

    starts: Tensor  # [sequences + 1] each one's first query
    lengths: Tensor  # [sequences] positions in the cache, those of the queries included
    context_starts: Tensor  # [sequences + 1] the running sum of `lengths`
    page_table: Tensor  # [sequences, pages]
    longest_query: int
    longest_context: int  # a bound, which holds for every replay of a graph


# (x, residual, norm) gives the normed sum, and the sum.
AddNorm: TypeAlias = Callable[[Tensor, Tensor | None, Norm], tuple[Tensor, Tensor]]
# (qkv, rotation, head norms, slots, pages) gives queries, [tokens, heads, head dim].
RotateStore: TypeAlias = Callable[[Tensor, Tensor, tuple[Norm, Norm] | None, Tensor, Pages], Tensor]
Attention: TypeAlias = Callable[[Tensor, Pages, Spans], Tensor]
Quantize: TypeAlias = Callable[[Tensor], tuple[Tensor, Tensor]]  # to FP8, and a scale a row
Gate: TypeAlias = Callable[[Tensor], Tensor]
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
    gate: Gate
    quantize: Quantize
    sample: Sample
