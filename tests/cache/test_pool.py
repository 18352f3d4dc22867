import asyncio

import numpy as np
import pytest

import akv
from tests.support.caches import Kv


@pytest.fixture
def cache():
    return Kv(pages=8, page_tokens=4).cache


@pytest.fixture
def pool(cache):
    return akv.PagePool(cache)


async def started(coroutine):
    task = asyncio.create_task(coroutine)
    await asyncio.sleep(0)
    return task


async def test_pages_cover_the_tokens_and_are_handed_out_once(pool):
    assert await pool.allocate(tokens=9) == [0, 1, 2]
    assert await pool.allocate(tokens=4) == [3]
    assert pool.free_pages == 4


async def test_a_freed_page_returns_only_when_its_last_lease_is_released(pool, cache):
    pages = await pool.allocate(tokens=32)
    one, other = (
        cache.internals.leases.lease((np.array([2, 2, 3]),), writes=False) for _ in range(2)
    )
    pool.free(pages)
    waiting = await started(pool.allocate(tokens=32))
    cache.internals.leases.release(one)
    await asyncio.sleep(0)
    assert (pool.free_pages, waiting.done()) == (6, False)
    cache.internals.leases.release(other)
    assert await waiting == pages


async def test_a_small_request_does_not_overtake_a_large_one(pool):
    held = await pool.allocate(tokens=24)
    large, small = await started(pool.allocate(tokens=28)), await started(pool.allocate(tokens=1))
    assert not small.done()
    pool.free(held)
    assert (await large, await small) == (list(range(7)), [7])


async def test_a_cancelled_allocation_takes_nothing_and_lets_the_next_through(pool):
    await pool.allocate(tokens=24)
    large, small = await started(pool.allocate(tokens=28)), await started(pool.allocate(tokens=1))
    large.cancel()
    assert await small == [6]
    assert pool.free_pages == 1


@pytest.mark.parametrize(("tokens", "cause"), [(33, "whole cache has 8"), (-1, "-1"), (1.5, "1.5")])
async def test_an_impossible_allocation_fails_at_once(pool, tokens, cause):
    with pytest.raises(akv.PageError, match=cause):
        await pool.allocate(tokens=tokens)


@pytest.mark.parametrize(
    ("pages", "cause"),
    [
        ([0, 5], "not allocated"),
        ([0, 0], "twice"),
        ([0, -2], "out of range"),
        ([8], "out of range"),
    ],
)
async def test_a_bad_free_frees_nothing(pool, pages, cause):
    await pool.allocate(tokens=8)
    with pytest.raises(akv.PageError, match=cause):
        pool.free(pages)
    assert pool.free_pages == 6


async def test_a_request_that_is_freed_while_it_waits_to_grow_takes_nothing(pool):
    one, other = await pool.allocate(16), await pool.allocate(16)
    waits = [await started(pool.resize(pages, 20, history=16)) for pages in (other, one)]
    pool.free(one)
    assert await waits[0] == [4, 5, 6, 7, 0]
    with pytest.raises(akv.PageError, match="freed during this call"):
        await waits[1]
    assert pool.free_pages == 3


def test_a_cache_has_one_pool(pool, cache):
    with pytest.raises(akv.ConfigError, match="already"):
        akv.PagePool(cache)


@pytest.mark.parametrize(("first", "second"), [(True, True), (True, False), (False, True)])
def test_a_write_excludes_every_other_lease_and_a_refused_lease_takes_nothing(cache, first, second):
    cache.internals.leases.lease((np.array([3]),), writes=first)
    with pytest.raises(akv.PageBusyError, match="page 3"):
        cache.internals.leases.lease((np.array([1, 3]),), writes=second)
    assert cache.leased_pages == 1


def test_releasing_twice_raises(cache):
    lease = cache.internals.leases.lease((np.array([3]),), writes=False)
    cache.internals.leases.release(lease)
    with pytest.raises(RuntimeError, match="not held"):
        cache.internals.leases.release(lease)
