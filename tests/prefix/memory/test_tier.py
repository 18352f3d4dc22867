"""A runtime's own memory tier, through the public API."""

import asyncio
import random
import threading

import psutil
import pytest

import akv
from akv.copy.pages import DevicePageCopier, page_copier_for
from akv.prefix import pacing
from akv.prefix.memory import copies, tier
from akv.prefix.memory.arena import TierMemory
from akv.prefix.memory.index import PageIndex
from akv.runtime.peers import service
from tests.prefix.prompts import PROMPT, THEIRS, counts, memory, other, publish, tier_of
from tests.prefix.test_prefixes import HYBRID
from tests.support.caches import SCOPE, Kv
from tests.support.engines import engine
from tests.support.models import Rank, Topology, draw_model, logical
from tests.support.workers import fails, pause, until

MEMORY = "memory://?max_bytes=8MiB"


@pytest.fixture
def keeping(start):
    async def keeping(pages=64, *more, kv=None):
        return await start(kv, path="plain", stores=[memory(pages, kv), *more])

    return keeping


@pytest.fixture
def stalled(monkeypatch):
    """Has a worker's copies out of its tier, or into it, wait on their threads until `go`."""
    began, go = threading.Event(), threading.Event()
    monkeypatch.setattr(copies, "SHORT_COPY", 0)

    def stall(worker, *, into):
        def waiting(pieces, *, to_tier):
            if to_tier == into:
                began.set()
                go.wait(60)
            copy(pieces, to_tier=to_tier)

        copy, tier_of(worker).copy = tier_of(worker).copy, waiting
        return began, go

    yield stall
    go.set()


async def offers(worker, *prompts):
    return [await worker.runtime.lookup(prompt) for prompt in prompts]


async def test_a_prefix_is_kept_in_memory_and_fetched_into_other_pages(keeping):
    worker = await keeping()
    assert (await publish(worker)).bytes == worker.kv.bytes_of(40)
    assert (await publish(worker)).bytes == 0
    worker.kv.poison(list(range(64)))
    branch = akv.Prompt([*range(20), *range(100, 120)])
    assert await offers(worker, PROMPT, branch, other(1)) == [40, 16, 0]
    result = await worker.runtime.fetch(PROMPT, THEIRS, have=8)
    assert (result.tokens, result.bytes) == (40, worker.kv.bytes_of(32))
    assert worker.kv.holds(THEIRS, 40, have=8)
    assert worker.kv.written() == result.bytes
    missed = await worker.runtime.fetch(branch, THEIRS)
    assert (missed.tokens, missed.shortfall) == (16, None)
    stats = counts(worker)
    assert (stats.hits, stats.misses, stats.stored_bytes) == (6, 3, worker.kv.bytes_of(40))
    assert worker.runtime.routes["fetch", "cpu"] == ("memory://",)


@pytest.mark.parametrize(
    "copier", [pytest.param(page_copier_for, marks=pytest.mark.host_only), DevicePageCopier]
)
async def test_any_model_comes_back_as_it_was_from_scattered_pages_of_the_tier(monkeypatch, copier):
    monkeypatch.setattr(tier, "page_copier_for", copier)
    for seed in range(20):
        rng = random.Random(f"{copier.__name__}/{seed}")
        monkeypatch.setattr(copies, "SHORT_COPY", rng.choice([0, 1 << 20]))
        monkeypatch.setattr(copies, "_MOST_BYTES", rng.choice([500, 1 << 20]))
        model, tokens = draw_model(rng), 48
        rank, prompt = Rank(model, Topology(), 0, seed), akv.Prompt(range(tokens))
        async with engine([rank.cache], stores=[MEMORY]) as (runtime,):
            for group, index in runtime._lifetime.stores.memory._indexes.items():
                index.unpin(rng.choice([index.take(90)[::3], index.take(group)]))
            rank.store(tensors := logical(model, tokens), tables := rank.draw_tables(tokens))
            await runtime.publish(prompt, tables)
            rank._take()
            assert await runtime.lookup(akv.Prompt(range(99))) == tokens, seed
            result = await runtime.fetch(prompt, tables := rank.draw_tables(tokens))
            assert (result.tokens, result.bytes) == (tokens, rank.check(tensors, tables, tokens))


async def test_the_least_recently_used_goes_first_and_its_head_last(keeping):
    worker, (a, b, c, d) = await keeping(12), map(other, range(4))
    await publish(worker, a)
    for have, tokens in (0, 16), (16, 40):
        await publish(worker, b, 1, tokens=tokens, have=have)
    await worker.runtime.fetch(a, THEIRS, tokens=40)
    assert await offers(worker, b) == [40]  # a lookup is no use of it
    await publish(worker, c, 2)
    assert await offers(worker, a, b, c) == [40, 16, 40]
    await publish(worker, d, 3, tokens=24)
    assert await offers(worker, a, b, c, d) == [32, 0, 40, 24]
    for salt, prompt in (0, a), (2, c), (3, d):
        tokens = (await worker.runtime.fetch(prompt, THEIRS)).tokens
        assert worker.kv.holds(THEIRS, tokens, salt)
    assert counts(worker).evicted_bytes == worker.kv.bytes_of(48)


@pytest.mark.parametrize("chunk", [8, 160])
async def test_a_prompt_that_is_larger_than_the_tier_keeps_its_head(keeping, chunk):
    worker, prompt = await keeping(6), other(1, 160)
    for have in range(0, 160, chunk):
        result = await publish(worker, prompt, tokens=have + chunk, have=have)
    assert result.shortfall == "too_long"
    assert (await worker.runtime.fetch(prompt, range(30, 50))).tokens == 48
    assert worker.kv.holds(range(30, 50), 48)


@pytest.mark.parametrize("ending", ["done", "cancelled"])
async def test_pages_that_a_copy_reads_are_never_evicted_under_it(keeping, stalled, ending):
    worker, into = await keeping(7), range(40, 45)
    await publish(worker)
    began, go = stalled(worker, into=False)
    fetch = worker.runtime.fetch(PROMPT, into)
    await until(began.is_set)
    if ending == "cancelled":
        fetch.cancel()
        await fails(akv.TransferCancelledError, fetch)
        await pause()
    crowding = await publish(worker, other(1), 1)
    assert (crowding.tokens, crowding.shortfall, fetch.is_released()) == (16, "store_failed", False)
    go.set()
    await fetch.released()
    assert worker.kv.holds(into, 40)
    await until(lambda: not tier_of(worker)._indexes[0]._pins.any())
    assert (await publish(worker, other(1), 1)).tokens == 40


async def test_a_page_is_served_only_once_its_copy_has_ended(keeping, stalled):
    worker = await keeping(5)
    began, go = stalled(worker, into=True)
    worker.kv.fill(range(5), 40)
    publishing = worker.runtime.publish(PROMPT, range(5))
    await until(began.is_set)
    publishing.cancel()
    await pause()
    assert (await offers(worker, PROMPT), publishing.is_released()) == ([0], False)
    go.set()
    await publishing.released()
    assert (await publish(worker, other(1))).tokens == 40  # the room has come back


async def test_equal_publishes_at_once_keep_one_copy(keeping):
    worker = await keeping(10)
    await asyncio.gather(*(publish(worker) for _ in range(6)))
    assert counts(worker).stored_bytes == counts(worker).published_bytes == worker.kv.bytes_of(40)
    await publish(worker, other(1))
    assert await offers(worker, PROMPT, other(1)) == [40, 40]


async def test_a_store_serves_the_rest_and_fills_the_memory_tier(start, keeping, tmp_path):
    await publish(await start(path="plain", stores=[tmp_path]))
    worker = await keeping(64, akv.StoreSettings(tmp_path, publish=False))
    await publish(worker, tokens=16)
    assert await offers(worker, PROMPT) == [40]
    for hits in [2, 3 * 2], [7, 3 * 2]:  # a store has an entry for each head
        worker.kv.poison(THEIRS)
        assert (await worker.runtime.fetch(PROMPT, THEIRS)).tokens == 40
        assert worker.kv.holds(THEIRS, 40)
        assert [each.hits for each in worker.runtime.statistics().stores.values()] == hits


async def test_a_fetch_that_a_store_cuts_short_leaves_no_state_in_the_memory_tier(tmp_path):
    rank, prompt = Rank([HYBRID[0], HYBRID[2]], Topology(), 0, 0), akv.Prompt(range(48))
    async with engine([rank.cache], stores=[tmp_path]) as (runtime,):
        await runtime.publish(prompt, rank.draw_tables(26), tokens=26)  # no boundary, so no state
    async with engine([rank.cache], stores=[MEMORY, tmp_path]) as (runtime,):
        assert (await runtime.fetch(prompt, rank.draw_tables(48))).tokens == 0
        assert runtime.statistics().stores["memory://"].stored_bytes > 0
        assert await runtime.lookup(prompt) == 0


@pytest.mark.parametrize("kinds", [2, 3], ids=["a window", "and state"])
async def test_windows_and_state_are_served_only_where_they_were_saved(kinds):
    rank, prompt = Rank(HYBRID[:kinds], Topology(), 0, 0), akv.Prompt(range(48))
    async with engine([rank.cache], stores=[MEMORY]) as (runtime,):
        for tokens in 20, 36, 42:  # the last is no boundary
            await runtime.publish(prompt, rank.draw_tables(tokens), tokens=tokens)
        found = [await runtime.lookup(prompt, tokens=most) for most in (48, 39, 35, 19, 3)]
        assert found == ([40, 36, 20, 0, 0] if kinds == 2 else [36, 36, 20, 0, 0])
        assert (await runtime.fetch(prompt, rank.draw_tables(28), tokens=28)).tokens < 28


async def test_a_lookup_holds_for_every_rank_even_from_a_process_with_no_cache():
    ranks = [Kv(first_layer=0), Kv(first_layer=2)]
    async with engine([kv.cache for kv in ranks], stores=[MEMORY]) as runtimes:
        for runtime, tokens in zip(runtimes, (40, 24), strict=True):
            await runtime.publish(PROMPT, THEIRS, tokens=tokens)
        assert [await runtime.lookup(PROMPT) for runtime in runtimes] == [24, 24]
        with akv.PrefixLookup(runtimes[1].catalog, [MEMORY]) as lookup:
            assert await asyncio.wrap_future(lookup.submit(PROMPT)) == 24


async def test_an_engine_that_may_not_ask_its_own_ranks_is_told_so(start, key):
    worker = await start(path="plain", stores=[MEMORY], key=key("ours")[0])
    await publish(worker)
    options = {"catalog": worker.runtime.catalog, "stores": [MEMORY], "key": key("ours")[0]}
    with akv.PrefixLookup(**options) as lookup:
        assert await asyncio.wrap_future(lookup.submit(PROMPT)) == 40
    for peers, remedy in (["10.0.0.7"], "add tcp://127"), ({"*": key("x")[1]}, "own public key"):
        with pytest.raises(akv.ConfigError, match=remedy):
            akv.PrefixLookup(**options, peers=peers)


@pytest.mark.host_only
async def test_the_memory_comes_back_when_the_runtime_closes():
    kv, process = Kv(pages=512, dim=512), psutil.Process()  # 64 MiB
    async with akv.Runtime(kv.cache, SCOPE, transport="tcp", stores=[memory(512, kv)]) as runtime:
        await runtime.publish(akv.Prompt(range(4096)), range(512))
        full = process.memory_info().rss
    assert runtime.closed_clean
    assert full - process.memory_info().rss > 48 << 20


@pytest.mark.parametrize(
    ("stores", "cause"),
    [
        (["memory://"], "needs that: write memory://"),
        (["memory://64GiB"], "needs that"),
        (["memory://?max_bytes=1Gi&ttl=1h"], "takes only max_bytes"),
        (["memory://?max_bytes=lots"], "max_bytes must be a size"),
        (["memory://?max_bytes=2047"], "a page of each group needs 2048"),
        ([akv.StoreSettings(MEMORY, publish=False)], "needs publish=True"),
        (["/tmp", MEMORY], "one memory:// first"),
        ([MEMORY, "memory://?max_bytes=1Gi"], "one memory:// first"),
        (["memory://?max_bytes=1PiB"], "this host or container has"),
        (["peer://127.0.0.1"], "write peer://host:port"),
        (["peer://10.0.0.7:5600"], "add it to peers="),
        (["/tmp", "peer://127.0.0.1:5600"], "then each peer://"),
    ],
)
async def test_a_mistake_is_refused_with_its_cause(start, stores, cause):
    with pytest.raises(akv.ConfigError, match=cause):
        await start(path="plain", stores=stores)


async def test_a_burst_of_fetches_from_a_store_takes_room_for_one_copy(start, keeping, tmp_path):
    await publish(await start(path="plain", stores=[tmp_path]))
    worker = await keeping(10, akv.StoreSettings(tmp_path, publish=False))
    await publish(worker, other(1))
    await asyncio.gather(*(worker.runtime.fetch(PROMPT, range(n, n + 5)) for n in range(0, 60, 5)))
    assert (counts(worker).stored_bytes, counts(worker).evicted_bytes) == (10 * 2048, 0)


async def test_the_limit_on_a_stores_leases_does_not_apply(start):
    worker = await start(path="plain", stores=[akv.StoreSettings(memory(), lease_bytes=2048)])
    assert (await publish(worker)).tokens == 40


@pytest.mark.parametrize("kinds", [(0, 1), (0, 2)], ids=["a window", "state"])
async def test_the_later_chunks_of_a_prompt_that_is_too_long_evict_nothing_that_it_needs(kinds):
    rank = Rank([HYBRID[kind] for kind in kinds], Topology(), 0, 0)
    size = sum(group.page_bytes for group in rank.cache.groups.values())
    tables = {name: range(96) for name in rank.cache.groups}
    async with engine([rank.cache], stores=[f"memory://?max_bytes={8 * size}"]) as (runtime,):
        for have in range(0, 160, 8):
            await runtime.publish(akv.Prompt(range(160)), tables, tokens=have + 8, have=have)
        assert await runtime.lookup(akv.Prompt(range(160))) == 32


@pytest.mark.parametrize("ending", ["remove", "clear"])
@pytest.mark.parametrize("job", ["publish", "fetch"])
async def test_a_removal_is_not_undone_by_a_copy_that_was_under_way(
    start, keeping, stalled, tmp_path, job, ending
):
    await publish(await start(path="plain", stores=[tmp_path]))
    worker = await keeping(64, tmp_path)
    began, go = stalled(worker, into=True)
    transfer = getattr(worker.runtime, job)(PROMPT, THEIRS)
    await until(began.is_set)
    admin = worker.runtime.stores
    removal = asyncio.create_task(admin.remove(PROMPT) if ending == "remove" else admin.clear())
    await pause()
    go.set()
    await asyncio.gather(transfer, removal)
    assert await offers(worker, PROMPT) == [0]


async def test_a_long_prompt_of_small_pages_is_found_and_unpinned_a_little_in_each_turn(
    monkeypatch,
):
    def counted(method):
        def call(index, *arguments):
            turn[0] += len(arguments[-1])
            return method(index, *arguments)

        return call

    def tick():
        most[:], turn[:] = [max(*most, *turn)], [0]
        if ticking:
            asyncio.get_running_loop().call_soon(tick)

    monkeypatch.setattr(pacing, "_SECONDS", 0)
    monkeypatch.setattr(pacing, "_AT_ONCE", 1)
    for name in "find", "unpin", "add":
        monkeypatch.setattr(PageIndex, name, counted(getattr(PageIndex, name)))
    kv, turn, most, ticking = Kv(pages=8192, page_tokens=1, dim=1), [0], [0], True
    async with akv.Runtime(kv.cache, SCOPE, transport="tcp", stores=[MEMORY]) as runtime:
        tick()
        await runtime.publish(prompt := akv.Prompt(range(8192)), range(8192))
        assert (await runtime.fetch(prompt, range(8192))).tokens == 8192
        ticking = False
    assert 0 < most[0] <= 3 * 1024


async def test_a_start_that_fails_gives_the_tier_back(monkeypatch):
    def paths(transport, cache, settings, build=service.Paths):
        if cache is not kv.cache.internals:
            raise MemoryError
        return build(transport, cache, settings)

    kv, freed = Kv(), []
    monkeypatch.setattr(service, "Paths", paths)
    monkeypatch.setattr(
        TierMemory, "free", lambda self, free=TierMemory.free: freed.append(free(self))
    )
    with pytest.raises(akv.TransportError, match="did not start"):
        await akv.Runtime(kv.cache, SCOPE, transport="tcp", stores=[MEMORY]).__aenter__()
    assert freed == [None]
