"""A request inside a worker: tokens known, tokens computed, and the pages that hold them."""

from array import array
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeAlias

from tasuki.request import Finish, Problem, PromptReport, Request
from tasuki.scheduling.events import Fetch
from tasuki.scheduling.names import page_names
from tasuki.scheduling.sources import Sourcing

# A prompt is due this many times its own compute after it arrives. Earliest due goes first, so a
# short prompt passes a long one, and only those that arrive before the long one is due can pass.
PATIENCE = 2

Table: TypeAlias = "array[int]"  # of pages: every step copies it whole
State: TypeAlias = tuple[int, ...]  # the pages of one recurrent state


class Guide(Protocol):
    """Follows an answer through its request's grammar."""

    missed: int | None  # the position that its latest row did not sample, for want of a mask

    @property
    def busy(self) -> bool:
        """With that mask."""

    @property
    def problem(self) -> Problem | None:
        """Why it allows nothing."""

    def end(self) -> None: ...


@dataclass(eq=False)
class Sequence:
    id: str
    request: Request
    arrived: float
    names: list[bytes]  # the root's, then one for each full page of known tokens
    expected_s: float = 0.0  # to compute what was not cached when it arrived
    sourcing: Sourcing | None = None  # asked once
    held_from: int | None = None  # for a hold: the index of the first page that the peer lacks
    offered: int = 0  # of the pages from there, those that it has been told of
    guide: Guide | None = None
    leader: "Sequence | None" = None  # has the same prompt, which this one leaves to it
    heir: "Sequence | None" = None  # leads in its place
    tokens: "array[int]" = field(init=False)
    computed: int = 0
    planned: int = 0  # `computed`, and the positions in steps that have not been applied yet
    awaited: int = 0  # tokens that those steps are sampling
    scored: int = 0  # positions whose logits have been planned to score the prompt
    furthest: int = 0  # the most that was ever computed, which preemption does not undo
    tables: list[Table] = field(default_factory=list)  # for each group of layers
    state: State = ()  # as it will be after the chunks that are planned
    borrowed: State = ()  # a snapshot that its next chunk is to read instead
    anchors: set[int] = field(default_factory=set)  # positions that are worth resuming from
    found: int = 0  # of its pages, those that were cached here before it came
    duplicated: bool = False  # another worker keeps the others
    fetch: Fetch | None = None
    started: float | None = None
    report: PromptReport = field(default_factory=PromptReport)
    peer_report: PromptReport | None = None  # stands while the peer's pages do
    reported: PromptReport | None = None

    def __post_init__(self) -> None:
        prompt = self.request.prompt  # a leader's array is far quicker to copy
        self.tokens = self.leader.tokens[: len(prompt)] if self.leader else array("i", prompt)

    @property
    def deadline(self) -> float:
        """It orders prompts. Nothing happens when it passes."""
        return self.arrived + PATIENCE * self.expected_s

    @property
    def urgency(self) -> tuple[bool, float]:
        return self.request.batch, self.deadline

    @property
    def written(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def length(self) -> int:
        """A token can be fed back before it has been read, so those that are awaited count."""
        return len(self.tokens) + self.awaited

    @property
    def scoring(self) -> bool:
        return self.request.scores_prompt and self.scored < len(self.request.prompt) - 1

    @property
    def reusable(self) -> int:
        """Positions that a cache may supply: not those that must give logits, as the last must."""
        return self.scored if self.scoring else len(self.tokens) - 1

    @property
    def in_flight(self) -> bool:
        return self.planned > self.computed

    @property
    def stalled(self) -> bool:
        """It has missed a token, and cannot yet try again."""
        guide = self.guide
        return bool(guide and guide.missed and (self.in_flight or guide.busy))

    @property
    def decoding(self) -> bool:
        return self.planned == self.length - 1 and self.length > len(self.request.prompt)

    @property
    def prompting(self) -> bool:
        return self.planned < self.length and not self.decoding

    def at_limit(self, length: int, context: int) -> bool:
        """Whether it needs no token after that many. A hold needs only its first."""
        wanted = self.request.max_tokens if self.held_from is None else 1
        return length >= min(len(self.request.prompt) + wanted, context)

    def name(self, index: int, page_size: int) -> bytes:
        """Of a full page of its tokens."""
        if index + 1 >= len(names := self.names):
            unnamed = self.tokens[(len(names) - 1) * page_size : (index + 1) * page_size]
            names.extend(page_names(names[-1], unnamed, page_size))
        return names[index + 1]

    def skip_to(self, position: int) -> None:
        """Take tokens as computed because they were found in a cache."""
        if not self.written:  # or some worker has already computed the whole prompt for it
            self.report.cached_tokens += max(position - self.furthest, 0)
        self.advance_to(position)

    def advance_to(self, position: int) -> None:
        self.computed = position
        self.planned = max(self.planned, position)
        self.furthest = max(self.furthest, position)

    def plan_to(self, end: int) -> "Chunk":
        scored = None
        if self.scoring:
            scored = range(self.scored, min(end, len(self.request.prompt) - 1))
            self.scored += len(scored)
        source = self.borrowed or (self.state if self.planned else ())
        chunk = Chunk(self, self.planned, end, end == self.length, scored, (), source, self.state)
        self.planned, self.borrowed = end, ()
        self.awaited += chunk.samples
        return chunk

    def take_back(self, chunk: "Chunk") -> bool:
        """Its last chunk is to be planned again. False if that wrote over the state it read."""
        self.planned, self.awaited = chunk.start, 0
        if chunk.source is chunk.target:
            return not chunk.source
        self.borrowed = chunk.source
        return True

    def start(self, now: float) -> None:
        if self.started is None:
            self.started = now
            self.report.queue_ms = (now - self.arrived) * 1000

    def revised_report(self) -> PromptReport | None:
        """The report, unless it is as it was when last asked for."""
        current = self.peer_report or self.report
        if current == self.reported:
            return None
        self.reported = replace(current)
        return self.reported

    def ending(self, context: int) -> Finish | None:
        """Whether the newest token is the last, wherever it was sampled."""
        if self.tokens[-1] in self.request.stop_tokens:
            return Finish.STOP
        return Finish.LENGTH if self.at_limit(len(self.tokens), context) else None


@dataclass(frozen=True, slots=True)
class Chunk:
    """Positions of one sequence that a step computes."""

    sequence: Sequence
    start: int
    end: int
    samples: bool  # the token at position `end`
    scored: range | None = None  # positions that score the prompt's next token
    # Guesses that follow the sequence's own tokens. The last is this chunk's one position.
    guessed: tuple[int, ...] = ()
    source: State = ()  # none at the start of a sequence
    target: State = ()

    @property
    def missed(self) -> bool:
        guide = self.sequence.guide
        return guide is not None and guide.missed == self.end

    @property
    def stands(self) -> bool:
        """Once the chunks before it have been applied: whether its guesses were all right."""
        sequence = self.sequence
        return sequence.computed == self.start and sequence.tokens[-1] == self.guessed[-1]
