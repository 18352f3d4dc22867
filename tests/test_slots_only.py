"""A transport that cannot reach the cache, as plain TCP cannot reach a device's."""

import asyncio
import random

import numpy as np
import pytest
import torch

import akv
from akv.protocol.receiver.publication import Publisher
from tests.support import devices
from tests.support.caches import SCOPE, Kv
from tests.support.gate import Gate
from tests.support.workers import fails, pause, stall

WIDE = {"page_tokens": 16, "heads": 4, "dim": 128}  # would be written in place


@pytest.fixture
def worker(start):
    async def worker(kv=None, *, slots_only=True, **options):
        gate = Gate()
        gate.slots_only = slots_only
        return await start(kv or Kv(**WIDE), path="plain", gate=gate, **options)

    return worker


def within_slots(worker, starts, lengths):
    ((address, size),) = worker.gate.regions
    return bool(((starts >= address) & (starts + lengths <= address + size)).all())


@pytest.mark.parametrize(
    "sides", [(True, True), (True, False), (False, True)], ids=["both", "sender", "receiver"]
)
async def test_only_slots_are_registered_and_every_piece_goes_through_them(worker, sides):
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
    assert {len(write.lengths) for write in prefill.gate.writes} == {1}
    sources, destinations, lengths = np.concatenate(prefill.gate.writes, axis=1)
    assert not sides[0] or within_slots(prefill, sources, lengths)
    assert not sides[1] or within_slots(decode, destinations, lengths)


@pytest.mark.parametrize("side", ["sender", "receiver"])
async def test_with_every_slot_held_for_a_stalled_peer_others_wait_and_then_succeed(worker, side):
    one_slot = {"staging_bytes": 128 << 10, "slot_bytes": 64 << 10, "spare_bytes": 0}
    here = await worker(**one_slot)
    stalled, healthy = [await worker(slots_only=False) for _ in range(2)]
    first, second = [(here, p) if side == "sender" else (p, here) for p in (stalled, healthy)]
    send, receive = await stall(*first, tokens=4)
    send.cancel()
    await asyncio.gather(send.released(), receive.released())
    sender, receiver = second
    ticket, before = sender.ticket("next", 4), len(sender.gate.writes)
    transfers = sender.send(ticket, salt=2), receiver.receive(ticket)
    await pause()
    assert len(sender.gate.writes) == before
    first[0].gate.open()
    await asyncio.gather(*transfers)
    assert receiver.holds(ticket, salt=2)


@pytest.mark.parametrize(
    "settings", [{"staging_bytes": 0}, {"slot_bytes": 4096}], ids=["no slots", "small slots"]
)
class TestTooLittleStaging:
    SHAPE = {"pages": 4, "dim": 1024}  # noqa: RUF012

    def test_is_refused_at_start_up(self, gate, settings):
        gate.slots_only = True
        with pytest.raises(akv.ConfigError, match=r"only through slots.* at least 8192"):
            akv.Runtime(
                Kv(**self.SHAPE).cache, SCOPE, transport="tcp", settings=akv.Settings(**settings)
            )

    @pytest.mark.host_only
    async def test_in_a_receiver_is_refused_at_first_contact(self, worker, settings):
        prefill = await worker(Kv(**self.SHAPE))
        decode = await worker(Kv(**self.SHAPE), slots_only=False, **settings)
        contact = decode.runtime.connect(prefill.runtime.endpoint)
        await fails(akv.IncompatiblePeerError, contact, "the receiver needs .* at least 8192")

    @pytest.mark.host_only
    async def test_in_a_sender_that_reaches_its_pages_does_no_harm(self, worker, settings):
        prefill = await worker(Kv(**self.SHAPE), slots_only=False, **settings)
        decode, ticket = await worker(Kv(**self.SHAPE)), prefill.ticket()
        await asyncio.gather(prefill.send(ticket), decode.receive(ticket))
        assert decode.holds(ticket)


async def test_a_grant_of_pages_is_a_protocol_error_and_nothing_is_written(worker, monkeypatch):
    monkeypatch.setattr(Publisher, "_isolates", lambda *_: False)
    prefill, decode = await worker(), await worker(slots_only=False)
    ticket = prefill.ticket()
    for transfer in prefill.send(ticket), decode.receive(ticket):
        await fails(akv.ProtocolError, transfer, "cannot go through one of the sender's slots")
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
