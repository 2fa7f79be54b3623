"""Small inputs of a model's own shape, on which a kernel is compared with the reference."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, cycle

import torch
from torch import Tensor

from tasuki.kernels import reference
from tasuki.kernels.interface import (
    HISTORY,
    NO_FOLLOWER,
    Activation,
    AttentionShape,
    CacheShape,
    DeltaRule,
    Experts,
    HeadNorms,
    Linear,
    Norm,
    Origin,
)
from tasuki.kernels.tensors.eight_bit import FP8, quantize
from tasuki.kernels.tensors.kernels import FP8_TILE, Formats
from tasuki.kernels.tensors.operations import (
    LONGEST_GRAPH,
    NO_SLOT,
    AddNorm,
    Attention,
    Gate,
    Mix,
    Multiply,
    Recur,
    RotateStore,
    Runs,
    Sample,
    Spans,
)
from tasuki.kernels.tensors.paging import Cells, PageLayout
from tasuki.kernels.tensors.stream import activate

# Each is of the largest value in its row. Rounding stays well below; a wrong index is far above.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
ONE_STEP = {FP8: 0.08, torch.int8: 0.01}  # by which two right kernels may round differently
SETTINGS = (0, 0, 1, 0), (1, 0, 1, 0), (0.7, 0, 0.8, 0), (1.3, 20, 0.9, 0.02)
POOL_PAGES = 12


class Mismatch(Exception):
    pass


@dataclass(frozen=True)
class Widths:
    hidden: int
    intermediate: int
    vocabulary: int
    head_norms: bool
    experts: bool = False


class Trials:
    """Each method raises if its kernel is wrong."""

    def __init__(
        self,
        shape: CacheShape,
        widths: Widths,
        page_size: int,
        formats: Formats,
        device: torch.device,
    ) -> None:
        activate(device)
        self._delta = shape.delta
        self._widths = widths
        self._page_size = page_size
        self._formats = formats
        self._dtype = formats.dtype
        # Two layers, so that one layer's pages are strided as they are in use, and a short window.
        groups = (replace(x, layers=2, window=min(x.window, page_size + 3)) for x in shape.groups)
        cached_as = formats.cache or formats.dtype
        self._layouts = [PageLayout(each, page_size, cached_as) for each in dict.fromkeys(groups)]
        self._device = device
        self._expert_rows = (1, 40, 200, LONGEST_GRAPH) if device.type == "cuda" else (1, 40)
        self._generator = torch.Generator().manual_seed(0)

    def add_norm(self, kernel: AddNorm) -> None:
        x, norm = self._random(3, self._widths.hidden), self._norm(self._widths.hidden)
        for residual in (None, self._random(*x.shape)):
            self._compare(kernel(x, residual, norm), reference.add_norm(x, residual, norm))

    def gate(self, kernel: Gate) -> None:
        gates, ups = self._random(3, 2 * self._widths.intermediate).chunk(2, dim=1)
        for activation in Activation:
            self._compare(
                [kernel(gates, activation, ups)], [reference.gate(gates, activation, ups)]
            )

    def linear(self, kernel: Multiply) -> None:
        """Only in FP8 is any of it our own, and only some GPUs have that."""
        if self._formats.multiplies_fp8:
            width = self._widths.intermediate + -self._widths.intermediate % FP8_TILE
            x, layer = self._random(3, width), self._stack(1, 80, width, fp8=True)
            self._compare([kernel(x, layer)], [reference.linear(x, layer)], ONE_STEP[FP8] / 2)

    def experts(self, kernel: Mix) -> None:
        """One expert has no rows, and with each size of tile another has more than a tile's."""
        if not self._widths.experts:
            return
        count, width, fp8 = 6, min(self._widths.hidden, 320), self._formats.multiplies_fp8
        gate_up, down = self._stack(count, 96, width, fp8), self._stack(count, width, 48, fp8)
        scales = self._random(count).float().exp()
        for tokens, renormalised in zip(self._expert_rows, cycle((False, True)), strict=False):
            experts = Experts(gate_up, Activation.SILU, down, 3, renormalised, scales)
            x, scores = self._random(tokens, width), self._random(tokens, count)
            scores = scores.argsort().to(self._dtype) / 4  # with no ties
            scores[:, 2] = -9
            self._compare([kernel(x, scores, experts)], [reference.experts(x, scores, experts)])

    def recur(self, kernel: Recur) -> None:
        """A new sequence, one that leaves a snapshot, its follower, and then two go on."""
        if not (shape := self._delta):
            return
        heads, channels = shape.value_heads, 2 * shape.key_heads * shape.key_dim
        channels += heads * shape.value_dim
        vectors = (
            self._random(*size).float() for size in ((HISTORY + 1, channels), (heads,), (heads,))
        )
        taps, logs, biases = vectors
        rule = DeltaRule(taps, logs.exp(), biases, self._norm(shape.value_dim))
        x = self._random(80, channels + heads * (shape.value_dim + 2))
        pool = self._random(5, 2 * heads * shape.cell).float()
        first = [
            [Origin.NOTHING, NO_FOLLOWER, 0, 0],
            [Origin.SOURCE, 2, 1, 2],
            [Origin.LEADER, NO_FOLLOWER, 2, 3],
        ]
        again = [[Origin.SOURCE, NO_FOLLOWER, n, n] for n in (0, 3)]
        steps = (
            ([0, 73, 79, 80], first, 73),
            ([0, 2, 9], again, 7),
            ([0, 1, 2], again, 1),
        )

        def outcome(recur: Recur) -> list[Tensor]:
            cells = Cells(pool.clone(), shape, heads)
            outs = [
                recur(x[: at[-1]], rule, cells, Runs(self._indices(at), self._indices(to), n))
                for at, to, n in steps
            ]
            return [
                *outs,
                cells.pool[1:3, heads * shape.cell :][:, : shape.value_dim].to(self._dtype),
            ]

        self._compare(outcome(kernel), outcome(reference.recur))

    def rotate_store(self, kernel: RotateStore) -> None:
        for layout in self._layouts:
            self._store_in(layout, kernel)

    def attend_prompts(self, kernel: Attention) -> None:
        size = self._page_size
        self.attention(kernel, [(size + 3, size + 3), (1, 7), (21, 3 * size + 5)], LONGEST_GRAPH)

    def attend_mixed(self, kernel: Attention) -> None:
        """As it is padded in a graph of each tiling. One context is long enough to be split."""
        for bound in (32, LONGEST_GRAPH):
            self.attention(kernel, [(1, 7), (5, 20 * self._page_size), (21, 21), (0, 0)], bound)

    def attend_streams(self, kernel: Attention) -> None:
        size = self._page_size
        self.attention(kernel, [(1, 1), (1, size), (1, 3 * size + 5)])

    def attention(
        self, kernel: Attention, sequences: Sequence[tuple[int, int]], bound: int = 1
    ) -> None:
        """Each sequence is its number of queries, and its length. `bound` is a graph's."""
        counts, lengths = zip(*sequences, strict=True)
        width = -(-max(lengths) // (4 * self._page_size)) * 4
        table = torch.randint(POOL_PAGES, (len(sequences), width), generator=self._generator)
        spans = Spans(
            starts=self._indices(list(accumulate(counts, initial=0))),
            lengths=self._indices(lengths),
            context_starts=self._indices(list(accumulate(lengths, initial=0))),
            page_table=table.to(self._device, torch.int32),
            longest_query=max(*counts, bound),
            longest_context=max(lengths),
            most_sequences=max(len(lengths), 32),
        )
        for layout in self._layouts:
            queries = self._qkv(layout.shape, sum(counts))[:, : layout.shape.heads]
            pages = layout.layers(self._pool(layout))[1]
            expected = reference.attend(queries.float(), pages, spans)
            self._compare([kernel(queries, pages, spans)], [expected])

    def sample(self, kernel: Sample) -> None:
        settings = torch.tensor(SETTINGS * 2, dtype=torch.float32, device=self._device)
        logits = 3 * self._random(len(settings), self._widths.vocabulary).float()
        logits[-1, -1] = torch.nan
        keys = torch.randint(-(2**63), 2**63 - 1, (len(settings),), generator=self._generator)
        found, expected = (
            draw(logits, settings, keys.to(self._device)).tolist()
            for draw in (kernel, reference.sample)
        )
        if found != expected:
            raise Mismatch(f"it drew {found}, and the reference {expected}")

    def _store_in(self, layout: PageLayout, kernel: RotateStore) -> None:
        dim, size, pool = layout.shape.head_dim, self._page_size, self._pool(layout)
        slots = self._indices([size - 1, 5 * size, NO_SLOT, POOL_PAGES * size - 1])
        qkv, rotation = self._qkv(layout.shape, len(slots)), self._random(len(slots), dim).float()
        norms = HeadNorms(self._norm(dim), self._norm(dim)) if self._widths.head_norms else None

        def outcome(store: RotateStore) -> tuple[Tensor, Tensor]:
            layers, every = layout.layers(pool.clone()), self._indices(range(POOL_PAGES))
            queries = store(qkv.flatten(1).clone(), rotation, norms, slots, layers[1])
            written = [reference.read_pages(layer, every) for layer in layers]
            return queries, torch.stack(written).to(self._dtype)

        self._compare(
            outcome(kernel), outcome(reference.rotate_store), ONE_STEP.get(layout.dtype, 0)
        )

    def _compare(
        self, found: Sequence[Tensor], expected: Sequence[Tensor], slack: float = 0
    ) -> None:
        for ours, theirs in zip(found, expected, strict=True):
            if (ours.shape, ours.dtype) != (theirs.shape, self._dtype):
                raise Mismatch(f"it gave {ours.dtype} of shape {tuple(ours.shape)}")
            errors = (ours.float() - theirs.float()).abs() / theirs.abs().amax(-1, keepdim=True)
            if not (error := float(errors.max())) <= TOLERANCES[self._dtype] + slack:
                raise Mismatch(f"it differs from the reference by {error:.2g}")

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._device, self._dtype)

    def _indices(self, values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._device)

    def _stack(self, count: int, outputs: int, inputs: int, fp8: bool) -> Linear:
        weight = self._random(count * outputs, inputs) / inputs**0.5
        if not fp8:
            return Linear(weight, outputs, inputs)
        codes, scales = quantize(weight)
        return Linear(codes, outputs, inputs, scales=scales.view(count, -1))

    def _norm(self, width: int) -> Norm:
        return Norm(self._random(width).float(), 1e-5)

    def _qkv(self, shape: AttentionShape, tokens: int) -> Tensor:
        return self._random(tokens, shape.heads + 2 * shape.kv_heads, shape.head_dim)

    def _pool(self, layout: PageLayout) -> Tensor:
        pool = torch.zeros(POOL_PAGES, layout.page_bytes, dtype=torch.uint8, device=self._device)
        for keys, values, scales, _ in layout.layers(pool):
            for kind, cells in enumerate((keys, values)):
                new = self._random(*cells.shape)
                if scales is not None:
                    new, scales[:, kind, :, :, None] = quantize(new, cells.dtype)
                cells.copy_(new)
        return pool
