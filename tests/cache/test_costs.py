"""A call's work follows the pages that it handles. It is counted in calls and in bytes."""

import asyncio
import sys
import tracemalloc
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import akv
from akv.cache.pages import check_distinct, page_numbers
from akv.cache.watchers import Watchers

MILLION = 1 << 20


def cache_of(pages, domains=None):
    buffers = akv.Buffers([torch.empty(pages, 1, 1, dtype=torch.int8)], "page token dim")
    return akv.Cache(akv.Group(buffers, domains=domains))


@contextmanager
def counted_calls():
    calls = []
    sys.setprofile(lambda _frame, event, _: event.endswith("call") and calls.append(event))
    try:
        yield calls
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("nearly_full", [False, True])
async def test_no_call_looks_at_the_whole_of_a_large_pool(nearly_full):
    cache = cache_of(MILLION, np.arange(MILLION) // 1000 % 4)
    pool = akv.PagePool(cache)
    if nearly_full:
        await pool.allocate(MILLION)
        pool.free(range(0, MILLION, 5003))
    await pool.migrate(await pool.allocate(1, domain=0), 1)  # the first starts a thread

    tracemalloc.start()  # it sees NumPy's arrays too
    try:
        for domain in None, 2, "pack", "spread":
            pages = await pool.allocate(5, domain=domain)
            pages = await pool.resize(pages, 9, history=5, domain=domain)
            pages = await pool.migrate(pages, 3)
            lease = cache.internals.leases.lease((np.array(pages),), writes=False)
            before = pool.free_pages
            pool.free(pages)
            assert cache.leased_pages == 9
            cache.internals.leases.release(lease)
            assert sum(pool.free_by_domain().values()) == before + 9
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < MILLION // 8


async def calls_for_releases(count, waiting):
    """Release two of `count` optional leases, beside that many calls that wait."""
    cache = cache_of(2 * count)
    pool, table = akv.PagePool(cache), cache.internals.leases
    await pool.allocate(2 * count)
    leases = [
        table.lease((np.array([page]),), writes=False, give_way=lambda: None)
        for page in range(count)
    ]
    tasks = [asyncio.create_task(waiting(pool, count + n, n)) for n in range(count)]
    await asyncio.sleep(0)
    with counted_calls() as calls:
        for page in 0, 1:
            pool.free([page])
            table.release(leases[page])
            for _ in range(4):
                await asyncio.sleep(0)
    served = sum(task.done() for task in tasks)
    for task in reversed(tasks):
        task.cancel()
    await asyncio.wait(tasks)
    return len(calls), served


@pytest.mark.parametrize(
    ("waiting", "served"),
    [
        (lambda pool, _page, _n: pool.allocate(1), 2),
        (lambda pool, _page, _n: pool.allocate(3, domain="pack"), 0),
        (lambda pool, page, _n: pool.resize([page], 2, history=1), 2),
        (lambda pool, page, n: pool.resize([page], 4 + n, history=1), 0),
    ],
    ids=["allocations", "packed", "resizes", "resizes of every size"],
)
@pytest.mark.usefixtures("no_collections")
async def test_a_release_costs_the_same_beside_many_leases_and_waiters(waiting, served):
    few, many = [await calls_for_releases(count, waiting) for count in (8, 250)]
    assert few[1] == many[1] == served
    assert many[0] < 1.5 * few[0]


async def test_a_crowd_of_waiters_or_of_publishes_is_spread_over_turns_of_the_loop():
    cache, asked = cache_of(400), []
    pool, table = akv.PagePool(cache), cache.internals.leases
    await pool.allocate(400)
    leases = [
        table.lease((np.array([n]),), writes=False, give_way=lambda: asked.append(True))
        for n in range(200)
    ]
    tasks = [asyncio.create_task(pool.resize([n], 2, history=1)) for n in range(200, 400)]
    await asyncio.sleep(0)

    async def most_in_a_turn(count):
        counts = [0]
        for _ in range(20):
            await asyncio.sleep(0)
            counts.append(count())
        assert counts[-1] == 200
        return max(np.diff(counts))

    pool.free(range(200))
    assert await most_in_a_turn(asked.__len__) <= 32
    for lease in leases:
        table.release(lease)
    assert await most_in_a_turn(lambda: sum(task.done() for task in tasks)) <= 32


@pytest.mark.usefixtures("no_collections")
def test_watchers_are_found_by_their_pages_and_a_huge_table_is_not_walked():
    draw, watchers = np.random.default_rng(0), Watchers()
    tables = {size: draw.choice(MILLION, size, replace=False) for size in (1, 70, 3000, 50_000)}
    for name, pages in tables.items():
        with counted_calls() as calls:
            watchers.add(name, pages)
    assert len(calls) < 100
    for name, pages in list(tables.items()):
        asked = np.unique([0, MILLION - 1, *pages[:40], *draw.choice(MILLION, 500)])
        assert watchers.of(asked) == +Counter(
            {n: np.isin(asked, t).sum() for n, t in tables.items()}
        )
        watchers.discard(name)
        del tables[name]
    assert not watchers


@pytest.mark.parametrize("kind", [list, tuple])
@pytest.mark.parametrize("first", [[], [akv.NO_PAGE] * 2, [np.int32(4999)]])
def test_a_long_table_is_read_as_it_was_given(kind, first):
    table = kind([*first, *range(3000)])
    numbers = page_numbers(table, cache_of(5000).internals.layout.groups[0])
    assert (numbers.tolist(), numbers.dtype) == (list(table), np.int64)


@pytest.mark.parametrize("size", [5000, MILLION])
@pytest.mark.parametrize(
    ("last", "cause"),
    [
        (7, "page 7 is listed twice"),
        (-2, "page -2 at position 3000 is out of range"),
        (2**64 - 1, "out of range"),
        (2**64, "integers"),
        (3000.0, "integers"),
        ("3000", "integers"),
        ([3000], "integers"),
    ],
)
def test_a_long_table_is_checked_as_a_short_one_is(size, last, cause):
    cache = cache_of(size)
    with pytest.raises(akv.PageError, match=cause):
        check_distinct(
            [page_numbers([*range(3000), last], cache.internals.layout.groups[0])],
            cache.internals.leases.spaces,
        )


@pytest.mark.parametrize(
    ("table", "cause"), [(range(10**15), "page 8 at"), ([True] * 2000, "integers")]
)
def test_an_endless_range_and_a_long_mask_are_refused(table, cause):
    with pytest.raises(akv.PageError, match=cause):
        akv.PagePool(cache_of(8)).free(table)
