"""Launches plans on a model."""

from collections.abc import Callable
from dataclasses import dataclass

from tasuki.engine.batching import make_batch
from tasuki.engine.steering import Steering
from tasuki.kernels.interface import Draw, Model, Sampled, Wanted
from tasuki.request import Score
from tasuki.scheduling.sequence import Chunk, Sequence
from tasuki.scheduling.steps import Plan


@dataclass(frozen=True, slots=True)
class Launched:
    sampled: Sampled
    scores: Callable[[], list[Score]]  # in the order that `Scheduler.apply` takes them


class Runner:
    def __init__(self, model: Model, page_size: int) -> None:
        self._model = model
        self._page_size = page_size
        self._steering = Steering(model)
        self._sampled: Sampled | None = None
        self._places: dict[Sequence, int] = {}  # of each sequence's token in `_sampled`

    def launch(self, plan: Plan) -> Launched:
        """Tokens that have not been read yet must all be from the previous launch."""
        carried = {c.sequence: self._places[c.sequence] for c in plan if _is_carried(c)}
        logits = self._model.forward(make_batch(plan, self._page_size, carried))
        sampling = [chunk for chunk in plan if chunk.samples]
        wanted = _scores_wanted(plan, sampling)
        # Before penalties, biases and grammars: a score is the model's own.
        finish = self._model.score(wanted) if wanted else None
        self._steering.steer(logits, sampling, carried, self._sampled)
        draws = [Draw(chunk.sequence.request.sampling, chunk.end) for chunk in sampling]
        self._sampled = self._model.sample(draws)
        self._places = {chunk.sequence: row for row, chunk in enumerate(sampling)}
        return Launched(self._sampled, finish(self._sampled.tokens) if finish else list)

    def rest(self) -> float | None:
        return self._model.rest()


def _is_carried(chunk: Chunk) -> bool:
    return chunk.end > len(chunk.sequence.tokens) and not chunk.guessed


def _scores_wanted(plan: Plan, sampling: list[Chunk]) -> list[Wanted]:
    asked = enumerate(chunk.sequence.request.logprobs for chunk in sampling)
    wanted = [Wanted(row, rivals, None) for row, rivals in asked if rivals is not None]
    scored = ((c.sequence.request, position) for c in plan if c.scored for position in c.scored)
    for row, (request, position) in enumerate(scored, len(sampling)):
        wanted.append(Wanted(row, request.logprobs or 0, request.prompt[position + 1]))
    return wanted
