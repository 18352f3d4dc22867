"""What a polling thread sees of a transfer's two ends, and how one that fell short is told."""

import asyncio
import logging
import sys

import pytest
from prometheus_client import CollectorRegistry

import akv
from akv.integrations.prometheus import RuntimeCollector
from tests.prefix.prompts import OURS, PROMPT, THEIRS, other, settled, tier_of
from tests.support.caches import Kv
from tests.support.stores import files_of


async def states_seen(worker, transfer):
    """Look at every call and return on the loop, which is wherever a polling thread could."""

    def look(*_):
        state = transfer.done(), transfer.is_released()
        seen.add((*state, worker.leased > 0 if any(state) else True))

    seen = set()
    sys.setprofile(look)
    try:
        await transfer
    finally:
        sys.setprofile(None)
    return seen


OPEN, OVER = (False, False, True), (True, True, False)  # done, released, leased


async def test_a_fetch_succeeds_and_is_released_at_one_instant(stocked):
    worker = await stocked()
    assert await states_seen(worker, worker.runtime.fetch(PROMPT, THEIRS)) == {OPEN, OVER}


async def test_a_receive_succeeds_and_is_released_at_one_instant(start):
    sender, worker = await start(path="plain"), await start(path="plain")
    sender.send(ticket := sender.ticket())
    assert await states_seen(worker, worker.receive(ticket)) == {OPEN, OVER}


async def test_a_fetch_that_has_ended_leaves_room_for_the_next_at_once(stocked):
    worker = await stocked(settings={"max_receives": 1})
    assert [(await worker.runtime.fetch(PROMPT, THEIRS)).tokens for _ in range(3)] == [40] * 3


def told(worker, caplog, result, kind, outcome):
    """Return a result's shortfall, once statistics, metrics and the log have all shown it."""
    registry, now, cause = CollectorRegistry(), worker.runtime.statistics(), result.shortfall
    registry.register(RuntimeCollector(worker.runtime))
    samples = [sample for metric in registry.collect() for sample in metric.samples]
    labelled = {(s.name, s.labels.get("outcome") or s.labels.get("cause")): s for s in samples}
    assert (now.transfers[kind][outcome], now.shortfalls) == (1, {kind: {cause: 1}})
    assert labelled["akv_transfers_total", outcome].value == 1
    assert labelled["akv_shortfalls_total", cause].labels["kind"] == kind
    (record,) = [each for each in caplog.records if f"'{kind}_{outcome}'" in each.message]
    assert (record.levelno, f"cause='{cause}'" in record.message) == (logging.WARNING, True)
    return cause


@pytest.mark.parametrize("call", ["has", "write"])
async def test_a_publish_that_lost_its_store_says_so(stocked, store, caplog, call):
    worker = await stocked()
    store.errors[call] = ConnectionResetError("gone")
    result = await worker.runtime.publish(other(1), OURS)
    assert (result.tokens, told(worker, caplog, result, "publish", "dropped")) == (
        0,
        "store_failed",
    )
    assert worker.runtime.statistics().transfers["publish"]["ok"] == 1
    assert (await worker.runtime.publish(other(1), OURS)).shortfall == "store_failed"  # it rests


@pytest.mark.parametrize("cause", ["pages_needed", "overloaded", "drain", "no_store"])
async def test_a_publish_that_akv_drops_says_why(start, store, caplog, cause):
    limit = {"lease_bytes": 1} if cause == "overloaded" else {}
    worker = await start(Kv(pages=5), path="plain", stores=[akv.StoreSettings(store.url, **limit)])
    pool = akv.PagePool(worker.kv.cache)
    prompt = akv.Prompt(range(40), adapter=akv.UNNAMED) if cause == "no_store" else PROMPT
    store.stall("has")
    publish = worker.runtime.publish(prompt, pages := await pool.allocate(40))
    pool.free(pages)
    if cause == "pages_needed":
        await pool.allocate(40)
    draining = asyncio.create_task(worker.runtime.drain(0))
    assert told(worker, caplog, await publish, "publish", "dropped") == cause
    store.resume()
    await draining


@pytest.mark.parametrize("cause", ["store_failed", "timeout", "damaged"])
async def test_a_fetch_that_was_cut_short_says_why(stocked, store, caplog, cause):
    worker = await stocked()
    if cause == "store_failed":
        store.errors["read"] = ConnectionResetError("gone")
    elif cause == "timeout":
        store.stall("read")
    else:
        files_of(store.folder)[-1].write_bytes(b"")
    result = await worker.runtime.fetch(PROMPT, THEIRS, timeout=0 if cause == "timeout" else None)
    assert (result.tokens, told(worker, caplog, result, "fetch", "cut_short")) == (0, cause)
    store.resume()


async def test_a_miss_is_no_shortfall_unless_a_resting_store_may_have_had_it(
    start, store, tmp_path
):
    worker = await start(path="plain", stores=[store.url, tmp_path / "second"])
    assert (await worker.runtime.fetch(PROMPT, THEIRS)).shortfall is None
    assert worker.runtime.statistics().transfers == {"fetch": {"ok": 1}}
    tier_of(worker).breakers["fetch"].resting_until = float("inf")
    assert (await worker.runtime.fetch(PROMPT, THEIRS)).shortfall == "store_failed"


async def test_a_prompt_that_is_larger_than_its_store_keeps_its_head(start, tmp_path):
    store = akv.StoreSettings(tmp_path, options={"max_bytes": str(41 * 4096)})
    worker = await start(path="plain", stores=[store], slot_bytes=4096, staging_bytes=0)
    result = await worker.runtime.publish(prompt := other(1, 512), range(64))
    assert (128 <= result.tokens <= 160, result.shortfall) == (True, "too_long")
    assert await worker.runtime.lookup(prompt) == result.tokens


async def test_a_full_store_does_not_evict_a_prompts_old_head_for_its_tail(start, tmp_path):
    store = akv.StoreSettings(tmp_path, options={"max_bytes": str(40 * 4096)})
    worker = await start(path="plain", stores=[store], slot_bytes=4096, staging_bytes=0)
    for prompt, tokens in (PROMPT, 16), (other(1, 144), 144), (PROMPT, 40):
        await worker.runtime.publish(prompt, range(18), tokens=tokens)
        await settled(worker)
    assert await worker.runtime.lookup(PROMPT) == 40
