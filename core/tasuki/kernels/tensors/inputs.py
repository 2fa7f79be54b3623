"""A step's inputs, in device memory that never moves, so that a graph can read each new batch."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from tasuki.kernels.interface import STATES, Batch, Capacity, Indices
from tasuki.kernels.tensors.operations import NO_SLOT, Runs, Spans
from tasuki.kernels.tensors.paging import Pool
from tasuki.kernels.tensors.stream import upload

# Triton compiles a kernel afresh for a pointer that is aligned differently, so all are alike.
ALIGNMENT = 4  # in int32s


@dataclass(frozen=True)
class Inputs:
    """Rows of streams, which have one token each, come before those of prompts."""

    tokens: Tensor
    positions: Tensor
    slots: list[Tensor]  # for each group
    picks: Tensor
    streams: Spans | None
    prompts: Spans | None
    runs: Runs


def leading_streams(batch: Batch) -> int:
    return int(np.count_nonzero(batch.starts[1:] == np.arange(1, len(batch.starts))))


class InputBuffers:
    """One block, filled on the host, and the part of the page table in use: sent in one copy."""

    def __init__(self, capacity: Capacity, pool: Pool, device: torch.device) -> None:
        self._context = capacity.context
        groups = len(pool.shape.groups)
        slots = (f"slots.{group}" for group in range(groups))
        sizes = dict.fromkeys(("tokens", "positions", *slots), capacity.tokens)
        sizes["starts"] = capacity.sequences + 1
        sizes["states"] = capacity.sequences * (STATES + 2 * pool.state_pages)
        for kind in ("streams", "prompts"):
            for field in ("starts", "lengths", "context_starts"):
                sizes[f"{kind}.{field}"] = capacity.sequences + 1
        sizes["picks"] = capacity.sequences
        *offsets, total = accumulate(map(_aligned, sizes.values()), initial=0)
        self._offsets = dict(zip(sizes, offsets, strict=True))
        self._host = np.zeros(total, np.int32)
        self._device = torch.zeros(total, dtype=torch.int32, device=device)
        # No kernel reads past a row's length, so what earlier batches left there is harmless.
        shape = capacity.sequences, groups, _aligned(-(-capacity.context // pool.page_size))
        self._table = torch.zeros(shape, dtype=torch.int32, device=device)

    def load(self, batch: Batch, padding: int = 0) -> Inputs:
        """`padding` rows are added to a batch of streams alone. Each reads one position of page
        0, writes nothing, and gives logits that nobody looks at."""
        streams = leading_streams(batch) + padding
        ends = batch.starts[1:]
        lengths = _padded(batch.positions[ends - 1] + 1, padding, 1)
        starts = np.append(batch.starts, ends[-1] + 1 + np.arange(padding))
        pages = np.pad(batch.page_table.swapaxes(0, 1), ((0, padding), (0, 0), (0, 0)))
        # A graph keeps the width that it was captured with. flash-attn 3 plans by a prompt's.
        table, in_use = self._table[: len(pages)], self._table[: len(pages), :, : pages.shape[2]]
        # A graph picks a row for each of its own, and no step has an empty product.
        picks = len(lengths) if streams == len(lengths) else max(len(batch.picks), 1)
        states = _padded(batch.states.ravel(), padding * batch.states.shape[1], 0)
        inputs = Inputs(
            tokens=self._put("tokens", _padded(batch.tokens, padding, 0)),
            positions=self._put("positions", _padded(batch.positions, padding, 0)),
            slots=[
                self._put(f"slots.{n}", _padded(x, padding, NO_SLOT))
                for n, x in enumerate(batch.slots)
            ],
            runs=Runs(
                self._put("starts", starts), self._put("states", states).view(len(lengths), -1)
            ),
            picks=self._put("picks", _padded(batch.picks, picks - len(batch.picks), 0)),
            streams=self._spans(
                "streams", starts[: streams + 1], lengths[:streams], table[:streams]
            ),
            prompts=self._spans("prompts", starts[streams:], lengths[streams:], in_use[streams:]),
        )
        sent = upload(np.append(self._host, pages), self._device.device)
        self._device.copy_(sent[: len(self._host)])
        in_use.copy_(sent[len(self._host) :].view(pages.shape))
        return inputs

    def _put(self, field: str, values: Indices) -> Tensor:
        place = slice(self._offsets[field], self._offsets[field] + len(values))
        self._host[place] = values
        return self._device[place]

    def _spans(self, kind: str, starts: Indices, lengths: Indices, table: Tensor) -> Spans | None:
        if not len(lengths):
            return None
        return Spans(
            starts=self._put(f"{kind}.starts", starts - starts[0]),
            lengths=self._put(f"{kind}.lengths", lengths),
            context_starts=self._put(f"{kind}.context_starts", np.append(0, lengths.cumsum())),
            page_table=table,
            longest_query=int(np.diff(starts).max()),
            longest_context=self._context if kind == "streams" else int(lengths.max()),
        )


def _aligned(count: int) -> int:
    return count + -count % ALIGNMENT


def _padded(values: Indices, padding: int, filler: int) -> Indices:
    return np.append(values, np.full(padding, filler, np.int32)) if padding else values
