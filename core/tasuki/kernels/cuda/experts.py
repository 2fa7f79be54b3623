"""A mixture of experts: rows choose theirs, and then all the experts multiply in one launch.

A pair is a row and one of its choices. Rows are never moved: each expert has a list of its pairs.
"""

from dataclasses import dataclass, replace

import torch
import triton.language as tl
from torch import Tensor

from tasuki.kernels.cuda.language import SMALLEST_BLOCK, Gpu, kernel, power_of_two
from tasuki.kernels.cuda.rowwise import gate
from tasuki.kernels.interface import Experts, Linear


@dataclass(frozen=True)
class Tile:
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int

    def fitted(self, gpu: Gpu, x: Tensor, layer: Linear) -> "Tile":
        depth = self.rows * x.element_size() + self.outputs * layer.weight.element_size()
        room = power_of_two(gpu.shared_memory // (self.stages * depth) + 1) // 2
        inputs = min(self.inputs, room, power_of_two(layer.inputs))
        return replace(self, inputs=max(inputs, SMALLEST_BLOCK))

    def options(self, layer: Linear) -> dict[str, int]:
        return {
            "OUTPUTS": layer.outputs,
            "INPUTS": layer.inputs,
            "BLOCK_ROWS": self.rows,
            "BLOCK_OUTPUTS": self.outputs,
            "BLOCK_INPUTS": self.inputs,
            "num_warps": self.warps,
            "num_stages": self.stages,
        }


# By the fewest tokens that each is for.
TILES = {1024: Tile(128, 128, 64, 8, 3), 192: Tile(64, 128, 64, 4, 3), 0: Tile(16, 64, 128, 4, 4)}
BLOCK = 1024


def experts(gpu: Gpu, x: Tensor, scores: Tensor, experts: Experts) -> Tensor:
    (tokens, count), each = scores.shape, experts.chosen
    pairs, every = tokens * each, power_of_two(count)
    choices, counts, lists = (
        x.new_empty(size, dtype=torch.int32) for size in (pairs, count, count * tokens)
    )
    shares = x.new_empty(pairs, dtype=torch.float32)
    _choose[tokens,](
        *(scores, experts.scales, choices, shares),
        RENORMALISED=experts.renormalised,
        EXPERTS=count,
        EACH=each,
        BLOCK_EXPERTS=every,
        BLOCK_EACH=power_of_two(each),
        num_warps=1,
    )
    _list_pairs[count,](choices, lists, counts, tokens, EACH=each, BLOCK=BLOCK)
    wanted = next(tile for least, tile in TILES.items() if tokens >= least)

    def multiply(rows: Tensor, stack: Linear) -> Tensor:
        """The grid has the most tiles that any choices could need, so that it can be in a graph."""
        tile, out = wanted.fitted(gpu, rows, stack), x.new_empty(pairs, stack.outputs)
        tiles = min(pairs, pairs // tile.rows + count)
        _multiply[tiles * -(-stack.outputs // tile.outputs),](
            *(rows, stack.weight, stack.scales, lists, counts, out, tokens),
            PAIRS_A_ROW=pairs // len(rows),
            EXPERTS=count,
            BLOCK_EXPERTS=every,
            **tile.options(stack),
        )
        return out

    gates, ups = multiply(x, experts.gate_up).chunk(2, dim=1)
    results = multiply(gate(gates, experts.activation, ups), experts.down)
    out = x.new_empty(tokens, width := experts.down.outputs)
    _add_up[tokens, -(-width // BLOCK)](results, shares, out, EACH=each, WIDTH=width, BLOCK=BLOCK)
    return out


@kernel()
def _choose(
    scores: tl.tensor,
    scales: tl.tensor,
    choices: tl.tensor,
    shares: tl.tensor,
    RENORMALISED: tl.constexpr,
    EXPERTS: tl.constexpr,
    EACH: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_EACH: tl.constexpr,
) -> None:
    row, every, ranks = tl.program_id(0), tl.arange(0, BLOCK_EXPERTS), tl.arange(0, BLOCK_EACH)
    own = tl.load(scores + row * EXPERTS + every, every < EXPERTS, float("-inf")).to(tl.float32)
    weights = tl.exp(own - tl.max(own))
    total = tl.sum(weights)
    # A row of NaN must choose real experts too, and none twice.
    weights = tl.where(weights == weights, weights, 0.0)
    chosen, kept = tl.zeros([BLOCK_EACH], tl.int32), tl.zeros([BLOCK_EACH], tl.float32)
    for rank in tl.static_range(EACH):
        greatest = tl.max(weights)
        best = tl.min(tl.where(weights == greatest, every, EXPERTS))
        chosen, kept = (
            tl.where(ranks == rank, best, chosen),
            tl.where(ranks == rank, greatest, kept),
        )
        weights = tl.where(every == best, -1.0, weights)
    kept *= tl.load(scales + chosen) / (tl.sum(kept) if RENORMALISED else total)
    tl.store(choices + row * EACH + ranks, chosen, ranks < EACH)
    tl.store(shares + row * EACH + ranks, kept, ranks < EACH)


@kernel("tokens")
def _list_pairs(
    choices: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    EACH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    expert, count = tl.program_id(0), 0
    for start in range(0, tokens * EACH, BLOCK):
        pairs = start + tl.arange(0, BLOCK)
        own = tl.load(choices + pairs, pairs < tokens * EACH, -1) == expert
        tl.store(lists + expert * tokens + count + tl.cumsum(own.to(tl.int32)) - 1, pairs, own)
        count += tl.sum(own.to(tl.int32))
    tl.store(counts + expert, count)


@kernel("tokens")
def _multiply(
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    PAIRS_A_ROW: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (OUTPUTS + BLOCK_OUTPUTS - 1) // BLOCK_OUTPUTS
    every, tile = tl.arange(0, BLOCK_EXPERTS), tl.program_id(0) // ACROSS
    outputs = tl.program_id(0) % ACROSS * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)[:, None]
    sizes = tl.load(counts + every, every < EXPERTS, 0)
    tiles = tl.cdiv(sizes, BLOCK_ROWS)
    expert = tl.sum((tl.cumsum(tiles) <= tile).to(tl.int32))
    if expert >= EXPERTS:
        return
    top = (tile - tl.sum(tl.where(every < expert, tiles, 0))) * BLOCK_ROWS
    places = top + tl.arange(0, BLOCK_ROWS)[None, :]
    is_pair = places < tl.sum(tl.where(every == expert, sizes, 0))
    pairs = tl.load(lists + expert * tokens + places, is_pair, 0).to(tl.int64)
    own = expert.to(tl.int64) * OUTPUTS + tl.minimum(outputs, OUTPUTS - 1)
    rows = x + pairs // PAIRS_A_ROW * INPUTS
    # Weights are on the left, where tensor cores want the longer side.
    sums = tl.zeros([BLOCK_OUTPUTS, BLOCK_ROWS], tl.float32)
    for start in range(0, INPUTS, BLOCK_INPUTS):
        inner = start + tl.arange(0, BLOCK_INPUTS)
        inside = inner < INPUTS
        left = tl.load(weights + own * INPUTS + inner[None, :], inside[None, :], 0.0)
        right = tl.load(rows + inner[:, None], is_pair & inside[:, None], 0.0)
        sums = tl.dot(left.to(right.dtype), right, sums, input_precision="ieee")
    if scales is not None:
        sums *= tl.load(scales + own)
    tl.store(out + pairs * OUTPUTS + outputs, sums, is_pair & (outputs < OUTPUTS))


@kernel()
def _add_up(
    results: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    EACH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros([BLOCK], tl.float32)
    for rank in tl.static_range(EACH):
        pair = row * EACH + rank
        result = tl.load(results + pair * WIDTH + columns, columns < WIDTH, 0.0)
        sums += result.to(tl.float32) * tl.load(shares + pair)
    tl.store(out + row * WIDTH + columns, sums, columns < WIDTH)
