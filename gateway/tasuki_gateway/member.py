"""One worker, as the gateway sees it."""

import time
from typing import Any

from google.protobuf.message import Message

from tasuki.settings import Role
from tasuki.wire.channels import Attachment, read_message
from tasuki.wire.convert import stated_fields
from tasuki.wire.v1 import worker_pb2 as pb
from tasuki_gateway.decode_call import DecodeCall
from tasuki_gateway.routing import Standing

STATUS_DEADLINE_S = 1.0
SHOWN = "id", "role", "pid", "kernels", "page_size", "page_bytes"


class Member:
    def __init__(self, worker: Attachment, gateway: str) -> None:
        self.identity = identity = worker.identity
        self.standing = Standing(identity.id, identity.pages_total * identity.page_size)
        self.decode = (
            DecodeCall(worker, self.standing, gateway) if identity.role == Role.DECODE else None
        )
        self.load = pb.Load()
        self._connection = connection = worker.connection
        self._loads = connection.worker.WatchLoad(
            pb.GatewayId(id=gateway), metadata=connection.metadata
        )

    async def next_load(self) -> None:
        """Raises when the worker has gone."""
        before, self.load = self.load, await read_message(self._loads)
        self.standing.busy_until = time.monotonic() + self.load.interactive_backlog_s
        self.standing.batch_until = self.standing.busy_until + self.load.batch_backlog_s
        self.standing.streams += sum(self.load.other_interactive.values())
        self.standing.streams -= sum(before.other_interactive.values())

    async def status(self) -> dict[str, Any]:
        connection = self._connection
        status = await connection.worker.GetStatus(
            pb.Nothing(), metadata=connection.metadata, timeout=STATUS_DEADLINE_S
        )
        shown = {name: getattr(self.identity, name) for name in SHOWN}
        shown |= {"model": self.identity.model_names[0], "draining": self.load.draining}
        ranks = self.identity, *self.identity.other_ranks
        shown["device"] = ",".join(rank.device for rank in ranks).replace(",cuda:", ",")
        shown["ranks"] = [{"pid": rank.pid, "device": rank.device} for rank in ranks]
        return shown | _fields(status) | {"links": [_fields(link) for link in status.links]}


def _fields(message: Message) -> dict[str, Any]:
    """Every field, with None for an optional one that is unset."""
    unset = {f.name: None if f.has_presence else f.default_value for f in message.DESCRIPTOR.fields}
    return unset | stated_fields(message)
