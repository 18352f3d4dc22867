"""A moment without a thread, a descriptor or memory costs only the requests that needed it."""

import asyncio
import errno
import threading

import pytest

from akv.copy.executor import DaemonExecutor
from akv.prefix.batches import Batches
from akv.prefix.catalog import EntryNames
from akv_stores.directory.store import DirectoryStore
from tests.prefix.prompts import OURS, PROMPT, THEIRS, counts, other, settled, tier_of
from tests.support.workers import until

SHORTAGES = [
    MemoryError(),
    RuntimeError("can't start new thread"),
    OSError(errno.EMFILE, "Too many open files"),
]


def raising(error):
    def fail(*_):
        raise error

    return fail


async def assert_all_is_well(worker):
    assert (await worker.runtime.publish(other(2), OURS)).tokens == 40
    assert await worker.runtime.lookup(other(2)) == 40
    assert (await worker.runtime.fetch(other(2), THEIRS)).tokens == 40
    assert worker.kv.holds(THEIRS, 40)
    await settled(worker)
    assert (worker.leased, worker.runtime.held(), counts(worker).stopped) == (0, (), False)
    tier = tier_of(worker)
    assert [len(slots.free) for slots in tier.slots.values()] == [tier.slot_count] * 2


@pytest.mark.parametrize("error", SHORTAGES, ids=["memory", "thread", "descriptor"])
async def test_a_shortage_in_a_store_neither_rests_nor_stops_it(stocked, store, error):
    worker = await stocked(staging_bytes=1)
    store.errors |= {"read": error, "write": error}
    assert (await worker.runtime.fetch(PROMPT, THEIRS)).shortfall == "shortage"
    assert (await worker.runtime.publish(other(1), OURS)).shortfall == "shortage"
    store.errors["has"] = error
    assert await worker.runtime.lookup(PROMPT) == 0
    store.errors.clear()
    await assert_all_is_well(worker)


async def test_a_slot_that_a_shortage_left_in_doubt_waits_for_the_store_to_close(stocked, store):
    worker = await stocked(staging_bytes=1)
    store.errors |= {"read": MemoryError(), "start": MemoryError()}
    store.stall("close")
    await worker.runtime.fetch(PROMPT, THEIRS)
    await until(lambda: store.waiting["close"])
    assert [held.missing for held in worker.runtime.held()] == ["the closing of the store"]
    lookup = asyncio.create_task(worker.runtime.lookup(PROMPT))
    store.resume()
    await until(lambda: store.calls["start"] > 1)
    store.errors.clear()
    assert await lookup == 40
    await assert_all_is_well(worker)


async def test_a_copy_thread_that_cannot_start_shortens_only_its_request(start, store, monkeypatch):
    def start_thread(thread):
        if thread.name in ("akv-fetch", "akv-publish"):
            raise SHORTAGES[1]
        real(thread)

    worker, real = await start(path="plain", stores=[store.url]), threading.Thread.start
    worker.kv.fill(OURS, 40)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", start_thread)
        assert (await worker.runtime.publish(PROMPT, OURS)).shortfall == "shortage"
        assert (await worker.runtime.fetch(PROMPT, THEIRS)).shortfall == "shortage"
    await assert_all_is_well(worker)


async def test_a_copy_that_started_despite_a_shortage_keeps_its_pages(stocked, monkeypatch):
    def held_up(*arguments):
        entered.set()
        proceed.wait(30)
        return scatter(*arguments)

    def submit_and_fail(threads, work):
        submit(threads, work)
        entered.wait(30)
        raise MemoryError

    worker, entered, proceed = await stocked(), threading.Event(), threading.Event()
    scatter, submit = Batches.scatter, DaemonExecutor.submit
    with monkeypatch.context() as patch:
        patch.setattr(Batches, "scatter", held_up)
        patch.setattr(DaemonExecutor, "submit", submit_and_fail)
        fetch = worker.runtime.fetch(PROMPT, THEIRS)
        await until(lambda: fetch.is_released() or worker.runtime.held())
        assert entered.is_set()
        assert worker.leased
        assert not fetch.is_released()
        proceed.set()
        assert (await fetch).shortfall == "shortage"
    await assert_all_is_well(worker)


@pytest.mark.parametrize(
    "place", [(EntryNames, "of_page"), (Batches, "place"), (Batches, "scatter")]
)
async def test_a_lack_of_memory_in_akv_shortens_only_its_request(stocked, monkeypatch, place):
    worker = await stocked()
    with monkeypatch.context() as patch:
        patch.setattr(*place, raising(MemoryError()))
        result = await worker.runtime.fetch(PROMPT, THEIRS)
        assert (result.tokens, result.shortfall) == (0, "shortage")
        assert await worker.runtime.lookup(PROMPT) == (0 if place[0] is EntryNames else 40)
    await assert_all_is_well(worker)


async def test_a_shortage_does_not_end_reads_from_the_page_cache(start, tmp_path, monkeypatch):
    worker = await start(path="plain", stores=[tmp_path])
    if not tier_of(worker).reads_cached:
        pytest.skip("this kernel or file system cannot read without waiting")
    await worker.runtime.publish(PROMPT, OURS)
    monkeypatch.setattr(DirectoryStore, "read_cached", raising(MemoryError()))
    assert (await worker.runtime.fetch(PROMPT, THEIRS)).tokens == 40
    assert tier_of(worker).reads_cached
