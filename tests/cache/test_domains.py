"""Locality domains: placing pages, and moving them."""

import asyncio
import ctypes
import mmap
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import akv
from akv.cache import reservation
from tests.support.workers import until

DOMAINS = [0, 0, 1, 1, 0, 0, 1, 1, 1, 1]  # no arithmetic on a page's number would give these


@pytest.fixture
def tensors():
    return {"a": torch.rand(2, 10, 4, 3), "b": torch.rand(10, 2, 5).to(torch.float8_e4m3fn)}


@pytest.fixture
def cache(tensors):
    a = akv.Buffers([tensors["a"]], "kv page token dim")
    b = akv.Buffers({1: tensors["b"]}, "page token dim")
    return akv.Cache({"a": akv.Group(a, domains=DOMAINS), "b": akv.Group(b, domains=DOMAINS[::-1])})


@pytest.fixture
def pool(cache):
    return akv.PagePool(cache)


def domains(cache, pages):
    return {name: [cache.domain_of(page, name) for page in table] for name, table in pages.items()}


@pytest.mark.parametrize(
    ("domain", "a", "b"),
    [
        (0, [0, 0], [0, 0, 0, 0]),
        (1, [1, 1], [1, 1, 1, 1]),
        ("pack", [1, 1], [1, 1, 1, 1]),
        ("spread", [0, 1], [1, 1, 0, 0]),
        (None, [0, 0], [1, 1, 1, 1]),
    ],
)
async def test_pages_come_from_where_they_are_asked_for(cache, pool, domain, a, b):
    assert domains(cache, await pool.allocate(8, domain=domain)) == {"a": a, "b": b}
    assert pool.free_by_domain("a") == {0: 4 - a.count(0), 1: 6 - a.count(1)}


async def test_a_domain_that_is_short_in_one_group_gives_nothing_and_then_waits(pool):
    held = await pool.allocate(4, domain=0)
    with pytest.raises(akv.OverloadedError, match=r"3 of group 'b', of \{0: 2, 1: 6\}"):
        await pool.allocate(6, domain=0, wait=False)
    waiting = asyncio.create_task(pool.allocate(6, domain=0))
    await asyncio.sleep(0)
    assert (pool.free_by_domain("a"), waiting.done()) == ({0: 3, 1: 6}, False)
    pool.free(held)
    assert await waiting == {"a": [0, 1], "b": [4, 5, 8]}


@pytest.mark.parametrize(
    ("domain", "kind", "cause"),
    [
        (0, akv.PageError, "domain=0, no one domain will ever"),
        (7, akv.PageError, "domain=7, no one domain will ever"),
        ("near", akv.ConfigError, "'near'"),
    ],
)
async def test_a_placement_that_can_never_be_met_fails_at_once(pool, domain, kind, cause):
    with pytest.raises(kind, match=cause):
        await pool.allocate(10, domain=domain)


async def test_packing_that_no_domain_can_ever_hold_fails_at_once(pool):
    with pytest.raises(akv.PageError, match="no one domain"):
        await pool.allocate(14, domain="pack")


async def test_a_full_domain_holds_up_no_other_and_a_request_grows_where_it_lives(cache, pool):
    pages = await pool.allocate(6, domain=0)
    waiting = asyncio.create_task(pool.allocate(4, domain=0))
    await asyncio.sleep(0)
    await pool.allocate(1, domain=1)
    pages = await pool.resize(pages, 8, history=6, domain="pack")
    assert domains(cache, pages)["b"] == [0, 0, 0, 0]
    assert domains(cache, await pool.resize(pages, 16, history=8, domain=1))["b"][4:] == [1] * 4
    waiting.cancel()


async def test_pages_that_are_freed_during_a_migration_get_only_one_new_owner(pool):
    pages = await pool.allocate(8, domain=0)
    migration = asyncio.create_task(pool.migrate(pages, 1))
    heir = asyncio.create_task(pool.allocate(8, domain=0))
    await asyncio.sleep(0)
    pool.free(pages)
    with pytest.raises(akv.PageError, match="freed during this call"):
        await migration
    await heir
    assert pool.free_by_domain("b") == {0: 0, 1: 6}


async def test_migration_keeps_the_bytes_and_frees_the_old_pages(cache, pool, tensors):
    def contents(pages):
        return tensors["a"][:, pages["a"]].clone(), tensors["b"].view(torch.uint8)[pages["b"]]

    before = contents(pages := await pool.allocate(8, domain="spread"))
    moved = await pool.migrate(pages, 1)
    assert domains(cache, moved) == {"a": [1, 1], "b": [1, 1, 1, 1]}
    assert moved["a"][1] == pages["a"][1]  # it was there already
    assert all(map(torch.equal, before, contents(moved)))
    assert (pool.free_by_domain("b"), cache.leased_pages) == ({0: 4, 1: 2}, 0)


async def test_a_leased_page_cannot_migrate(cache, pool):
    pages = await pool.allocate(8, domain=0)
    lease = cache.internals.leases.lease((np.array(pages["a"][1:]),), writes=False)
    with pytest.raises(akv.PageBusyError, match="read by a send"):
        await pool.migrate(pages, 1)
    assert (pool.free_by_domain("a"), cache.leased_pages) == ({0: 2, 1: 6}, 1)
    cache.internals.leases.release(lease)
    await pool.migrate(pages, 1)


async def test_a_cancelled_migration_keeps_the_new_pages_until_its_copy_is_over(pool, monkeypatch):
    copying, proceed = threading.Event(), threading.Event()
    monkeypatch.setattr(pool, "_copy", lambda *_: copying.set() or proceed.wait(30))
    pages = await pool.allocate(8, domain=0)
    migration = asyncio.create_task(pool.migrate(pages, 1))
    await until(copying.is_set)
    migration.cancel()
    await asyncio.wait([migration])
    assert pool.free_by_domain("a") == {0: 2, 1: 4}
    proceed.set()
    await until(lambda: pool.free_by_domain("a") == {0: 2, 1: 6})
    pool.free(pages)


def test_memory_is_bound_to_the_node_that_is_named():
    if not (nodes := reservation.numa_nodes()):
        pytest.skip("this kernel shows no NUMA nodes")
    with mmap.mmap(-1, 1 << 16, mmap.MAP_PRIVATE) as memory:
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        with pytest.raises(akv.ConfigError, match="NUMA nodes"):
            reservation.bind(address, len(memory), nodes[-1] + 1)
        try:
            reservation.bind(address, len(memory), nodes[-1])
        except PermissionError:
            pytest.skip("this container does not allow mbind")
        assert f"{address:x} bind:{nodes[-1]}" in Path("/proc/self/numa_maps").read_text()


async def test_growing_binds_each_range_where_there_are_several_nodes(monkeypatch):
    bound, memory = [], akv.Reservation((8, 4, 256), torch.float32)
    monkeypatch.setattr(reservation, "numa_nodes", lambda: [0, 1])
    monkeypatch.setattr(reservation, "bind", lambda *arguments: bound.append(arguments))
    cache = akv.Cache.from_tensors(memory, "page token dim")
    await cache.grow(range(2, 5), domain=1)
    await cache.grow(range(6, 8))
    assert bound == [(memory.address + 2 * 4096, 3 * 4096, 1)]
    assert (cache.domain_of(4), akv.PagePool(cache).free_by_domain()) == (1, {0: 2, 1: 3})
