"""Log probabilities as the model gives them: before penalties, biases, grammars and filters."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tasuki.kernels.tensors.stream import download, upload
from tasuki.request import Score

FLOOR = -9999.0  # JSON has no infinity, and no NaN
BLOCK = 128

Finish: TypeAlias = Callable[[Tensor], Callable[[], list[Score]]]  # given the sampled tokens


class Wanted(NamedTuple):
    row: int
    rivals: int
    token: int | None  # None for the one that will be sampled from this row


class Scorer:
    """Nothing here waits for the device until scores are read."""

    def __init__(self) -> None:
        self._memory = torch.empty(0, 0)  # kept, since fresh memory costs more than the arithmetic

    def begin(self, logits: Tensor, wanted: Sequence[Wanted]) -> Finish:
        """Before the logits are changed. Rows are in order, and those that sample come first."""
        if len(self._memory) < len(wanted):
            self._memory = logits.new_empty(len(wanted), logits.shape[1])
        logprobs, rows = self._memory[: len(wanted)], [each.row for each in wanted]
        if logits.is_cpu:  # a row at a time stays in the cache
            for row, out in zip(rows, logprobs, strict=True):
                torch.log_softmax(logits[row], 0, out=out)
        else:
            torch.log_softmax(logits[upload(np.array(rows), logits.device)], 1, out=logprobs)
        return partial(_finish, logprobs, wanted)


def _finish(
    logprobs: Tensor, wanted: Sequence[Wanted], sampled: Tensor
) -> Callable[[], list[Score]]:
    drawn = np.array([each.row for each in wanted if each.token is None], np.int64)
    ids = sampled[upload(drawn, sampled.device)].clamp(min=0).long()
    if known := [each.token for each in wanted if each.token is not None]:
        ids = torch.cat((ids, upload(np.array(known), sampled.device)))
    ids = ids[:, None]
    if rivals := max(each.rivals for each in wanted):
        ids = torch.cat((ids, _best(logprobs, rivals)), dim=1)
    copies = download(ids), download(logprobs.gather(1, ids))

    def read() -> list[Score]:
        rows = zip(wanted, *(copy().tolist() for copy in copies), strict=True)
        return [
            Score(tuple(ids[: x.rivals + 1]), tuple(max(FLOOR, p) for p in values[: x.rivals + 1]))
            for x, ids, values in rows
        ]

    return read


def _best(logprobs: Tensor, count: int) -> Tensor:
    """The best tokens are in the blocks with the best maxima, which are much quicker to find."""
    block = math.gcd(logprobs.shape[1], BLOCK)
    maxima = logprobs.unflatten(1, (-1, block)).amax(2)
    blocks = maxima.topk(min(count, maxima.shape[1])).indices
    tokens: Tensor = (
        blocks[:, :, None] * block + torch.arange(block, device=logprobs.device)
    ).flatten(1)
    return tokens.gather(1, logprobs.gather(1, tokens).topk(min(count, tokens.shape[1])).indices)
