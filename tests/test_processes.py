"""Peers in other processes, which freeze and die for real."""

import asyncio
import os
import pkgutil
import signal
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import pytest

import akv
from akv.cli.children import spawn
from tests.support.caches import SCOPE, Kv
from tests.support.workers import PATHS, Worker, until

SHAPE = {"pages": 256, "page_tokens": 16, "heads": 4, "dim": 128}  # written in place
ENV = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}


@asynccontextmanager
async def remote(path, shape=SHAPE, **options):
    async with spawn("remote", "tests.support.remote", ENV) as child:
        child.endpoint = await child.call("start", shape=shape, path=path, **options)
        yield child
        if child.process.returncode is None:
            await child.call("stop")


def is_frozen(child):
    return Path(f"/proc/{child.process.pid}/stat").read_text().rpartition(") ")[2][0] == "T"


async def freeze(child):
    child.process.send_signal(signal.SIGSTOP)
    await until(lambda: is_frozen(child))


async def stall_a_write(child, decode):
    ticket = akv.Ticket("stalled", source=child.endpoint, tokens=100)
    await child.call("freeze_at_next_write")
    await child.call("send", ticket=ticket.to_dict())
    receive = decode.receive(ticket)
    await until(lambda: is_frozen(child))
    return ticket, receive


@pytest.mark.parametrize("shape", [SHAPE, {"pages": 256}], ids=["in place", "staged"])
async def test_pages_cross_between_processes_in_both_directions(start, path, shape):
    here = await start(Kv(**shape), path=path)
    async with remote(path, shape) as child:
        outward = here.ticket(tokens=1001)
        await child.call("receive", ticket=outward.to_dict())
        await here.send(outward)
        assert await child.call("received")

        inward = akv.Ticket("back", source=child.endpoint, tokens=1001)
        await child.call("send", ticket=inward.to_dict())
        assert (await here.receive(inward)).aux == child.process.pid
        assert here.holds(inward)


async def test_a_frozen_writer_holds_only_its_pages_and_they_return_when_it_thaws(start, path):
    decode, healthy = await start(Kv(**SHAPE), path=path), await start(Kv(**SHAPE), path=path)
    async with remote(path) as child:
        ticket, receive = await stall_a_write(child, decode)
        receive.cancel()
        others = [page for page in range(256) if page not in decode.table(ticket)][:7]
        healthy.send(fine := healthy.ticket(tokens=100), salt=1)
        await decode.receive(fine, others)
        assert (receive.is_released(), decode.leased) == (False, 7)
        assert decode.kv.poisoned(decode.table(ticket))

        child.process.send_signal(signal.SIGCONT)
        await receive.released()

        assert decode.holds(ticket)  # the late write, which a timer would have let hit a stranger
        assert decode.kv.holds(others, 100, salt=1)


async def test_silence_ends_a_request_frees_nothing_and_a_thawed_peer_is_served_again(start):
    decode = await start(Kv(**SHAPE), peer_timeout=5)
    async with remote("local") as child:
        _, receive = await stall_a_write(child, decode)
        with pytest.raises(akv.PeerLostError, match="silent for 5 s"):
            await receive
        assert not receive.is_released()
        child.process.send_signal(signal.SIGCONT)
        await receive.released()

        again = akv.Ticket("again", source=child.endpoint, tokens=100)
        await child.call("send", ticket=again.to_dict())
        assert (await decode.receive(again)).bytes == decode.kv.bytes_of(100)


async def test_a_frozen_receiver_holds_the_source_over_tcp_until_the_write_is_done(start, gate):
    prefill = await start(Kv(**SHAPE), path="tcp")
    async with remote("tcp") as child:
        ticket = prefill.ticket(tokens=4000)
        await child.call("receive", ticket=ticket.to_dict())
        gate.shut()
        send = prefill.send(ticket)
        await gate.reached.wait()
        await freeze(child)
        gate.open()

        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.5):
                await send
        assert (send.done(), send.is_released()) == (True, False)
        assert "write for grant 0 is done" in prefill.runtime.held()[0].missing

        child.process.send_signal(signal.SIGCONT)
        await send.released()


async def test_a_killed_receiver_is_an_error_that_frees_nothing_and_others_are_served(start):
    kv, stack, healthy = Kv(**SHAPE), AsyncExitStack(), await start(Kv(**SHAPE), path="tcp")
    settings = akv.Settings(fence_timeout=0.1)
    runtime = akv.Runtime(kv.cache, SCOPE, settings=settings, transport_options=PATHS["tcp"])
    prefill = Worker(kv, await stack.enter_async_context(runtime))
    async with remote("tcp") as child:
        tickets = [prefill.ticket(str(page), tokens=16) for page in range(40)]
        for page, ticket in enumerate(tickets):
            await child.call("receive", ticket=ticket.to_dict(), pages=[page])
        await child.call("stop_polling")
        sends = [prefill.send(ticket, [page]) for page, ticket in enumerate(tickets)]
        writes = runtime._lifetime.driver.core._writes._writes
        await until(lambda: sum(w.machine.state.name == "SUBMITTED" for w in writes.values()) == 8)
        child.process.kill()
        await child.process.wait()

    for send in sends:
        with pytest.raises(akv.TransportError, match="nixlRemoteDisconnectError"):
            await send
    fine = prefill.ticket("fine", tokens=16)
    await asyncio.gather(prefill.send(fine, [100]), healthy.receive(fine))

    assert healthy.holds(fine)
    with pytest.raises(akv.MemoryHeldError, match="after an error"):
        await stack.aclose()
    assert prefill.leased == 8  # the writes that NIXL had; the other 32 were never submitted


async def test_a_restart_proves_nothing_about_the_old_writer_and_the_new_one_is_served():
    kv, settings = Kv(**SHAPE), akv.Settings(peer_timeout=60, fence_timeout=0.1)
    stack = AsyncExitStack()
    runtime = akv.Runtime(kv.cache, SCOPE, settings=settings, transport_options=PATHS["tcp"])
    decode = Worker(kv, await stack.enter_async_context(runtime))
    async with remote("tcp") as child:
        ticket, receive = await stall_a_write(child, decode)
        child.process.kill()
        await child.process.wait()
    async with remote("tcp", listen=child.endpoint.partition("#")[0]) as reborn:
        fresh = akv.Ticket("stalled", source=reborn.endpoint, tokens=16)
        page = next(page for page in range(256) if page not in decode.table(ticket))
        await reborn.call("send", ticket=fresh.to_dict())
        await decode.receive(fresh, [page])
        assert kv.holds([page], 16)
        with pytest.raises(akv.SourceRestartedError):
            await receive
    with pytest.raises(akv.MemoryHeldError, match=child.endpoint):
        await stack.aclose()
    assert (receive.is_released(), decode.leased) == (False, 7)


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
