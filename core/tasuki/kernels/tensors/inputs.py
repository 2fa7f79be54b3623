"""A step's inputs, in device memory that never moves, so that a graph can read each new batch."""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tasuki.kernels.interface import STATES, Batch, Capacity, Indices
from tasuki.kernels.tensors.operations import LONGEST_GRAPH, NO_SLOT, Runs, Spans
from tasuki.kernels.tensors.paging import Pool
from tasuki.kernels.tensors.stream import upload

# Triton compiles a kernel afresh for a pointer that is aligned differently, so all are alike.
ALIGNMENT = 4  # in int32s


@dataclass(frozen=True)
class Inputs:
    tokens: Tensor
    positions: Tensor
    slots: list[Tensor]  # for each group
    spans: list[Spans]  # likewise
    picks: Tensor
    runs: Runs


class Extent(NamedTuple):
    """Of a step. A graph's is fixed, and a batch is padded to fill it."""

    tokens: int
    sequences: int
    longest: int  # of one sequence's tokens
    picks: int

    @classmethod
    def of(cls, batch: Batch) -> "Extent":
        counts = np.diff(batch.starts)
        picks = max(len(batch.picks), 1)  # so that no product is empty
        return cls(len(batch.tokens), len(counts), int(counts.max()), picks)

    def holds(self, other: "Extent") -> bool:
        """The tokens that are added must fit in the sequences that are added."""
        room = (self.sequences - other.sequences) * self.longest
        fits = 0 <= self.tokens - other.tokens <= room
        return fits and self.longest >= other.longest and self.picks >= other.picks


class InputBuffers:
    """One block, filled on the host, and the part of the page table in use: sent in one copy."""

    def __init__(self, capacity: Capacity, pool: Pool, device: torch.device) -> None:
        self._capacity = capacity
        groups = len(pool.shape.groups)
        slots = (f"slots.{group}" for group in range(groups))
        sizes = dict.fromkeys(("tokens", "positions", *slots), capacity.tokens)
        by_sequence = "starts", "lengths", "context_starts", "picks"
        sizes |= dict.fromkeys(by_sequence, capacity.sequences + 1)
        sizes["states"] = capacity.sequences * (STATES + 2 * pool.state_pages)
        *offsets, total = accumulate(map(_aligned, sizes.values()), initial=0)
        self._offsets = dict(zip(sizes, offsets, strict=True))
        self._host = np.zeros(total, np.int32)
        self._device = torch.zeros(total, dtype=torch.int32, device=device)
        # What earlier batches left in it is read only for padding.
        width = -(-max(capacity.context, LONGEST_GRAPH) // pool.page_size)
        shape = capacity.sequences, groups, _aligned(width)
        self._table = torch.zeros(shape, dtype=torch.int32, device=device)

    def load(self, batch: Batch, extent: Extent) -> Inputs:
        """Padding is sequences that write nothing, and give logits that nobody looks at."""
        added = np.arange(1, extent.sequences + 2 - len(batch.starts))
        ends = np.minimum(len(batch.tokens) + added * extent.longest, extent.tokens)
        starts = np.append(batch.starts, ends)
        lengths = np.diff(starts)
        lengths[: len(batch.starts) - 1] = batch.positions[batch.starts[1:] - 1] + 1
        states = self._put("states", batch.states.ravel(), extent.sequences * batch.states.shape[1])
        runs = Runs(self._put("starts", starts), states.view(extent.sequences, -1), extent.longest)
        pages = np.zeros((extent.sequences, len(batch.slots), batch.page_table.shape[2]), np.int32)
        pages[: len(batch.starts) - 1] = batch.page_table.swapaxes(0, 1)
        # A graph keeps the width that it was captured with. flash-attn plans by a prompt's.
        table, longest_context = self._table[: extent.sequences], self._capacity.context
        if extent.longest > LONGEST_GRAPH:
            table, longest_context = table[:, :, : pages.shape[2]], int(lengths.max())
        placed = self._put("lengths", lengths), self._put("context_starts", _sums(lengths))
        bounds = extent.longest, longest_context, self._capacity.sequences
        inputs = Inputs(
            tokens=self._put("tokens", batch.tokens, extent.tokens),
            positions=self._put("positions", batch.positions, extent.tokens),
            slots=[
                self._put(f"slots.{group}", slots, extent.tokens, NO_SLOT)
                for group, slots in enumerate(batch.slots)
            ],
            spans=[Spans(runs.starts, *placed, each, *bounds) for each in table.unbind(1)],
            picks=self._put("picks", batch.picks, extent.picks),
            runs=runs,
        )
        sent = upload(np.append(self._host, pages), self._device.device)
        self._device.copy_(sent[: len(self._host)])
        table[:, :, : pages.shape[2]].copy_(sent[len(self._host) :].view(pages.shape))
        return inputs

    def _put(self, field: str, values: Indices, size: int = 0, filler: int = 0) -> Tensor:
        start = self._offsets[field]
        middle, end = start + len(values), start + max(size, len(values))
        self._host[start:middle], self._host[middle:end] = values, filler
        return self._device[start:end]


def _aligned(count: int) -> int:
    return count + -count % ALIGNMENT


def _sums(lengths: Indices) -> Indices:
    return np.append(0, lengths.cumsum())
