"""Rotation, budgets and spare slots: one peer's failure is that peer's alone."""

import asyncio

import pytest

import akv
from tests.support.caches import Kv
from tests.support.gate import WITH_WRITER, Gate
from tests.support.workers import (
    fails,
    fails_and_is_released,
    name_of,
    pause,
    round_trip,
    stall,
    until,
)

HASTY = {"fence_timeout": 0.05}
SLOT = 4096
PAGE = Kv().cache.page_bytes


async def is_served(prefill, decode, key, pages, tokens=20):
    ticket = prefill.ticket(key, tokens)
    await asyncio.gather(prefill.send(ticket, salt=9), decode.receive(ticket, pages))
    return decode.kv.holds(pages, tokens, salt=9)


def held_bytes(worker):
    return sum(held.bytes for held in worker.runtime.held())


async def test_one_rotation_serves_every_peer_that_needs_it(start):
    decode = await start(path="tcp", **HASTY)
    writers = [await start(path="tcp", gate=Gate(), **HASTY) for _ in range(3)]
    receives = [
        (await stall(writer, decode, tokens=8, pages=[page]))[1]
        for page, writer in enumerate(writers)
    ]
    for receive in receives:
        receive.cancel()
        await pause()  # the first starts the rotation, which waits for the others' healthy writes
    await asyncio.gather(*(receive.released() for receive in receives))
    assert decode.gate.revoked["inlet"] == 1
    decode.assert_uses("tcp")


@pytest.mark.parametrize("side", ["sender", "receiver"])
async def test_healthy_transfers_carry_on_through_a_rotation(start, path, side):
    here = await start(Kv(pages=600), path=path, gate=Gate(), **HASTY)
    failing = await start(path=path, gate=Gate(), **HASTY)
    healthy = await start(Kv(pages=600), path=path, gate=Gate())
    sender, receiver = (here, healthy) if side == "sender" else (healthy, here)
    await round_trip(receiver, sender)
    pair = (here, failing) if side == "sender" else (failing, here)
    pair[0].gate.fail_once(OSError("link down"))

    async def stream(first):
        pages, rounds = [*range(first, first + (3 if first % 200 else 50))], 0
        while not released.done() or rounds < 2:
            ticket = sender.ticket(str(first), 8 * len(pages), attempt=rounds)
            await asyncio.gather(
                sender.send(ticket, pages, rounds), receiver.receive(ticket, pages)
            )
            assert receiver.kv.holds(pages, ticket.tokens, rounds)
            rounds += 1

    ticket = pair[0].ticket("struck", 8)
    struck = pair[0].send(ticket, [0]), pair[1].receive(ticket, [0])
    await pair[0].gate.reached.wait()
    released = asyncio.gather(*(transfer.released() for transfer in struck))
    await asyncio.gather(*map(stream, (100, 200, 300, 400)))

    await asyncio.gather(*struck)  # its write was granted again
    assert pair[1].kv.holds([0], 8)
    await until(lambda: here.gate.revoked["outlet" if side == "sender" else "inlet"])
    here.assert_uses(path)


async def test_a_rotation_waits_for_a_slow_healthy_write(start):
    decode = await start(path="tcp", **HASTY)
    failing, slow = [await start(path="tcp", gate=Gate(), **HASTY) for _ in range(2)]
    send, receive = await stall(slow, decode, pages=[0, 1, 2])
    _, doomed = await stall(failing, decode, pages=[3, 4, 5])
    doomed.cancel()
    assert await is_served(await start(path="tcp"), decode, "new work", [6, 7, 8])
    await pause()
    assert (doomed.is_released(), decode.gate.revoked["inlet"]) == (False, 0)

    slow.gate.open()
    await asyncio.gather(send, receive, doomed.released())

    assert decode.kv.holds([0, 1, 2], 20)


async def test_a_rotation_cuts_off_a_write_that_makes_no_progress_and_grants_it_again(start):
    decode = await start(path="tcp", rotation_timeout=0.05, **HASTY)
    failing, stuck = [await start(path="tcp", gate=Gate(), **HASTY) for _ in range(2)]
    send, receive = await stall(stuck, decode, pages=[0, 1, 2], timeout=None)
    _, doomed = await stall(failing, decode, pages=[3, 4, 5])
    doomed.cancel()
    await doomed.released()
    await until(lambda: len(stuck.gate.writes) == 2)
    assert not receive.done()

    stuck.gate.open()
    await asyncio.gather(send, receive)

    assert decode.kv.holds([0, 1, 2], 20)
    assert decode.kv.poisoned([3, 4, 5])
    assert len({write.chunks[0].grant for write in stuck.gate.writes}) > 1


@pytest.mark.parametrize("path", [pytest.param("local", marks=pytest.mark.host_only), "plain"])
async def test_revoking_a_write_that_has_an_inlet_of_its_own_disturbs_no_other(start, path):
    decode = await start(path=path, rotation_timeout=0.05, **HASTY)
    failing, slow = [await start(path=path, gate=Gate()) for _ in range(2)]
    transfers = await stall(slow, decode, pages=[0, 1, 2])
    _, doomed = await stall(failing, decode, pages=[3, 4, 5])
    doomed.cancel()
    await doomed.released()
    slow.gate.open()
    await asyncio.gather(*transfers)
    assert (len(slow.gate.writes), decode.runtime.statistics().rotations) == (1, 0)
    assert decode.kv.holds([0, 1, 2], 20)


async def test_a_peer_that_cannot_be_reached_starts_no_rotation(start):
    prefill, decode = [await start(path="tcp", gate=Gate()) for _ in range(2)]
    prefill.gate.connect_error = OSError("no route")
    await fails(akv.TransportError, decode.receive(prefill.ticket()), "no route")
    await pause()
    assert not prefill.gate.revoked + decode.gate.revoked


async def test_an_agent_that_is_still_referenced_proves_nothing(start, caplog):
    prefill, decode = [await start(path="tcp", gate=Gate(), **HASTY) for _ in range(2)]
    _, receive = await stall(prefill, decode)
    references = [inlet._agent._agent for inlet in decode.gate.inlets]
    receive.cancel()
    await until(lambda: "is still referenced" in caplog.text)
    assert not receive.is_released()
    references.clear()
    await receive.released()


async def test_a_peer_gets_no_grant_past_its_budget_and_others_do(start):
    prefill = await start(path="tcp")
    decode = await start(path="tcp", staging_bytes=0, peer_quarantine_bytes=4 * PAGE)
    _, first = await stall(prefill, decode, pages=[0, 1, 2])
    first.cancel()
    prefill.send(ticket := prefill.ticket("second"))
    second = decode.receive(ticket, [3, 4, 5])

    assert await is_served(await start(path="tcp", gate=Gate()), decode, "other", [6, 7, 8])
    assert (len(prefill.gate.writes), held_bytes(decode)) == (1, 3 * PAGE)
    prefill.gate.open()
    await second


async def test_many_stalled_peers_stay_within_the_overall_budget_and_the_rest_are_staged(start):
    budget = 6 * PAGE + 4 * SLOT
    staging = {"slot_bytes": SLOT, "staging_bytes": 8 * SLOT}
    decode = await start(path="tcp", quarantine_bytes=budget, **staging)
    for number in range(3):
        pages = [*range(3 * number, 3 * number + 3)]
        _, receive = await stall(await start(path="tcp", gate=Gate()), decode, pages=pages)
        receive.cancel()
    await receive.released()  # the last was staged

    memory = [held.memory for held in decode.runtime.held()]
    assert (memory.count("pages"), decode.leased) == (2, 6)
    assert "slot" in memory
    assert held_bytes(decode) <= budget
    assert await is_served(await start(path="tcp", gate=Gate()), decode, "other", [20, 21, 22])


async def test_a_receive_larger_than_the_budget_is_staged_or_refused(start, gate):
    prefill = await start(path="tcp")
    decode = await start(path="tcp", peer_quarantine_bytes=SLOT, slot_bytes=SLOT)
    assert await is_served(prefill, decode, "staged", [0, 1, 2])
    assert {write.staged for write in gate.writes} == {True}

    decode = await start(path="tcp", peer_quarantine_bytes=SLOT, staging_bytes=0)
    receive = decode.receive(prefill.ticket())
    await round_trip(decode, prefill)
    for transfer in prefill.send(prefill.ticket(), claim_timeout=0), receive:
        await fails(akv.ConfigError, transfer, "6144 bytes exceed the receiver's quarantine budget")


@pytest.mark.parametrize("spares", [0, 3])
async def test_quarantined_slots_are_replaced_while_there_are_spares(start, spares):
    staging = {"slot_bytes": SLOT, "staging_bytes": 2 * SLOT, "spare_bytes": spares * SLOT}
    decode = await start(path="tcp", isolation="always", **staging)
    healthy = await start(path="tcp", gate=Gate())
    stalled = [await start(path="tcp", gate=Gate()) for _ in range(max(spares, 1))]
    for writer in stalled:
        (receive := (await stall(writer, decode))[1]).cancel()
        await receive.released()
    assert (held_bytes(decode), decode.leased) == (len(stalled) * SLOT, 0)

    served = asyncio.ensure_future(is_served(healthy, decode, "other", [0, 1, 2]))
    if not spares:  # isolation never falls back to granting pages
        await pause()
        assert not healthy.gate.writes
        stalled[0].gate.open()
    assert await served


async def test_a_slot_is_replaced_even_while_its_request_is_open(start):
    staging = {"slot_bytes": SLOT, "staging_bytes": 2 * SLOT}
    decode = await start(path="tcp", isolation="always", **staging, **HASTY)
    slow = await start(path="tcp", gate=Gate())
    _, stuck = await stall(slow, decode, pages=[3, 4, 5], timeout=None)
    assert await is_served(await start(path="tcp", gate=Gate()), decode, "other", [0, 1, 2])
    slow.gate.open()
    await stuck


@pytest.mark.host_only
async def test_stalled_writers_on_this_host_use_up_neither_budget_nor_others_slots(start):
    staging = {"slot_bytes": SLOT, "staging_bytes": 2 * SLOT, "spare_bytes": 0}
    decode = await start(quarantine_bytes=SLOT, **staging)
    stalled = [await stall(await start(gate=Gate()), decode, pages=[n], tokens=8) for n in range(3)]
    assert await is_served(await start(gate=Gate()), decode, "other", [20, 21, 22])
    for _, receive in stalled:
        receive.cancel()
        await receive.released()
    assert (held_bytes(decode), decode.leased, decode.paths) == (0, 0, {"shared-slots"})


@pytest.mark.host_only
@pytest.mark.parametrize("isolation", ["off", "when_needed", "always"])
@pytest.mark.parametrize(
    ("path", "with_writer", "exposes"),
    [("local", False, False), ("tcp", True, False), ("tcp", False, True), ("plain", False, True)],
    ids=["shared-slots", WITH_WRITER, "nixl", "tcp"],
)
async def test_pages_are_exposed_only_where_the_receiver_can_revoke_alone(
    start, path, with_writer, exposes, isolation
):
    prefill = await start(path=path, gate=(gate := Gate(with_writer=with_writer)))
    decode = await start(path=path, gate=gate, isolation=isolation, stage_below=0)
    assert await is_served(prefill, decode, "req", [0, 1, 2])
    name, staged = WITH_WRITER if with_writer else name_of(path), isolation == "always"
    assert {(write.path, write.staged) for write in gate.writes} == {(name, staged or not exposes)}


@pytest.mark.host_only
@pytest.mark.parametrize(
    ("setting", "config", "name"),
    [("tcp,cuda", "", "nixl"), ("all", "TLS=tcp", "shared-slots"), ("^sm", "", "nixl")],
)
async def test_the_environment_decides_the_path_and_each_can_be_revoked(
    start, monkeypatch, setting, config, name
):
    monkeypatch.setenv("UCX_TLS", setting)
    options = {"transport_options": {"engine_config": config}, "uses": [name]}
    prefill, decode = await start(**options), await start(**options, **HASTY)
    _, receive = await stall(prefill, decode)
    assert decode.paths == {name}
    receive.cancel()
    await receive.released()
    assert not decode.runtime.held()


async def test_confirm_dead_takes_only_another_incarnation(prefill, decode):
    for name in prefill.runtime.address, 4242, "", None:
        with pytest.raises(akv.ConfigError, match="names no incarnation"):
            decode.runtime.confirm_dead(name)
    with pytest.raises(akv.ConfigError, match="is this runtime"):
        decode.runtime.confirm_dead(decode.runtime.endpoint)
    decode.runtime.confirm_dead("0" * 16)
    await round_trip(decode, prefill)


async def test_a_peer_that_is_confirmed_dead_is_not_served_again(start):
    prefill, decode = await start(**HASTY), await start(**HASTY)
    waiting = decode.receive(prefill.ticket(), timeout=None)
    await round_trip(decode, prefill)
    decode.runtime.confirm_dead(prefill.runtime.endpoint.partition("#")[2])
    await fails_and_is_released(akv.PeerLostError, waiting, "confirmed dead")
    await fails(akv.SourceRestartedError, decode.receive(prefill.ticket()), "has exited")
    await fails(akv.PeerLostError, prefill.receive(decode.ticket()), "is dead")
