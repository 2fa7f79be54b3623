"""The one long call to a decode worker, which carries all our requests to it."""

import asyncio
from collections import Counter
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from tasuki.wire.channels import Attachment, read_message
from tasuki.wire.convert import request_to_wire
from tasuki.wire.mailbox import Mailbox
from tasuki.wire.v1 import worker_pb2 as pb
from tasuki.wire.v1.worker_pb2_grpc import DecodeStub
from tasuki_gateway.answer import Answer, Job
from tasuki_gateway.errors import Unavailable

if TYPE_CHECKING:
    from tasuki.wire.v1.worker_pb2_grpc import DecodeAsyncStub

COMMANDS_IN_A_MESSAGE = 16  # prompts of a million tokens each would still fit


class DecodeCall:
    def __init__(self, worker: Attachment) -> None:
        self._worker = worker
        self._commands: Mailbox[pb.Submission | str] = Mailbox()  # a bare id is a cancellation
        self._prompts: dict[str, tuple[str | None, int]] = {}  # until their first token
        self.answers: dict[str, Answer] = {}
        self.prompt_tokens: Counter[str | None] = Counter()  # of those, by prefill worker

    def submit(self, job: Job, prefill_worker: str | None) -> Answer:
        id = job.request.id
        answer = self.answers[id] = Answer(
            job, self._worker.identity.id, partial(self._release, id)
        )
        self._prompts[id] = prefill_worker, len(job.request.prompt)
        self.prompt_tokens[prefill_worker] += len(job.request.prompt)
        request = request_to_wire(job.request)
        self._commands.add(pb.Submission(request=request, prefill_worker=prefill_worker))
        return answer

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
            for answer in list(self.answers.values()):
                answer.fail(Unavailable("the worker stopped before the answer was complete"))

    def _deliver(self, update: pb.Update) -> None:
        self._forget_prompt(update.id)
        # An answer that the worker has ended needs no cancellation.
        find = self.answers.pop if update.finish or update.error else self.answers.get
        if answer := find(update.id, None):
            answer.receive(update)

    def _release(self, id: str) -> None:
        self._forget_prompt(id)
        if self.answers.pop(id, None):
            self._commands.add(id)

    def _forget_prompt(self, id: str) -> None:
        if id in self._prompts:
            prefill_worker, tokens = self._prompts.pop(id)
            self.prompt_tokens[prefill_worker] -= tokens

    async def _send(self, call: Any) -> None:
        while True:
            commands = await self._commands.take(COMMANDS_IN_A_MESSAGE)
            await call.write(
                pb.DecodeCommands(
                    submissions=[each for each in commands if not isinstance(each, str)],
                    cancellations=[each for each in commands if isinstance(each, str)],
                )
            )
