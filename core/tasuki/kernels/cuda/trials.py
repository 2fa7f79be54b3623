"""Small inputs of a model's own shape, on which a kernel is compared with the reference."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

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
    HeadNorms,
    Linear,
    Norm,
    Origin,
)
from tasuki.kernels.tensors.eight_bit import FP8, quantize
from tasuki.kernels.tensors.kernels import Formats
from tasuki.kernels.tensors.operations import (
    NO_SLOT,
    AddNorm,
    Attention,
    Gate,
    Grouped,
    Quantize,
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

    def multiply_grouped(self, kernel: Grouped) -> None:
        """Experts with no rows, with one, and with more than a tile."""
        for counts in ((0, 1, 19, 0, 2), (70, 0, 30)) if self._widths.experts else ():
            width, ends = self._widths.hidden, self._indices(list(accumulate(counts)))
            x, layer = (
                self._random(sum(counts), width),
                Linear(self._random(72 * len(ends), width), 72, width),
            )
            if self._formats.multiplies_fp8:
                codes, scales = quantize(layer.weight)
                layer = replace(layer, weight=codes, scales=scales.view(len(ends), -1) / width)
            self._compare([kernel(x, layer, ends)], [reference.multiply_grouped(x, layer, ends)])

    def recur(self, kernel: Recur) -> None:
        """A new sequence, one that leaves a snapshot, its follower, and then the first again."""
        if not (shape := self._delta):
            return
        heads, channels = shape.value_heads, 2 * shape.key_heads * shape.key_dim
        channels += heads * shape.value_dim
        vectors = (
            self._random(*size).float() for size in ((HISTORY + 1, channels), (heads,), (heads,))
        )
        taps, logs, biases = vectors
        rule = DeltaRule(taps, logs.exp(), biases, self._norm(shape.value_dim))
        x = self._random(8, channels + heads * (shape.value_dim + 2))
        pool = self._random(5, 2 * heads * shape.cell).float()
        first = [
            [Origin.NOTHING, NO_FOLLOWER, 0, 0],
            [Origin.SOURCE, 2, 1, 2],
            [Origin.LEADER, NO_FOLLOWER, 2, 3],
        ]
        steps = (
            ([0, 5, 7, 8], first),
            ([0, 3, 8], [[Origin.SOURCE, NO_FOLLOWER, n, n] for n in (0, 3)]),
        )

        def outcome(recur: Recur) -> list[Tensor]:
            cells = Cells(pool.clone(), shape, heads)
            outs = [recur(x, rule, cells, Runs(*map(self._indices, step))) for step in steps]
            return [
                *outs,
                cells.pool[1:3, heads * shape.cell :][:, : shape.value_dim].to(self._dtype),
            ]

        self._compare(outcome(kernel), outcome(reference.recur))

    def quantize(self, kernel: Quantize) -> None:
        if self._formats.multiplies_fp8:  # or the GPU may be unable to
            rows = self._random(3, self._widths.intermediate)
            codes, scales = kernel(rows)
            self._compare([(codes.float() * scales).to(self._dtype)], [rows], ONE_STEP[FP8])

    def rotate_store(self, kernel: RotateStore) -> None:
        for layout in self._layouts:
            self._store_in(layout, kernel)

    def attend_prompts(self, kernel: Attention) -> None:
        size = self._page_size
        self.attention(kernel, [(size + 3, size + 3), (1, 7), (21, 3 * size + 5)])

    def attend_streams(self, kernel: Attention) -> None:
        size = self._page_size
        self.attention(kernel, [(1, 1), (1, size), (1, 3 * size + 5)])

    def attention(self, kernel: Attention, sequences: Sequence[tuple[int, int]]) -> None:
        """Each sequence is its number of queries, and its length."""
        counts, lengths = zip(*sequences, strict=True)
        width = -(-max(lengths) // (4 * self._page_size)) * 4
        table = torch.randint(POOL_PAGES, (len(sequences), width), generator=self._generator)
        spans = Spans(
            starts=self._indices(list(accumulate(counts, initial=0))),
            lengths=self._indices(lengths),
            context_starts=self._indices(list(accumulate(lengths, initial=0))),
            page_table=table.to(self._device, torch.int32),
            longest_query=max(counts),
            longest_context=max(lengths),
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
