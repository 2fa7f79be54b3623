"""A mixture of experts. Each pair of a token and an expert is a row, and rows are sorted by expert,
so that each expert's weights are read once."""

import numpy as np
from numpy import float32

from tasuki.kernels.cpu.linear import multiply_panel
from tasuki.kernels.cpu.native import LOG2_E, Array, at, compiled, exp2, larger
from tasuki.kernels.cpu.program import Part, share
from tasuki.kernels.cpu.scoring import find_best

# The columns of a run: an expert that has rows, and which those are.
EXPERT, FIRST, LAST = range(3)


@compiled
def route(
    part: Part, scores: Array, scales: Array, renormalised: int, chosen: Array, weights: Array
) -> None:
    for row in share(part, len(scores)):
        own, best, top, total = at(scores, row), at(chosen, row), float32(-np.inf), float32(0)
        find_best(own, len(scales), best, chosen.shape[1])
        for expert in range(len(scales)):
            top = larger(top, own[expert])
        for number in range(chosen.shape[1] if renormalised else len(scales)):
            total += exp2((own[best[number] if renormalised else number] - top) * float32(LOG2_E))
        for number in range(chosen.shape[1]):
            share_of_all = exp2((own[best[number]] - top) * float32(LOG2_E)) / total
            weights[row, number] = share_of_all * scales[best[number]]


@compiled
def sort(
    part: Part,
    chosen: Array,
    places: Array,
    tokens: Array,
    runs: Array,
    count: Array,
    cursors: Array,
) -> None:
    """Gives each pair its place, and each place its token. `count` is that of the runs."""
    if part.number:
        return
    for expert in range(len(cursors)):
        cursors[expert] = 0
    for row in range(len(chosen)):
        for number in range(chosen.shape[1]):
            cursors[chosen[row, number]] += 1
    count[0] = place = 0
    for expert in range(len(cursors)):
        first, place = place, place + cursors[expert]
        cursors[expert] = first
        if place > first:
            runs[count[0], EXPERT], runs[count[0], FIRST], runs[count[0], LAST] = (
                expert,
                first,
                place,
            )
            count[0] += 1
    for row in range(len(chosen)):
        for number in range(chosen.shape[1]):
            places[row, number] = place = cursors[chosen[row, number]]
            tokens[place] = row
            cursors[chosen[row, number]] += 1


@compiled
def multiply(
    part: Part, runs: Array, x: Array, panels: Array, each: int, out: Array, height: int
) -> None:
    """`each` is the number of panels that one expert has."""
    for item in share(part, len(runs) * each):
        run, own = at(runs, item // each), item % each
        multiply_panel(x, run[FIRST], run[LAST], panels, run[EXPERT] * each + own, out, own, height)


@compiled
def gather(part: Part, out: Array, results: Array, places: Array, weights: Array) -> None:
    """In the order of the token's own choices, so that no other row changes its sum."""
    for row in share(part, len(out)):
        total = at(out, row)
        for i in range(out.shape[1]):
            total[i] = 0
        for number in range(places.shape[1]):
            result, weight = at(results, places[row, number]), weights[row, number]
            for i in range(out.shape[1]):
                total[i] += weight * result[i]
