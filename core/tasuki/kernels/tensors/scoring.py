"""Log probabilities on tensors. Nothing here waits for the device until they are read."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tasuki.kernels.interface import Scoring, Wanted
from tasuki.kernels.tensors.stream import download, upload
from tasuki.request import Score

BLOCK = 128


def begin_scoring(logits: Tensor, wanted: Sequence[Wanted]) -> Scoring:
    rows = upload(np.array([each.row for each in wanted]), logits.device)
    return partial(_finish, logits[rows].log_softmax(1), wanted)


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
            Score.floored(ids[: x.rivals + 1], values[: x.rivals + 1]) for x, ids, values in rows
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
