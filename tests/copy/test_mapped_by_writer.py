"""A path whose writer maps the receiver's slots, as over CUDA IPC. Here NIXL stands in for it."""

import asyncio

import pytest

from akv.runtime.peers.processes import ExitWatcher
from tests.support.caches import Kv
from tests.support.gate import WITH_WRITER, Gate
from tests.support.remote import SHAPE, remote
from tests.support.workers import pause, stall, until

pytestmark = pytest.mark.host_only

HASTY = {"fence_timeout": 0.05, "rotation_timeout": 0.05}


@pytest.fixture
def worker(start):
    async def worker(**options):
        return await start(Kv(**SHAPE), path="tcp", gate=Gate(with_writer=True), **options)

    return worker


async def moves(prefill, decode, key="req", tokens=100):
    ticket, pages = prefill.ticket(key, tokens), range(100, 100 - -tokens // 16)
    await asyncio.gather(prefill.send(ticket, salt=len(key)), decode.receive(ticket, pages))
    return decode.kv.holds(pages, tokens, salt=len(key))


@pytest.mark.parametrize("isolation", ["off", "when_needed"])
async def test_pages_are_never_registered_or_exposed(worker, isolation):
    workers = prefill, decode = [await worker(stage_below=0, isolation=isolation) for _ in range(2)]
    assert await moves(prefill, decode, tokens=1000)
    [write] = {(write.path, write.staged) for write in prefill.gate.writes}
    assert write == (WITH_WRITER, True)
    for each in workers:
        [(address, size)] = each.gate.regions
        for tensor in each.kv.storage:
            assert not address - tensor.nbytes < tensor.data_ptr() < address + size


@pytest.mark.parametrize("proof", ["report", "exit", "confirm_dead"])
async def test_the_pages_return_at_once_and_the_slots_wait_for_a_proof(worker, monkeypatch, proof):
    if proof == "confirm_dead":  # the exit goes unnoticed
        monkeypatch.setattr(ExitWatcher, "watch", lambda *_: True)
    decode = await worker(**HASTY)
    async with remote("tcp", with_writer=True) as child:
        receive = await child.stall_a_write(decode)
        assert decode.paths == {WITH_WRITER}
        receive.cancel()
        await receive.released()
        if proof == "confirm_dead":
            await child.kill()  # its sockets close, which proves nothing
        await pause()
        [held] = decode.runtime.held()
        assert (decode.leased, held.memory, held.peer) == (0, "slot", child.endpoint)

        if proof == "report":
            child.thaw()
        elif proof == "exit":
            await child.kill()
        else:
            decode.runtime.confirm_dead(held.peer)
        await until(lambda: not decode.runtime.held())
    assert decode.kv.written() == 0
    assert await moves(prefill := await worker(), decode)
    assert prefill.paths == {WITH_WRITER}


async def test_a_peer_whose_exit_cannot_be_seen_takes_the_network(worker, monkeypatch):
    monkeypatch.setattr(ExitWatcher, "watch", lambda *_: False)
    prefill, decode = [await worker(uses=["nixl"]) for _ in range(2)]
    assert await moves(prefill, decode)
    decode.assert_uses("tcp")
    assert {write.path for write in prefill.gate.writes} == {"nixl"}


@pytest.mark.parametrize("side", ["sender", "receiver"])
async def test_a_peer_with_no_slots_takes_the_network(worker, side):
    prefill, decode = [
        await worker(uses=["nixl"], staging_bytes=0 if each == side else None)
        for each in ("sender", "receiver")
    ]
    assert await moves(prefill, decode)
    decode.assert_uses("tcp")


@pytest.mark.parametrize("contact", ["before", "after"])
async def test_others_take_the_network_while_a_stalled_peer_holds_every_slot(worker, contact):
    both = {"uses": [WITH_WRITER, "nixl"]}
    decode = await worker(staging_bytes=2 << 20, slot_bytes=1 << 20, **HASTY, **both)
    stalled, healthy = await worker(), await worker(**both)
    if contact == "before":
        assert await moves(healthy, decode, "first")
        assert healthy.paths == {WITH_WRITER}
    _, receive = await stall(stalled, decode, pages=[0, 1])
    receive.cancel()
    await receive.released()

    assert await moves(healthy, decode)

    assert healthy.gate.writes[-1].path == "nixl"
    assert [held.peer for held in decode.runtime.held()] == [stalled.runtime.endpoint]
    stalled.gate.open()
    await until(lambda: not decode.runtime.held())
    assert decode.kv.poisoned([0, 1])
    assert await moves(later := await worker(), decode, "later")
    assert later.paths == {WITH_WRITER}
