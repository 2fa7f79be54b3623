"""Runs a plan on a model."""

import numpy as np

from tasuki.kernels.interface import Batch, Draw, Indices, Model
from tasuki.model.penalties import penalise
from tasuki.scheduling.scheduler import Plan


class Runner:
    def __init__(self, model: Model, page_size: int) -> None:
        self._model = model
        self._page_size = page_size

    def run(self, plan: Plan) -> list[int | None]:
        """A token for each chunk that samples, or None where its logits were not finite."""
        logits = self._model.forward(make_batch(plan, self._page_size))
        draws = []
        for row, sequence in enumerate(chunk.sequence for chunk in plan if chunk.samples):
            request = sequence.request
            if request.sampling.penalised:
                penalise(logits[row], request.sampling, sequence.tokens, len(request.prompt))
            draws.append(Draw(request.sampling, len(sequence.tokens)))
        return self._model.sample(draws)

    def rest(self) -> None:
        self._model.rest()


def make_batch(plan: Plan, page_size: int) -> Batch:
    tokens: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    starts, picks = [0], []
    page_table = np.zeros((len(plan), max(len(chunk.sequence.pages) for chunk in plan)), np.int32)
    for row, chunk in enumerate(plan):
        pages, span = chunk.sequence.pages, range(chunk.start, chunk.end)
        page_table[row, : len(pages)] = pages
        tokens += chunk.sequence.tokens[chunk.start : chunk.end]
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
    )


def _indices(values: list[int]) -> Indices:
    return np.array(values, np.int32)
