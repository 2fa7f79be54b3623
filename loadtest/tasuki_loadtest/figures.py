"""From replies to figures. No I/O."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from tasuki_loadtest.clients.interface import Reply
from tasuki_loadtest.options import Load, Objective
from tasuki_loadtest.runner import Played

RANKS = 50, 95, 99
WANTED_SHARE = 0.9


def first_token_ms(reply: Reply) -> float:
    """An answer with no text has kept its user waiting until it ended."""
    return ((reply.arrivals or [reply.ended])[0] - reply.sent) * 1000


def gaps_ms(reply: Reply) -> list[float]:
    return [(later - earlier) * 1000 for earlier, later in pairwise(reply.arrivals)]


def tokens_out(reply: Reply) -> int:
    return len(reply.arrivals) if reply.completion_tokens is None else reply.completion_tokens


def per_token_ms(reply: Reply) -> float | None:
    """By the server's count of tokens, since an event may carry several."""
    if tokens_out(reply) < 2 or not reply.arrivals:
        return None
    return (reply.arrivals[-1] - reply.arrivals[0]) * 1000 / (tokens_out(reply) - 1)


def miss(reply: Reply, objective: Objective) -> str | None:
    """The first part of the objective that it did not meet."""
    uncached = len(reply.call.tokens) - reply.call.reusable
    if reply.failure:
        return "failed"
    if first_token_ms(reply) > objective.ttft_ms + objective.ttft_ms_per_token * uncached:
        return "first token"
    if max(gaps_ms(reply), default=0) > objective.gap_ms:
        return "token gap"
    return "time per token" if (per_token_ms(reply) or 0) > objective.tpot_ms else None


def percentiles(samples: Sequence[float]) -> dict[str, float] | None:
    if not samples:
        return None
    return {f"p{rank}": float(np.percentile(samples, rank)) for rank in RANKS}


@dataclass(frozen=True)
class Trial:
    """One workload on one server at one load. Its rounds are pooled."""

    server: str
    workload: str
    load: Load
    objective: Objective
    rounds: list[Played]

    @cached_property
    def replies(self) -> list[Reply]:
        return [reply for played in self.rounds for reply in played.replies]

    @cached_property
    def answered(self) -> list[Reply]:
        return [reply for reply in self.replies if not reply.failure]

    @cached_property
    def samples(self) -> dict[str, list[float]]:
        """In milliseconds."""
        answered, times = self.answered, map(per_token_ms, self.answered)
        return {
            "ttft": list(map(first_token_ms, answered)),
            "gap": [gap for played in self.rounds for gap in _gaps_that_count(played)],
            "second_token": [gap for reply in answered for gap in gaps_ms(reply)[:1]],
            "tpot": [each for each in times if each is not None],
            "end_to_end": [(reply.ended - reply.sent) * 1000 for reply in answered],
        }

    @cached_property
    def first_tokens_by_kind(self) -> dict[str, list[float]]:
        kinds = sorted({reply.call.kind for reply in self.replies} - {""})
        return {x: [first_token_ms(r) for r in self.answered if r.call.kind == x] for x in kinds}

    @cached_property
    def misses(self) -> Counter[str]:
        return Counter(filter(None, (miss(reply, self.objective) for reply in self.replies)))

    @property
    def failures(self) -> Counter[str]:
        every = self.replies + [reply for played in self.rounds for reply in played.bystanders]
        return Counter(reply.failure for reply in every if reply.failure)

    @property
    def share_met(self) -> float:
        return 1 - self.misses.total() / len(self.replies)

    @property
    def cut_short(self) -> bool:
        return any(played.cut_short for played in self.rounds)

    @property
    def passed(self) -> bool:
        return not self.cut_short and round(self.share_met, 9) >= WANTED_SHARE

    @cached_property
    def seconds(self) -> float:
        rounds = (played.replies for played in self.rounds)
        return sum(max(reply.ended for reply in each) - each[0].sent for each in rounds)

    @property
    def tokens_per_s(self) -> float:
        return sum(map(tokens_out, self.answered)) / self.seconds

    @property
    def requests_per_s(self) -> float:
        return len(self.answered) / self.seconds

    @property
    def goodput(self) -> float:
        return self.share_met * len(self.replies) / self.seconds

    @property
    def cache_hit_rate(self) -> float | None:
        """None if the server does not say. Some say nothing of a request that had no hit."""
        if all(reply.cached_tokens is None for reply in self.answered):
            return None
        prompts = sum(reply.prompt_tokens or len(reply.call.tokens) for reply in self.answered)
        return sum(reply.cached_tokens or 0 for reply in self.answered) / max(prompts, 1)


def _gaps_that_count(played: Played) -> Iterable[float]:
    if not played.bystanders:
        return (gap for reply in played.replies if not reply.failure for gap in gaps_ms(reply))
    waits = [(reply.sent, reply.sent + first_token_ms(reply) / 1000) for reply in played.replies]
    return (
        (later - earlier) * 1000
        for bystander in played.bystanders
        for earlier, later in pairwise(bystander.arrivals)
        if any(later > sent and earlier < first for sent, first in waits)
    )
