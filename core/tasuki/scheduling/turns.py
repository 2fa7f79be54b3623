"""Whose turn it is: interactive work before batch work, tenants equally, and then by deadline."""

from collections import Counter
from collections.abc import Iterable

from tasuki.scheduling.sequence import Sequence


class Turns:
    def __init__(self) -> None:
        self._present: Counter[str] = Counter()
        self._served: dict[str, float] = {}  # prompt work done for each tenant that is present

    def enter(self, sequence: Sequence) -> None:
        """A tenant that has been away has saved up no credit."""
        tenant = sequence.request.tenant
        self._present[tenant] += 1
        self._served.setdefault(tenant, min(self._served.values(), default=0))

    def leave(self, sequence: Sequence) -> None:
        tenant = sequence.request.tenant
        self._present[tenant] -= 1
        if not self._present[tenant]:
            del self._present[tenant], self._served[tenant]

    def next_to_admit(self, waiting: Iterable[Sequence], admitted: Iterable[Sequence]) -> Sequence:
        places = Counter(each.request.tenant for each in admitted)
        return min(waiting, key=lambda s: (s.request.batch, places[s.request.tenant], s.deadline))

    def order_prompts(self, prompts: Iterable[Sequence]) -> list[Sequence]:
        return sorted(prompts, key=lambda s: (self._served[s.request.tenant], s.deadline))

    def charge(self, sequence: Sequence, work: float) -> None:
        # A tenant that was only decoding has no claim to catch up on the prompts that it missed.
        tenant, busiest = sequence.request.tenant, max(self._served.values())
        self._served[tenant] = max(self._served[tenant], busiest - 2 * work) + work


def first_to_yield(candidates: Iterable[Sequence]) -> Sequence | None:
    """Batch work, and then the youngest."""
    return max(candidates, key=lambda s: (s.request.batch, s.arrived), default=None)
