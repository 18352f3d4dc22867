"""Fetches that take entries from the page cache, and what they do when one is not there."""

import os
import threading

import pytest
import torch

import akv
from akv.prefix.batches import BATCH_BYTES, Batches
from akv_stores.directory.store import DirectoryStore
from tests.support.caches import SCOPE, Kv
from tests.support.stores import files_of
from tests.support.workers import fails, pause, until

TOKENS = 1600
PROMPT = akv.Prompt(range(TOKENS))
OURS, THEIRS = list(range(0, 400, 2)), list(range(399, 0, -2))


@pytest.fixture
async def worker(start, tmp_path):
    """Its prompt has more batches than its threads take in one turn."""
    worker = await start(Kv(pages=400), path="plain", stores=[tmp_path], slot_bytes=4096)
    (tier,) = worker.runtime._lifetime.stores.tiers
    if not tier.reads_cached:
        pytest.skip("this kernel or file system cannot read without waiting")
    worker.kv.fill(OURS, TOKENS)
    await worker.runtime.publish(PROMPT, OURS)
    await until(lambda: not tier._calls)
    return worker


@pytest.fixture
def reads(monkeypatch):
    """The names that went to the store's ordinary reads."""
    asked, read = [], DirectoryStore.read
    monkeypatch.setattr(DirectoryStore, "read", lambda *a: asked.extend(a[1]) or read(*a))
    return asked


def counts(worker):
    return next(iter(worker.runtime.statistics().stores.values()))


@pytest.mark.parametrize("tokens", [8, TOKENS])
async def test_cached_entries_need_no_ordinary_read(worker, reads, tokens):
    result = await worker.runtime.fetch(PROMPT, THEIRS, tokens=tokens)
    assert (result.tokens, result.bytes, reads) == (tokens, worker.kv.bytes_of(tokens), [])
    assert (counts(worker).hits, counts(worker).fetched_bytes) == (tokens // 4, result.bytes)
    assert worker.kv.holds(THEIRS[: tokens // 8], tokens)


async def test_an_entry_that_is_only_on_the_disk_still_arrives(worker, tmp_path):
    with files_of(tmp_path)[200].open("rb") as file:
        os.fdatasync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    result = await worker.runtime.fetch(PROMPT, THEIRS)
    assert (result.tokens, result.bytes) == (TOKENS, worker.kv.bytes_of(TOKENS))
    assert worker.kv.holds(THEIRS, TOKENS)


@pytest.mark.parametrize("place", [0, 16, 32, -1])
async def test_a_damaged_cached_entry_reaches_no_page(worker, tmp_path, place):
    victim = files_of(tmp_path)[-201]  # the first head of page 100
    data = bytearray(victim.read_bytes())
    data[place] ^= 1
    victim.write_bytes(data)
    assert (await worker.runtime.fetch(PROMPT, THEIRS)).tokens == 800
    assert worker.kv.holds(THEIRS[:100], 800)
    assert all((layer[:, THEIRS[100], :, 0] == -1).all() for layer in worker.kv.logical)
    assert counts(worker).damaged == 1
    await until(lambda: not victim.exists())


async def test_a_cached_read_that_raises_costs_only_speed(worker, reads, monkeypatch, caplog):
    monkeypatch.setattr(DirectoryStore, "read_cached", lambda *_: {}["a bug"])
    assert (await worker.runtime.fetch(PROMPT, THEIRS)).tokens == TOKENS
    assert worker.kv.holds(THEIRS, TOKENS)
    assert (len(reads), "cached_reads_stopped" in caplog.text) == (400, True)


async def test_a_cancelled_fetch_stops_after_the_batches_in_hand(worker, monkeypatch):
    def held_up(*arguments):
        entered.append(threading.current_thread())
        proceed.wait(60)
        scatter(*arguments)

    entered, proceed, scatter = [], threading.Event(), Batches.scatter
    monkeypatch.setattr(Batches, "scatter", held_up)
    fetching = worker.runtime.fetch(PROMPT, THEIRS)
    await until(lambda: entered)
    fetching.cancel()
    await fails(akv.TransferCancelledError, fetching)
    await pause()
    released = fetching.is_released()
    proceed.set()
    await fetching.released()
    assert not released
    assert len(entered) == len(set(entered))
    assert worker.kv.poisoned(THEIRS[3:])


@pytest.mark.parametrize("slot_bytes", [8 << 20, 32 << 20])
async def test_large_slots_for_peers_leave_a_stores_batches_alone(start, tmp_path, slot_bytes):
    worker = await start(path="plain", stores=[tmp_path], slot_bytes=slot_bytes)
    assert worker.runtime._lifetime.stores.tiers[0]._memory.slot_bytes == BATCH_BYTES


async def test_buffers_whose_shapes_alternate_survive_a_promotion(tmp_path):
    async def run(stores, call):
        async with akv.Runtime(cache, SCOPE, transport="tcp", stores=stores) as runtime:
            assert (await call(runtime)).tokens == 8

    tensors = [torch.rand(6, 4, width) for width in (16, 2, 16, 2, 16)]
    cache, prompt = akv.Cache.from_tensors(tensors, "page token dim"), akv.Prompt(range(8))
    upper, lower = tmp_path / "upper", tmp_path / "lower"
    await run([lower], lambda runtime: runtime.publish(prompt, [0, 1]))
    await run([upper, lower], lambda runtime: runtime.fetch(prompt, [2, 3]))
    await run([upper], lambda runtime: runtime.fetch(prompt, [4, 5]))
    assert all(torch.equal(tensor, tensor[:2].repeat(3, 1, 1)) for tensor in tensors)
    stored = {b"".join(tensor[page].numpy().tobytes() for tensor in tensors) for page in (0, 1)}
    assert {path.read_bytes()[32:] for path in files_of(upper)} == stored
