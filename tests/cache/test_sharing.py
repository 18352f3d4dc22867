"""One cache under several runtimes, each with a thread and a loop of its own."""

import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
import torch

import akv
from akv.cache.free import FreePages
from akv.cache.loops import FairLock
from tests.support.caches import SCOPE
from tests.support.workers import until

pytestmark = [pytest.mark.host_only, pytest.mark.timeout(60)]

AXES = "page token dim"


@pytest.fixture
def runtime():
    with ExitStack() as stack:
        yield lambda cache, **options: stack.enter_context(
            akv.BlockingRuntime(cache, SCOPE, transport="tcp", **options)
        )


@pytest.fixture
def together():
    """Runs calls on threads that switch as often as they can."""

    def together(*calls):
        with ThreadPoolExecutor(len(calls)) as threads:
            return [each.result() for each in [threads.submit(call) for call in calls]]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield together
    sys.setswitchinterval(interval)


def fixed(pages):
    return akv.Cache.from_tensors([torch.zeros(pages, 1, 4)], AXES)


def elastic():
    memory = akv.Reservation((16, 1, 1024), torch.float32)
    return memory, akv.Cache.from_tensors(memory, AXES)


def offer(runtime, pages, key="r"):
    return runtime.send(akv.Ticket(key, source=runtime.sources, tokens=len(pages)), pages)


def test_threads_that_lease_the_same_pages_keep_exact_counts(together):
    cache, pages = fixed(4096), np.arange(4096)

    def churn():
        for _ in range(300):
            lease = cache.internals.leases.lease((pages,), writes=False)
            assert cache.leased_pages == 4096
            cache.internals.leases.release(lease)

    together(churn, churn, churn)
    assert cache.leased_pages == 0
    assert akv.PagePool(cache).free_pages == 4096


def test_loops_that_compete_for_a_pool_never_share_a_page(runtime, together):
    cache, owners = fixed(6), {}
    pool = akv.PagePool(cache)

    async def serve(runtime):
        for number in range(40):
            pages = await pool.resize(await pool.allocate(4), 5, history=4)
            assert all(owners.setdefault(page, runtime) is runtime for page in pages)
            send = offer(runtime, pages, str(number))
            for page in pages:
                del owners[page]
            pool.free(pages)
            send.cancel()

    one, other = runtime(cache), runtime(cache)
    together(lambda: one.run(serve), lambda: other.run(serve))
    assert (pool.free_pages, cache.leased_pages) == (6, 0)


def test_a_release_on_another_loop_wakes_an_allocation_on_an_idle_one(runtime):
    cache = fixed(2)
    pool, sender = akv.PagePool(cache), runtime(cache)
    send = offer(sender, [0, 1])

    async def allocate():
        asyncio.get_running_loop().call_later(0.01, threading.Timer(0.05, send.cancel).start)
        return await pool.allocate(2)

    assert asyncio.run(allocate(), debug=True) == [0, 1]  # debug refuses other threads' calls


@pytest.mark.parametrize("wait", [True, False])
async def test_optional_work_is_asked_to_give_way_on_its_own_loop(runtime, wait):
    cache, asked = fixed(2), []
    pool, holder = akv.PagePool(cache), runtime(cache)

    def give_way():
        asked.append(threading.get_ident())
        cache.internals.leases.release(lease)

    tables = (np.array(pages := await pool.allocate(2)),)
    lease = holder.call(
        lambda _: cache.internals.leases.lease(tables, writes=False, give_way=give_way)
    )
    pool.free(pages)
    await asyncio.gather(pool.allocate(2, wait=wait), return_exceptions=not wait)
    await until(lambda: not cache.leased_pages)
    assert asked == [holder.call(lambda _: threading.get_ident())]


def test_changes_from_any_loop_reach_every_runtime(runtime, together, monkeypatch):
    monkeypatch.setattr("akv.runtime.peers.service._BETWEEN_CHANGES", 0)
    (memory, cache), settings = elastic(), akv.Settings(staging_bytes=0)
    one, other = (runtime(cache, settings=settings) for _ in range(2))

    def moves(source, destination):
        memory.tensor(range(source, source + 1)).fill_(destination)
        send = offer(one, [source], str(destination))
        assert other.receive(send.ticket, [destination]).wait(30)
        assert send.wait(30)
        return (memory.tensor(range(destination, destination + 1)) == destination).all()

    asyncio.run(cache.grow(range(4)))
    assert moves(0, 1)
    together(
        lambda: one.run(lambda _: cache.grow(range(4, 8))),
        lambda: other.run(lambda _: cache.grow(range(8, 12))),
        lambda: asyncio.run(cache.shrink(range(2, 4))),
        lambda: runtime(cache),
    )
    assert moves(4, 11)
    assert moves(8, 5)


async def test_a_shrink_waits_for_the_leases_of_every_runtime(runtime):
    _, cache = elastic()
    await cache.grow(range(4))
    first, second = offer(runtime(cache), [0, 2]), offer(runtime(cache), [2, 3])
    shrinking = asyncio.create_task(cache.shrink(range(2, 4)))
    await asyncio.sleep(0)
    second.cancel()
    assert not (await asyncio.wait([shrinking], timeout=0.05))[0]
    first.cancel()
    await shrinking
    assert akv.PagePool(cache).free_pages == 2


def test_a_change_that_has_begun_outlives_its_callers_loop(runtime):
    (_, cache), entered, leave = elastic(), threading.Event(), threading.Event()
    pool, busy = akv.PagePool(cache), runtime(cache)

    async def begin():
        growing = asyncio.create_task(cache.grow(range(4)))
        await until(cache.internals.memory.regions)
        assert not growing.done()

    with ThreadPoolExecutor() as threads:
        threads.submit(busy.call, lambda _: (entered.set(), leave.wait(30)))
        entered.wait()
        try:
            asyncio.run(begin())
        finally:
            leave.set()
    assert asyncio.run(pool.allocate(4)) == [0, 1, 2, 3]


async def test_a_lock_passes_over_a_waiter_that_was_cancelled_as_its_turn_came():
    await (lock := FairLock()).acquire()
    first, second = (asyncio.create_task(lock.acquire()) for _ in range(2))
    await asyncio.sleep(0)
    lock.release()
    first.cancel()
    await second
    lock.release()
    assert not lock.locked()


@pytest.mark.parametrize("during", ["lease", "release"])
async def test_a_finalizer_may_free_pages_in_the_middle_of_a_change(monkeypatch, during):
    pool = akv.PagePool(cache := fixed(8))
    pages, leases, mark = await pool.allocate(4), cache.internals.leases, FreePages.mark
    pool.free(pages[:1])

    def interrupted(*arguments, **named):
        monkeypatch.setattr(FreePages, "mark", mark)
        undo = mark(*arguments, **named)
        pool.free(pages[1:])
        return undo

    if during == "lease":
        monkeypatch.setattr(FreePages, "mark", interrupted)
    lease = leases.lease((np.array(pages),), writes=False)
    assert pool.free_pages == 4
    if during == "release":
        monkeypatch.setattr(FreePages, "mark", interrupted)
    leases.release(lease)
    assert pool.free_pages == 8
