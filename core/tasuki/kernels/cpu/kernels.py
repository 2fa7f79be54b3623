"""The CPU's set of kernels: 16-bit products where they lose little, and float32 elsewhere."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from tasuki.kernels import noise
from tasuki.kernels.cpu import packing, sampling, shared_weights, storing
from tasuki.kernels.cpu.cores import CoreBoard
from tasuki.kernels.cpu.headroom import Headroom
from tasuki.kernels.cpu.inputs import Inputs
from tasuki.kernels.cpu.masking import Masker
from tasuki.kernels.cpu.program import Live, Program, zeros
from tasuki.kernels.cpu.recorder import Recorder
from tasuki.kernels.cpu.scoring import CpuScorer
from tasuki.kernels.cpu.team import Team
from tasuki.kernels.cpu.tile import PAGE_SIZE
from tasuki.kernels.interface import (
    Batch,
    CacheShape,
    Capacity,
    Draw,
    Forward,
    Linear,
    Model,
    Reduce,
    Sampled,
    Scoring,
    StoredMatrix,
    Wanted,
)
from tasuki.kernels.sharded import sharded

LOOK_AGAIN_S = 0.1


class CpuKernels:
    device = torch.device("cpu")
    page_size = PAGE_SIZE

    def __init__(
        self,
        shape: CacheShape,
        board: CoreBoard,
        weights_id: bytes,
        int8_weights: bool = False,
        int8_cache: bool = False,
    ) -> None:
        self.board = board
        self._shape = shape
        self._weights_id = weights_id
        self._int8_weights = int8_weights
        self._word = torch.int16 if int8_cache else torch.int32
        self.page_bytes = shape.page_bytes(lambda x: storing.page_words(x) * self._word.itemsize)
        self.page_format = f"keys-transposed/{PAGE_SIZE}/int{8 if int8_cache else 16}"
        self.description = "numba" + ", int8 weights" * int8_weights + ", int8 cache" * int8_cache

    def placed_bytes(self, matrix: StoredMatrix) -> int:
        return shared_weights.packed_bytes(matrix, self._packing(matrix))

    def place_matrices(self, matrices: Mapping[str, StoredMatrix]) -> dict[str, Linear]:
        forms = {name: (matrix, self._packing(matrix)) for name, matrix in matrices.items()}
        return shared_weights.map_weights(self._weights_id, forms)

    def place_vector(self, vector: Tensor) -> Tensor:
        return vector.to(torch.float32, copy=True)

    place_bias = place_vector

    def bind(
        self, forward: Forward, pages: Tensor, capacity: Capacity, reduce: Reduce | None = None
    ) -> Model:
        recorder = Recorder(Inputs(self._shape, pages.view(self._word), capacity), self.board.cores)
        # The first compiles the kernels, which keeps 80 MiB. The others then find them cached.
        with self.board.in_turn():
            logits = (sharded(forward) if reduce else forward)(recorder)
            return CpuModel(recorder, logits, self.board, Headroom(pages), reduce)

    def _packing(self, matrix: StoredMatrix) -> packing.Packing:
        narrow = self._int8_weights and not matrix.delicate
        return packing.INT8 if narrow else packing.FOR_STORED[matrix.dtype]


class CpuModel:
    def __init__(
        self,
        recorder: Recorder,
        logits: Live,
        board: CoreBoard,
        headroom: Headroom,
        reduce: Reduce | None,
    ) -> None:
        self._reduce = reduce
        self._headroom = headroom
        self._recorder = recorder
        self._logits = logits
        self._board = board
        self._team = Team(board)
        self._scorer = CpuScorer(logits.array, self._team)
        self._masker = Masker(logits.array, self._team)
        rows, vocabulary = logits.array.shape
        self._settings = zeros(rows, 4, dtype=np.float64)
        self._keys, self._tokens = zeros(rows, dtype=np.int64), zeros(rows, dtype=np.int64)
        self._drawn = Live(logits.array, np.zeros(1, np.int64))
        self._sampler = Program()
        self._sampler.add(
            sampling.sample,
            *(
                self._drawn,
                self._settings,
                self._keys,
                self._tokens,
                zeros(board.cores, vocabulary),
            ),
            row_ns=2 * vocabulary,
        )

    def forward(self, batch: Batch) -> Tensor:
        self._recorder.inputs.load(batch)
        self._headroom.note(batch)
        for program, rows in self._recorder.earlier:
            self._team.run(program)
            if self._reduce and rows.count[0]:
                self._reduce(torch.from_numpy(rows.array[: rows.count[0]]))
        self._team.run(self._recorder.program)
        return torch.from_numpy(self._logits.array[: len(batch.picks)])

    def score(self, wanted: Sequence[Wanted]) -> Scoring:
        return self._scorer.begin(wanted)

    def keep_only(self, allowed: Mapping[int, bytes]) -> None:
        self._masker.keep_only(allowed)

    def sample(self, draws: Sequence[Draw]) -> Sampled:
        for row, draw in enumerate(draws):
            self._settings[row], self._keys[row] = draw.settings, noise.stream_key(draw)
        self._drawn.count[0] = len(draws)
        self._team.run(self._sampler)
        tokens = torch.from_numpy(self._tokens[: len(draws)])
        return Sampled(tokens, done=lambda: True, wait=lambda: tokens)

    def rest(self) -> float | None:
        self._board.lend()
        if not self._headroom.short:
            return None
        if not self._board.quiet:
            return LOOK_AGAIN_S
        self._headroom.extend()
        return 0
