"""What a request does to its logits beside penalties. Nothing here waits for the device."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from tasuki.kernels.tensors.stream import upload

# Finite, so that a grammar which allows only its end is still obeyed.
FORBIDDING = -1e9


def add_biases(logits: Tensor, biases: Sequence[tuple[int, int, float]]) -> None:
    """Each is a row, a token and an amount."""
    rows, tokens, amounts = zip(*biases, strict=True)
    places = np.array(rows) * logits.stride(0) + np.array(tokens)
    flat = logits.as_strided(((len(logits) - 1) * logits.stride(0) + logits.shape[1],), (1,))
    device = logits.device
    flat.index_add_(0, upload(places, device), upload(np.array(amounts, np.float32), device))
