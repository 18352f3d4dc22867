"""Fetching a prefix from a peer's memory tier over verbs."""

import asyncio

import akv
from tests.rdma.peers import TOKEN_BYTES
from tests.rdma.test_processes import LONG, PAGES, RECOVERY, TRUSTING, any_placement
from tests.support.workers import fails, until

PROMPT = akv.Prompt(range(LONG))


@any_placement
async def test_a_prefix_comes_from_a_peers_tier_and_a_frozen_peer_writes_no_released_page(
    worker_apart, worker_here, wire, placement
):
    source = await worker_apart(stores=[f"memory://?max_bytes={LONG * TOKEN_BYTES}"], **TRUSTING)
    assert await source.call("publish", prompt=PROMPT) == LONG
    await source.call("scribble", pages=PAGES)  # so that only its tier has the prefix
    url = source.endpoint.replace("tcp", "peer").partition("#")[0]
    reader = await worker_here(stores=[akv.StoreSettings(url, timeout=600)], **TRUSTING | placement)

    await source.call("freeze_at_next_write", after=4)  # more than it keeps under way at once
    stalled = reader.runtime.fetch(PROMPT, PAGES, timeout=None)
    await until(lambda: source.frozen)
    stalled.cancel()
    await fails(akv.TransferCancelledError, stalled)
    async with asyncio.timeout(RECOVERY):
        await stalled.released()
    assert reader.kv.written() < LONG * TOKEN_BYTES
    reader.kv.poison(PAGES)
    source.thaw()

    wire.restart()
    others = [page + len(PAGES) for page in PAGES]
    assert await reader.runtime.lookup(PROMPT) == LONG
    result = await reader.runtime.fetch(PROMPT, others, timeout=None)
    assert (result.tokens, result.shortfall) == (LONG, None)
    assert reader.kv.holds(others, LONG)
    assert reader.kv.poisoned(PAGES)
    wire.assert_rdma_carried(LONG * TOKEN_BYTES)
