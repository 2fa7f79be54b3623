"""The one long call to a decode worker, which carries all our requests to it."""

import asyncio
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from tasuki.wire.channels import Attachment, read_message
from tasuki.wire.mailbox import Mailbox
from tasuki.wire.v1 import worker_pb2 as pb
from tasuki.wire.v1.worker_pb2_grpc import DecodeStub
from tasuki_gateway.choice import Choice
from tasuki_gateway.routing import Standing

if TYPE_CHECKING:
    from tasuki.wire.v1.worker_pb2_grpc import DecodeAsyncStub

COMMANDS_IN_A_MESSAGE = 16  # prompts of a million tokens each would still fit


class DecodeCall:
    def __init__(self, worker: Attachment, standing: Standing, gateway: str) -> None:
        self._worker = worker
        self._standing = standing
        self._gateway = gateway
        self._commands: Mailbox[pb.Submission | str] = Mailbox()  # a bare id is a cancellation
        self.choices: dict[str, Choice] = {}

    def submit(self, choices: list[Choice], submission: pb.Submission) -> None:
        for choice in choices:
            self.choices[choice.request.id] = choice
            self._standing.streams += not choice.request.batch
            choice.placed(self._worker.identity.id, partial(self._cancel, choice.request.id))
        self._commands.add(submission)

    async def run(self) -> NoReturn:
        """Raises when the worker has gone. It never waits for a client."""
        connection = self._worker.connection
        stub: DecodeAsyncStub = DecodeStub(connection.channel)
        call = stub.Decode(metadata=connection.metadata)
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._send(call))
                while True:
                    for update in (await read_message(call)).updates:
                        self._deliver(update)
        finally:
            call.cancel()

    def _deliver(self, update: pb.Update) -> None:
        if choice := self.choices.get(update.id):
            if update.finish or update.error:  # so that it is not cancelled too
                self._forget(update.id)
            try:
                choice.receive(update)
            except Exception as error:  # which must not end the other answers on this call
                choice.audience.fail(error)

    def _cancel(self, id: str) -> None:
        if id in self.choices:
            self._forget(id)
            self._commands.add(id)

    def _forget(self, id: str) -> None:
        self._standing.streams -= not self.choices.pop(id).request.batch

    async def _send(self, call: Any) -> None:
        while True:
            commands = await self._commands.take(COMMANDS_IN_A_MESSAGE)
            await call.write(
                pb.DecodeCommands(
                    gateway=self._gateway,
                    submissions=[each for each in commands if not isinstance(each, str)],
                    cancellations=[each for each in commands if isinstance(each, str)],
                )
            )
