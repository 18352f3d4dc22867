"""A call that finds no thread or no memory leaves the cache as it was, and the next one works."""

import asyncio
import itertools
import threading
from contextlib import contextmanager, suppress

import numpy as np
import pytest
import torch

import akv
from akv.cache.free import FreePages
from akv.cache.reservation import ReservationInternals
from akv.cache.watchers import Watchers
from tests.support.caches import SCOPE
from tests.support.workers import fails

pytestmark = [pytest.mark.host_only, pytest.mark.timeout(60)]


@contextmanager
def failing(owner, name, error, *, after=0, times=1):
    """Make some calls of a method raise. Yield a list that has an item for each that did."""
    method, calls, failures = getattr(owner, name), itertools.count(), []

    def fail(*arguments, **options):
        if after <= next(calls) < after + times:
            failures.append(error)
            raise error
        return method(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, fail)
        yield failures


def no_thread(**when):
    return failing(threading.Thread, "start", RuntimeError("can't start new thread"), **when)


async def elastic():
    memory = [akv.Reservation((8, 1, 1024), torch.float32) for _ in range(2)]
    cache = akv.Cache.from_tensors(memory, "page token dim")
    await cache.grow(range(4))
    for each in memory:
        each.tensor(range(4)).fill_(7)
    return memory, cache, akv.PagePool(cache)


def two_groups():
    memory = torch.arange(16.0).view(2, 8, 1, 1)
    groups = {
        name: akv.Group(akv.Buffers({n: memory[n]}, "page token dim"), domains=[0] * 4 + [1] * 4)
        for n, name in enumerate("ab")
    }
    cache = akv.Cache(groups)
    return memory, cache, akv.PagePool(cache)


@pytest.mark.parametrize(
    ("method", "pages", "left"), [("grow", range(4, 8), 8), ("shrink", range(2, 4), 2)]
)
async def test_a_change_with_no_thread_changes_nothing(method, pages, left):
    memory, cache, pool = await elastic()
    regions = cache.internals.memory.regions()
    with no_thread():
        await fails(akv.OverloadedError, getattr(cache, method)(pages), "no thread")
    assert (pool.free_pages, cache.internals.memory.regions()) == (4, regions)
    assert (memory[0].tensor(range(4)) == 7).all()
    await getattr(cache, method)(pages)
    assert pool.free_pages == left


@pytest.mark.parametrize("after", [0, 1])
@pytest.mark.parametrize(
    ("method", "step", "pages", "left"),
    [("grow", "commit", range(4, 8), 8), ("shrink", "decommit", range(2, 4), 2)],
)
async def test_a_change_with_no_memory_is_undone(method, step, pages, left, after):
    memory, cache, pool = await elastic()
    regions = cache.internals.memory.regions()
    with failing(ReservationInternals, step, MemoryError(), after=after):
        await fails(MemoryError, getattr(cache, method)(pages))
    assert (pool.free_pages, cache.internals.memory.regions()) == (4, regions)
    assert [each.internals.mapped.sum() for each in memory] == [4, 4]
    await getattr(cache, method)(pages)
    assert pool.free_pages == left


async def test_a_registration_that_finds_no_memory_is_made_again():
    _, cache, pool = await elastic()
    async with akv.Runtime(cache, SCOPE, transport="tcp"):
        with failing(cache.internals.memory, "regions", MemoryError()) as failures:
            await cache.grow(range(4, 8))
    assert (len(failures), pool.free_pages) == (1, 8)


async def test_a_migration_with_no_thread_is_not_copied_later():
    memory, cache, pool = two_groups()
    pages, before = await pool.allocate(2, domain=0), memory.clone()
    with no_thread():
        await fails(akv.OverloadedError, pool.migrate(pages, 1), "no thread")
    assert (pool.free_pages, cache.leased_pages) == (12, 0)
    await asyncio.to_thread(lambda: None)  # the executor now runs whatever it has queued
    assert torch.equal(memory, before)
    assert await pool.migrate(pages, 1) == {"a": [4, 5], "b": [4, 5]}


@pytest.mark.parametrize("call", ["allocate", "resize", "free", "migrate", "lease"])
@pytest.mark.parametrize("step", [(FreePages, "mark"), (Watchers, "add"), (Watchers, "of")])
async def test_a_call_that_runs_out_of_memory_at_any_step_takes_and_frees_nothing(call, step):
    for after in itertools.count():
        _, cache, pool = two_groups()
        pages, tables = await pool.allocate(2, domain=0), (np.array([6]),) * 2
        try:
            with failing(*step, MemoryError(), after=after) as failures:
                match call:
                    case "allocate":
                        await pool.allocate(2)
                    case "resize":
                        await pool.resize(pages, 1, history=1)
                    case "free":
                        pool.free(pages)
                    case "migrate":
                        await pool.migrate(pages, 1)
                    case "lease":
                        cache.internals.leases.lease(tables, writes=False, give_way=lambda: None)
        except MemoryError:
            assert (pool.free_pages, cache.leased_pages) == (12, 0)
            pool.free(pages)
            assert await pool.allocate(8, wait=False) == {n: [*range(8)] for n in "ab"}
        else:
            assert not failures
            break


def test_a_blocking_runtime_that_lacks_memory_as_it_starts_leaves_the_cache_usable():
    _, cache, pool = asyncio.run(elastic())
    with (
        failing(cache.internals.memory, "regions", MemoryError()),
        pytest.raises(akv.TransportError),
    ):
        akv.BlockingRuntime(cache, SCOPE, transport="tcp").__enter__()
    with akv.BlockingRuntime(cache, SCOPE, transport="tcp") as runtime:
        runtime.run(lambda _: cache.shrink(range(2)))
    assert pool.free_pages == 2


def test_a_blocking_runtime_that_lacks_a_thread_as_it_starts_leaves_the_cache_usable():
    _, cache, pool = asyncio.run(elastic())
    for after in itertools.count():
        with suppress(RuntimeError, akv.AkvError), no_thread(after=after, times=99) as failures:
            runtime = akv.BlockingRuntime(cache, SCOPE, transport="tcp").__enter__()
            break
        assert failures
        asyncio.run(cache.shrink(range(4)))
        asyncio.run(cache.grow(range(4)))
    runtime.__exit__(None, None, None)
    assert after > 0
    assert pool.free_pages == 4
