"""A worker's links to the other workers of its model."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

import structlog

from tasuki.scheduling.pace import smoothed
from tasuki.settings import ClusterOptions, Registration
from tasuki.transfer.interface import Transport, Unusable
from tasuki.transfer.sharded import ShardedTransports
from tasuki.wire.channels import CALL_FAILURES, Attachment, Connection, attach, describe_failure
from tasuki.wire.roster import Roster
from tasuki.wire.v1 import worker_pb2 as pb

log = structlog.get_logger()

# Hopeful, so that a new link is tried, and thereby measured.
FIRST_HANDOFF_S, FIRST_BYTES_A_SECOND = 0.002, 5e9
MOST_FAILED_PULLS = 8


@dataclass
class Traffic:
    """All that has been pulled by one transport, from any peer."""

    pages: int = 0
    seconds: float = 0.0
    failures: int = 0


@dataclass
class Link:
    connection: Connection
    transport: Transport
    status: pb.LinkStatus
    token_copy_s: float
    handoff_s: float = FIRST_HANDOFF_S  # beside the copying, and the peer's own time
    traffic: Traffic = field(default_factory=Traffic)
    failed_pulls: int = 0  # in a row
    broken: asyncio.Event = field(default_factory=asyncio.Event)

    def fetch_s(self, tokens: int) -> float:
        return self.handoff_s + tokens * self.token_copy_s

    def pulled(self, pages: int, seconds: float) -> None:
        self.failed_pulls = 0
        self.status.pages_pulled += pages
        self.traffic.pages += pages
        self.traffic.seconds += seconds

    def handoff_failed(self) -> None:
        self.status.failures += 1
        self.traffic.failures += 1

    def pull_failed(self, hopeless: bool) -> None:
        """A transport that has stopped working ends its link, so that one is chosen afresh."""
        self.failed_pulls += 1
        if hopeless or self.failed_pulls >= MOST_FAILED_PULLS:
            self.broken.set()

    def record(self, tokens: int, copying_s: float, rest_s: float) -> None:
        self.handoff_s = smoothed(self.handoff_s, max(rest_s, self.handoff_s / 2))
        if tokens:
            self.token_copy_s = smoothed(self.token_copy_s, copying_s / tokens)


class Links:
    def __init__(
        self, own: pb.Identity, transports: ShardedTransports, cluster: ClusterOptions
    ) -> None:
        self._own = own
        self._transports = transports
        self._cluster = cluster
        self.roster = Roster(self._follow, lambda peer: self.statuses.pop(peer.id, None))
        self.statuses: dict[str, pb.LinkStatus] = {}
        self.up: dict[str, Link] = {}
        self.traffic: defaultdict[str, Traffic] = defaultdict(Traffic)

    async def _follow(self, peer: Registration) -> None:
        if peer.id == self._own.id:
            await asyncio.Event().wait()
        status = self.statuses.get(peer.id) or pb.LinkStatus(peer=peer.id)
        try:
            async with attach(peer, self._cluster) as attached:
                if attached.identity.cache_identity == self._own.cache_identity:
                    await self._link(peer, attached, status)
                else:  # another model's, or one that the gateway will refuse
                    self.statuses.pop(peer.id, None)
                    with suppress(*CALL_FAILURES):
                        await attached.lost()
        except (*CALL_FAILURES, Unusable) as error:
            if status.transport or peer.id not in self.statuses:
                log.warning("link down", peer=peer.id, why=describe_failure(error))
            status.ClearField("transport")
            status.reason = describe_failure(error)
            self.statuses[peer.id] = status

    async def _link(self, peer: Registration, attached: Attachment, status: pb.LinkStatus) -> None:
        """For as long as the peer lives."""
        chosen = await self._transports.open(peer.address, attached.identity)
        try:
            status.transport, status.reason = chosen.name, chosen.why
            token_copy_s = self._own.page_bytes / self._own.page_size / FIRST_BYTES_A_SECOND
            self.statuses[peer.id] = status
            link = self.up[peer.id] = Link(
                attached.connection,
                chosen.transport,
                status,
                token_copy_s,
                traffic=self.traffic[chosen.name],
            )
            log.info("link up", peer=peer.id, transport=chosen.name, why=chosen.why)
            lost, broken = (
                asyncio.ensure_future(attached.lost()),
                asyncio.create_task(link.broken.wait()),
            )
            try:
                await asyncio.wait([lost, broken], return_when=asyncio.FIRST_COMPLETED)
            finally:
                lost.cancel()
                broken.cancel()
            if lost.done():
                await lost
            raise Unusable(f"{chosen.name} has stopped carrying pages")
        finally:
            self.up.pop(peer.id, None)
            await chosen.transport.close()
