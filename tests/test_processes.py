"""Peers in other processes, which freeze and die for real."""

import asyncio
import pkgutil
from collections import Counter

import pytest

import akv
from tests.support.caches import Kv
from tests.support.remote import SHAPE, remote
from tests.support.workers import fails, free_address, pause, until

REVOCABLE = ["tcp", "plain"]
HASTY = {"fence_timeout": 0.05}


def other_pages(worker, ticket, count=7):
    return [page for page in range(256) if page not in worker.table(ticket)][:count]


async def is_served(child, decode, key="again", **fields):
    ticket = child.ticket(key, **fields)
    await child.call("send", ticket=ticket)
    await decode.receive(ticket)
    return decode.holds(ticket)


@pytest.mark.parametrize("shape", [SHAPE, {"pages": 256}], ids=["in place", "staged"])
async def test_pages_cross_between_processes_in_both_directions(start, path, shape):
    here = await start(Kv(**shape), path=path)
    async with remote(path, shape) as child:
        outward = here.ticket(tokens=1001)
        await child.call("receive", ticket=outward)
        await here.send(outward)
        assert await child.call("received")

        await child.call("send", ticket=(inward := child.ticket("back", 1001)))
        assert (await here.receive(inward)).aux == child.pid
        assert here.holds(inward)


@pytest.mark.parametrize("path", REVOCABLE)
async def test_a_frozen_writer_is_revoked_and_is_served_again_when_it_thaws(start, path):
    decode = await start(Kv(**SHAPE), path=path, **HASTY)
    async with remote(path) as child:
        receive = await child.stall_a_write(decode)
        receive.cancel()
        assert "closing of its connection" in decode.runtime.held()[0].missing
        await receive.released()

        child.thaw()
        await child.call("released")

        assert decode.kv.written() == 0
        assert await is_served(child, decode, "stalled", attempt=1)


async def test_a_frozen_writer_that_maps_our_memory_holds_only_its_pages_until_it_thaws(start):
    decode, healthy = await start(Kv(**SHAPE), **HASTY), await start(Kv(**SHAPE))
    async with remote("local") as child:
        receive = await child.stall_a_write(decode)
        receive.cancel()
        ticket, others = receive.ticket, other_pages(decode, receive.ticket)
        await pause()
        healthy.send(fine := healthy.ticket(tokens=100), salt=1)
        await decode.receive(fine, others)
        assert (receive.is_released(), decode.leased, decode.gate.revoked) == (False, 7, {})
        assert "its exit" in decode.runtime.held()[0].missing
        assert decode.kv.poisoned(decode.table(ticket))

        child.thaw()
        await receive.released()

        assert decode.holds(ticket)  # the late write, which a timer would have let hit a stranger
        assert decode.kv.holds(others, 100, salt=1)


async def test_a_rotation_for_a_dead_writer_frees_nothing_of_a_frozen_one(start):
    decode = await start(Kv(**SHAPE), **HASTY)
    async with remote("local") as frozen, remote("local") as doomed:
        (kept := await frozen.stall_a_write(decode)).cancel()
        lost = await doomed.stall_a_write(decode, pages=other_pages(decode, kept.ticket))
        await doomed.kill()
        await lost.released()
        assert (decode.gate.revoked["inlet"], kept.is_released()) == (1, False)

        frozen.thaw()
        await kept.released()
        assert await is_served(frozen, decode)


@pytest.mark.parametrize("isolation", ["when_needed", "always"])
async def test_with_isolation_a_frozen_writer_holds_only_slots(start, isolation):
    decode = await start(Kv(**SHAPE), isolation=isolation)
    async with remote("local") as child:
        receive = await child.stall_a_write(decode)
        receive.cancel()
        assert (receive.is_released(), decode.leased) == (True, 0)
        assert [held.memory for held in decode.runtime.held()] == ["slot"]
        child.thaw()
        await until(lambda: not decode.runtime.held())
        assert decode.kv.written() == 0


async def test_silence_ends_a_request_frees_nothing_and_a_thawed_peer_is_served_again(start):
    decode = await start(Kv(**SHAPE), peer_timeout=4)
    async with remote("local") as child:
        receive = await child.stall_a_write(decode)
        await fails(akv.PeerLostError, receive, "silent for 4 s")
        assert not receive.is_released()
        child.thaw()
        await receive.released()
        assert await is_served(child, decode)


async def test_a_killed_writer_fails_at_once_gives_its_pages_back_and_may_restart(start, path):
    decode = await start(Kv(**SHAPE), path=path, peer_timeout=600)
    async with remote(path, listen=free_address()) as child:
        receive = await child.stall_a_write(decode, timeout=None)
        waiting = decode.receive(child.ticket("waiting", 0), [], timeout=None)
        await child.kill()
    for transfer in receive, waiting:
        await fails(akv.PeerLostError, transfer, "exited")
    await receive.released()
    assert decode.gate.revoked["inlet"] == 1  # the exit alone would leave socket buffers
    await fails(akv.SourceRestartedError, decode.receive(receive.ticket, timeout=None))

    async with remote(path, listen=child.endpoint.partition("#")[0]) as reborn:
        assert await is_served(reborn, decode, "stalled")


async def test_a_writer_in_another_pid_namespace_is_held_past_its_restart_until_confirmed(start):
    decode = await start(Kv(**SHAPE), **HASTY)
    async with remote("local", own_namespace=True, listen=free_address()) as child:
        receive = await child.stall_a_write(decode)
        await child.kill()
    async with remote("local", listen=child.endpoint.partition("#")[0]) as reborn:
        await reborn.call("send", ticket=(fresh := reborn.ticket("stalled")))
        await decode.receive(fresh, other_pages(decode, fresh))
        await fails(akv.SourceRestartedError, receive)
        await pause()
    (held,) = decode.runtime.held()

    decode.runtime.confirm_dead(held.peer)

    assert (held.peer, receive.is_released()) == (child.endpoint, False)
    await receive.released()


@pytest.mark.parametrize("path", REVOCABLE)
async def test_a_write_to_a_frozen_receiver_is_revoked_and_never_succeeds(start, path):
    prefill = await start(Kv(**SHAPE), path=path, **HASTY)
    async with remote(path) as child:
        ticket = prefill.ticket(tokens=4000)
        await child.call("receive", ticket=ticket)
        prefill.gate.shut()
        send = prefill.send(ticket)
        await prefill.gate.reached.wait()
        await child.freeze()
        prefill.gate.open()

        await fails(TimeoutError, asyncio.wait_for(send, 0.3))
        assert "the end of the write for grant" in prefill.runtime.held()[0].missing
        await send.released()

        assert prefill.gate.revoked["outlet"] == 1
        child.thaw()
        await child.call("released")
        await child.call("receive", ticket=(again := prefill.ticket(attempt=1)))
        await prefill.send(again)
        assert await child.call("received")


@pytest.mark.parametrize("path", REVOCABLE)
async def test_a_killed_receiver_gives_every_source_back_and_others_are_served(start, path):
    prefill, healthy = [await start(Kv(**SHAPE), path=path, **HASTY) for _ in range(2)]
    async with remote(path) as child:
        tickets = [prefill.ticket(str(page), tokens=16) for page in range(40)]
        for page, ticket in enumerate(tickets):
            await child.call("receive", ticket=ticket, pages=[page])
        await child.call("deafen")
        sends = [prefill.send(ticket, [page]) for page, ticket in enumerate(tickets)]
        await until(lambda: len(prefill.gate.writes) == 8)
        await child.kill()

    for send in sends:
        await fails((akv.TransportError, akv.PeerLostError), send)
        await send.released()
    assert len(prefill.gate.writes) == 8  # the other 32 were never submitted
    fine = prefill.ticket("fine", tokens=16)
    await asyncio.gather(prefill.send(fine, [100]), healthy.receive(fine))
    assert healthy.holds(fine)


async def test_a_sender_that_closes_in_a_living_process_leaves_a_frozen_receiver_its_reports(start):
    prefill = await start(Kv(**SHAPE), fence_timeout=0.3)
    async with remote("local") as child:
        await child.call("receive", ticket=(ticket := prefill.ticket(tokens=100)), timeout=None)
        prefill.gate.shut()
        send = prefill.send(ticket)
        await prefill.gate.reached.wait()
        await child.freeze()

        await prefill.runtime.__aexit__(None, None, None)

        assert send.is_released()
        child.thaw()
        await child.call("released")


async def test_a_sender_that_gives_up_and_then_closes_leaves_a_frozen_receiver_its_reports(start):
    prefill = await start(Kv(**SHAPE), peer_timeout=5)
    async with remote("local") as child:
        await child.call("receive", ticket=(other := prefill.ticket("other", 1)), pages=[255])
        await child.call("receive", ticket=(ticket := prefill.ticket(tokens=100)), timeout=None)
        prefill.gate.shut()
        send = prefill.send(ticket)
        await prefill.gate.reached.wait()
        await child.freeze()
        prefill.send(other, [255])  # its offer is repeated, and the report queues behind it
        await asyncio.sleep(1)
        prefill.gate.open()
        await send.released()
        await until(lambda: prefill.runtime._lifetime.driver.core.quiet)

        await prefill.runtime.__aexit__(None, None, None)

        child.thaw()
        await child.call("released")


async def test_a_report_that_is_made_after_the_drain_still_reaches_a_frozen_receiver(
    start, monkeypatch
):
    async def drain_then_finish_the_write(driver, *_):
        with driver.step() as core:
            core.close()
        await asyncio.sleep(1)  # its goodbye is repeated, and the report queues behind that
        prefill.gate.open()
        await send.released()

    prefill = await start(Kv(**SHAPE))
    async with remote("local") as child:
        await child.call("receive", ticket=(ticket := prefill.ticket(tokens=100)), timeout=None)
        prefill.gate.shut()
        send = prefill.send(ticket)
        await prefill.gate.reached.wait()
        await child.freeze()
        monkeypatch.setattr("akv.runtime.driver.Driver.drain", drain_then_finish_the_write)

        await prefill.runtime.__aexit__(None, None, None)

        child.thaw()
        await child.call("released")


async def test_an_idle_runtime_neither_polls_its_transport_nor_spins_its_loop(
    prefill, decode, monkeypatch
):
    ticket, calls = prefill.ticket(), Counter()
    await asyncio.gather(prefill.send(ticket), decode.receive(ticket))
    for name in (
        "akv_nixl.agent.Agent.progress",
        "akv_nixl.agent.Agent.check",
        "akv.protocol.core.Core.fire_timers",
        "akv.protocol.core.Core.flush",
    ):
        original = pkgutil.resolve_name(name)

        def counted(*arguments, name=name, original=original):
            calls[name.partition(".")[0]] += 1
            return original(*arguments)

        monkeypatch.setattr(name, counted)
    with pytest.raises(akv.TransferTimeoutError):
        await decode.receive(prefill.ticket("waits for prefill"), timeout=1)
    assert calls["akv_nixl"] <= 2  # one may have been about to start; naps alone would make 100
    assert 0 < calls["akv"] < 40  # the claim, its acknowledgement and its deadline
