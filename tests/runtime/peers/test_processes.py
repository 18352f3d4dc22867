"""Peers in other processes, which freeze and die for real."""

import asyncio
import pkgutil
import re
from collections import Counter
from contextlib import AsyncExitStack, closing
from dataclasses import asdict
from pathlib import Path

import pytest

import akv
from tests.chaos.network import Network, UnavailableError
from tests.support.caches import Kv
from tests.support.gate import WITH_WRITER, Gate
from tests.support.namespaces import pid_namespace
from tests.support.remote import SHAPE, remote
from tests.support.workers import fails, free_address, name_of, pause, until

NETWORKS = ["tcp", "plain"]
HASTY = {"fence_timeout": 0.05}
DEFAULTS = asdict(akv.Settings())
LONG = 4000  # tokens, which make many chunks and more than a socket holds


def other_pages(worker, ticket, count=7):
    return [page for page in range(256) if page not in worker.table(ticket)][:count]


async def is_served(child, decode, key="again", **fields):
    ticket = child.ticket(key, **fields)
    await child.call("send", ticket=ticket)
    await decode.receive(ticket)
    return decode.holds(ticket)


def shared_bytes(child):
    """How much memory its mappings of shared slots keep in use."""
    smaps = Path(f"/proc/{child.pid}/smaps").read_text()
    return sum(map(int, re.findall(r"memfd:akv-slots.*?\nRss: +(\d+) kB", smaps, re.DOTALL))) << 10


@pytest.mark.parametrize(
    ("shape", "stage_below"), [(SHAPE, 0), ({"pages": 256}, None)], ids=["large", "small ranges"]
)
async def test_pages_cross_between_processes_in_both_directions(start, path, shape, stage_below):
    here = await start(Kv(**shape), path=path, stage_below=stage_below)
    async with remote(path, shape, stage_below=stage_below) as child:
        outward = here.ticket(tokens=1001)
        await child.call("receive", ticket=outward)
        await here.send(outward)
        assert await child.call("received")

        await child.call("send", ticket=(inward := child.ticket("back", 1001)))
        assert (await here.receive(inward)).aux == child.pid
        assert here.holds(inward)
        here.assert_uses(path)
    if path != "plain" or shape is SHAPE:  # the kernel gathers even quite small ranges
        staged = path == "local" or shape is not SHAPE
        assert {write.staged for write in here.gate.writes} == {staged}


@pytest.mark.parametrize("path", NETWORKS)
async def test_a_frozen_writer_is_revoked_and_is_served_again_when_it_thaws(start, path):
    decode = await start(Kv(**SHAPE), path=path, **HASTY)
    async with remote(path) as child:
        receive = await child.stall_a_write(decode)
        receive.cancel()
        (held,) = decode.runtime.held()
        assert ("closing of its connection" if path == "tcp" else "local copy") in held.missing
        await receive.released()

        child.thaw()
        await child.call("released")

        assert decode.kv.written() == 0
        assert await is_served(child, decode, "stalled", attempt=1)
        decode.assert_uses(path)


@pytest.mark.host_only
@pytest.mark.parametrize("tokens", [100, LONG])
async def test_by_default_a_frozen_writer_on_this_host_holds_nothing(start, tokens):
    decode, healthy = await start(Kv(**SHAPE), **DEFAULTS), await start(Kv(**SHAPE))
    async with remote("local") as child:
        receive = await child.stall_a_write(decode, tokens=tokens)
        assert shared_bytes(child) > 0  # it has gathered a chunk, and is about to say so
        receive.cancel()
        await receive.released()
        assert (decode.leased, decode.runtime.held(), decode.gate.revoked) == (0, (), {})
        healthy.send(fine := healthy.ticket(tokens=tokens), salt=1)
        await decode.receive(fine, decode.table(receive.ticket))
        assert child.frozen

        child.thaw()
        await child.call("released")
        await decode.runtime.connect(child.endpoint)

        assert decode.holds(fine, salt=1)
        assert decode.kv.written() == decode.kv.bytes_of(tokens)
        assert await is_served(child, decode)
        assert decode.runtime.statistics().paths == {"shared-slots": 2}


async def test_a_frozen_writer_that_maps_our_slots_holds_only_those_until_it_thaws(start):
    decode = await start(Kv(**SHAPE), path="tcp", gate=Gate(with_writer=True), **HASTY)
    async with remote("tcp", with_writer=True) as child:
        receive = await child.stall_a_write(decode)
        receive.cancel()
        await receive.released()
        await pause()
        (held,) = decode.runtime.held()
        assert (decode.leased, held.memory, decode.gate.revoked) == (0, "slot", {})
        assert "its exit" in held.missing

        child.thaw()
        await until(lambda: not decode.runtime.held())

        assert (decode.kv.written(), decode.paths) == (0, {WITH_WRITER})


async def test_a_rotation_for_a_dead_writer_frees_no_slot_that_a_frozen_one_maps(start):
    decode = await start(Kv(**SHAPE), path="tcp", gate=Gate(with_writer=True), **HASTY)
    async with remote("tcp", with_writer=True) as frozen, remote("tcp", with_writer=True) as doomed:
        (kept := await frozen.stall_a_write(decode)).cancel()
        await doomed.stall_a_write(decode, pages=other_pages(decode, kept.ticket))
        await pause()  # nothing then waits for the first one's report
        await doomed.kill()
        await until(lambda: decode.gate.revoked["inlet"] and len(decode.runtime.held()) < 2)
        assert [held.peer for held in decode.runtime.held()] == [frozen.endpoint]

        frozen.thaw()
        await until(lambda: not decode.runtime.held())
        assert await is_served(frozen, decode)
        assert decode.paths == {WITH_WRITER}


async def test_with_isolation_a_frozen_writer_across_a_network_holds_only_slots(start):
    decode = await start(Kv(**SHAPE), path="tcp", isolation="always")
    async with remote("tcp") as child:
        receive = await child.stall_a_write(decode)
        receive.cancel()
        await receive.released()
        assert (decode.leased, decode.gate.revoked) == (0, {})
        assert [held.memory for held in decode.runtime.held()] == ["slot"]
        child.thaw()
        await until(lambda: not decode.runtime.held())
        assert decode.kv.written() == 0
        decode.assert_uses("tcp")


@pytest.mark.host_only
async def test_silence_ends_a_request_takes_back_shared_slots_and_a_thawed_peer_is_served(start):
    decode = await start(Kv(**SHAPE), peer_timeout=4)
    async with remote("local") as child:
        receive = await child.stall_a_write(decode)
        assert shared_bytes(child) > 0
        await fails(akv.PeerLostError, receive, "silent for 4 s")
        await receive.released()
        await until(lambda: shared_bytes(child) == 0)
        child.thaw()
        assert await is_served(child, decode)
        decode.assert_uses("local")


async def test_silence_frees_no_page_that_a_write_could_still_reach(start):
    decode = await start(Kv(**SHAPE), path="tcp", peer_timeout=4)
    async with remote("tcp") as child:
        receive = await child.stall_a_write(decode)
        await fails(akv.PeerLostError, receive, "silent for 4 s")
        await pause()
        assert not receive.is_released()
        child.thaw()
        await receive.released()
        assert await is_served(child, decode)
        decode.assert_uses("tcp")


async def test_a_killed_writer_fails_at_once_gives_its_pages_back_and_may_restart(start, path):
    decode = await start(Kv(**SHAPE), path=path, peer_timeout=600)
    async with remote(path, listen=free_address()) as child:
        receive = await child.stall_a_write(decode, timeout=None)
        waiting = decode.receive(child.ticket("waiting", 0), [], timeout=None)
        decode.assert_uses(path)
        await child.kill()
    for transfer in receive, waiting:
        await fails(akv.PeerLostError, transfer, "exited")
    await receive.released()
    if path == "tcp":  # the exit alone would leave socket buffers, which NIXL would store
        assert decode.gate.revoked["inlet"] == 1
    await until(lambda: decode.gate.revoked["inlet"])
    await fails(akv.SourceRestartedError, decode.receive(receive.ticket, timeout=None))

    async with remote(path, listen=child.endpoint.partition("#")[0]) as reborn:
        assert await is_served(reborn, decode, "stalled")


@pytest.mark.host_only
@pytest.mark.parametrize("ending", ["the request ends", "it restarts"])
async def test_a_killed_writer_in_another_pid_namespace_leaves_nothing_held(start, path, ending):
    decode = await start(Kv(**SHAPE), path=path, **DEFAULTS)
    async with remote(path, own_namespace=True, listen=free_address()) as child:
        receive = await child.stall_a_write(decode, timeout=None)
        decode.assert_uses(path)
        await child.kill()
    if ending == "it restarts":
        async with remote(path, listen=child.endpoint.partition("#")[0]) as reborn:
            await reborn.call("send", ticket=(fresh := reborn.ticket("stalled")))
            await decode.receive(fresh, other_pages(decode, fresh))
        await fails(akv.SourceRestartedError, receive)
    receive.cancel()

    await receive.released()

    assert (decode.leased, decode.runtime.held()) == (0, ())


async def test_a_writer_whose_exit_cannot_be_seen_maps_nothing_and_takes_the_network(start):
    gate = Gate(with_writer=True)
    decode = await start(Kv(**SHAPE), path="tcp", gate=gate, uses=["nixl"], **HASTY)
    async with remote("tcp", own_namespace=True, with_writer=True) as child:
        receive = await child.stall_a_write(decode)
        decode.assert_uses("tcp")
        await child.kill()
    receive.cancel()
    await receive.released()
    assert not decode.runtime.held()


@pytest.mark.host_only
@pytest.mark.parametrize(
    ("path", "settings", "name"),
    [
        ("local", {}, "shared-slots"),
        ("local", {"staging_bytes": 0}, "nixl"),  # where UCX, left to itself, would choose cma
        ("plain", {}, "tcp"),
    ],
    ids=["shared-slots", "nixl", "tcp"],
)
async def test_a_receivers_successor_with_its_process_id_is_never_written(path, settings, name):
    async with pid_namespace() as start:
        sender = await start(100, path, **settings)
        first = await start(200, path, listen=(address := free_address()), **settings)
        await sender.call("freeze_at_next_write")
        await first.call("receive", ticket=(ticket := sender.ticket("late")))
        old = await first.call("facts")
        sender.tell("send", ticket=ticket)
        await until(lambda: sender.frozen)
        await first.kill()
        successor = await start(200, path, listen=address, **settings)

        sender.thaw()
        await sender.answer()
        await sender.call("at_gate")  # which is open, so the write has gone on
        await sender.call("cancel")
        assert isinstance(await sender.call("outcome"), akv.AkvError)

        new = await successor.call("facts")
        assert (new.pid, new.address, new.written) == (old.pid, old.address, 0)
        assert (await sender.call("facts")).writes[0][0] == name
        await successor.call("receive", ticket=(again := sender.ticket("again")))
        await sender.call("send", ticket=again)
        assert await successor.call("received")


@pytest.fixture
async def across(path):
    """A sender and a receiver with default settings, in network namespaces of their own."""
    try:
        network = Network(2)
    except UnavailableError as error:
        pytest.skip(f"this machine does not allow network namespaces: {error}")
    async with AsyncExitStack() as stack:
        stack.enter_context(closing(network))
        pair = [
            await stack.enter_async_context(
                remote(path, network=namespace, listen=network.address(number), **network.options)
            )
            for number, namespace in enumerate(network.namespaces)
        ]
        yield network, *pair


async def halfway(sender, receiver):
    """Start a long transfer, whose third write waits at the sender's gate."""
    await receiver.call("receive", ticket=(ticket := sender.ticket("long", LONG)), timeout=100)
    await sender.call("gate", action="shut", after=2)
    await sender.call("send", ticket=ticket, timeout=100)
    await sender.call("at_gate")


async def has_succeeded(sender, receiver, path):
    assert [await each.call("outcome") for each in (sender, receiver)] == [None, None]
    assert {name for name, _ in (await sender.call("facts")).writes} == {name_of(path)}
    return await receiver.call("received")


@pytest.mark.parametrize("path", NETWORKS)
async def test_a_link_that_is_unplugged_and_comes_back_costs_only_time(across, path):
    network, sender, receiver = across
    await halfway(sender, receiver)
    network.cut(0, carrier=False)
    await sender.call("gate", action="open")
    await asyncio.sleep(1.2)  # longer than the fence timeout
    assert (await receiver.call("facts")).written < Kv(**SHAPE).bytes_of(LONG)
    network.mend(0)
    assert await has_succeeded(sender, receiver, path)


@pytest.mark.parametrize("path", NETWORKS)
async def test_a_data_link_that_is_cut_until_its_connections_die_costs_only_time(across, path):
    network, sender, receiver = across
    await sender.call("tire_tcp")
    await halfway(sender, receiver)
    network.cut_data(0)
    await sender.call("gate", action="open")
    while not (await sender.call("facts")).revoked["outlet"]:  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    await asyncio.sleep(1)  # for some new connections to fail too
    network.mend_data(0)
    assert await has_succeeded(sender, receiver, path)
    assert (await receiver.call("facts")).grants > 1


async def test_a_write_to_a_frozen_receiver_gives_its_pages_back_and_never_succeeds(start, path):
    prefill = await start(Kv(**SHAPE), path=path, **HASTY)
    async with remote(path, stage_below=0) as child:
        ticket = prefill.ticket(tokens=LONG)
        await child.call("receive", ticket=ticket)
        prefill.gate.shut()
        send = prefill.send(ticket)
        await prefill.gate.reached.wait()
        await child.freeze()
        prefill.gate.open()
        prefill.assert_uses(path)

        await fails(TimeoutError, asyncio.wait_for(send, 0.3))
        reasons = [held.missing for held in prefill.runtime.held()]
        await send.released()
        await until(lambda: not prefill.runtime.held())

        if name_of(path) == "shared-slots":  # no write to those waits for the receiver
            assert not prefill.gate.revoked
        elif path in NETWORKS:
            assert "the end of the write for grant" in reasons[0]
            assert prefill.gate.revoked["outlet"] == 1
        child.thaw()
        assert isinstance(await child.call("outcome"), akv.TransferCancelledError)
        await child.call("receive", ticket=(again := prefill.ticket(attempt=1)))
        await prefill.send(again)
        assert await child.call("received")


async def test_a_killed_receiver_gives_every_source_back_and_others_are_served(start, path):
    prefill, healthy = [await start(Kv(**SHAPE), path=path, **HASTY) for _ in range(2)]
    async with remote(path, stage_below=0) as child:
        tables = {
            prefill.ticket(str(first), 30 * 16): [*range(first, first + 30)]
            for first in range(0, 240, 30)
        }
        for ticket, pages in tables.items():
            await child.call("receive", ticket=ticket, pages=pages)
        await child.call("deafen")
        sends = [prefill.send(ticket, pages) for ticket, pages in tables.items()]
        await until(lambda: prefill.gate.writes)
        await pause()
        prefill.assert_uses(path)
        await child.kill()

    for send in sends:
        await fails(akv.PeerLostError, send)
        await send.released()
    submitted = sum(write.size for write in prefill.gate.writes)
    assert submitted < prefill.kv.bytes_of(240 * 16)  # the rest waited, and was never submitted
    fine = prefill.ticket("fine", tokens=16)
    await asyncio.gather(prefill.send(fine, [100]), healthy.receive(fine))
    assert healthy.holds(fine)


async def start_mapping(start, **settings):
    """Start a writer whose receivers get their slots back only by its report, since it lives on."""
    return await start(Kv(**SHAPE), path="plain", gate=Gate(with_writer=True), **settings)


async def test_a_sender_that_closes_in_a_living_process_leaves_a_frozen_receiver_its_reports(start):
    prefill = await start_mapping(start, fence_timeout=0.3)
    async with remote("plain", with_writer=True) as child:
        await child.call("receive", ticket=(ticket := prefill.ticket(tokens=4)), timeout=None)
        prefill.gate.shut()
        send = prefill.send(ticket)
        await prefill.gate.reached.wait()
        await child.freeze()
        assert prefill.paths == {WITH_WRITER}

        await prefill.runtime.__aexit__(None, None, None)

        assert send.is_released()
        child.thaw()
        await child.call("released")


async def test_a_sender_that_gives_up_and_then_closes_leaves_a_frozen_receiver_its_reports(start):
    prefill = await start_mapping(start, peer_timeout=5)
    async with remote("plain", with_writer=True) as child:
        await child.call("receive", ticket=(other := prefill.ticket("other", 1)), pages=[255])
        await child.call("receive", ticket=(ticket := prefill.ticket(tokens=4)), timeout=None)
        prefill.gate.shut()
        send = prefill.send(ticket)
        await prefill.gate.reached.wait()
        await child.freeze()
        assert prefill.paths == {WITH_WRITER}
        prefill.send(other, [255])  # its offer is repeated, and the report queues behind it
        await asyncio.sleep(1)
        prefill.gate.open()
        await send.released()
        await until(lambda: prefill.runtime._lifetime.peers._driver.core.quiet)

        await prefill.runtime.__aexit__(None, None, None)

        child.thaw()
        await child.call("released")


async def test_a_report_that_is_made_after_the_drain_still_reaches_a_frozen_receiver(
    start, monkeypatch
):
    async def drain_then_finish_the_write(service, driver):
        with driver.step() as core:
            core.close()
        await asyncio.sleep(1)  # its goodbye is repeated, and the report queues behind that
        prefill.gate.open()
        await send.released()
        await until(lambda: not prefill.runtime.held())

    prefill = await start_mapping(start)
    async with remote("plain", with_writer=True) as child:
        await child.call("receive", ticket=(ticket := prefill.ticket(tokens=4)), timeout=None)
        prefill.gate.shut()
        send = prefill.send(ticket)
        await prefill.gate.reached.wait()
        await child.freeze()
        assert prefill.paths == {WITH_WRITER}
        monkeypatch.setattr(
            "akv.runtime.peers.service.PeerService._end_transfers", drain_then_finish_the_write
        )

        await prefill.runtime.__aexit__(None, None, None)

        child.thaw()
        await child.call("released")


async def test_an_idle_runtime_neither_polls_its_transport_nor_spins_its_loop(
    start, path, monkeypatch
):
    prefill, decode = await start(path=path), await start(path=path)
    ticket, calls = prefill.ticket(), Counter()
    await asyncio.gather(prefill.send(ticket), decode.receive(ticket))
    for name, kind in {
        "akv_nixl.agent.Agent.progress": "nixl",
        "akv_nixl.agent.Agent.check": "nixl",
        "akv.copy.sender.SendEngine.advance": "rounds",
        "akv.copy.receiver.ReceiveEngine.advance": "rounds",
        "akv.protocol.core.Core.fire_timer": "loop",
        "akv.protocol.core.Core.advance": "loop",
    }.items():
        original = pkgutil.resolve_name(name)

        def counted(*arguments, kind=kind, original=original):
            calls[kind] += 1
            return original(*arguments)

        monkeypatch.setattr(name, counted)
    with pytest.raises(akv.TransferTimeoutError):
        await decode.receive(prefill.ticket("waits for prefill"), timeout=1)
    assert calls["nixl"] <= 2  # one may have been about to start; naps alone would make 100
    assert calls["rounds"] < 10  # a grant may go with the claim, and then has to be stopped
    assert 0 < calls["loop"] < 40  # the claim, its acknowledgement and its deadline
    decode.assert_uses(path)
