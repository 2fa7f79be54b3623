"""Launches plans on a model."""

import numpy as np

from tasuki.kernels.interface import Batch, Draw, Indices, Model, Sampled
from tasuki.model.penalties import History, penalise
from tasuki.request import Request
from tasuki.scheduling.sequence import Chunk, Sequence
from tasuki.scheduling.steps import Plan


class Runner:
    def __init__(self, model: Model, page_size: int) -> None:
        self._model = model
        self._page_size = page_size
        self._sampled: Sampled | None = None
        self._places: dict[Sequence, int] = {}  # of each sequence's token in `_sampled`

    def launch(self, plan: Plan) -> Sampled:
        """Tokens that have not been read yet must all be from the previous launch."""
        carried = {c.sequence: self._places[c.sequence] for c in plan if _is_carried(c)}
        logits = self._model.forward(make_batch(plan, self._page_size, carried))
        sampling = [chunk for chunk in plan if chunk.samples]
        histories = [
            History(row, s.request.sampling, s.tokens, _asked(s.request), carried.get(s))
            for row, s in enumerate(chunk.sequence for chunk in sampling)
            if s.request.sampling.penalised
        ]
        if histories:
            penalise(logits, histories, self._sampled.tokens if self._sampled else None)
        draws = [Draw(chunk.sequence.request.sampling, chunk.end) for chunk in sampling]
        self._sampled = self._model.sample(draws)
        self._places = {chunk.sequence: row for row, chunk in enumerate(sampling)}
        return self._sampled

    def rest(self) -> float | None:
        return self._model.rest()


def _asked(request: Request) -> int:
    return len(request.prompt) - request.resumed


def _is_carried(chunk: Chunk) -> bool:
    return chunk.end > len(chunk.sequence.tokens)


def make_batch(plan: Plan, page_size: int, carried: dict[Sequence, int]) -> Batch:
    tokens: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    starts, picks, carried_rows = [0], [], []
    page_table = np.zeros((len(plan), max(len(chunk.sequence.pages) for chunk in plan)), np.int32)
    for row, chunk in enumerate(plan):
        pages, span = chunk.sequence.pages, range(chunk.start, chunk.end)
        page_table[row, : len(pages)] = pages
        tokens += chunk.sequence.tokens[chunk.start : chunk.end]
        if chunk.sequence in carried:
            carried_rows.append(len(tokens))
            tokens.append(0)
        positions += span
        slots += [pages[at // page_size] * page_size + at % page_size for at in span]
        starts.append(len(tokens))
        if chunk.samples:
            picks.append(len(tokens) - 1)
    return Batch(
        tokens=_indices(tokens),
        positions=_indices(positions),
        slots=_indices(slots),
        starts=_indices(starts),
        page_table=page_table,
        picks=_indices(picks),
        carried=_indices(carried_rows + list(carried.values())).reshape(2, -1),
    )


def _indices(values: list[int]) -> Indices:
    return np.array(values, np.int32)
