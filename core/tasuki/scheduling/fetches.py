"""Sequences whose pages come from a peer: the scheduler's part in taking a handoff."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from tasuki.scheduling.events import Abandoned, Fetch, FirstToken
from tasuki.scheduling.pace import Pace
from tasuki.scheduling.places import Places
from tasuki.scheduling.sequence import Sequence
from tasuki.scheduling.sources import Outlook

FETCHING_SHARE = 0.5  # of the pool: pages that wait on a peer do no work meanwhile


class Fetches:
    def __init__(self, places: Places, pace: Pace) -> None:
        self._places, self._cache, self._pace = places, places.cache, pace

    def must_wait(self, sequence: Sequence) -> bool:
        """Whether it might fetch, and too many pages are being fetched already."""
        rivals = [s for s in self._places.fetching if s.request.batch <= sequence.request.batch]
        if not (sequence.sourcing and rivals):
            return False
        fetching = sum(len(each.fetch.pages) for each in rivals if each.fetch)
        wanted = self._cache.wanted(sequence, self._cache.cached_tokens(sequence))
        return fetching + wanted > FETCHING_SHARE * self._cache.pool.total

    def begin(self, sequence: Sequence, now: float) -> bool:
        """Once it has reserved its pages. False if it chooses to compute them."""
        sourcing, sequence.sourcing = sequence.sourcing, None
        if not (sourcing and (source := sourcing(self._outlook(sequence)))):
            return False
        sequence.start(now)
        first_page = sequence.computed // self._cache.page_size
        self._cache.make_room_to_fetch(sequence, source.end)
        pages = self._cache.parcel(sequence, first_page, source.end)
        self._cache.pool.retain(pages)
        sequence.fetch = Fetch(sequence.id, sequence.request, source, first_page, pages)
        sequence.sourcing = source.otherwise
        self._places.fetching.append(sequence)
        self._places.events.append(sequence.fetch)
        return True

    def receive_first_token(self, fetch: Fetch, first: FirstToken, transport: str) -> None:
        """The peer's token counts at once, since it does not depend on the copy."""
        if sequence := self._fetcher(fetch):
            queue_ms = sequence.report.queue_ms + first.report.queue_ms
            sequence.peer_report = replace(
                first.report, queue_ms=queue_ms, prefill_worker=fetch.peer, transport=transport
            )
            self._places.write(sequence, first.token, first.score)

    def confirm(self, fetch: Fetch, pages: int, transfer_ms: float) -> None:
        """That many of its pages were copied, while the peer held them."""
        sequence = self._fetcher(fetch)
        if not sequence or (fetch.computes and not sequence.peer_report):
            return
        start, whole = sequence.computed, pages == len(fetch.pages)
        if not (whole or self._cache.groups.plain):
            return
        if sequence.peer_report:
            sequence.peer_report.transfer_ms = transfer_ms
            sequence.duplicated = sequence.request.prefill_keeps
            sequence.advance_to(fetch.source.end)
        else:
            sequence.report.transfer_ms = transfer_ms
            sequence.skip_to(fetch.source.end if whole else start + pages * self._cache.page_size)
        self._cache.publish(sequence, start)
        sequence.fetch = None
        if sequence.sourcing and not whole:
            self._places.requeue(sequence)
        else:
            sequence.sourcing = None
            self._places.fetching.remove(sequence)
            self._places.running.append(sequence)

    def doubt(self, fetch: Fetch) -> None:
        """Its request goes on in fresh pages, since a copy may still be writing to these."""
        if sequence := self._fetcher(fetch):
            sequence.fetch = sequence.peer_report = None
            self._places.requeue(sequence)
            self._places.events.append(Abandoned(fetch))

    def end(self, fetch: Fetch) -> None:
        """No copy will write its pages again. Unless it was confirmed, they do not count."""
        self.doubt(fetch)
        self._cache.pool.release(fetch.pages)

    def _fetcher(self, fetch: Fetch) -> Sequence | None:
        sequence = self._places.sequences.get(fetch.id)
        return sequence if sequence and sequence.fetch is fetch else None

    def _outlook(self, sequence: Sequence) -> Outlook:
        def ahead(other: Sequence) -> bool:
            return other.urgency <= sequence.urgency

        places, pace = self._places, self._pace
        remote: defaultdict[str, float] = defaultdict(float)
        for other in filter(ahead, places.fetching):
            if other.fetch and other.fetch.computes:
                remote[other.fetch.peer] += unread_s([other], pace)
        local, alone = unread_s(filter(ahead, places.running), pace), not places.admitted
        return Outlook(sequence.computed, len(sequence.tokens), pace, local, remote, alone)


def unread_s(sequences: Iterable[Sequence], pace: Pace) -> float:
    """To compute the rest of their prompts."""
    return sum(pace.seconds(s.computed, len(s.tokens)) for s in sequences if not s.written)
