"""Peers that are slow, frozen or dead, as sources and as readers."""

import asyncio

import pytest

import akv
from akv.prefix import breaker
from akv.prefix.peers import receives
from akv.prefix.peers import remote as remotes
from akv.runtime.peers import memory_service
from tests.prefix.prompts import PROMPT, THEIRS, counts, memory, other, publish, tier_of
from tests.support.caches import SCOPE, Kv
from tests.support.gate import Gate
from tests.support.remote import SHAPE, remote
from tests.support.workers import fails, free_address, pause, until

pytestmark = pytest.mark.host_only  # the paths below are those between two caches on the host

LONG, QUICK = akv.Prompt(range(256)), {"fence_timeout": 0.05, "rotation_timeout": 0.05}
TIER = "memory://?max_bytes=4MiB"


@pytest.fixture(autouse=True)
def short_rests(monkeypatch):
    monkeypatch.setattr(breaker, "_FIRST_REST", 0.05)
    monkeypatch.setattr(breaker, "_LONGEST_REST", 0.05)


def peer(address, timeout=60):
    return akv.StoreSettings(address.replace("tcp", "peer").partition("#")[0], timeout=timeout)


def pinned(worker):
    return int(tier_of(worker)._indexes[0]._pins.sum())


async def served_again(worker, prompt):
    while not await worker.runtime.lookup(prompt):  # noqa: ASYNC110
        await asyncio.sleep(0.01)


@pytest.mark.parametrize("ending", ["timeout", "killed"])
async def test_a_source_that_stops_leaves_the_parts_that_came_and_writes_no_more(
    start, path, monkeypatch, ending
):
    monkeypatch.setattr(remotes, "_FIRST_PART", 1 << 19)  # four pages
    async with remote(path, stores=[TIER]) as source:
        await source.call("publish", prompt=LONG)
        worker = await start(Kv(**SHAPE), path=path, stores=[peer(source.endpoint)], **QUICK)
        await source.call("freeze_at_next_write", after=1)
        fetch = worker.runtime.fetch(LONG, pages := list(range(16)), timeout=None)
        await until(lambda: source.frozen)
        if ending == "killed":
            await source.kill()
        else:
            (job,) = worker.runtime._lifetime.stores._jobs()
            await until(lambda: job.receiving and job.moved)
            job.halt("timeout")  # as its timer would, but not before the first part has come
        result = await fetch
        cause = "timeout" if ending == "timeout" else "store_failed"
        assert (result.tokens, result.shortfall, fetch.is_released()) == (64, cause, True)
        assert worker.kv.holds(pages, 64)
        await until(lambda: not worker.runtime.held())
        if ending == "timeout":
            worker.kv.poison(pages)
            source.thaw()
            await pause()
            assert worker.kv.poisoned(pages)
            assert (await worker.runtime.fetch(LONG, pages)).tokens == 256
            assert worker.kv.holds(pages, 256)


async def test_a_store_fills_pages_only_after_a_stalled_peer_has_lost_them(start, tmp_path):
    await publish(await start(path="plain", stores=[tmp_path]))
    source = await start(path="plain", stores=[memory()], gate=Gate())
    await publish(source, salt=1)
    worker = await start(path="plain", stores=[peer(source.runtime.address, 2), tmp_path], **QUICK)
    source.gate.shut()
    assert (await worker.runtime.fetch(PROMPT, THEIRS)).tokens == 40
    source.gate.open()
    await until(lambda: not pinned(source))
    assert worker.kv.holds(THEIRS, 40)


async def test_a_cancelled_fetch_keeps_its_pages_while_the_peer_can_write_them(start):
    source = await start(path="tcp", stores=[memory()])
    await publish(source)
    worker = await start(path="tcp", stores=[peer(source.runtime.address)], stage_below=0)
    await worker.runtime.fetch(PROMPT, THEIRS)
    source.gate.shut()
    fetch = worker.runtime.fetch(PROMPT, THEIRS)
    await until(source.gate.reached.is_set)
    fetch.cancel()
    await fails(akv.TransferCancelledError, fetch)
    await pause()
    (held,) = worker.runtime.held()
    assert (fetch.is_released(), worker.leased, held.bytes) == (False, 5, worker.kv.bytes_of(40))
    assert held.peer.startswith(f"{source.runtime.address}/memory#")
    source.gate.open()
    await fetch.released()


async def test_pages_that_a_peer_reads_are_never_evicted_under_it(start, path):
    source = await start(
        path=path, stores=[memory(7)], staging_bytes=0 if path != "local" else None
    )
    await publish(source)
    worker = await start(path=path, stores=[peer(source.runtime.address)])
    source.gate.shut()
    fetch = worker.runtime.fetch(PROMPT, THEIRS)
    await until(source.gate.reached.is_set)
    assert (await publish(source, other(1), 1)).tokens == 16
    source.gate.open()
    assert (await fetch).tokens == 40
    assert worker.kv.holds(THEIRS, 40)
    await until(lambda: not pinned(source))
    assert (await publish(source, other(1), 1)).tokens == 40


async def test_a_frozen_reader_holds_the_tier_only_for_a_while(start, path, monkeypatch):
    monkeypatch.setattr(memory_service, "_LONGEST_SEND", 1.0)
    source = await start(Kv(**SHAPE), path=path, stores=[TIER], **QUICK)
    await publish(source, LONG)
    async with remote(path, drain_timeout=0) as reader:
        source.gate.shut()
        await reader.call("fetch", prompt=LONG, source=source.runtime.address)
        await until(lambda: pinned(source))
        await reader.freeze()
        source.gate.open()
        await until(lambda: not pinned(source) and not source.runtime.held())
        await reader.kill()


async def test_nobody_waits_for_a_silent_peer_until_it_has_answered_again(start):
    async with remote("plain", stores=[TIER]) as source:
        await source.call("publish", prompt=LONG)
        worker = await start(Kv(**SHAPE), path="plain", stores=[peer(source.endpoint, 1)])
        await source.freeze()
        assert [await worker.runtime.lookup(LONG) for _ in range(3)] == [0] * 3
        assert (await worker.runtime.fetch(LONG, range(16))).shortfall == "store_failed"
        assert counts(worker).skipped == 3
        source.thaw()
        (silent,) = worker.runtime._lifetime.stores._lookups.peers._configured.values()
        await until(lambda: not silent.silent)  # with no request to prompt it
        await served_again(worker, LONG)


async def test_listed_peers_that_are_all_down_are_a_shortfall(start):
    worker = await start(path="plain", stores=[peer(free_address(), 0.5) for _ in range(2)])
    assert (await worker.runtime.fetch(PROMPT, THEIRS)).shortfall == "store_failed"


async def test_a_peer_that_starts_late_or_restarts_is_found(start):
    worker = await start(path="plain", stores=[peer(address := free_address(), 1)])
    for salt in 1, 2:
        assert await worker.runtime.lookup(PROMPT) == 0
        kv = Kv()
        options = {"listen": address, "transport": "tcp", "stores": [memory()]}
        async with akv.Runtime(kv.cache, SCOPE, **options) as source:
            kv.fill(THEIRS, 40, salt)
            await source.publish(PROMPT, THEIRS)
            while (await worker.runtime.fetch(PROMPT, THEIRS)).tokens < 40:
                await served_again(worker, PROMPT)
            assert worker.kv.holds(THEIRS, 40, salt)
        assert source.closed_clean


async def test_parts_shrink_on_a_slow_link_and_grow_on_a_fast_one(start, monkeypatch):
    monkeypatch.setattr(remotes, "_FIRST_PART", 2048)
    monkeypatch.setattr(receives, "_LEAST_PART", 2048)
    source = await start(path="plain", stores=[memory()])
    await publish(source)
    worker, parts = await start(path="plain", stores=[peer(source.runtime.address, 600)]), []
    for share in 20, 20, 1e12, 1e12:  # with the last two, every part takes too long
        monkeypatch.setattr(receives, "_PARTS_PER_TIMEOUT", share)
        assert (await worker.runtime.fetch(PROMPT, THEIRS)).tokens == 40
        parts.append(worker.runtime.statistics().transfers["peer_fetch"]["ok"] - sum(parts))
    assert parts == [2, 1, 1, 5]


async def test_a_fetch_fails_and_keeps_its_pages_if_the_core_stops_under_it(start):
    source, kv = await start(path="plain", stores=[memory()]), Kv()
    await publish(source)
    source.gate.shut()
    runtime = akv.Runtime(kv.cache, SCOPE, transport="tcp")
    await runtime.__aenter__()
    fetch = runtime.fetch(PROMPT, THEIRS, source=source.runtime.address)
    await until(source.gate.reached.is_set)
    runtime._lifetime.peers._driver._crash(RuntimeError("a bug"))
    await fails(akv.ClosedError, fetch)
    assert (fetch.is_released(), sum(each.bytes for each in runtime.held())) == (False, 5 * 2048)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("akv.prefix.stores._LAST_COPY", 0.05)
        runtime._lifetime.stores.drain(0)
        with pytest.raises(RuntimeError, match="a bug"):
            await runtime.__aexit__(None, None, None)
    assert kv.cache.leased_pages == 5
