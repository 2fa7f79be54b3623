"""Where each sequence is. It is in exactly one of four places:

    waiting   has no pages
    fetching  has pages, which a peer is filling
    running   has pages, and is computed here
    held      is complete, and keeps its pages for a peer until it is cancelled

A sequence keeps its pages until every step that it is in has been applied, even if it has ended.
"""

from tasuki.request import Problem, Request, Score
from tasuki.scheduling.cache import KvCache
from tasuki.scheduling.events import Abandoned, Event, Failed, Token
from tasuki.scheduling.sequence import Sequence
from tasuki.scheduling.turns import Turns


class Places:
    def __init__(self, cache: KvCache, context: int) -> None:
        self.cache, self.turns = cache, Turns()
        self.sequences: dict[str, Sequence] = {}
        self.waiting: list[Sequence] = []
        self.fetching: list[Sequence] = []
        self.running: list[Sequence] = []
        self.events: list[Event] = []
        self._context = context

    @property
    def admitted(self) -> list[Sequence]:
        return self.running + self.fetching

    @property
    def wanting(self) -> list[Sequence]:
        """Those that a step may compute."""
        return [s for s in self.running if not s.at_limit(s.length, self._context)]

    def is_live(self, sequence: Sequence) -> bool:
        return self.sequences.get(sequence.id) is sequence

    def enter(
        self,
        id: str,
        request: Request,
        now: float,
        held_from: int | None,
        leader: Sequence | None = None,
    ) -> Sequence:
        """It is held, until it is put in another place."""
        names = [self.cache.root(request.tenant)]
        sequence = Sequence(id, request, now, names, held_from=held_from, leader=leader)
        self.sequences[id] = sequence
        self.turns.enter(sequence)
        return sequence

    def requeue(self, sequence: Sequence) -> None:
        self._take_out(sequence)
        self.cache.release(sequence)
        self.waiting.append(sequence)

    def write(self, sequence: Sequence, token: int, score: Score | None) -> None:
        sequence.tokens.append(token)
        finish = sequence.ending(self._context)
        self.events.append(Token(sequence.id, token, finish, sequence.revised_report(), score))
        if finish:
            self.leave(sequence)

    def fail(self, sequence: Sequence, problem: Problem) -> None:
        self.events.append(Failed(sequence.id, problem))
        self.leave(sequence)

    def leave(self, sequence: Sequence) -> None:
        """Every sequence ends this way."""
        del self.sequences[sequence.id]
        self.turns.leave(sequence)
        self._take_out(sequence)
        if sequence.guide:
            sequence.guide.end()
        if sequence.fetch:
            self.events.append(Abandoned(sequence.fetch))
        if not sequence.in_flight:
            self.cache.release(sequence)

    def _take_out(self, sequence: Sequence) -> None:
        for place in (self.running, self.fetching, self.waiting):
            if sequence in place:
                place.remove(sequence)
                return
