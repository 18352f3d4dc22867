"""Pools that grow and shrink, under runtimes that are serving."""

import asyncio
import itertools
import re
from pathlib import Path

import pytest
import torch

import akv
from akv.cache import reservation
from tests.support import devices
from tests.support.caches import SCOPE, Kv
from tests.support.gate import Gate
from tests.support.workers import fails, name_of, options_for, pause, stall, until

AXES = "page kv token head dim"
DIM = 16384 if devices.device().startswith("cuda") else 32  # so that a page is one granule


class Elastic(Kv):
    """Writing to a page that is not mapped ends the test run, so that cannot go unnoticed."""

    def __init__(self, pages=64, dim=DIM):
        self.memory = [
            akv.Reservation((pages, 2, 8, 2, dim), torch.int32, devices.device()) for _ in range(2)
        ]
        self.cache = akv.Cache.from_tensors(self.memory, AXES)
        tensors = [each.internals.whole for each in self.memory]
        self.logical = [devices.indexable(tensor.transpose(0, 1)) for tensor in tensors]
        self.page_tokens, self.first_layer = 8, 0


async def grown(*ranges, **shape):
    kv = Elastic(**shape)
    for pages in ranges:
        await kv.cache.grow(pages)
    return kv


def resident():
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])


async def moves(sender, receiver, key, source, destination):
    ticket = sender.ticket(key, tokens=8 * len(source))
    send = sender.send(ticket, source, salt=len(key))
    await receiver.receive(ticket, destination)
    await send.released()
    return receiver.kv.holds(destination, ticket.tokens, salt=len(key))


async def test_both_sides_grow_and_shrink_between_transfers(start, path):
    kvs = await grown(range(4)), await grown()  # the receiver starts with no memory at all
    in_place = (
        {"staging_bytes": 0} if path != "local" and devices.device().startswith("cpu") else {}
    )
    prefill, decode = [await start(kv, path=path, **in_place) for kv in kvs]
    await decode.runtime.connect(prefill.runtime.endpoint)
    await decode.kv.cache.grow(range(8, 12))
    assert await moves(prefill, decode, "a", [0, 1], [8, 9])
    await asyncio.gather(prefill.kv.cache.grow(range(4, 8)), decode.kv.cache.grow(range(12, 40)))
    assert await moves(prefill, decode, "bb", [2, 3, 4, 5], [10, 11, 12, 13])  # across both seams
    await asyncio.gather(
        prefill.kv.cache.shrink(range(2, 6)), decode.kv.cache.shrink(range(10, 39))
    )
    assert decode.kv.holds([8, 9], 16, salt=1)
    assert await moves(prefill, decode, "ccc", [1, 6], [39, 8])
    await decode.kv.cache.grow(range(10, 12))  # the same addresses, and other memory
    assert await moves(prefill, decode, "dddd", [6, 7], [10, 11])
    assert {(each.path, each.staged) for each in prefill.gate.writes} == {
        (name_of(path), not in_place)
    }


async def test_transfers_carry_on_while_their_pools_change(start, path):
    prefill, decode = [await start(await grown(range(8)), path=path) for _ in range(2)]
    changes, enough = 0, False

    async def change_without_pause():
        nonlocal changes
        for method in itertools.cycle([akv.Cache.grow, akv.Cache.shrink]):
            await asyncio.gather(*(method(w.kv.cache, range(8, 64)) for w in (prefill, decode)))
            changes += 1
            if enough:
                return

    changing, count = asyncio.create_task(change_without_pause()), 0
    while changes < 3:
        assert await moves(prefill, decode, str(count := count + 1), [7, 0], [1, 7])
    enough = True
    await changing


@pytest.mark.host_only
@pytest.mark.usefixtures("no_collections")
async def test_a_shrink_lowers_the_resident_size_even_after_a_peer_has_written_there(start, path):
    prefill, decode = [await start(await grown(dim=8192), path=path) for _ in range(2)]
    await prefill.kv.cache.grow(range(2))
    size, empty = 60 * decode.kv.cache.page_bytes, resident()
    await decode.kv.cache.grow(range(4, 64))
    assert resident() - empty > 0.8 * size
    assert await moves(prefill, decode, "a", [0, 1], [63, 4])
    full = resident()
    await decode.kv.cache.shrink(range(4, 64))
    assert full - resident() > 0.8 * size


@pytest.mark.host_only
async def test_only_mapped_ranges_are_registered_and_they_are_deregistered_before_they_go(
    start, gate
):
    kv = await grown(range(2, 4), range(4, 5), range(9, 10))
    decode = await start(kv, path="tcp", staging_bytes=0)
    prefill = await start(Kv(dim=DIM), path="tcp", gate=Gate())
    assert await moves(prefill, decode, "a", [0], [9])
    assert gate.regions == [
        (each.address + first * each.page_stride, count * each.page_stride)
        for each in kv.memory
        for first, count in [(2, 3), (9, 1)]
    ]
    gate.close_error = OSError("not yet")
    shrinking = asyncio.create_task(kv.cache.shrink(range(9, 10)))
    await until(lambda: len(gate.regions) == 2)
    await pause()
    assert not shrinking.done()
    assert kv.memory[0].tensor(range(9, 10)).any()
    gate.close_error = None
    await shrinking
    with pytest.raises(akv.PageError, match="not a range of mapped pages"):
        kv.memory[0].tensor(range(4, 10))


@pytest.mark.host_only
async def test_a_change_costs_shared_slots_nothing_even_beside_a_stalled_writer(start, gate):
    prefill, decode = await start(Kv(dim=DIM)), await start(await grown(range(8)))
    transfers = await stall(prefill, decode, pages=[0, 1, 2])
    await decode.kv.cache.grow(range(8, 12))
    await decode.kv.cache.shrink(range(4, 8))
    assert not gate.revoked
    gate.open()
    await asyncio.gather(*transfers)
    assert await moves(prefill, decode, "a", [0], [11])
    assert decode.kv.holds([0, 1, 2], 20)


@pytest.mark.host_only
@pytest.mark.parametrize("path", ["tcp", "plain"])
async def test_a_change_that_cuts_a_stalled_write_off_fails_no_request(start, gate, path):
    prefill = await start(Kv(dim=DIM), path=path, gate=Gate(), rotation_timeout=0.05)
    decode = await start(await grown(range(8)), path=path, rotation_timeout=0.05)
    transfers = await stall(prefill, decode, pages=[0, 1, 2])
    await decode.kv.cache.shrink(range(4, 8))
    assert gate.revoked["inlet"]
    prefill.gate.open()
    await asyncio.gather(*transfers)
    assert decode.kv.holds([0, 1, 2], 20)


@pytest.mark.host_only
async def test_a_shrink_waits_for_quarantine_and_leases_nothing_meanwhile(start, gate):
    prefill = await start(Kv(dim=DIM), path="tcp")
    decode = await start(await grown(range(8)), path="tcp", stage_below=0)
    _, receive = await stall(prefill, decode, pages=[0, 1, 5])
    receive.cancel()
    shrinking = asyncio.create_task(decode.kv.cache.shrink(range(4, 8)))
    await pause()
    assert (shrinking.done(), gate.revoked["inlet"]) == (False, 0)
    with pytest.raises(akv.PageError, match="page 6 is not mapped, or is being shrunk"):
        decode.receive(prefill.ticket("other"), [2, 3, 6])
    gate.open()
    await shrinking
    assert receive.is_released()


async def test_a_shrink_that_is_cancelled_while_it_waits_is_undone(start):
    prefill = await start(await grown(range(4)), path="plain")
    pool = akv.PagePool(prefill.kv.cache)
    send = prefill.send(prefill.ticket(), [0, 1, 2])
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(prefill.kv.cache.shrink(range(4)), 0.01)
    send.cancel()
    assert pool.free_pages == 4


async def test_a_pool_waits_for_growth_and_keeps_its_pages_from_a_shrink():
    cache = (await grown(range(2))).cache
    pool = akv.PagePool(cache)
    waiting = asyncio.create_task(pool.allocate(tokens=24))
    await cache.grow(range(10, 12))
    assert await waiting == [0, 1, 10]
    with pytest.raises(akv.PageError, match="page 10 is allocated"):
        await cache.shrink(range(10, 12))
    await cache.shrink(range(11, 12))
    assert pool.free_pages == 0


@pytest.mark.host_only
async def test_a_change_survives_the_close_of_a_runtime_that_it_waits_for():
    cache = (await grown(range(4))).cache
    async with akv.Runtime(cache, SCOPE, **options_for("tcp")) as runtime:
        await runtime.connect(runtime.endpoint)  # which registers the cache
        shrinking = asyncio.create_task(cache.shrink(range(2)))
        await until(cache.internals.memory.lock.locked)
    await shrinking
    assert akv.PagePool(cache).free_pages == 2


async def test_nothing_is_unmapped_after_a_runtime_has_closed_in_doubt(start, gate):
    decode = await start(Kv(dim=DIM), path="plain", gate=Gate(), fence_timeout=0.01)
    kv = await grown(range(8))
    settings = akv.Settings(drain_timeout=0, fence_timeout=0.01, rotation_timeout=0.01)
    runtime = await akv.Runtime(kv.cache, SCOPE, transport="tcp", settings=settings).__aenter__()
    ticket = akv.Ticket("r", source=runtime.endpoint, tokens=8)
    gate.shut()
    runtime.send(ticket, [0])
    decode.receive(ticket)
    await gate.reached.wait()
    gate.close_error = OSError("it will not close")
    waiting = asyncio.create_task(kv.cache.shrink(range(2)))
    await fails(akv.MemoryHeldError, runtime.__aexit__(None, None, None))
    await fails(akv.MemoryHeldError, kv.cache.shrink(range(4, 8)), "stays mapped")
    await fails(akv.MemoryHeldError, waiting, "stays mapped")
    await kv.cache.grow(range(8, 9))


async def test_memory_that_the_kernel_refuses_changes_nothing(monkeypatch):
    kv, commit = Elastic(), reservation.ReservationInternals.commit

    def only_the_first(memory, pages, domain):
        if memory is not kv.memory[0].internals:
            raise OSError(12, "Cannot allocate memory")
        commit(memory, pages, domain)

    with monkeypatch.context() as patch:
        patch.setattr(reservation.ReservationInternals, "commit", only_the_first)
        await fails(OSError, kv.cache.grow(range(4)))
    assert akv.PagePool(kv.cache).free_pages == 0
    await kv.cache.grow(range(4))


@pytest.mark.parametrize(
    ("method", "pages", "cause"),
    [
        ("grow", range(9, 12), "multiples of 4 pages"),
        ("grow", range(4, 12), "page 4 is mapped already"),
        ("grow", range(60, 68), "outside the 64"),
        ("grow", [8, 9], "must be a range"),
        ("shrink", range(4, 12), "page 8 is not mapped"),
        ("shrink", range(0), "not empty"),
    ],
)
async def test_a_bad_range_changes_nothing(method, pages, cause):
    cache = (await grown(range(8), dim=DIM // 4)).cache
    await fails(akv.PageError, getattr(cache, method)(pages), cause)
    assert akv.PagePool(cache).free_pages == 8


async def test_tensors_are_not_elastic():
    await fails(akv.ConfigError, Kv().cache.shrink(range(8)), "only a Reservation")


async def test_a_shrink_with_no_pool_drops_only_the_publishes_that_it_waits_for(start, faulty):
    store, kv = faulty(), await grown(range(16))
    worker = await start(kv, path="plain", stores=[akv.StoreSettings(store.url, timeout=600)])
    for pages in [8, 9], [0, 1]:
        kv.fill(pages, 16)
    store.stall("has")
    near = worker.runtime.publish(akv.Prompt([1] * 16), [8, 9])
    far = worker.runtime.publish(akv.Prompt([2] * 16), [0, 1])
    await pause()
    await kv.cache.shrink(range(8, 16))
    store.resume()
    assert [(await each).tokens for each in (near, far)] == [0, 16]
