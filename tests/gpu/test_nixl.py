"""What NIXL's agent asks of its caller. Transfers themselves are tested with the handoff."""

import threading

import pytest
import torch

from tasuki.kernels.pages import PageMemory
from tasuki.transfer import rdma
from tasuki.wire.v1 import worker_pb2 as pb

pytestmark = pytest.mark.hostonly


def start(name):
    memory = PageMemory.allocate(2, 64, torch.device("cpu"), name)
    agent = rdma.Agent(name, memory, loopback_only=True)
    return memory, agent, pb.Identity(id=name, nixl=agent.advertised)


def test_every_thread_that_calls_the_agent_is_on_the_pages_device(monkeypatch):
    threads = set()
    monkeypatch.setattr(rdma, "activate", lambda _: threads.add(threading.current_thread()))
    memory, agent, _ = start("alone")
    assert threads == {threading.current_thread(), agent.submit(threading.current_thread).result()}
    assert agent.advertised.size == memory.block.nbytes


async def test_a_link_that_is_closed_twice_leaves_the_next_to_that_peer_working():
    (ours, agent, _), (theirs, _, peer) = start("reader"), start("owner")
    theirs.pages[1] = 7
    old, new = [await rdma.NixlTransport.open(peer, ours, agent) for _ in range(2)]
    for _ in range(2):
        await old.close()
    await new.pull([1], [0])
    assert ours.pages[0].equal(theirs.pages[1])
