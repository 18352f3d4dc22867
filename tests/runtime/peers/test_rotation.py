"""A rotation registers the whole cache again, which no healthy request may have to wait for."""

import asyncio
import threading

import pytest

from akv_nixl.agent import Agent
from tests.support.gate import Gate
from tests.support.workers import pause, stall, until


@pytest.fixture
def registration(monkeypatch):
    """Agents that are created while this is clear wait for it, as for tens of GB on a real card."""
    over, create = threading.Event(), Agent.create

    def slowly(agent, regions):
        over.wait()
        return create(agent, regions)

    over.set()
    monkeypatch.setattr(Agent, "create", slowly)
    yield over
    over.set()


async def is_served(sender, receiver, key):
    ticket = sender.ticket(key, tokens=8)
    await asyncio.gather(sender.send(ticket, [62]), receiver.receive(ticket, [63]))
    return receiver.kv.holds([63], ticket.tokens)


async def stalled_beside_a_healthy_peer(start, registration, rotates, **options):
    """Return the worker that rotates, its healthy pair, and the transfer whose pages it needs."""
    options |= {"path": "tcp", "stage_below": 0}
    here = await start(gate=Gate(), fence_timeout=0.05, **options)
    stalled, healthy = [await start(gate=Gate(), **options) for _ in range(2)]
    pairs = [(each, here) if rotates == "inlet" else (here, each) for each in (stalled, healthy)]
    assert await is_served(*pairs[1], "before")
    send, receive = await stall(*pairs[0], source=[0, 1, 2], pages=[3, 4, 5])
    if rotates == "outlet":
        here.gate.spare_later_connections()
    registration.clear()
    (held := receive if rotates == "inlet" else send).cancel()
    await until(lambda: here.runtime.statistics().rotations)
    return here, pairs[1], held


@pytest.mark.parametrize("rotates", ["inlet", "outlet"])
async def test_healthy_requests_go_on_while_the_successor_registers(start, registration, rotates):
    here, healthy, held = await stalled_beside_a_healthy_peer(start, registration, rotates)
    try:
        for number in range(3):
            assert await is_served(*healthy, f"meanwhile {number}")
        await pause()
        assert not held.is_released()
        assert not here.gate.revoked[rotates]
    finally:
        registration.set()
    await held.released()
    assert here.gate.revoked[rotates] == 1
    assert await is_served(*healthy, "after")


async def test_memory_comes_back_even_if_the_successor_never_opens(start, registration):
    try:
        here, _, held = await stalled_beside_a_healthy_peer(
            start, registration, "inlet", rotation_timeout=0.02
        )
        await held.released()
        assert here.gate.revoked["inlet"] == 1
    finally:
        registration.set()


@pytest.mark.parametrize("rotates", ["inlet", "outlet"])
async def test_a_drain_does_not_wait_for_a_successor(start, registration, rotates):
    try:
        here, _, held = await stalled_beside_a_healthy_peer(start, registration, rotates)
        assert await here.runtime.drain(0) == ()
        assert held.is_released()
    finally:
        registration.set()


async def test_a_drain_revokes_without_registering_anything(start, registration):
    options = {"path": "tcp", "stage_below": 0, "fence_timeout": 0.05}
    sender, receiver = [await start(gate=Gate(), **options) for _ in range(2)]
    await stall(sender, receiver)
    registration.clear()
    try:
        assert await receiver.runtime.drain(0) == ()
        assert receiver.gate.revoked["inlet"] == 1
    finally:
        registration.set()
