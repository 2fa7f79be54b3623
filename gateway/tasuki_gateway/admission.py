"""Whether there is room for one more request to a model. No I/O."""

from collections import Counter
from dataclasses import dataclass

from tasuki.settings import GatewayOptions
from tasuki_gateway.errors import Overloaded

QUEUED_FOR_EACH_PLACE = 3


@dataclass(frozen=True)
class Ticket:
    tenant: str
    batch: bool


class Admission:
    """Batch work never counts against interactive work, which can take its place on a worker."""

    def __init__(self, options: GatewayOptions) -> None:
        self._options = options
        self._open: Counter[Ticket] = Counter()

    def enter(
        self, ticket: Ticket, places: int, elsewhere: Counter[Ticket], count: int = 1
    ) -> bool:
        """Workers run `places` requests at once, and other gateways have `elsewhere` open. A
        request takes `count` places, but needs room for only one, or a large one might never fit.

        Returns whether its key has less than its share of those places. If so, it is served ahead
        of other keys' queues, and need not be refused for their length.
        """
        queued = self._options.max_queued
        limit = places + (QUEUED_FOR_EACH_PLACE * places if queued is None else queued)
        by_tenant = Counter({ticket.tenant: 0})
        for other, held in (self._open + elsewhere).items():
            if ticket.batch or not other.batch:
                by_tenant[other.tenant] += held
        own, keys = by_tenant[ticket.tenant], len(by_tenant)
        if by_tenant.total() >= limit and own >= limit / keys:
            raise Overloaded(f"the queue is full, with {limit} requests open: try again shortly")
        self._open[ticket] += count
        return keys > 1 and own < places / keys

    def check_wait(self, queue_s: float) -> None:
        if queue_s > self._options.max_queue_time:
            raise Overloaded(
                f"the queue is full, with {queue_s:.0f} s of prompts: try again shortly"
            )

    def leave(self, ticket: Ticket, count: int = 1) -> None:
        self._open -= Counter({ticket: count})
