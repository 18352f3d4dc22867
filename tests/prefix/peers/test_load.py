"""What is no fault of a peer's must not make requests pass it over."""

import asyncio
import time

import pytest

import akv
from akv.prefix.peers import remote as remotes
from akv.protocol.queries import MemoryQuery
from akv.runtime.control.queries import QueryClient
from tests.prefix.peers.test_faults import LONG, TIER, peer, pinned
from tests.prefix.prompts import PROMPT, THEIRS, counts, memory, other, publish
from tests.support.caches import Kv
from tests.support.remote import SHAPE, remote
from tests.support.workers import until


@pytest.fixture
def holder(start):
    async def holder(**options):
        await publish(worker := await start(path="plain", stores=[memory()], **options))
        return worker

    return holder


@pytest.fixture
def fetcher(start):
    async def fetcher(source, **options):
        stores = [peer(source.runtime.address, 600)]
        return await start(Kv(pages=512), path="plain", stores=stores, **options)

    return fetcher


def burst(worker, count):
    return [worker.runtime.fetch(PROMPT, range(5 * n, 5 * n + 5)) for n in range(count)]


async def test_a_burst_of_lookups_has_only_a_few_queries_under_way(holder, fetcher, monkeypatch):
    async def ask(client, address, query, inner=QueryClient.ask):
        most.append(len(client._lines[address].waiting) if client._lines else 0)
        return await inner(client, address, query)

    most = []
    monkeypatch.setattr(QueryClient, "ask", ask)
    worker = await fetcher(await holder())
    assert set(await asyncio.gather(*(worker.runtime.lookup(PROMPT) for _ in range(300)))) == {40}
    assert max(most) < remotes._ASKING


async def test_our_own_cancels_are_no_failure_of_the_peers(holder, fetcher):
    worker = await fetcher(source := await holder())
    source.gate.shut()
    fetches = burst(worker, 100)
    await until(source.gate.reached.is_set)
    for fetch in reversed(fetches):
        fetch.cancel()
    source.gate.open()
    await asyncio.gather(*(fetch.released() for fetch in fetches))
    assert (await worker.runtime.lookup(PROMPT), counts(worker).errors) == (40, 0)


async def test_a_stall_of_our_own_loop_is_no_silence_of_the_peers(start):
    async with remote("plain", stores=[TIER]) as source:
        await source.call("publish", prompt=LONG)
        worker = await start(Kv(**SHAPE), path="plain", stores=[peer(source.endpoint, 10)])
        lookup = asyncio.create_task(worker.runtime.lookup(LONG))
        while not counts(worker).calls:  # noqa: ASYNC110
            await asyncio.sleep(0)
        time.sleep(2.1)  # noqa: ASYNC251
        assert (await lookup, counts(worker).errors) == (256, 0)


async def test_a_peer_with_no_room_for_another_send_is_only_a_miss(holder, fetcher):
    worker = await fetcher(source := await holder(max_sends=1))
    source.gate.shut()
    fetches = burst(worker, 3)
    await until(lambda: sum(fetch.done() for fetch in fetches) == 2)
    source.gate.open()
    assert sorted(each.tokens for each in await asyncio.gather(*fetches)) == [0, 0, 40]
    assert (await worker.runtime.lookup(PROMPT), counts(worker).errors) == (40, 0)


async def test_idle_connections_make_room_for_new_ones(start, holder):
    worker = await start(path="plain", max_peers=2)
    for _ in range(3):
        assert await worker.runtime.lookup(PROMPT, source=(await holder()).runtime.address) == 40


async def test_a_drain_lets_a_fetch_take_all_its_parts(holder, fetcher, monkeypatch):
    monkeypatch.setattr(remotes, "_FIRST_PART", 2048)
    worker = await fetcher(await holder())
    fetch = worker.runtime.fetch(PROMPT, THEIRS)
    assert await worker.runtime.drain(60) == ()
    assert (fetch.result().tokens, worker.kv.holds(THEIRS, 40)) == (40, True)


async def test_a_query_that_names_a_page_three_times_frees_it_once(holder):
    source = await holder()
    runtime, names = source.runtime, PROMPT.page_names(8)[0] * 3
    query = MemoryQuery(runtime.address, runtime.digest, 8, 0, names, "key", 0.2)
    assert (await runtime._lifetime._queries.ask(runtime.address, query)).tokens == 24
    await runtime.stores.clear()
    await until(lambda: not pinned(source))
    await publish(source, longer := other(1, 64), 1)
    assert (await runtime.fetch(longer, range(20, 28))).tokens == 64
    assert source.kv.holds(range(20, 28), 64, 1)


def test_no_part_of_a_pages_name_is_the_same_under_another_salt():
    ours, theirs = (akv.Prompt(range(8), salt=salt).page_names(8)[0] for salt in "ab")
    assert all(ours[n : n + 8] != theirs[n : n + 8] for n in range(0, 32, 8))
