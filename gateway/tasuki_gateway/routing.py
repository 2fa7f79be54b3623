"""Which workers a request goes to: those with the least predicted time. No I/O."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tasuki.scheduling.pace import Pace
from tasuki.scheduling.sources import Prefix

# Each stream on a worker slows every token of ours. Few answers use all of a large `max_tokens`.
TOKENS_FORESEEN = 64


@dataclass(eq=False, slots=True)
class Standing:
    """What the gateway knows of a worker: its last report, and what has been sent to it since."""

    id: str
    capacity: int  # of its cache, in tokens
    # When it should be through its prompts. Times, so that an old report does not overstate them.
    busy_until: float = 0.0  # with the interactive ones
    batch_until: float = 0.0  # with them all
    streams: int = 0  # interactive, from every gateway
    turnover: float = 0.0  # tokens that we have had it cache, over `capacity`


@dataclass(frozen=True)
class Speeds:
    """Means over a model's workers. One that is slower than the rest shows it in its backlog."""

    pace: Pace
    handoff_s: float
    token_copy_s: float


@dataclass(frozen=True)
class Wanted:
    prompt_tokens: int
    max_tokens: int
    batch: bool
    cached: Mapping[str, int]  # tokens of the prompt, by worker
    now: float


@dataclass(frozen=True)
class Route:
    decode: Standing
    prefill: Standing | None
    prefix: Prefix | None
    computer: Standing  # of the two, the one that will probably compute the prompt
    queue_s: float
    compute_s: float


def route(
    wanted: Wanted, decoders: Sequence[Standing], prefills: Sequence[Standing], speeds: Speeds
) -> Route:
    """Time is queue, plus uncached tokens, plus transfer. So a hot prefix spreads by itself: once
    its owner's queue is longer than a copy takes, another worker is quicker."""
    length, cached, pace = wanted.prompt_tokens, wanted.cached, speeds.pace
    owner = max(cached, key=cached.__getitem__, default="")
    known = cached.get(owner, 0)

    def copy_s(tokens: int) -> float:
        return speeds.handoff_s + tokens * speeds.token_copy_s

    @functools.cache
    def alone_s(have: int) -> float:
        return min(pace.seconds(have, length), copy_s(known - have) + pace.seconds(known, length))

    def queue_s(worker: Standing) -> float:
        until = worker.batch_until if wanted.batch else worker.busy_until
        return until - wanted.now if until > wanted.now else 0

    def prefill_s(worker: Standing) -> float:
        return queue_s(worker) + alone_s(cached.get(worker.id, 0))

    # Ties go to the cache that has had least put in it, so that all of them fill alike.
    prefill = min(prefills, key=lambda w: (prefill_s(w), w.turnover), default=None)
    remote_s = prefill_s(prefill) if prefill else float("inf")

    @functools.cache
    def prompt_s(have: int) -> tuple[float, bool]:
        """And whether that is by prefill. A decode worker gives a prompt half of each step."""
        here, there = alone_s(have), remote_s + copy_s(length - have)
        return (there, True) if pace.step_s < here and there < 2 * here else (here, False)

    stream_s = min(wanted.max_tokens, TOKENS_FORESEEN) * pace.token_s

    def decode_s(worker: Standing) -> float:
        return queue_s(worker) + worker.streams * stream_s + prompt_s(cached.get(worker.id, 0))[0]

    decode = min(decoders, key=lambda w: (decode_s(w), w.turnover))
    computer = prefill if prefill and prompt_s(cached.get(decode.id, 0))[1] else decode
    return Route(
        decode=decode,
        prefill=prefill,
        prefix=Prefix(owner, known) if known else None,
        computer=computer,
        queue_s=max(queue_s(decode), queue_s(computer)),
        compute_s=alone_s(cached.get(computer.id, 0)),
    )


def promise(chosen: Route, wanted: Wanted) -> None:
    """Count a request against its workers, until their next reports do."""
    computer = chosen.computer
    computer.batch_until = max(computer.batch_until, wanted.now) + chosen.compute_s
    if not wanted.batch:
        computer.busy_until = max(computer.busy_until, wanted.now) + chosen.compute_s
    for worker in {chosen.decode, chosen.computer}:
        new = wanted.prompt_tokens - wanted.cached.get(worker.id, 0)
        worker.turnover += new / worker.capacity
