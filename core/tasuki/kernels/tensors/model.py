"""Runs steps without ever waiting for the device: from graphs, but for long prompts."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tasuki.kernels import noise
from tasuki.kernels.interface import (
    STATES,
    Batch,
    Capacity,
    Draw,
    Forward,
    Reduce,
    Sampled,
    Scoring,
    Wanted,
)
from tasuki.kernels.sharded import sharded
from tasuki.kernels.tensors.inputs import Extent, InputBuffers, Inputs
from tasuki.kernels.tensors.operations import LONGEST_GRAPH, NO_SLOT, Operations
from tasuki.kernels.tensors.ops import TensorOps
from tasuki.kernels.tensors.paging import Pool
from tasuki.kernels.tensors.scoring import begin_scoring
from tasuki.kernels.tensors.stream import Stream, activate, upload

FEW_SEQUENCES = 16  # each has a row of logits, so a step with few has graphs of its own


def graph_extents(capacity: Capacity) -> list[Extent]:
    """For streams alone, and then for steps with prompts, each from the smallest.

    Padding costs little while the weights' read dominates, and then while it is within a tile.
    """

    def up_to(limit: int, *sizes: int) -> list[int]:
        return [size for size in sizes if size < limit] + [limit]

    most = capacity.sequences
    rows = up_to(most, 1, 2, 4, *range(8, 32, 8), *range(32, 256, 16), *range(256, most, 64))
    longest = min(capacity.tokens, LONGEST_GRAPH)
    sizes = up_to(longest, 16, *range(32, 256, 32), *range(256, 512, 64), *range(512, longest, 128))
    return [Extent(count, count, 1, count) for count in rows] + [
        Extent(tokens, count, tokens, count)
        for tokens in sizes
        for count in up_to(min(tokens, most), FEW_SEQUENCES)
    ]


class TensorModel:
    def __init__(
        self,
        forward: Forward,
        operations: Operations,
        stream: Stream,
        pool: Pool,
        capacity: Capacity,
        graphs: bool,
        reduce: Reduce | None,
    ) -> None:
        self._forward = sharded(forward) if reduce else forward
        self._reduce = reduce
        self._operations = operations
        self._stream = stream
        self._pool = pool
        self._inputs = InputBuffers(capacity, pool, stream.device)
        shape = capacity.sequences, capacity.vocabulary
        self._logits = torch.zeros(shape, dtype=torch.float32, device=stream.device)
        self._tokens = torch.zeros(0, dtype=torch.int32, device=stream.device)
        self._extents = graph_extents(capacity) if graphs else []
        # Largest first, so that the smaller ones fit in the memory that it took.
        self._graphs = {each: self._capture(each) for each in sorted(self._extents, reverse=True)}

    def forward(self, batch: Batch) -> Tensor:
        activate(self._stream.device)
        own = Extent.of(batch)
        extent = next((each for each in self._extents if each.holds(own)), own)
        inputs = self._inputs.load(batch, extent)
        if batch.carried.size:
            into, out_of = upload(batch.carried, self._stream.device)
            # A sequence whose logits were not finite runs one step more, on any valid token.
            inputs.tokens[into] = self._tokens[out_of].clamp(min=0)
        if graph := self._graphs.get(extent):
            graph()
        else:
            self._run(inputs)
        return self._logits[: len(batch.picks)]

    def score(self, wanted: Sequence[Wanted]) -> Scoring:
        return begin_scoring(self._logits, wanted)

    def keep_only(self, allowed: Mapping[int, bytes]) -> None:
        logits, bits = self._logits, np.frombuffer(b"".join(allowed.values()), np.uint8)
        banned = np.unpackbits(~bits.reshape(len(allowed), -1), 1, logits.shape[1], "little")
        for row, mask in zip(allowed, upload(banned.view(np.bool_), logits.device), strict=True):
            logits[row].masked_fill_(mask, -torch.inf)

    def sample(self, draws: Sequence[Draw]) -> Sampled:
        device = self._stream.device
        self._tokens = self._tokens[:0]
        if draws:
            settings = upload(np.array([draw.settings for draw in draws], np.float32), device)
            keys = upload(np.array([noise.stream_key(draw) for draw in draws], np.int64), device)
            self._tokens = self._operations.sample(self._logits[: len(draws)], settings, keys)
        return self._stream.download(self._tokens)

    def rest(self) -> None:
        """The device's own scheduler shares it out."""

    def _run(self, inputs: Inputs) -> None:
        logits = self._forward(TensorOps(self._operations, self._pool, inputs, self._reduce))
        self._logits[: len(logits)].copy_(logits)

    def _capture(self, extent: Extent) -> Callable[[], None]:
        zero = np.zeros(1, np.int32)
        groups = len(self._pool.shape.groups)
        one_row = Batch(
            tokens=zero,
            positions=zero,
            slots=np.full((groups, 1), NO_SLOT, np.int32),
            starts=np.arange(2, dtype=np.int32),
            page_table=np.zeros((groups, 1, 1), np.int32),
            states=np.zeros((1, STATES + 2 * self._pool.state_pages), np.int32),
            picks=zero,
            carried=np.zeros((2, 0), np.int32),
        )
        return self._stream.capture(partial(self._run, self._inputs.load(one_row, extent)))
