"""Real models and workers, inside the test's own process."""

import asyncio
import contextlib
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import numpy as np
import torch

from tasuki import host
from tasuki.engine.batching import make_batch
from tasuki.kernels import reference
from tasuki.kernels.interface import Batch, Capacity
from tasuki.kernels.tensors.kernels import Formats, TensorKernels
from tasuki.kernels.tensors.stream import PlainStream
from tasuki.model.caching import plan_caching
from tasuki.model.checkpoint import Checkpoint
from tasuki.model.spec import read_spec
from tasuki.model.weights import WHOLE, load_decoder
from tasuki.request import Request, Sampling
from tasuki.scheduling.groups import Groups
from tasuki.scheduling.sequence import Sequence
from tasuki.settings import (
    ClusterOptions,
    EngineOptions,
    HostShare,
    Placement,
    Role,
    Shard,
    Split,
    WorkerSettings,
)
from tasuki.wire.channels import Connection
from tasuki.wire.convert import request_to_wire
from tasuki.wire.v1 import worker_pb2 as pb
from tasuki.wire.v1.worker_pb2_grpc import DecodeStub
from tasuki.worker.process import start_worker
from tasuki_decode.service import add_decode_service
from tasuki_prefill.service import add_prefill_service

CLUSTER = ClusterOptions(secret="test-secret")
GREEDY = Sampling(temperature=0)
ROLES = {Role.PREFILL: add_prefill_service, Role.DECODE: add_decode_service}


def reference_kernels(shape, dtype=torch.float32, **formats):
    stream = PlainStream(torch.device("cpu"))
    return TensorKernels(
        shape, Formats(dtype, **formats), 16, reference.OPERATIONS, stream, graphs=False
    )


def cpu_kernels(shape, board=None, **narrow):
    # Not at the top: the GPU tests must run on a machine without numba.
    from tasuki.kernels.cpu.cores import CoreBoard
    from tasuki.kernels.cpu.kernels import CpuKernels

    board = board or CoreBoard(host.anonymous_file("test"), Role.DECODE, cores=2)
    return CpuKernels(shape, board, weights_id=os.urandom(16), **narrow)


class BareModel:
    """A decoder on its kernels, with no scheduler."""

    def __init__(self, folder, kernels="cpu", shard=WHOLE, reduce=None, **options):
        """`kernels` is one of the two names, or a function like those that they stand for."""
        spec = read_spec(folder)
        make = {"cpu": cpu_kernels, "reference": reference_kernels}.get(kernels, kernels)
        shape = plan_caching(spec, shard).shape
        chosen = make(shape, **options)
        decoder = load_decoder(spec, Checkpoint(folder, spec), chosen, shard)
        state_pages = shape.delta.pages(chosen.page_bytes) if shape.delta else 0
        self.groups = Groups(16, tuple(group.window for group in shape.groups), state_pages, 24)
        count = 160 * (len(shape.groups) + state_pages)
        self.pages = torch.zeros(count, chosen.page_bytes, dtype=torch.uint8, device=chosen.device)
        self.model = chosen.bind(
            decoder.forward, self.pages, Capacity(1024, 32, 512, spec.vocab_size), reduce
        )
        # Scattered, as pages are in use.
        self._free = itertools.cycle(number * 37 % count for number in range(count))

    def sequence(self, tokens):
        pages = self.groups.pages_for(len(tokens))
        tables = [list(itertools.islice(self._free, pages)) for _ in self.groups.windows]
        state = tuple(itertools.islice(self._free, self.groups.state_pages))
        return Sequence("", Request("", tuple(tokens), 1), 0, [], tables=tables, state=state)

    def run(self, *chunks):
        return self.model.forward(make_batch(chunks, 16, {})).clone()

    def last_logits(self, tokens, chunk=1024):
        sequence = self.sequence(tokens)
        while sequence.planned < len(tokens):
            logits = self.run(sequence.plan_to(min(sequence.planned + chunk, len(tokens))))
        return logits[0]


def sharded_logits(folder, kernels, ranks, tokens):
    """Each rank's, from a thread of its own."""
    barrier, terms = threading.Barrier(ranks, timeout=60), {}

    def reduce(rank, tensor):
        terms[rank] = tensor.clone()
        barrier.wait()
        tensor.copy_(sum(terms[each] for each in range(ranks)))
        barrier.wait()

    models = [BareModel(folder, kernels, Shard(n, ranks), partial(reduce, n)) for n in range(ranks)]
    with ThreadPoolExecutor(ranks) as threads:
        return list(threads.map(lambda model: model.last_logits(tokens, chunk=32), models))


class Cluster:
    """A decode worker and perhaps a prefill worker, joined by real gRPC and transports."""

    def __init__(self, workers, addresses):
        self.workers = workers
        self.addresses = addresses
        self.decode, self.prefill = workers[Role.DECODE], workers.get(Role.PREFILL)
        self.connection = Connection(addresses[Role.DECODE], CLUSTER)
        self._ids = map(str, itertools.count())

    @property
    def link(self):
        return self.decode.links.up[self.prefill.identity.id]

    async def updates(self, prompt, count, sampling=GREEDY, split=True, **options):
        request = Request(next(self._ids), tuple(prompt), count, sampling, **options)
        prefill = self.prefill.identity.id if self.prefill and split else None
        submission = pb.Submission(request=request_to_wire(request), prefill_worker=prefill)
        call = DecodeStub(self.connection.channel).Decode(metadata=self.connection.metadata)
        try:
            await call.write(pb.DecodeCommands(submissions=[submission]))
            while True:
                for update in (await call.read()).updates:
                    yield update
                    if update.finish or update.error:
                        return
        finally:
            call.cancel()

    async def generate(self, *arguments, **options):
        """The tokens, and the final report."""
        async with contextlib.aclosing(self.updates(*arguments, **options)) as stream:
            updates = [update async for update in stream]
        assert not updates[-1].error
        reports = [update.report for update in updates if update.HasField("report")]
        return [update.token for update in updates], reports[-1]

    async def settle(self):
        loads = lambda: [worker.engine.load for worker in self.workers.values()]  # noqa: E731
        await until(lambda: not any(x.pages_in_use or x.running or x.waiting for x in loads()))


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():  # noqa: ASYNC110 - another thread makes it true
            await asyncio.sleep(0.002)


async def cancel(task):
    task.cancel()
    await asyncio.wait([task], timeout=60)
    assert task.done(), "it has ignored being cancelled"


@contextlib.asynccontextmanager
async def cluster(folder, combined=False, prefill_folder=None, **options):
    """On the way out, it checks that every page has come back."""
    roles = [Role.DECODE] if combined else list(Role)
    options = EngineOptions(**{"split": Split.ALWAYS, "kv_cache_size": 4 << 20} | options)
    workers, listed = {}, {}
    async with contextlib.AsyncExitStack() as stack:
        # A seat on the host's board of cores lasts as long as its process, and ours has many tests.
        shared_file, own = host.shared_file, os.urandom(4).hex()
        stack.enter_context(mock.patch.object(host, "shared_file", lambda x: shared_file(x + own)))
        for role in roles:
            source = str(prefill_folder if role is Role.PREFILL and prefill_folder else folder)
            share = HostShare(len(roles), 8 << 30)
            settings = WorkerSettings(
                role, role, ("tiny",), source, share, Placement(), options, CLUSTER
            )
            listening = await start_worker(settings, ROLES[role])
            workers[role], listed[role] = listening.worker, listening.registration
            stack.callback(os.close, workers[role].memory.file)
            stack.push_async_callback(listening.server.stop, None)
        for worker in workers.values():
            stack.push_async_callback(cancel, asyncio.create_task(worker.run()))
            worker.links.roster.update("test", listed.values())
        if not prefill_folder:
            await until(
                lambda: all(len(each.links.up) == len(roles) - 1 for each in workers.values())
            )
        addresses = {role: each.address for role, each in listed.items()}
        running = Cluster(workers, addresses)
        async with running.connection.channel, asyncio.timeout(120):
            yield running
            await running.settle()


def rows_batch(rows):
    """One sequence, of the tokens from 0, with logits for them all."""
    every, nothing = np.arange(rows, dtype=np.int32), np.zeros((2, 0))
    table = np.zeros((1, 1, 8))
    return Batch(every, every, every[None], np.array([0, rows]), table, every, nothing, nothing)
