"""Fetching a prefix from another worker's memory tier."""

import asyncio
import random

import pytest

import akv
from tests.prefix.prompts import PROMPT, THEIRS, counts, memory, other, publish
from tests.support.caches import Kv
from tests.support.devices import on_host
from tests.support.engines import agree, engine
from tests.support.models import Family, Rank, Topology, attention, draw_model, logical
from tests.support.workers import free_address, name_of, until

MEMORY = "memory://?max_bytes=8MiB"


def peer(worker):
    return worker.runtime.address.replace("tcp", "peer")


@pytest.fixture
def holder(start):
    async def holder(tokens=40, prompt=PROMPT, path="plain", **options):
        worker = await start(path=path, stores=[memory()], **options)
        await publish(worker, prompt, tokens=tokens)
        worker.kv.poison(list(range(64)))
        return worker

    return holder


async def test_a_hint_leads_to_the_worker_that_has_the_prefix(start, holder, path):
    uses = [name_of(path if on_host() or path != "local" else "tcp")]  # a tier is on the host
    source = await holder(32, path=path, uses=uses)
    worker, hint = (
        await start(Kv(axes="page head kv token dim"), path=path, uses=uses),
        source.runtime.endpoint,
    )
    assert await worker.runtime.lookup(PROMPT) == 0
    assert await worker.runtime.lookup(other(1), source=hint) == 0  # the salt differs
    assert await worker.runtime.lookup(PROMPT, source=hint) == 32
    result = await (fetch := worker.runtime.fetch(PROMPT, THEIRS, have=8, source=hint))
    assert (result.tokens, result.shortfall, fetch.is_released()) == (32, None, True)
    assert worker.kv.holds(THEIRS, 32, have=8)
    assert worker.kv.written() == result.bytes == worker.kv.bytes_of(24)
    assert worker.runtime.statistics().stores["peer://"].fetched_bytes == result.bytes
    await until(lambda: counts(source).served_bytes == result.bytes)


async def test_each_tier_gives_what_those_before_it_lack(start, holder, tmp_path):
    await publish(await start(path="plain", stores=[tmp_path]))
    peers = [await holder(tokens) for tokens in (16, 32, 0)]
    store = akv.StoreSettings(tmp_path, publish=False)
    worker = await start(path="plain", stores=[memory(), *map(peer, peers), store])
    await publish(worker, tokens=8)
    assert await worker.runtime.lookup(PROMPT, tokens=39) == 32
    assert (await worker.runtime.fetch(PROMPT, THEIRS)).tokens == 40
    assert worker.kv.holds(THEIRS, 40)
    fetched = [each.fetched_bytes for each in worker.runtime.statistics().stores.values()]
    assert fetched == list(map(worker.kv.bytes_of, [8, 0, 24, 0, 8]))


async def test_a_stale_hint_falls_back_on_the_configured_peers(start, holder):
    stale, source = await holder(0), await holder()
    worker = await start(path="plain", stores=[peer(source)])
    assert await worker.runtime.lookup(PROMPT, source=stale.runtime.address) == 40
    assert (await worker.runtime.fetch(PROMPT, THEIRS, source=stale.runtime.sources)).tokens == 40
    with akv.PrefixLookup(worker.runtime.catalog, []) as lookup:
        asked = lookup.submit(PROMPT, source=source.runtime.address)
        assert await asyncio.wrap_future(asked) == 40


async def test_what_came_from_a_peer_is_published_and_served_on(start, holder):
    first, second = await holder(), await start(path="plain", stores=[memory()])
    await second.runtime.fetch(PROMPT, THEIRS, source=first.runtime.address)
    await second.runtime.publish(PROMPT, THEIRS, tokens=40)
    third = await start(path="plain", stores=[peer(second)])
    assert (await third.runtime.fetch(PROMPT, THEIRS)).tokens == 40
    assert third.kv.holds(THEIRS, 40)


async def test_any_model_is_fetched_at_another_parallel_size():
    for seed in range(10):
        rng = random.Random(seed)
        model, tokens, prompt = draw_model(rng), 48, akv.Prompt(range(48))
        for family in model:
            row = max(part.tokens_per_row for part in family.parts)
            family.page_tokens = family.page_tokens or max(row, rng.choice([1, 2, 4, 8, 16]))
        ours, theirs = (Topology.draw(rng, model).build(model, n) for n in (seed, -seed - 1))
        tensors = logical(model, tokens)
        async with (
            engine([rank.cache for rank in ours], stores=[MEMORY]) as sources,
            engine([rank.cache for rank in theirs]) as runtimes,
        ):
            for runtime, rank in zip(sources, ours, strict=True):
                rank.store(tensors, tables := rank.draw_tables(tokens))
                await runtime.publish(prompt, tables)
            hint, tables = rng.choice(sources).address, [r.draw_tables(tokens) for r in theirs]
            assert await rng.choice(runtimes).lookup(akv.Prompt(range(99)), source=hint) == tokens
            fetches = [
                r.fetch(prompt, t, source=hint) for r, t in zip(runtimes, tables, strict=True)
            ]
            while not (verdict := (await agree(runtimes, [[each] for each in fetches]))[0]).ended:
                assert verdict.error is None
                await asyncio.sleep(0.002)
            assert (verdict.error, verdict.tokens) == (None, tokens), seed
            for fetch, rank, table in zip(fetches, theirs, tables, strict=True):
                assert fetch.result().bytes == rank.check(tensors, table, tokens), seed


async def test_what_one_rank_of_the_peer_lacks_shortens_the_prefix(start):
    ranks = [Kv(layers=1), Kv(layers=1, first_layer=1)]
    async with engine([kv.cache for kv in ranks], stores=[MEMORY]) as sources:
        for runtime, kv, tokens in zip(sources, ranks, (40, 24), strict=True):
            kv.fill(THEIRS, 40)
            await runtime.publish(PROMPT, THEIRS, tokens=tokens)
        worker = await start(path="plain")
        assert await worker.runtime.lookup(PROMPT, source=sources[0].address) == 24
        assert (await worker.runtime.fetch(PROMPT, THEIRS, source=sources[0].address)).tokens == 24
        assert worker.kv.holds(THEIRS, 24)


@pytest.mark.parametrize(
    ("ours", "theirs", "cause"),
    [
        ({"scope": akv.Scope(model="toy", revision="2")}, {}, "the digest of its scope"),
        ({"kv": {"page_tokens": 4}}, {}, "its page size is 8, and ours is 4"),
        ({}, {"peers": ["tcp://127.0.0.1:1"]}, "is not among its peers="),
        ({}, {"stores": []}, "it has no memory tier"),
        ({"key": "a", "peers": "b"}, {"key": "b"}, "does not accept this runtime's key"),
        ({"transport": "nixl"}, {}, "transport differs"),
    ],
)
async def test_a_worker_that_may_not_serve_us_is_a_miss_with_its_cause_logged(
    start, key, caplog, ours, theirs, cause
):
    def options(given):
        named = {"key": lambda name: key(name)[0], "kv": lambda shape: Kv(**shape)}
        named["peers"] = lambda peers: {"127.0.0.1": key(peers)[1]} if peers == "b" else peers
        return {name: named.get(name, lambda same: same)(value) for name, value in given.items()}

    source = await start(path="plain", **{"stores": [memory()]} | options(theirs))
    await publish(source)
    worker = await start(path="plain", **options(ours))
    result = await worker.runtime.fetch(PROMPT, range(10), source=source.runtime.address)
    assert (result.tokens, result.shortfall, worker.kv.written()) == (0, "store_failed", 0)
    assert cause in caplog.text


async def test_workers_that_share_a_key_serve_each_other(start, holder, key):
    source = await holder(key=key("fleet")[0])
    worker = await start(path="plain", stores=[peer(source)], key=key("fleet")[0])
    assert (await worker.runtime.fetch(PROMPT, THEIRS)).tokens == 40


async def test_one_list_of_peers_suits_a_whole_fleet(start):
    addresses = [free_address(), free_address()]
    stores = [memory(), *(address.replace("tcp", "peer") for address in addresses)]
    first, second = [await start(path="plain", listen=each, stores=stores) for each in addresses]
    await publish(first)
    for _ in range(2):
        assert (await second.runtime.fetch(PROMPT, THEIRS)).tokens == 40
    _, to_first, to_itself = second.runtime.statistics().stores.values()
    assert (to_first.hits, to_itself.calls, to_itself.errors) == (10, 1, 0)


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        ("prefill-0", akv.AddressError),
        (5600, akv.AddressError),
        ((), akv.AddressError),
        ("tcp://10.0.0.7:5600", akv.UntrustedPeerError),
    ],
)
async def test_a_hint_that_may_not_be_dialled_is_refused_with_nothing_leased(start, source, kind):
    worker = await start(path="plain")
    with pytest.raises(kind):
        worker.runtime.fetch(PROMPT, THEIRS, source=source)
    with pytest.raises(kind):
        await worker.runtime.lookup(PROMPT, source=source)
    assert worker.leased == 0


class InPagesOfEight(Rank):
    def _draw_size(self, family):
        return 8


async def test_ranks_that_take_the_tokens_in_turn_keep_and_serve_their_own():
    model = [Family("full", [0, 1], [attention()])]
    ours, theirs = (
        [InPagesOfEight(model, t, n, 1) for n in range(t.size)]
        for t in (Topology(context=2), Topology())
    )
    tensors = logical(model, 40)
    async with (
        engine([rank.cache for rank in ours], stores=[MEMORY]) as sources,
        engine([rank.cache for rank in theirs]) as fetchers,
    ):
        for runtime, rank in zip(sources, ours, strict=True):
            rank.store(tensors, tables := rank.draw_tables(40))
            await runtime.publish(PROMPT, tables)
            rank._take()
        for runtime, rank in zip([*sources, *fetchers], ours + theirs, strict=True):
            tables = rank.draw_tables(40)
            result = await runtime.fetch(PROMPT, tables, source=sources[0].address)
            assert (result.tokens, result.bytes) == (40, rank.check(tensors, tables, 40))
