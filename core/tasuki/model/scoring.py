"""Log probabilities as the model gives them: before penalties, biases, grammars and filters."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tasuki.kernels.tensors.stream import download, upload
from tasuki.request import Score

FLOOR = -9999.0  # JSON has no infinity
BLOCK = 128


class Wanted(NamedTuple):
    row: int
    rivals: int
    token: int | None  # None for the one that will be sampled from this row


class Scoring:
    """Made before the logits are changed. Nothing waits for the device until scores are read."""

    def __init__(self, logits: Tensor, wanted: Sequence[Wanted]) -> None:
        """Rows are in order, and those that sample come first."""
        self._wanted = wanted
        self._rows = upload(np.array([each.row for each in wanted]), logits.device)
        every = len(wanted) == len(logits)
        self._logprobs = (logits if every else logits[self._rows]).log_softmax(-1)

    def finish(self, sampled: Tensor) -> Callable[[], list[Score]]:
        known = [each.token for each in self._wanted if each.token is not None]
        drawn = sampled[self._rows[: len(self._wanted) - len(known)]].clamp(min=0)
        tokens = torch.cat((drawn, upload(np.array(known, np.int64), sampled.device)))[:, None]
        ids = torch.cat((tokens, _best(self._logprobs, max(x.rivals for x in self._wanted))), dim=1)
        values = self._logprobs.gather(1, ids).nan_to_num_(FLOOR).clamp_(min=FLOOR)
        copies = download(ids), download(values)

        def read() -> list[Score]:
            rows = zip(self._wanted, *(copy().tolist() for copy in copies), strict=True)
            return [
                Score(tuple(ids[: x.rivals + 1]), tuple(ps[: x.rivals + 1])) for x, ids, ps in rows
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
