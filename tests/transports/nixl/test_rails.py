"""A fabric on which a port reaches only its own rail. UCX's TCP stands in for the cards."""

import asyncio
import threading
from dataclasses import replace

import pytest

import akv_nixl
from akv.backends import Network
from akv_nixl import outlets, ucx
from akv_nixl.agent import Agent
from tests.support.gate import Gate
from tests.support.workers import until

pytestmark = pytest.mark.host_only


@pytest.fixture
def worker_on(sysfs, monkeypatch, request):
    """Starts a worker whose GPU is next to the card of that number."""
    create, places = akv_nixl.create, []
    for card in range(2):
        sysfs.card(card, f"root{card}/switch/a/card")

    def network_of(_, sender, receiver):
        return Network("rdma" if sender.ports == receiver.ports else "tcp", sender.ports)

    monkeypatch.setattr(ucx, "network_of", network_of)
    monkeypatch.setattr(ucx.Ucx.gpu, "func", lambda _: places[-1])
    monkeypatch.setattr(akv_nixl, "create", lambda spec: create(replace(spec, loopback=False)))
    start = request.getfixturevalue("start")  # whose gate goes in front of that factory

    async def worker_on(card):
        places.append(sysfs.pci(f"root{card}/switch/b/gpu"))
        return await start(path="local", staging_bytes=0, uses=["nixl"], gate=Gate())

    return worker_on


@pytest.fixture
def rails(monkeypatch):
    """The agents that have been asked for on other rails. They register once `over` is set."""

    class Asked(list):
        over = threading.Event()

    asked, create = Asked(), Agent.create

    def slowly(agent, regions):
        if agent.backend.rails:
            asked.append(agent.backend.rails)
            asked.over.wait()
        return create(agent, regions)

    monkeypatch.setattr(Agent, "create", slowly)
    yield asked
    asked.over.set()


async def serve(sender, receiver, key):
    ticket = sender.ticket(key)
    await asyncio.gather(sender.send(ticket), receiver.receive(ticket))
    assert receiver.holds(ticket)


async def rotate(sender):
    driver = sender.runtime._lifetime.peers._driver
    with driver.step() as core:
        core.renew()
    await until(lambda: core.renewed)


async def test_the_agent_for_another_rail_registers_while_other_peers_are_served(worker_on, rails):
    sender, near, far = [await worker_on(card) for card in (0, 0, 1)]
    await serve(sender, near, "before")
    connecting = asyncio.ensure_future(far.runtime.connect(sender.runtime.endpoint))
    await until(lambda: rails)
    await serve(sender, near, "meanwhile")

    rails.over.set()
    await connecting
    await serve(sender, far, "far")
    await serve(sender, near, "after")
    assert sender.runtime.statistics().lanes == {"mlx5_0:1": 1, "mlx5_1:1": 1}
    assert rails == [("mlx5_1:1",)]


async def test_a_rotation_reopens_a_rail_until_its_receivers_have_long_been_idle(
    worker_on, rails, monkeypatch
):
    rails.over.set()
    sender, far = [await worker_on(card) for card in (0, 1)]
    await serve(sender, far, "req")
    await far.runtime.drain(0)
    await rotate(sender)
    assert len(rails) == 2

    monkeypatch.setattr(outlets, "_REMEMBERED", 0)
    await rotate(sender)
    assert len(rails) == 2
