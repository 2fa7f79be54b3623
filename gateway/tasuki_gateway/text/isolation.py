"""Grammars are made and checked in cells.

llguidance recurses as deep as a schema's references lead, and overflows the stack on a few
kilobytes of them. Other schemas take minutes. No limit on a schema's form catches them all, so each
is tried where that costs nobody else, and workers get only what has passed.
"""

import json
from dataclasses import dataclass
from functools import partial

import msgspec
import structlog
from cachetools import LRUCache
from msgspec import Struct

from tasuki.cells.nursery import Allowance, Cell, CellDied, Nursery
from tasuki.lane import Lane, LanesBySize
from tasuki.model.grammars import GRAMMARS_KEPT
from tasuki_gateway.ask import Shape, Tool
from tasuki_gateway.errors import ApiError, BadField, stack_of
from tasuki_gateway.text.call_formats import FORMATS
from tasuki_gateway.text.grammar import answer_grammar
from tasuki_gateway.text.parser import Markup, Thinking

log = structlog.get_logger()

CELLS_FOR_A_KEY = 2  # in each lane
QUICK = Allowance(most_s=0.05, prompt_s=0.05, nicest=0)
SLOW = Allowance(most_s=5, prompt_s=0.05, nicest=10)


class _Job(Struct):
    shape: Shape | None
    thinking: Thinking | None
    format: int | None  # among `FORMATS`
    tools: tuple[Tool, ...]
    parallel: bool
    forced: bool


class _Outcome(Struct):
    grammar: str = ""
    refusal: tuple[str, str, str] | None = None  # as `BadField` takes them
    fault: str = ""


@dataclass(frozen=True)
class Recipe:
    """Of one request's grammar."""

    job: bytes
    param: str  # to blame, if its process dies

    @staticmethod
    def of(shape: Shape | None, markup: Markup, forced: bool) -> "Recipe":
        format = FORMATS.index(markup.format) if markup.format else None
        job = _Job(shape, markup.thinking, format, markup.tools, markup.parallel, forced)
        param = shape.param if shape and not forced else "tools"
        return Recipe(json.dumps(msgspec.to_builtins(job)).encode(), param)


class GrammarMaker:
    """Each has a short try first, so a usual grammar never waits for a slow one to end."""

    def __init__(self) -> None:
        self._nursery = Nursery(_warm_up)
        self._quick, self._slow = LanesBySize(CELLS_FOR_A_KEY), Lane(CELLS_FOR_A_KEY)
        self._idle: list[Cell[None]] = []
        self._kept = LRUCache[tuple[str, Recipe], str](GRAMMARS_KEPT)

    async def make(self, recipe: Recipe, tenant: str) -> str:
        if not (grammar := self._kept.get((tenant, recipe))):
            quickly = partial(self._try, recipe, QUICK, self._idle)
            try:
                grammar = await self._quick.of(len(recipe.job)).run(tenant, quickly)
            except CellDied:
                grammar = await self._make_slowly(recipe, tenant)
            self._kept[tenant, recipe] = grammar
        return grammar

    async def _make_slowly(self, recipe: Recipe, tenant: str) -> str:
        """In a cell that is not kept, since it may have grown large."""
        try:
            return await self._slow.run(tenant, partial(self._try, recipe, SLOW, []))
        except CellDied:
            why = "cannot be followed: it is too large, or nested too deeply"
            raise BadField(recipe.param, why) from None

    def _try(self, recipe: Recipe, allowance: Allowance, idle: list[Cell[None]]) -> str:
        try:
            cell = idle.pop()
        except IndexError:
            cell = self._nursery.cell()
        outcome = cell.run(partial(_outcome_of, recipe.job), allowance)
        idle.append(cell)
        if outcome.refusal:
            raise BadField(*outcome.refusal)
        if outcome.fault:
            log.error("internal error", exception=outcome.fault)
            raise ApiError("internal error")
        return outcome.grammar


def _warm_up() -> None:
    """So that cells inherit what llguidance builds when it is first used."""
    answer_grammar(Shape("json", {"type": "object"}, ""), Markup(), (), forced=False)


def _outcome_of(line: bytes, _: None) -> _Outcome:
    try:
        job = msgspec.convert(json.loads(line), _Job)
        format = None if job.format is None else FORMATS[job.format]
        markup = Markup(job.thinking, format, job.tools, job.parallel)
        return _Outcome(answer_grammar(job.shape, markup, markup.tools, job.forced))
    except BadField as error:
        return _Outcome(refusal=error.parts)
    except Exception as error:
        return _Outcome(fault=stack_of(error))
