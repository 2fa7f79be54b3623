"""Grammars are made and checked in processes of their own.

llguidance recurses as deep as a schema's references lead, and overflows the stack on a few
kilobytes of them. Other schemas take minutes. No limit on a schema's form catches them all, so each
is tried where that costs nobody else, and workers get only what has passed.
"""

import json
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import LifoQueue

import msgspec
import structlog
from cachetools import LRUCache
from msgspec import Struct

from tasuki.lane import Lane
from tasuki_gateway.ask import Shape, Tool
from tasuki_gateway.errors import ApiError, BadField, stack_of
from tasuki_gateway.text.call_formats import FORMATS
from tasuki_gateway.text.grammar import answer_grammar
from tasuki_gateway.text.parser import Markup, Thinking

log = structlog.get_logger()

PROCESSES_FOR_A_KEY = 2  # so that one slow grammar holds up no other
KEPT = 32  # an app sends the same few again and again, and these wait behind no new one
CPU_S, MEMORY = 5, 2 << 30  # for one request's grammar
STACK = 4 << 20  # half of a thread's usual, so that what passes here is safe on a worker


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
    """A process starts when it is first needed, and ends when its input does."""

    def __init__(self) -> None:
        self._lane = Lane(PROCESSES_FOR_A_KEY)
        self._kept = LRUCache[tuple[str, Recipe], str](KEPT)
        self._idle: LifoQueue[subprocess.Popen[bytes] | None] = LifoQueue()
        for _ in range(self._lane.threads):
            self._idle.put(None)

    async def make(self, recipe: Recipe, tenant: str) -> str:
        grammar = self._kept.get((tenant, recipe))
        if not grammar:
            grammar = await self._lane.run(tenant, partial(self._try, recipe))
            self._kept[tenant, recipe] = grammar
        return grammar

    def _try(self, recipe: Recipe) -> str:
        if not (reply := self._exchange(recipe.job)):
            why = "cannot be followed: it is too large, or nested too deeply"
            raise BadField(recipe.param, why)
        outcome = msgspec.json.decode(reply, type=_Outcome)
        if outcome.refusal:
            raise BadField(*outcome.refusal)
        if outcome.fault:
            log.error("internal error", exception=outcome.fault)
            raise ApiError("internal error")
        return outcome.grammar

    def _exchange(self, job: bytes) -> bytes | None:
        """None if it has killed the process."""
        process = self._idle.get()
        try:
            if not process or process.poll() is not None:
                process = _start()
            assert process.stdin and process.stdout
            with suppress(BrokenPipeError):
                process.stdin.write(job + b"\n")
                process.stdin.flush()
            if (reply := process.stdout.readline()).endswith(b"\n"):
                return reply
            process.communicate()
            if process.returncode >= 0:
                raise ChildProcessError
            return None
        finally:
            self._idle.put(process)


def _start() -> subprocess.Popen[bytes]:
    # What Rust says as it dies could quote the request. Ctrl-C is for the gateway, which drains.
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def _outcome_of(line: bytes) -> _Outcome:
    try:
        job = msgspec.convert(json.loads(line), _Job)
        format = None if job.format is None else FORMATS[job.format]
        markup = Markup(job.thinking, format, job.tools, job.parallel)
        return _Outcome(answer_grammar(job.shape, markup, markup.tools, job.forced))
    except BadField as error:
        return _Outcome(refusal=error.parts)
    except Exception as error:
        return _Outcome(fault=stack_of(error))


def _serve() -> None:
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, CPU_S)  # whose signal ends the process
        sys.stdout.buffer.write(msgspec.json.encode(_outcome_of(line)) + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    threading.stack_size(STACK)
    threading.Thread(target=_serve).start()
