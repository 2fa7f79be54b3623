"""`logit_bias` and `min_tokens`. Nothing here waits for the device."""

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tasuki.kernels.tensors.stream import upload
from tasuki.request import Request

# Finite, so that a grammar which allows only its end is still obeyed.
FORBIDDING = -1e9

Cells: TypeAlias = tuple[NDArray[np.int64], NDArray[np.float32]]  # tokens, and an amount for each


class Biases:
    """A request's, as arrays, so that a step's cost hardly grows with their number."""

    def __init__(self, request: Request) -> None:
        pairs = [*request.logit_bias, *((token, FORBIDDING) for token in request.stop_tokens)]
        self._tokens = np.array([token for token, _ in pairs], np.int64)
        self._amounts = np.array([amount for _, amount in pairs], np.float32)
        self._stated = len(request.logit_bias)

    def cells(self, may_stop: bool) -> Cells:
        count = self._stated if may_stop else None
        return self._tokens[:count], self._amounts[:count]


def add_biases(logits: Tensor, rows: Mapping[int, Cells]) -> None:
    places = np.concatenate([tokens + row * logits.stride(0) for row, (tokens, _) in rows.items()])
    amounts = np.concatenate([amounts for _, amounts in rows.values()])
    flat = logits.as_strided(((len(logits) - 1) * logits.stride(0) + logits.shape[1],), (1,))
    flat.index_add_(0, upload(places, logits.device), upload(amounts, logits.device))
