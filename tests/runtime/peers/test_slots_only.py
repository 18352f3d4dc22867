"""A transport that cannot reach the cache, as plain TCP cannot reach a device's."""

import asyncio
import random

import pytest
import torch

import akv
from akv.protocol.receiver.scheduler import GrantScheduler
from tests.support import devices
from tests.support.caches import SCOPE, Kv
from tests.support.gate import Gate
from tests.support.workers import fails, pause, stall

WIDE = {"page_tokens": 16, "heads": 4, "dim": 128}  # would be written in place


@pytest.fixture
def worker(start):
    async def worker(kv=None, *, slots_only=True, path="plain", **options):
        return await start(kv or Kv(**WIDE), path=path, gate=Gate(slots_only), **options)

    return worker


def within_slots(worker, blocks):
    ((address, size),) = worker.gate.regions
    return all(address <= at <= address + size - b.width for b in blocks for at in b.starts())


@pytest.mark.parametrize(
    "sides", [(True, True), (True, False), (False, True)], ids=["both", "sender", "receiver"]
)
async def test_only_slots_are_registered_and_every_chunk_goes_through_them(worker, sides):
    sizes = random.Random(str(sides)).sample([16 << 10, 64 << 10], 2)
    kvs = Kv(**WIDE), Kv(**WIDE | {"page_tokens": 8, "axes": "page kv head token dim"})
    prefill, decode = [
        await worker(kv, slots_only=only, slot_bytes=size, staging_bytes=4 * size, stage_below=0)
        for kv, only, size in zip(kvs, sides, sizes, strict=True)
    ]
    ticket = prefill.ticket(tokens=101)
    await asyncio.gather(prefill.send(ticket), decode.receive(ticket, checksum=True))

    assert decode.holds(ticket)
    assert decode.kv.written() == decode.kv.bytes_of(101)
    assert sum(write.size for write in prefill.gate.writes) == decode.kv.bytes_of(101)
    for write in prefill.gate.writes:
        assert write.staged
        assert write.size <= min(sizes)
        assert not sides[0] or within_slots(prefill, write.sources)
        assert not sides[1] or within_slots(decode, write.destinations)


@pytest.mark.parametrize("side", ["sender", "receiver"])
async def test_with_every_slot_held_for_a_stalled_peer_others_wait_and_then_succeed(worker, side):
    one_slot = {"staging_bytes": 128 << 10, "slot_bytes": 64 << 10, "spare_bytes": 0}
    here = await worker(path="tcp", **one_slot)
    stalled, healthy = [await worker(path="tcp", slots_only=False) for _ in range(2)]
    first, second = [(here, p) if side == "sender" else (p, here) for p in (stalled, healthy)]
    send, receive = await stall(*first, tokens=4)
    send.cancel()
    await (send if side == "sender" else receive).released()
    sender, receiver = second
    ticket, before = sender.ticket("next", 4), len(sender.gate.writes)
    transfers = sender.send(ticket, salt=2), receiver.receive(ticket)
    await pause()
    assert len(sender.gate.writes) == before
    first[0].gate.open()
    await asyncio.gather(*transfers)
    assert receiver.holds(ticket, salt=2)


async def test_a_stalled_tcp_writer_gives_the_only_slot_back_with_no_word(worker):
    decode = await worker(staging_bytes=128 << 10, slot_bytes=64 << 10, spare_bytes=0)
    stalled, healthy = [await worker(slots_only=False) for _ in range(2)]
    _, receive = await stall(stalled, decode, tokens=4)
    receive.cancel()
    ticket = healthy.ticket("next", 4)
    await asyncio.gather(healthy.send(ticket, salt=2), decode.receive(ticket, [9]))
    assert decode.kv.holds([9], 4, salt=2)
    assert not decode.runtime.held()


def test_no_staging_is_refused_at_start_up(gate):
    gate.slots_only = True
    with pytest.raises(akv.ConfigError, match=r"only through slots.* staging_bytes above 0"):
        akv.Runtime(Kv().cache, SCOPE, transport="tcp", settings=akv.Settings(staging_bytes=0))


@pytest.mark.host_only
async def test_a_receiver_with_no_staging_is_refused_at_first_contact(worker):
    prefill, decode = await worker(), await worker(slots_only=False, staging_bytes=0)
    contact = decode.runtime.connect(prefill.runtime.endpoint)
    await fails(akv.IncompatiblePeerError, contact, "staging_bytes")


@pytest.mark.host_only
async def test_a_sender_that_reaches_its_pages_needs_no_staging(worker):
    prefill, decode = await worker(slots_only=False, staging_bytes=0), await worker()
    ticket = prefill.ticket()
    await asyncio.gather(prefill.send(ticket), decode.receive(ticket))
    assert decode.holds(ticket)


@pytest.mark.parametrize("small", ["sender", "receiver"])
async def test_a_token_that_is_larger_than_a_slot_is_split(worker, small):
    prefill, decode = [
        await worker(Kv(pages=4, dim=1024), **({"slot_bytes": 4096} if side == small else {}))
        for side in ("sender", "receiver")
    ]
    ticket = prefill.ticket()
    await asyncio.gather(prefill.send(ticket), decode.receive(ticket))
    assert decode.holds(ticket)
    assert max(write.size for write in prefill.gate.writes) <= 4096


async def test_a_grant_of_pages_is_a_protocol_error_and_nothing_is_written(worker, monkeypatch):
    monkeypatch.setattr(GrantScheduler, "_target", lambda *_: True)
    prefill, decode = await worker(), await worker(slots_only=False)
    ticket = prefill.ticket()
    for transfer in prefill.send(ticket), decode.receive(ticket):
        await fails(akv.ProtocolError, transfer, "on a path that reaches only slots")
        await transfer.released()
    assert prefill.gate.writes == []


async def test_a_pool_changes_without_a_rotation(worker):
    memory = akv.Reservation((4, 1 << 19), torch.int32, devices.device())
    kv = Kv()
    kv.cache = akv.Cache.from_tensors(memory, "page token")
    here = await worker(kv)
    await here.runtime.connect(here.runtime.endpoint)
    await kv.cache.grow(range(2))
    memory.tensor(range(1)).fill_(7)
    ticket = here.ticket(tokens=1000)
    await asyncio.gather(here.runtime.send(ticket, [0]), here.runtime.receive(ticket, [1]))
    assert memory.tensor(range(1, 2)).sum() == 7000
    await kv.cache.shrink(range(2))
    assert not here.gate.revoked
