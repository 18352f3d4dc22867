"""Bursts wait their turn, a store that hangs is still a miss, and no turn of the loop is long."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager

import numpy as np
import pytest
import torch

import akv
from akv.prefix import breaker, pacing, search
from akv.prefix.catalog import EntryNames
from akv.transfers.table import TransferRecord
from tests.prefix.prompts import OURS, PROMPT, THEIRS, counts, other, settled, tier_of
from tests.support.caches import SCOPE, Kv
from tests.support.workers import until


class Clock:
    """Stands in for the loop's, so that a store can take its time and a test need not."""

    def __init__(self, monkeypatch):
        self.ahead, now = 0.0, breaker.time.monotonic
        monkeypatch.setattr("time.monotonic", lambda: now() + self.ahead)


@pytest.fixture
def slow(monkeypatch, store):
    """Has the store serve one call of a method at a time, each in 10 s.

    The clock jumps only while no call is in the real store, or a slow thread would seem to hang.
    """

    def watch(method):
        async def call(*arguments):
            running[method] += 1
            try:
                return await inner(*arguments)
            finally:
                running[method] -= 1

        inner = getattr(store, method)
        setattr(store, method, call)

    def slow(method):
        async def call(*arguments):
            async with lock:
                await until(lambda: not running.total())
                clock.ahead += 10
                await asyncio.sleep(0)
                return await inner(*arguments)

        inner, lock = getattr(store, method), asyncio.Lock()
        setattr(store, method, call)

    clock, running = Clock(monkeypatch), Counter()
    for method in "has", "read", "write", "touch":
        watch(method)
    return slow


async def test_a_burst_of_lookups_waits_its_turn(stocked, slow):
    worker = await stocked(timeout=55)
    slow("has")
    prompts = [akv.Prompt([*range(32), *[1000 + number] * 8]) for number in range(40)]
    assert await asyncio.gather(*map(worker.runtime.lookup, prompts)) == [32] * 40
    assert counts(worker).errors == 0


@pytest.mark.parametrize("staging_bytes", [1, 1 << 20], ids=["one slot", "many slots"])
async def test_bursts_of_publishes_and_fetches_wait_their_turn(stocked, slow, staging_bytes):
    limits = {"timeout": 55, "staging_bytes": staging_bytes}
    runtime = (worker := await stocked(**limits)).runtime
    slow("write")
    slow("read")
    publishes = [runtime.publish(other(number), OURS) for number in range(8)]
    assert [result.tokens for result in await asyncio.gather(*publishes)] == [40] * 8
    tables = np.arange(24, 64).reshape(8, 5)
    fetches = [runtime.fetch(other(n), table, timeout=None) for n, table in enumerate(tables)]
    assert [result.tokens for result in await asyncio.gather(*fetches)] == [40] * 8
    assert all(worker.kv.holds(table.tolist(), 40) for table in tables)


async def test_fetches_past_a_stores_lease_limit_are_no_misses(stocked):
    worker = await stocked(lease_bytes=Kv().bytes_of(40))
    fetches = [worker.runtime.fetch(PROMPT, table) for table in np.arange(24, 44).reshape(4, 5)]
    assert [result.tokens for result in await asyncio.gather(*fetches)] == [40] * 4


async def test_the_touches_after_a_burst_of_fetches_go_one_at_a_time(stocked, store):
    worker = await stocked()
    store.stall("touch")
    before = store.calls["touch"]
    for _ in range(10):
        await worker.runtime.fetch(PROMPT, THEIRS)
    store.resume()
    await settled(worker)
    assert store.calls["touch"] - before == 2


async def test_a_store_that_hangs_turns_away_all_that_wait_after_one_timeout(
    stocked, store, monkeypatch
):
    runtime = (worker := await stocked(timeout=600, staging_bytes=1)).runtime
    clock = Clock(monkeypatch)
    for method in "has", "read":
        store.stall(method)
    lookups = asyncio.gather(*(runtime.lookup(other(number)) for number in range(40)))
    fetches = asyncio.gather(*(runtime.fetch(PROMPT, [n], timeout=None) for n in range(30, 40)))
    publishes = asyncio.gather(*(runtime.publish(other(number), OURS) for number in range(10)))
    await until(lambda: store.waiting == {"has": 16 + 4, "read": 1})
    clock.ahead += 601
    assert set(await lookups) == {0}
    assert {each.shortfall for each in await fetches + await publishes} == {"store_failed"}
    assert (store.waiting, worker.leased) == ({"has": 16 + 4, "read": 1}, 0)
    store.resume()


async def test_equal_lookups_share_a_search_but_never_one_that_has_begun(stocked, store):
    worker = await stocked()
    before = store.calls["has"]
    assert set(await asyncio.gather(*(worker.runtime.lookup(PROMPT) for _ in range(200)))) == {40}
    assert store.calls["has"] - before < 30

    async def stale(names):
        store.has = has
        answer = await has(names)
        await proceed.wait()
        return answer

    has, store.has, proceed = store.has, stale, asyncio.Event()
    early = asyncio.create_task(worker.runtime.lookup(other(1)))
    await until(lambda: store.has is has)
    await worker.runtime.publish(other(1), OURS)
    late = asyncio.create_task(worker.runtime.lookup(other(1)))
    await asyncio.sleep(0)
    proceed.set()
    assert await late == 40
    await early


async def test_cancelled_lookups_do_not_pile_up_on_a_store_nor_cancel_their_equals(stocked, store):
    worker = await stocked()
    store.stall("has")
    ahead = [asyncio.create_task(worker.runtime.lookup(other(n))) for n in range(20)]
    first, second = (asyncio.create_task(worker.runtime.lookup(PROMPT)) for _ in range(2))
    await until(lambda: store.waiting["has"] == 16)
    for task in *ahead, first:
        task.cancel()
    await asyncio.wait([*ahead, first])
    await asyncio.sleep(0.01)
    assert store.waiting["has"] == 16
    store.resume()
    assert await second == 40


async def test_a_store_that_is_only_asked_gets_short_rests_again_once_it_answers(stocked, store):
    worker = await stocked()
    rests = []
    for _ in range(2):
        store.errors["has"] = ConnectionResetError()
        await worker.runtime.lookup(PROMPT)
        store.errors.clear()
        rests.append((fetching := tier_of(worker).breakers["fetch"])._rest)
        fetching.resting_until = 0
        assert await worker.runtime.lookup(PROMPT) == 40
    assert rests == [1, 1]


@asynccontextmanager
async def most_in_a_turn(monkeypatch):
    """Count names, digests and outcomes. Each turn has time for only one piece of work."""

    def counted(owner, method, what, amount):
        def call(*arguments):
            turn[what] += amount(*arguments)
            return inner(*arguments)

        inner = getattr(owner, method)
        monkeypatch.setattr(owner, method, call)

    def digests(prompt, stops):
        last = 0
        for stop in stops:
            turn.update(digests=1, tokens=stop - last)
            most["digests in all"] += 1
            yield bytes(56) + (last := stop).to_bytes(8)

    def tick():
        nonlocal most, handle
        most |= turn
        turn.clear()
        handle = asyncio.get_running_loop().call_soon(tick)

    turn, most, handle = Counter(), Counter(), None
    monkeypatch.setattr(pacing, "_SECONDS", 0)
    monkeypatch.setattr(akv.Prompt, "digests", digests)
    counted(EntryNames, "of_page", "names", lambda names, family, stop, slices: len(slices))
    counted(search, "_has", "asked", lambda names, store: len(names))
    counted(TransferRecord, "end", "outcomes", lambda *_: 1)
    tick()
    try:
        yield most
    finally:
        tick()
        handle.cancel()


async def test_a_very_long_prompt_is_hashed_and_named_a_little_in_each_turn(store, monkeypatch):
    tokens = 1 << 18
    tensor = torch.ones(tokens // 64, 64, 8, 1, dtype=torch.int8)
    cache, prompt = akv.Cache.from_tensors([tensor], "page token head dim"), other(1, tokens)
    pages, store.errors["write"] = np.arange(len(tensor)), OSError("full")
    async with (
        akv.Runtime(cache, SCOPE, transport="tcp", stores=[store.url]) as runtime,
        most_in_a_turn(monkeypatch) as most,
    ):
        await runtime.lookup(prompt)
        await runtime.fetch(prompt, pages, have=tokens - 1024)
        await runtime.publish(prompt, pages, have=tokens - 1024)
    assert 0 < most["names"] <= 1024
    assert 0 < most["digests"] <= 512
    assert most["tokens"] <= 65536
    assert 0 < most["asked"] <= 16384
    assert most["digests in all"] < 4096 + 100  # only the lookup needs one for every page


async def test_many_calls_that_start_or_end_at_once_share_each_turn(start, store, monkeypatch):
    runtime = (await start(Kv(pages=400), path="plain", stores=[store.url])).runtime
    store.stall("has")
    store.stall("read")
    async with most_in_a_turn(monkeypatch) as most:
        lookups = asyncio.gather(*(runtime.lookup(other(n, 512)) for n in range(100)))
        publishes = [runtime.publish(other(n, 512), range(64)) for n in range(200)]
        fetches = [runtime.fetch(PROMPT, [page], timeout=0) for page in range(200, 400)]
        assert {each.shortfall for each in await asyncio.gather(*fetches)} == {"timeout"}
        draining = asyncio.create_task(runtime.drain(0))
        assert {each.shortfall for each in await asyncio.gather(*publishes)} == {"drain"}
        store.resume()
        await asyncio.gather(lookups, draining)
    assert 0 < most["outcomes"] <= 48
    assert 0 < most["digests"] <= 128


async def test_calls_that_wait_for_a_hung_store_keep_none_from_a_faster_one(
    start, faulty, tmp_path
):
    low = faulty("low")
    stores = [tmp_path / "top", akv.StoreSettings(low.url, timeout=600)]
    runtime = (worker := await start(Kv(pages=128), stores=stores)).runtime
    worker.kv.fill([0], 8)
    await runtime.publish(hot := akv.Prompt(range(8)), [0])
    await settled(worker)
    low.stall("has")
    low.stall("read")
    cold = [akv.Prompt(range(8), salt=str(number)) for number in range(70)]
    waiting = [asyncio.ensure_future(runtime.lookup(prompt)) for prompt in cold]
    waiting += [runtime.fetch(prompt, [page]) for page, prompt in enumerate(cold, 2)]
    await until(lambda: low.waiting["has"] and low.waiting["read"])
    assert await runtime.lookup(hot) == (await runtime.fetch(hot, [1])).tokens == 8
    assert not any(each.done() for each in waiting)
    low.resume()
    await asyncio.gather(*waiting)
