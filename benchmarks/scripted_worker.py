"""A decode worker with no model, which sends every stream a token at a steady pace."""

import asyncio
import sys
from dataclasses import asdict
from pathlib import Path

import uvloop

from tasuki.directory import RENEW_S, Directory
from tasuki.model.text_files import read_text_files
from tasuki.settings import ClusterOptions, Registration
from tasuki.wire.channels import internal_server, listen
from tasuki.wire.mailbox import Mailbox
from tasuki.wire.v1 import generation_pb2 as public
from tasuki.wire.v1 import worker_pb2 as pb
from tasuki.wire.v1 import worker_pb2_grpc as services

IDENTITY = pb.Identity(
    id="scripted",
    role="decode",
    model_names=["scripted"],
    max_model_len=1 << 18,
    max_num_seqs=8192,
    page_size=16,
    pages_total=1 << 20,
)
WORDS = range(2000, 3000)  # tokens that are whole text


class Worker(services.WorkerServicer, services.DecodeServicer):
    def __init__(self, folder: Path, step_s: float) -> None:
        files = read_text_files(folder, tokenizer_needed=True)
        self._description = pb.ModelDescription(vocabulary=49152, **asdict(files))
        self._step_s = step_s

    async def Attach(self, request, context):
        yield IDENTITY
        await asyncio.Event().wait()

    async def Describe(self, request, context):
        return self._description

    async def WatchLoad(self, request, context):
        yield pb.Load(step_s=self._step_s, token_s=1e-6, doubling_position=1e6)
        await asyncio.Event().wait()

    async def GetStatus(self, request, context):
        return pb.WorkerStatus()

    async def Decode(self, request_iterator, context):
        """A first token is sent at once, and the others with each step."""
        left: dict[str, int] = {}
        updates: Mailbox[pb.Update] = Mailbox()

        def write(id: str) -> None:
            left[id] -= 1
            update = pb.Update(id=id, token=WORDS[left[id] % len(WORDS)])
            if not left[id]:
                update.finish = public.FINISH_REASON_LENGTH
                del left[id]
            updates.add(update)

        async def step() -> None:
            while True:
                await asyncio.sleep(self._step_s)
                for id in list(left):
                    write(id)

        async def send() -> None:
            while True:
                await context.write(pb.DecodeStep(updates=await updates.take(8192)))

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(step())
            tasks.create_task(send())
            async for commands in request_iterator:
                for submission in commands.submissions:
                    left[submission.request.id] = submission.request.max_tokens
                    write(submission.request.id)
                for id in commands.cancellations:
                    left.pop(id, None)


async def serve(folder: str, step_s: str, redis: str, secret: str) -> None:
    worker, server = (
        Worker(Path(folder), float(step_s)),
        internal_server(ClusterOptions(secret=secret)),
    )
    services.add_WorkerServicer_to_server(worker, server)
    services.add_DecodeServicer_to_server(worker, server)
    own = Registration(IDENTITY.id, f"127.0.0.1:{listen(server, '127.0.0.1:0', None)}")
    await server.start()
    directory = Directory(redis, secret)
    while True:
        await directory.publish(own, {}, from_scratch=False)
        await asyncio.sleep(RENEW_S)


if __name__ == "__main__":
    uvloop.run(serve(*sys.argv[1:]))
