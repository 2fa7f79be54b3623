"""Every rank runs each batch that rank 0 does. Only rank 0 chooses tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from math import prod
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from tasuki.engine.collectives import Group, losing_ranks_quietly
from tasuki.kernels.interface import Batch, Draw, Model, Sampled, Scoring, Wanted
from tasuki.request import Sampling

PLACEHOLDER = Draw(Sampling(temperature=0), 0)


class Leader:
    """Rank 0's model."""

    def __init__(self, model: Model, group: Group) -> None:
        self._model = model
        self._group = group
        self._tokens = torch.zeros(0)  # that the step before sampled

    def forward(self, batch: Batch) -> Tensor:
        message = encode_step(batch, len(self._tokens))
        with losing_ranks_quietly():
            for rank in self._group.steps:
                rank.send_bytes(message)
        if batch.carried.size:
            self._group.broadcast(self._tokens)
        return _forward(self._model, batch, self._group)

    def score(self, wanted: Sequence[Wanted]) -> Scoring:
        return self._model.score(wanted)

    def keep_only(self, allowed: Mapping[int, bytes]) -> None:
        self._model.keep_only(allowed)

    def sample(self, draws: Sequence[Draw]) -> Sampled:
        sampled = self._model.sample(draws)
        self._tokens = sampled.tokens
        return sampled

    def rest(self) -> float | None:
        return self._model.rest()


def follow(model: Model, group: Group) -> NoReturn:
    """Another rank's loop. It waits on a socket, which neither spins nor times out."""
    (leader,) = group.steps
    while True:
        patience: float | None = 0
        while not leader.poll(patience):
            patience = model.rest()
        with losing_ranks_quietly():
            batch, sampled = decode_step(leader.recv_bytes())
        if batch.carried.size:
            # A model carries the tokens that it last sampled, so rank 0's are put in their place.
            group.broadcast(model.sample([PLACEHOLDER] * sampled).tokens)
        _forward(model, batch, group)


def _forward(model: Model, batch: Batch, group: Group) -> Tensor:
    logits = model.forward(batch)
    # So when the step has ended on rank 0, no rank is still reading or writing its pages.
    group.meet()
    return logits


def encode_step(batch: Batch, sampled: int) -> bytes:
    """As int32: `sampled`, and then each field's number of axes, shape and values."""
    arrays = (getattr(batch, field.name) for field in fields(Batch))
    parts = (part for each in arrays for part in ([each.ndim, *each.shape], each.ravel()))
    return np.concatenate([[sampled], *parts], dtype=np.int32).tobytes()


def decode_step(message: bytes) -> tuple[Batch, int]:
    words, at, arrays = np.frombuffer(bytearray(message), np.int32), 1, {}
    for field in fields(Batch):
        start = at + 1 + int(words[at])
        shape = words[at + 1 : start].tolist()
        at = start + prod(shape)
        arrays[field.name] = words[start:at].reshape(shape)
    return Batch(**arrays), int(words[0])
