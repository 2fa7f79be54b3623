"""What requests do to their logits before sampling: penalties, biases and grammars."""

from array import array
from weakref import WeakKeyDictionary

from torch import Tensor

from tasuki.guiding.masks import Follower, Row, make_masks
from tasuki.kernels.interface import Model, Sampled
from tasuki.model.biases import Biases, add_biases
from tasuki.model.penalties import History, penalise
from tasuki.scheduling.sequence import Chunk, Sequence


class Steering:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._biases: WeakKeyDictionary[Sequence, Biases] = WeakKeyDictionary()

    def steer(
        self,
        logits: Tensor,
        rows: list[Chunk],
        carried: dict[Sequence, int],
        before: Sampled | None,
    ) -> None:
        """`carried` has the place of each token that is still only among those sampled `before`."""
        histories = [
            History(row, s.request.sampling, _tokens_before(c), s.request.asked, carried.get(s))
            for row, c in enumerate(rows)
            if (s := c.sequence).request.sampling.penalised
        ]
        if histories:
            penalise(logits, histories, before.tokens if before else None)
        self._bias(logits, rows)
        self._follow_grammars(rows, carried, before)

    def _bias(self, logits: Tensor, rows: list[Chunk]) -> None:
        biases = {}
        for row, chunk in enumerate(rows):
            sequence, request = chunk.sequence, chunk.sequence.request
            may_stop = chunk.end - request.asked >= request.min_tokens
            if request.logit_bias or not may_stop:
                if sequence not in self._biases:
                    self._biases[sequence] = Biases(request)
                biases[row] = self._biases[sequence].cells(may_stop)
        if biases:
            add_biases(logits, biases)

    def _follow_grammars(
        self, rows: list[Chunk], carried: dict[Sequence, int], before: Sampled | None
    ) -> None:
        """This waits for the step before, but the device already has this one to work on."""
        guided: dict[int, Row] = {}
        previous: list[int | None] = []
        for row, chunk in enumerate(rows):
            if isinstance(guide := (sequence := chunk.sequence).guide, Follower):
                written = sequence.tokens[sequence.request.asked :]
                if sequence in carried and before:
                    previous = previous or before.read()
                    latest = previous[carried[sequence]]
                    if latest is None or latest in sequence.request.stop_tokens:
                        continue  # it has ended, and nothing may follow a grammar's end
                    written.append(latest)
                guided[row] = Row(guide, chunk.end, written, chunk.guessed)
        if guided:
            masks = make_masks(list(guided.values()))
            self._model.keep_only(dict(zip(guided, masks, strict=True)))


def _tokens_before(chunk: Chunk) -> "array[int]":
    """But for one that is carried."""
    tokens = chunk.sequence.tokens
    return tokens + array(tokens.typecode, chunk.guessed) if chunk.guessed else tokens
