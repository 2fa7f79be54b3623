"""The workers that the gateway can reach now."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import structlog
from google.protobuf.message import Message

from tasuki.settings import GatewayOptions, Role
from tasuki.wire.channels import CALL_FAILURES, RETRY_S, Attachment, attach, describe_failure
from tasuki.wire.convert import stated_fields
from tasuki.wire.v1 import worker_pb2 as pb
from tasuki_gateway.decode_call import DecodeCall
from tasuki_gateway.served_model import ServedModel

log = structlog.get_logger()

STATUS_DEADLINE_S = 1.0
LINKING_DEADLINE_S = 5.0


@dataclass(eq=False)
class Member:
    address: str
    worker: Attachment
    decode: DecodeCall | None
    serving: bool = False  # it has been introduced to its peers, and they to it


class Fleet:
    def __init__(self, secret: str, options: GatewayOptions) -> None:
        self.model: ServedModel | None = None
        self._secret = secret
        self._options = options
        self._keepers: dict[str, asyncio.Task[None]] = {}
        self._members: list[Member] = []
        self._changed = asyncio.Event()
        self._one_at_a_time = asyncio.Lock()

    def serving(self, role: Role | None = None) -> list[Member]:
        members = (member for member in self._members if member.serving)
        return [member for member in members if role in (None, member.worker.identity.role)]

    async def changed(self) -> None:
        await self._changed.wait()

    def set_addresses(self, addresses: Iterable[str], tasks: asyncio.TaskGroup) -> None:
        wanted = set(addresses)
        for address in self._keepers.keys() - wanted:
            self._keepers.pop(address).cancel()
        for address in wanted - self._keepers.keys():
            self._keepers[address] = tasks.create_task(self._keep(address))

    async def statuses(self) -> list[dict[str, Any]]:
        members = sorted(self.serving(), key=lambda member: member.worker.identity.id)
        answers = await asyncio.gather(*map(_status, members), return_exceptions=True)
        return [status for status in answers if isinstance(status, dict)]

    async def _keep(self, address: str) -> None:
        while True:
            worker = None
            try:
                async with attach(address, self._secret) as worker:
                    await self._follow(address, worker)
            except* CALL_FAILURES as errors:
                if worker:
                    log.warning("lost", worker=worker.identity.id, why=describe_failure(errors))
            await asyncio.sleep(RETRY_S)

    async def _follow(self, address: str, worker: Attachment) -> None:
        """For as long as the worker lives."""
        decode = DecodeCall(worker) if worker.identity.role == Role.DECODE else None
        member = Member(address, worker, decode)
        self._members.append(member)
        try:
            async with self._one_at_a_time:
                if decode and not self.model:
                    self.model = await self._learn_model(worker)
                await self._introduce_all()
            member.serving = True
            self._announce()
            await (decode.run() if decode else worker.lost())
        finally:
            self._members.remove(member)
            self._announce()

    async def _learn_model(self, worker: Attachment) -> ServedModel:
        connection = worker.connection
        description = await connection.worker.Describe(pb.Nothing(), metadata=connection.metadata)
        context = worker.identity.max_model_len
        model = await asyncio.to_thread(ServedModel, description, context, self._options)
        log.info("model", name=model.names[0], max_model_len=context, **model.sampling_defaults)
        return model

    async def _introduce_all(self) -> None:
        # A worker that leaves meanwhile is no matter: it is introduced again when it is back.
        await asyncio.gather(*map(self._introduce, self._members), return_exceptions=True)

    async def _introduce(self, member: Member) -> None:
        """A worker's peers are those of the other role."""
        role, connection = member.worker.identity.role, member.worker.connection
        others = (other for other in self._members if other.worker.identity.role != role)
        peers = pb.Peers(addresses={other.worker.identity.id: other.address for other in others})
        await connection.worker.SetPeers(
            peers, metadata=connection.metadata, timeout=LINKING_DEADLINE_S
        )

    def _announce(self) -> None:
        self._changed.set()
        self._changed.clear()


async def _status(member: Member) -> dict[str, Any]:
    connection, identity = member.worker.connection, member.worker.identity
    status = await connection.worker.GetStatus(
        pb.Nothing(), metadata=connection.metadata, timeout=STATUS_DEADLINE_S
    )
    shown = "id", "role", "pid", "device", "kernels", "page_size", "page_bytes"
    links = {"links": [_fields(link) for link in status.links]}
    return {name: getattr(identity, name) for name in shown} | _fields(status) | links


def _fields(message: Message) -> dict[str, Any]:
    """Every field, with None for an optional one that is unset."""
    fields = message.DESCRIPTOR.fields
    return {f.name: None if f.has_presence else f.default_value for f in fields} | stated_fields(
        message
    )
