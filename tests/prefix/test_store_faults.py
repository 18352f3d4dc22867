"""Stores that are damaged, slow, down or broken, and what a runtime then does with its memory."""

import asyncio
import gc
import threading
import tracemalloc
import weakref

import pytest
import torch

import akv
from akv.copy.host import HostCopier
from akv.prefix import breaker, reads
from tests.support.caches import SCOPE, Kv
from tests.support.engines import LocalRanks
from tests.support.stores import files_of
from tests.support.workers import fails, pause, until

PROMPT = akv.Prompt(range(40))
OURS, THEIRS = [9, 3, 4, 20, 1], [2, 30, 11, 5, 63]
SMALL = {"slot_bytes": 4096, "staging_bytes": 0}  # three entries to a batch


@pytest.fixture
def stocked(start, store):
    async def stocked(*others, **limits):
        stores = [akv.StoreSettings(store.url, **limits), *others]
        worker = await start(path="plain", stores=stores, **SMALL)
        worker.kv.fill(OURS, 40)
        await worker.runtime.publish(PROMPT, OURS)
        await until(lambda: not worker.runtime._lifetime.stores.tiers[0]._calls)
        return worker

    return stocked


def counts(worker):
    return next(iter(worker.runtime.statistics().stores.values()))


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, other: b"",
        lambda data, other: data[:20],
        lambda data, other: data[:-1],
        lambda data, other: data + b"\0",
        lambda data, other: other,
        *(lambda data, other, at=at: flip(data, at) for at in (0, 4, 5, 8, 16, 32, 1000)),
    ],
)
async def test_a_damaged_entry_shortens_the_prefix_and_is_replaced(stocked, store, caplog, damage):
    worker = await stocked()
    *_, victim, _, _, _, head = files_of(store.folder)
    victim.write_bytes(damage(victim.read_bytes(), head.read_bytes()))
    assert (await worker.runtime.fetch(PROMPT, THEIRS)).tokens == 16
    assert worker.kv.holds(THEIRS, 16)
    assert all((layer[:, THEIRS[2], :, 0] == -1).all() for layer in worker.kv.logical)
    assert (caplog.text.count("entry_unreadable"), counts(worker).damaged) == (1, 1)
    await until(lambda: not victim.exists())
    await worker.runtime.publish(PROMPT, OURS)
    assert (await worker.runtime.fetch(PROMPT, THEIRS)).tokens == 40
    assert worker.kv.holds(THEIRS, 40)


async def test_a_read_that_lands_after_its_timeout_reaches_no_page(stocked, store, caplog):
    worker = await stocked()
    worker.runtime._lifetime.stores.tiers[0].settings = akv.StoreSettings(store.url, timeout=0.05)
    store.stall("read")
    late = worker.runtime.fetch(PROMPT, THEIRS)
    assert ((await late).tokens, late.is_released(), worker.leased) == (0, True, 0)
    assert {(held.peer, held.memory) for held in worker.runtime.held()} == {(store.url, "slot")}
    assert "no answer within 0.05 s" in caplog.text
    worker.kv.fill(THEIRS, 40, salt=7)  # another request's by now
    store.resume()
    await until(lambda: not worker.runtime.held())
    assert worker.kv.holds(THEIRS, 40, salt=7)


async def test_a_fetch_that_runs_out_of_time_succeeds_with_what_has_arrived(stocked, store):
    worker = await stocked(staging_bytes=1)  # one batch at a time
    store.stall("read")
    fetching = worker.runtime.fetch(PROMPT, THEIRS, timeout=None)
    await until(lambda: store.waiting["read"])
    gate = store.gates["read"]
    store.stall("read")
    gate.set()
    await until(lambda: store.waiting["read"] == 2)
    assert (await worker.runtime.fetch(PROMPT, [40], timeout=0.01)).tokens == 0
    draining = asyncio.create_task(worker.runtime.drain(0))
    assert (await fetching).tokens == 8
    assert worker.kv.holds(THEIRS, 8)
    store.resume()
    assert await draining == ()
    with pytest.raises(akv.ClosedError):
        worker.runtime.fetch(PROMPT, THEIRS)


async def test_a_cancelled_fetch_keeps_its_pages_until_its_copy_is_over(stocked, monkeypatch):
    worker, copying, proceed, unpack = (
        await stocked(),
        threading.Event(),
        threading.Event(),
        reads._unpack,
    )
    monkeypatch.setattr(
        reads, "_unpack", lambda *a: copying.set() or (proceed.wait(60) and unpack(*a))
    )
    fetching = worker.runtime.fetch(PROMPT, THEIRS)
    await until(copying.is_set)
    fetching.cancel()
    await fails(akv.TransferCancelledError, fetching)
    await pause()
    with pytest.raises(akv.PageBusyError):
        worker.receive(worker.ticket(), THEIRS)
    proceed.set()
    await fetching.released()


async def test_a_store_that_is_down_is_a_miss_is_left_to_rest_and_is_then_used_again(
    stocked, store, caplog, monkeypatch
):
    monkeypatch.setattr(breaker, "_FIRST_REST", 30.0)
    worker = await stocked()
    store.errors["has"] = ConnectionRefusedError("nobody is there")
    before = store.calls["has"]
    assert [await worker.runtime.lookup(PROMPT) for _ in range(3)] == [0, 0, 0]
    assert (await worker.runtime.fetch(PROMPT, THEIRS)).tokens == 0
    assert (store.calls["has"] - before, caplog.text.count("nobody is there")) == (1, 1)
    store.errors.clear()
    worker.runtime._lifetime.stores.tiers[0].breakers["fetch"].resting_until = 0
    assert await worker.runtime.lookup(PROMPT) == 40


async def test_a_store_that_cannot_be_written_is_still_read(stocked, store):
    worker = await stocked()
    store.errors["write"] = OSError(28, "No space left on device")
    assert (await worker.runtime.publish(akv.Prompt(range(1, 41)), OURS)).tokens == 0
    assert (await worker.runtime.fetch(PROMPT, THEIRS)).tokens == 40
    assert counts(worker).dropped == 1


async def test_a_store_that_can_prove_nothing_is_stopped_alone(start, stocked, store, tmp_path):
    worker, peer = await stocked(tmp_path / "second"), await start(path="plain")
    store.errors["read"] = KeyError("a bug")
    store.stall("close")
    assert (await worker.runtime.fetch(PROMPT, THEIRS)).tokens == 40
    assert counts(worker).stopped
    assert {held.missing for held in worker.runtime.held()} == {"the closing of the store"}
    ticket = worker.ticket()
    await asyncio.gather(worker.send(ticket), peer.receive(ticket))
    store.resume()
    await until(lambda: not worker.runtime.held())


async def test_stores_serve_on_when_the_peers_side_has_stopped(tmp_path, monkeypatch):
    kv = Kv()
    with pytest.raises(KeyError, match="a bug"):  # noqa: PT012
        async with akv.Runtime(kv.cache, SCOPE, transport="tcp", stores=[tmp_path]) as runtime:
            monkeypatch.setattr(
                runtime._lifetime.peers._driver.core, "advance", lambda: {}["a bug"]
            )
            await fails(akv.ClosedError, runtime.connect(runtime.endpoint))
            await runtime.publish(PROMPT, OURS)
            served = await runtime.lookup(PROMPT)
    assert (served, runtime.closed_clean) == (40, False)


async def test_a_fetch_under_way_outlives_the_peers_side(store, monkeypatch):
    kv = Kv()
    kv.fill(OURS, 40)
    with pytest.raises(KeyError, match="a bug"):  # noqa: PT012
        async with build(store.url, cache=kv.cache) as runtime:
            await runtime.publish(PROMPT, OURS)
            store.stall("read")
            fetching = runtime.fetch(PROMPT, THEIRS)
            monkeypatch.setattr(
                runtime._lifetime.peers._driver.core, "advance", lambda: {}["a bug"]
            )
            await fails(akv.ClosedError, runtime.connect(runtime.endpoint))
            held = {each.ticket for each in runtime.held()}
            store.resume()
            result = await fetching
    assert (result.tokens, fetching.is_released(), fetching.ticket in held) == (40, True, False)
    assert kv.holds(THEIRS, 40)


async def test_a_publish_releases_its_pages_once_copied_and_delays_no_peer(start, store):
    worker, peer = await start(path="plain", stores=[store.url]), await start(path="plain")
    store.stall("write")
    worker.kv.fill(OURS, 40)
    publish = worker.runtime.publish(PROMPT, OURS)
    await publish.released()
    ticket = peer.ticket(tokens=40)
    await asyncio.gather(peer.send(ticket, salt=5), worker.receive(ticket, OURS))
    assert not publish.done()
    store.resume()
    await publish
    await worker.runtime.fetch(PROMPT, THEIRS)
    assert worker.kv.holds(THEIRS, 40)


async def test_a_publish_gives_way_to_an_allocation_that_waits_for_its_pages(start, store):
    worker = await start(
        Kv(pages=6), path="plain", stores=[akv.StoreSettings(store.url, timeout=600)]
    )
    pool = akv.PagePool(worker.kv.cache)
    store.stall("has")
    publish = worker.runtime.publish(PROMPT, pages := await pool.allocate(40))
    waiting = asyncio.create_task(pool.allocate(16))
    await pause()
    assert not publish.done()  # dropping it would free nothing yet
    pool.free(pages)
    assert await waiting == [0, 1]
    assert ((await publish).tokens, counts(worker).dropped) == (0, 1)
    store.resume()


async def test_publishes_crowd_out_neither_a_fetch_nor_an_allocation_that_cannot_wait(start, store):
    worker = await start(Kv(pages=10), path="plain", stores=[store.url], max_receives=2)
    pool = akv.PagePool(worker.kv.cache)
    await worker.runtime.publish(PROMPT, pages := await pool.allocate(40))
    store.stall("has")
    publishes = [worker.runtime.publish(akv.Prompt(range(n, n + 40)), pages) for n in (1, 2, 3)]
    assert (await worker.runtime.fetch(PROMPT, await pool.allocate(40))).tokens == 40
    pool.free(pages)
    assert await pool.allocate(40, wait=False) == pages
    assert [publish.result().tokens for publish in publishes] == [0] * 3
    store.resume()


async def test_a_stalled_tier_holds_up_no_publish_to_another(start, store, tmp_path):
    worker = await start(
        path="plain", stores=[akv.StoreSettings(store.url, timeout=600), tmp_path / "fast"]
    )
    store.stall("has")
    for number in range(8):
        worker.runtime.publish(akv.Prompt(range(number, number + 8)), [0])
    await until(lambda: len(files_of(tmp_path / "fast")) == 16)
    assert store.waiting["has"] == 4
    store.resume()


async def test_a_publish_past_one_stores_lease_limit_goes_only_to_the_others(
    start, store, tmp_path
):
    tight = akv.StoreSettings(store.url, lease_bytes=Kv().bytes_of(40))
    worker = await start(path="plain", stores=[tight, tmp_path / "roomy"])
    publishes = [worker.runtime.publish(akv.Prompt(range(n, n + 40)), OURS) for n in range(3)]
    assert counts(worker).leased_bytes == worker.kv.bytes_of(40)
    assert [result.tokens for result in await asyncio.gather(*publishes)] == [40] * 3
    assert (len(files_of(store.folder)), len(files_of(tmp_path / "roomy"))) == (10, 30)
    assert (counts(worker).dropped, counts(worker).leased_bytes) == (2, 0)


async def test_memory_is_bounded_by_staging_whatever_the_length(start, tmp_path):
    store = akv.StoreSettings(tmp_path, staging_bytes=8 << 20)
    worker = await start(Kv(pages=256, page_tokens=16, dim=512), path="plain", stores=[store])
    prompt = akv.Prompt(range(4096))
    tracemalloc.start()
    try:
        await worker.runtime.publish(prompt, range(256))
        result = await worker.runtime.fetch(prompt, range(256))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.bytes == 64 << 20
    assert peak < 2 << 20


def build(*stores, cache=None, **options):
    return akv.Runtime(cache or Kv().cache, SCOPE, stores=stores, transport="tcp", **options)


async def test_a_store_is_built_once_from_data_and_is_lent_only_its_own_slots(store):
    kv = Kv()
    async with build(
        akv.StoreSettings(store.url, timeout=3, staging_bytes=8 << 20), cache=kv.cache
    ):
        ((address, length),) = store.regions
    assert store.specs == [akv.backends.StoreSpec(store.url, 3.0, {})]
    assert length == 8 << 20
    assert not any(address <= tensor.data_ptr() < address + length for tensor in kv.storage)


async def test_a_runtime_that_sized_memory_closes_clean_and_lets_go_of_it(store):
    kv = Kv()
    async with build(store.url, cache=kv.cache) as sizing:
        await sizing.publish(PROMPT, OURS)
        assert not sizing.closed_clean
        await sizing.drain(600)
    assert sizing.closed_clean
    memory = weakref.ref(kv.cache.internals)
    del kv, sizing
    gc.collect()
    assert memory() is None
    async with build(store.url) as serving:
        assert await serving.lookup(PROMPT) == 40


async def test_closing_with_a_call_that_has_not_ended_is_not_clean_and_keeps_its_slot(store):
    store.stall("read")
    with pytest.raises(akv.MemoryHeldError, match="the end of the store's call"):
        async with build(akv.StoreSettings(store.url, timeout=0.05)) as runtime:
            await runtime.fetch(PROMPT, THEIRS)
    assert (runtime.closed_clean, store.calls["close"]) == (False, 0)
    assert runtime._lifetime.stores.tiers[0]._keepalive in akv.cache.keepalive._ALIVE
    store.resume()
    await until(lambda: not runtime.held() and not runtime._lifetime.stores.tiers[0]._keepalive)


async def test_a_store_that_fails_to_start_on_one_rank_unwinds_every_backend_of_all(faulty):
    holds = set(akv.cache.keepalive._ALIVE)
    stores, rounds = [[faulty(f"{rank}-{n}") for n in range(3)] for rank in range(2)], {}
    stores[1][1].errors["start"] = PermissionError("not here")
    runtimes = [
        build(
            *(store.url for store in own),
            cache=Kv(first_layer=2 * rank).cache,
            ranks=LocalRanks(rounds, rank, 2),
        )
        for rank, own in enumerate(stores)
    ]
    for error in await asyncio.gather(*(r.__aenter__() for r in runtimes), return_exceptions=True):
        assert (
            str(error) == "rank 1 did not start: the store 'faulty://1-1' did not start: not here"
        )
    assert [[(s.calls["start"], s.calls["close"]) for s in own] for own in stores] == [
        [(1, 1), (1, 1), (1, 1)],
        [(1, 1), (1, 1), (0, 0)],
    ]
    assert holds >= akv.cache.keepalive._ALIVE  # no transport or store has kept any memory


def test_every_problem_with_the_stores_is_named_at_once_and_no_password(tmp_path):
    with pytest.raises(akv.ConfigError) as raised:
        build(
            "ftp://user:s3cr@t/@host/path?key=s3cr",
            akv.StoreSettings(tmp_path, timeout=0, fetch="yes"),
            akv.StoreSettings(tmp_path, options={"max_bytes": "lots"}),
            "redis://host:1?password=p@s3cr",
            "redis://:s3cr",
            "redis://host?password=a&s3cr",
            " redis://:s3cr@host",
            "redis:/:s3cr@host",
            "",
            tmp_path,
            str(tmp_path),
        )
    for words in (
        "no store is named 'ftp'",
        "timeout must",
        "fetch must",
        "'lots'",
        "not empty",
        "twice",
    ):
        assert words in str(raised.value)
    assert "s3cr" not in str(raised.value)


def test_shards_that_split_a_slice_are_refused(tmp_path):
    tensor = torch.zeros(4, 2, 50)
    cache = akv.Cache.from_tensors(tensor, "page token channel", shards={"channel": (0, 192)})
    build(tmp_path, cache=cache)
    cache = akv.Cache.from_tensors(tensor, "page token channel", shards={"channel": (0, 384)})
    with pytest.raises(akv.ConfigError, match="at multiples of 4, and this rank has 0 to 50"):
        build(tmp_path, cache=cache)


@pytest.mark.host_only
async def test_a_copy_that_never_ends_holds_its_pages_and_not_the_process(tmp_path, monkeypatch):
    def stuck(*_):
        threads.append(threading.current_thread())
        freed.wait()

    threads, freed, kv = [], threading.Event(), Kv()
    monkeypatch.setattr(HostCopier, "gather", stuck)
    monkeypatch.setattr("akv.prefix.stores._LAST_COPY", 0.1)
    settings = akv.Settings(drain_timeout=0)
    runtime = akv.Runtime(kv.cache, SCOPE, transport="tcp", stores=[tmp_path], settings=settings)
    await runtime.__aenter__()
    try:
        publish = runtime.publish(PROMPT, OURS)
        await until(lambda: threads)
        with pytest.raises(akv.MemoryHeldError, match="awaiting the end of a local copy"):
            await runtime.__aexit__(None, None, None)
        assert (publish.is_released(), runtime.closed_clean) == (False, False)
        assert kv.cache.leased_pages == len(OURS)
        assert threads[0].daemon
    finally:
        freed.set()
    await publish.released()


@pytest.mark.host_only
async def test_pages_are_listed_as_held_while_an_ended_publish_waits_for_its_copy(
    tmp_path, monkeypatch
):
    copying, freed = threading.Event(), threading.Event()
    monkeypatch.setattr(HostCopier, "gather", lambda *_: copying.set() or freed.wait())
    async with build(tmp_path) as runtime:
        try:
            publish = runtime.publish(PROMPT, OURS)
            await until(copying.is_set)
            assert runtime.held() == ()
            publish.cancel()
            (held,) = runtime.held()
            assert (held.ticket, held.missing) == (publish.ticket, "the end of a local copy")
            assert held.bytes == runtime.statistics().leased_bytes > 0
        finally:
            freed.set()
        await publish.released()
        assert runtime.held() == ()


async def test_closing_lists_pages_whose_lease_could_not_be_ended(tmp_path, monkeypatch):
    def short(*_):
        raise MemoryError

    monkeypatch.setattr("akv.prefix.stores._LAST_COPY", 0.1)
    monkeypatch.setattr("akv.cache.leases.LeaseTable.release", short)
    runtime = await build(tmp_path).__aenter__()
    await runtime.publish(PROMPT, OURS)
    assert [held.memory for held in await runtime.drain(0)] == ["pages"]
    with pytest.raises(akv.MemoryHeldError):
        await runtime.__aexit__(None, None, None)
    assert not runtime.closed_clean
