"""A plan, as the arrays that kernels take."""

import numpy as np

from tasuki.kernels.interface import FOLLOWER, NO_FOLLOWER, ORIGIN, STATES, Batch, Indices, Origin
from tasuki.scheduling.sequence import Sequence
from tasuki.scheduling.steps import Plan


def make_batch(plan: Plan, page_size: int, carried: dict[Sequence, int]) -> Batch:
    tokens: list[int] = []
    positions: list[int] = []
    owners: list[int] = []
    starts, picks, scored, carried_rows = [0], [], [], []
    for row, chunk in enumerate(plan):
        tokens += chunk.guessed[-1:] or chunk.sequence.tokens[chunk.start : chunk.end]
        if chunk.sequence in carried and not chunk.guessed:
            carried_rows.append(len(tokens))
            tokens.append(0)
        positions += range(chunk.start, chunk.end)
        owners += [row] * (chunk.end - chunk.start)
        if chunk.scored:
            scored += [starts[-1] + at - chunk.start for at in chunk.scored]
        starts.append(len(tokens))
        if chunk.samples:
            picks.append(len(tokens) - 1)
    table, (indices, offsets) = _page_table(plan), np.divmod(_indices(positions), page_size)
    return Batch(
        tokens=_indices(tokens),
        positions=_indices(positions),
        slots=table[:, owners, indices] * page_size + offsets,
        starts=_indices(starts),
        page_table=table,
        picks=_indices(picks + scored),
        carried=_indices(carried_rows + list(carried.values())).reshape(2, -1),
        states=_states(plan),
    )


def _page_table(plan: Plan) -> Indices:
    """Page 0 stands where a window has passed, since a kernel may read what it then masks."""
    tables = [chunk.sequence.tables for chunk in plan]
    width = max(len(pages) for each in tables for pages in each)
    table = np.zeros((len(tables[0]), len(plan), width), np.int32)
    for row, each in enumerate(tables):
        for group, pages in enumerate(each):
            table[group, row, : len(pages)] = pages
    return np.maximum(table, 0, out=table)


def _states(plan: Plan) -> Indices:
    pages = len(plan[0].target)
    states = np.zeros((len(plan), STATES + 2 * pages), np.int32)
    latest: dict[Sequence, int] = {}
    for row, chunk in enumerate(plan if pages else ()):
        origin = Origin.SOURCE if chunk.source else Origin.NOTHING
        if chunk.sequence in latest:
            origin, states[latest[chunk.sequence], FOLLOWER] = Origin.LEADER, row
        states[row, ORIGIN], states[row, FOLLOWER] = origin, NO_FOLLOWER
        states[row, STATES:] = (chunk.source or chunk.target) + chunk.target
        latest[chunk.sequence] = row
    return states


def _indices(values: list[int]) -> Indices:
    return np.array(values, np.int32)
