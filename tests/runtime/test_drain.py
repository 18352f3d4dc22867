"""Draining and closing."""

import asyncio
import gc
import os
import threading
import weakref
from contextlib import asynccontextmanager

import anyio
import pytest
import uvloop

import akv
from tests.support.caches import SCOPE, Kv
from tests.support.gate import Gate
from tests.support.workers import (
    Worker,
    fails_and_is_released,
    free_address,
    options_for,
    round_trip,
    stall,
    until,
)

HASTY = {"drain_timeout": 0, "fence_timeout": 0.05, "rotation_timeout": 0.05}


@asynccontextmanager
async def worker(kv=None, path="local", **settings):
    kv = kv or Kv()
    async with akv.Runtime(
        kv.cache, SCOPE, settings=akv.Settings(**settings), **options_for(path)
    ) as runtime:
        yield Worker(kv, runtime)


@pytest.fixture
async def left_behind(start, gate):
    """A sender that revokes nothing, and does not wait long for a receiver that has gone.

    Its peers need its word to get their slots back.
    """
    gate.with_writer = True
    yield (sender := await start(path="plain"))
    for peer in sender.runtime._lifetime.peers._driver.core.peers():
        sender.runtime.confirm_dead(peer.endpoint)


async def test_drain_lets_a_send_be_claimed_by_a_new_peer_and_refuses_the_rest(prefill, decode):
    ticket = prefill.ticket()
    send = prefill.send(ticket)
    draining = asyncio.create_task(prefill.runtime.drain(timeout=60))
    await fails_and_is_released(
        akv.ClosedError, decode.receive(prefill.ticket("never sent")), "draining"
    )
    await decode.receive(ticket)
    assert (await draining, send.result().receivers) == ((), 1)
    with pytest.raises(akv.ClosedError, match="closed"):
        await decode.receive(prefill.ticket("later"))


async def test_leaving_the_block_waits_for_open_transfers(decode):
    async with worker(drain_timeout=60) as prefill:
        ticket = prefill.ticket()
        send, receive = prefill.send(ticket), decode.receive(ticket)
    assert send.result().bytes == receive.result().bytes > 0


async def test_closing_ends_any_number_of_open_transfers():
    async with worker(drain_timeout=0) as prefill:
        sends = [prefill.send(prefill.ticket(str(n)), [0, 1, 2]) for n in range(300)]
    assert all(send.is_released() for send in sends)


async def test_a_sender_that_closes_leaves_no_receiver_waiting(decode):
    async with worker() as prefill:
        receive = decode.receive(prefill.ticket(), timeout=None)
        await round_trip(decode, prefill)
    await fails_and_is_released(akv.ClosedError, receive)


async def test_drain_fences_reports_what_is_held_and_can_be_called_again(start):
    prefill, decode = await start(path="tcp"), await start(path="tcp", gate=Gate(), **HASTY)
    decode.gate.close_error = OSError("not yet")
    send, receive = await stall(prefill, decode)

    (held,) = await decode.runtime.drain(timeout=0)

    assert (held.ticket, decode.leased) == (send.ticket, 3)
    with pytest.raises(akv.ClosedError, match="receiver's runtime closed"):
        await send
    decode.gate.close_error = None
    await receive.released()
    assert await decode.runtime.drain() == ()


async def test_drain_revokes_a_write_that_does_not_end(start, path):
    prefill, decode = [await start(path=path, fence_timeout=0.05) for _ in range(2)]
    ticket = prefill.ticket()
    prefill.gate.shut()
    prefill.send(ticket), (receive := decode.receive(ticket))
    await prefill.gate.reached.wait()

    assert await decode.runtime.drain(timeout=0) == ()

    assert receive.is_released()
    await until(lambda: decode.gate.revoked["inlet"] == 1)


async def test_closing_with_memory_in_doubt_raises_and_keeps_it_leased_and_alive(start, gate):
    prefill = await start(path="tcp", gate=Gate(), fence_timeout=0.05)
    kv, gate.close_error = Kv(), OSError("it will not close")
    storage, leases = weakref.ref(kv.cache.internals), kv.cache.internals.leases
    with pytest.raises(akv.MemoryHeldError, match=r"'req' attempt 0 holds .* closing of"):
        async with worker(kv, "tcp", **HASTY) as decode:
            send, receive = await stall(prefill, decode)

    assert (gate.revoked, receive.is_released()) == ({}, False)
    assert [held.memory for held in decode.runtime.held()] == ["pages"]
    await send.released()
    del kv, decode, receive
    gc.collect()
    assert storage() is not None
    assert leases.count() == 3


async def test_closing_keeps_the_slots_that_a_writer_may_have_mapped(left_behind):
    with pytest.raises(akv.MemoryHeldError, match=r"'req' attempt 0 holds .* report"):  # noqa: PT012
        async with worker(path="plain", **HASTY) as decode:
            slots = weakref.ref(decode.runtime._lifetime.peers._copy_threads.paths)
            await stall(left_behind, decode)

    assert [held.memory for held in decode.runtime.held()] == ["slot"]
    assert (decode.leased, decode.runtime.closed_clean) == (0, False)
    del decode
    gc.collect()
    assert slots() is not None


async def test_held_memory_does_not_hide_the_bodys_exception(left_behind, gate):
    prefill = left_behind
    gate.shut()
    with pytest.raises(KeyError, match="the body") as caught:  # noqa: PT012
        async with worker(path="plain", **HASTY) as decode:
            prefill.send(prefill.ticket()), decode.receive(prefill.ticket())
            await gate.reached.wait()
            raise KeyError("the body")
    assert ["MemoryHeldError" in note for note in caught.value.__notes__] == [True]
    assert [held.memory for held in decode.runtime.held()] == ["slot"]


@pytest.mark.parametrize("when", ["entering", "inside", "leaving"])
@pytest.mark.parametrize("how", ["asyncio", "anyio"])
async def test_a_cancelled_host_task_still_closes_the_runtime(when, how, caplog):
    caplog.set_level("INFO", "akv")
    kv, scope, reached = Kv(), anyio.CancelScope(), asyncio.Event()

    async def host():
        with scope:
            if when == "entering":
                reached.set()
            async with worker(kv, drain_timeout=600) as prefill:
                prefill.send(prefill.ticket(), claim_timeout=600)
                reached.set()
                if when != "leaving":
                    await anyio.sleep_forever()

    task = asyncio.create_task(host())
    await reached.wait()
    (task if how == "asyncio" else scope).cancel()
    await asyncio.wait([task])
    assert task.cancelled() if how == "asyncio" else scope.cancelled_caught
    assert (caplog.text.count("'runtime_closed' clean=True"), kv.cache.leased_pages) == (1, 0)


async def test_an_error_in_a_background_task_reaches_transfers_and_the_owner(monkeypatch):
    with pytest.raises(ZeroDivisionError):  # noqa: PT012
        async with worker() as prefill:
            monkeypatch.setattr(akv.protocol.core.Core, "advance", lambda _: 1 / 0)
            send = prefill.send(prefill.ticket())
            with pytest.raises(akv.ClosedError):
                await send
    assert (send.is_released(), prefill.runtime.closed_clean) == (False, False)
    assert [held.bytes for held in prefill.runtime.held()] == [3 * prefill.kv.cache.page_bytes]


async def test_a_cancelled_exit_still_tells_of_held_memory(left_behind, gate, caplog):
    prefill = left_behind
    gate.shut()
    with anyio.CancelScope() as scope:
        async with worker(path="plain", **HASTY) as decode:
            prefill.send(ticket := prefill.ticket(tokens=400))
            decode.receive(ticket)
            await gate.reached.wait()
            scope.cancel()
    assert "event='memory_held' request='req'" in caplog.text


async def test_a_first_contact_with_nobody_does_not_hold_up_the_exit():
    async with worker(drain_timeout=600) as decode:
        contact = decode.runtime.connect(free_address(), timeout=None)
    with pytest.raises(akv.ClosedError):
        contact.result()


async def test_a_clean_close_leaves_no_thread_task_descriptor_or_cache_behind(path):
    earlier = set(threading.enumerate())

    def threads():
        return [t for t in set(threading.enumerate()) - earlier if t.name.startswith("akv")]

    async def cycle():
        async with worker(path=path) as prefill, worker(path=path) as decode:
            ticket = prefill.ticket(tokens=400)
            await asyncio.gather(prefill.send(ticket), decode.receive(ticket))
            decode.assert_uses(path)
        await until(lambda: not threads())
        return weakref.ref(prefill.kv.cache)

    await cycle()
    gc.collect()
    before = len(os.listdir("/proc/self/fd")), len(asyncio.all_tasks())
    cache = await cycle()
    assert (len(os.listdir("/proc/self/fd")), len(asyncio.all_tasks())) == before
    gc.collect()
    assert cache() is None


def test_a_drain_with_no_time_can_be_followed_by_a_close_on_uvloop():
    async def main():
        async with akv.Runtime(Kv().cache, SCOPE, transport="tcp") as runtime:
            await runtime.drain(0)
        return runtime.closed_clean

    assert uvloop.run(main())


async def test_a_drain_that_an_internal_error_interrupts_lists_the_pages_that_stay_held():
    async def fault():
        raise ZeroDivisionError

    kv = Kv()
    runtime = await akv.Runtime(kv.cache, SCOPE, transport="tcp").__aenter__()
    runtime.send(akv.Ticket("req", source=runtime.endpoint, tokens=8), [0])
    drain = asyncio.create_task(runtime.drain(60))
    await asyncio.sleep(0)
    runtime._lifetime.peers.driver().spawn(fault)
    assert [held.ticket.key for held in await drain] == ["req"]
    with pytest.raises(ZeroDivisionError):
        await runtime.__aexit__(None, None, None)
    assert kv.cache.leased_pages == 1
