"""Orders of events that other systems get wrong, each forced on real sockets and transports."""

import asyncio
import os
import signal
import subprocess
from pathlib import Path

import msgspec
import pytest

import akv
from akv.protocol.messages import (
    Batch,
    ConnectedMessage,
    ConnectMessage,
    FenceMessage,
    GrantMessage,
    OfferMessage,
    ReportMessage,
    WriteResult,
)
from akv.protocol.wire import decode as decode_packet
from akv.runtime.peers import processes, service
from tests.support.caches import Kv
from tests.support.gate import Gate
from tests.support.ports import free_ports, reset_on_close
from tests.support.remote import SHAPE, remote
from tests.support.tap import Tap, kinds_in
from tests.support.workers import fails, free_address, name_of, pause, round_trip, stall, until

HASTY = {"fence_timeout": 0.05}


@pytest.fixture
async def stages(start):
    """Two writers of one ticket, each behind a gate of its own."""
    return [await start(Kv(layers=1, first_layer=n), path="tcp", gate=Gate()) for n in range(2)]


def joint_ticket(stages):
    return akv.Ticket("req", source=[stage.runtime.endpoint for stage in stages], tokens=20)


def session_of(sender):
    (session,) = sender.runtime._lifetime.peers._driver.core._sender_sessions.sessions.values()
    return session


def forge(sender, message):
    with sender.runtime._lifetime.peers._driver.step():
        session_of(sender).post(message)


async def is_served(prefill, decode, attempt=1):
    ticket = prefill.ticket(attempt=attempt)
    await asyncio.gather(prefill.send(ticket, salt=attempt), decode.receive(ticket))
    return decode.holds(ticket, salt=attempt)


async def only_held_for(decode, writer):
    """A grant that has been reported stays held until the copy thread has ended its job too."""
    await until(lambda: all(held.peer == writer.runtime.endpoint for held in decode.runtime.held()))
    await pause()
    assert [held.peer for held in decode.runtime.held()] == [writer.runtime.endpoint]


async def test_one_writer_fails_while_its_sibling_still_writes(start, stages):
    (failing, slow), decode, ticket = stages, await start(path="tcp"), joint_ticket(stages)
    failing.gate.shut(), slow.gate.shut()
    failed, _, receive = failing.send(ticket), slow.send(ticket), decode.receive(ticket)
    await asyncio.gather(failing.gate.reached.wait(), slow.gate.reached.wait())

    failed.cancel()
    await fails(akv.TransferCancelledError, receive)
    failing.gate.open()
    await failed.released()
    await round_trip(decode, failing)

    await only_held_for(decode, slow)
    assert decode.leased == 3
    slow.gate.open()
    await receive.released()


async def test_revoking_one_writer_proves_nothing_of_a_sibling_that_has_mapped_its_slots(start):
    failing, slow, decode = [
        await start(kv, path="tcp", gate=Gate(with_writer=True), **settings)
        for kv, settings in [
            (Kv(layers=1), HASTY),
            (Kv(layers=1, first_layer=1), {}),
            (Kv(), HASTY | {"rotation_timeout": 0.05}),
        ]
    ]
    ticket = joint_ticket([failing, slow])
    failing.gate.shut(), slow.gate.shut()
    failed, _, receive = failing.send(ticket), slow.send(ticket), decode.receive(ticket)
    await asyncio.gather(failing.gate.reached.wait(), slow.gate.reached.wait())

    failed.cancel()
    await fails(akv.TransferCancelledError, receive)
    await receive.released()
    await until(lambda: decode.gate.revoked["inlet"] and len(decode.runtime.held()) < 2)

    (held,) = decode.runtime.held()
    assert (held.peer, held.memory, decode.leased) == (slow.runtime.endpoint, "slot", 0)
    slow.gate.open()
    await until(lambda: not decode.runtime.held())
    assert decode.kv.written() == 0


@pytest.mark.parametrize("path", ["tcp", "plain"])  # on shared slots, a claim carries its grant
async def test_a_receive_is_cancelled_before_publication_and_nothing_is_ever_published(
    pair, path, gate
):
    prefill, decode = await pair(path)
    ticket, offers, grants = prefill.ticket(), Tap(prefill), Tap(decode)
    offers.hold(OfferMessage)
    send, receive = prefill.send(ticket), decode.receive(ticket)
    await until(lambda: offers.held)

    receive.cancel()

    assert receive.is_released()
    offers.lift(), offers.replay(offers.held)
    await fails(akv.TransferCancelledError, send)
    await round_trip(decode, prefill)
    assert (grants.let_pass(GrantMessage), gate.allowed, gate.writes) == (False, [], [])


async def test_a_fence_overtakes_the_grant_it_names(pair, gate):
    prefill, decode = await pair("tcp")
    ticket, tap = prefill.ticket(), Tap(decode)
    send, receive = prefill.send(ticket), decode.receive(ticket)

    def cancel_behind_the_grant(to, data):
        if GrantMessage in kinds_in(data):
            asyncio.get_running_loop().call_soon(receive.cancel)
            return True
        return False

    tap.holds = cancel_behind_the_grant
    await until(lambda: tap.let_pass(FenceMessage))
    await pause()
    assert (receive.is_released(), gate.writes) == (False, [])

    tap.lift(), tap.replay(tap.held)
    await asyncio.gather(receive.released(), send.released())

    decode.kv.poison(decode.table(ticket))
    tap.replay(tap.held)
    await round_trip(decode, prefill)
    assert decode.kv.written() == 0
    assert len(gate.writes) <= 1


def listening_ports():
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    return {int(row[1].split(":")[1], 16) for row in rows if row[3] == "0A"}


async def on_two_ports(start):
    """One agent receives and none sends, so every other rotation takes the same port."""
    ports = set(free_ports(2))
    config = {"engine_config": f"TLS=tcp,TCP_PORT_RANGE={min(ports)}-{max(ports)}"}
    decode = await start(path="tcp", transport_options=config, gate=Gate(), **HASTY)
    return decode, lambda: ports & listening_ports()


async def rotate(decode):
    before = decode.gate.revoked["inlet"]
    with decode.runtime._lifetime.peers._driver.step() as core:
        core.renew()
    await until(lambda: decode.gate.revoked["inlet"] > before)


@pytest.mark.parametrize(
    "case", ["local", "plain", "tcp", "tcp, and a new agent has the old one's port"]
)
async def test_a_delayed_grant_arrives_after_it_has_been_revoked(start, case):
    path, retaken = case.partition(",")[0], "port" in case
    prefill = await start(path=path, gate=Gate(), **HASTY)
    decode, ports = await on_two_ports(start) if retaken else (await start(path=path, **HASTY), set)
    await round_trip(decode, prefill)
    first_ports, ticket, tap = ports(), prefill.ticket(), Tap(decode)
    if retaken:
        reset_on_close(first_ports)
    tap.holds = lambda to, data: bool(decode.gate.allowed)
    send, receive = prefill.send(ticket), decode.receive(ticket)
    await until(lambda: tap.held)
    receive.cancel()
    await receive.released()
    if retaken:
        assert ports() != first_ports
        await rotate(decode)
        assert (len(first_ports), ports()) == (1, first_ports)

    answers = Tap(prefill)
    tap.replay(tap.held[:1])
    await until(lambda: answers.let_pass(ReportMessage))
    tap.lift(), tap.replay(tap.held)
    await fails(akv.TransferCancelledError, send)
    await send.released()

    await round_trip(decode, prefill)
    assert (len(prefill.gate.writes), decode.kv.written()) == (1, 0)
    assert await is_served(prefill, decode)
    decode.assert_uses(path)


async def test_a_delayed_probe_lands_in_the_agent_that_has_taken_the_port_and_earns_no_grant(start):
    prefill, (decode, ports) = await start(path="tcp"), await on_two_ports(start)
    ticket, tap, answers = prefill.ticket(), Tap(decode), Tap(prefill)
    tap.hold(ConnectMessage)
    send, receive = prefill.send(ticket), decode.receive(ticket)
    await until(lambda: tap.held)
    first_ports = ports()
    await rotate(decode)
    await rotate(decode)
    assert (len(first_ports), ports()) == (1, first_ports)

    tap.replay(tap.held[:1])
    await until(lambda: answers.let_pass(ConnectedMessage))
    await pause()

    assert (decode.gate.allowed, receive.done()) == ([], False)
    tap.lift()
    await asyncio.gather(send, receive)


async def test_a_done_report_is_lost(pair, path):
    prefill, decode = await pair(path)
    ticket, tap = prefill.ticket(), Tap(prefill)
    tap.hold(ReportMessage)
    send, receive = prefill.send(ticket), decode.receive(ticket)
    await until(lambda: tap.held)
    if path != "local":  # there, it is the report that has a small job's slot emptied
        await until(lambda: decode.holds(ticket))
    await pause()
    assert (receive.done(), decode.leased) == (False, 3)
    tap.lift()
    await asyncio.gather(send, receive)
    assert (decode.holds(ticket), len(prefill.gate.writes)) == (True, 1)


@pytest.mark.parametrize("path", ["tcp", "plain"])
async def test_a_receive_succeeds_only_once_its_bytes_are_placed_whatever_is_reported(start, path):
    prefill, decode = await start(path=path), await start(path=path)
    ticket, tap = prefill.ticket(), Tap(prefill)
    await round_trip(decode, prefill)
    decode.gate.deafen()
    send, receive = prefill.send(ticket), decode.receive(ticket)
    await prefill.gate.reached.wait()
    await pause()  # the socket has room for all of it

    if path == "plain":  # a write is done once the kernel has it, so its report comes first
        await until(lambda: tap.let_pass(ReportMessage))
        await round_trip(decode, prefill)
    assert tap.let_pass(ReportMessage) == (path == "plain")
    assert (receive.done(), decode.kv.written()) == (False, 0)
    decode.gate.open()
    await asyncio.gather(send, receive)
    assert decode.holds(ticket)


async def test_a_page_shared_by_two_sends_is_released_by_one(pair, gate):
    prefill, decode = await pair("tcp")
    pool = akv.PagePool(prefill.kv.cache)
    pages = await pool.allocate(tokens=64 * 8)
    slow, _ = await stall(prefill, decode, source=[0, 1, 2])
    quick = prefill.runtime.send(prefill.ticket("shares a prefix"), [0, 1, 3])
    pool.free(pages)
    slow.cancel(), quick.cancel()

    assert (quick.is_released(), slow.is_released()) == (True, False)
    assert (pool.free_pages, await pool.allocate(tokens=8)) == (61, [3])
    gate.open()
    assert await pool.allocate(tokens=63 * 8) == [0, 1, 2, *range(4, 64)]


async def test_a_retry_tries_to_receive_into_quarantined_pages(pair, gate):
    prefill, decode = await pair("tcp")
    _, receive = await stall(prefill, decode, pages=[0, 1, 2])
    receive.cancel()
    retry = prefill.ticket(attempt=1)
    with pytest.raises(akv.PageBusyError, match="page 2 is already being written"):
        decode.receive(retry, [5, 4, 2])
    assert decode.leased == 3
    gate.open()
    await receive.released()
    await asyncio.gather(prefill.send(retry, [7, 8, 9], salt=1), decode.receive(retry, [5, 4, 2]))
    assert decode.kv.holds([5, 4, 2], 20, salt=1)


@pytest.mark.parametrize("differs", ["namespace", "started", None])
async def test_a_peers_process_id_belongs_to_another_pid_namespace(start, monkeypatch, differs):
    """The peer gives the number of a bystander, which exits. `None` shows that it is noticed."""
    uses = ["nixl"] if differs and name_of("local") == "cuda-ipc" else None  # it needs to see exits
    decode = await start(uses=uses)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:  # noqa: ASYNC220
        fields = {"pid": bystander.pid, "started": processes._start_time(str(bystander.pid))}
        fields |= {"namespace": {"namespace": "pid:[1]"}, "started": {"started": 1}, None: {}}[
            differs
        ]
        process = msgspec.structs.replace(processes.this_process(), **fields)
        monkeypatch.setattr(service, "this_process", lambda: process)
        prefill = await start(uses=uses, **HASTY)  # a peer that thinks it dead says no goodbye
        _, receive = await stall(prefill, decode)
    if differs is None:
        await fails(akv.PeerLostError, receive, "exited")
    else:
        await pause()
        assert not receive.done()
        prefill.gate.open()
        await receive


async def test_publication_fails_for_one_writer_after_it_succeeded_for_another(start, stages):
    decode = await start(path="tcp")
    ticket, tap, unreached = joint_ticket(stages), Tap(decode), stages[1].runtime.address

    def fail_halfway(to, data):
        if to == unreached and decode.gate.allowed:
            tap.held.append((to, data))
            raise OSError("no buffer space")

    await decode.runtime.connect(ticket.source)
    tap.holds = fail_halfway
    sends, receive = [stage.send(ticket) for stage in stages], decode.receive(ticket)
    await until(lambda: len(decode.gate.allowed) == 2 and decode.kv.written())
    receive.cancel()
    await sends[0].released()
    await round_trip(decode, stages[0])

    # For all that the receiver knows, the grant got out.
    await only_held_for(decode, stages[1])
    tap.lift()
    await receive.released()


async def test_a_report_comes_from_a_writer_that_holds_no_grant(start, prefill, decode):
    impostor = await start()
    innocent = decode.receive(impostor.ticket(tokens=0), [])
    await round_trip(decode, impostor)
    _, receive = await stall(prefill, decode)

    forge(impostor, ReportMessage(decode.gate.allowed[-1], WriteResult.DONE))

    await fails(akv.ProtocolError, innocent, "not its own")
    assert (receive.done(), decode.leased) == (False, 3)
    prefill.gate.open()
    await receive
    assert decode.holds(receive.ticket)


async def test_a_report_is_not_final(start):
    prefill, decode = await start(path="tcp", **HASTY), await start(path="tcp", gate=Gate())
    decode.gate.close_error = OSError("not yet")
    send, receive = await stall(prefill, decode)
    send.cancel()
    await send.released()  # revoked, which says nothing of the bytes that the network has
    await until(lambda: "carried grant" in "".join(map(str, decode.runtime.held())))
    await pause()

    assert not receive.is_released()
    decode.gate.close_error = None
    await receive.released()


async def test_every_message_is_duplicated(pair, path, gate):
    prefill, decode = await pair(path)
    for worker in prefill, decode:
        Tap(worker).copies = 3
    assert await is_served(prefill, decode)
    assert len(gate.writes) == 1
    send, receive = await stall(prefill, decode)
    receive.cancel()
    await fails(akv.TransferCancelledError, send)
    gate.open()
    await asyncio.gather(send.released(), receive.released())
    assert len(gate.writes) == 2


async def test_every_message_is_delayed_past_its_attempt(pair, path, gate):
    prefill, decode = await pair(path)
    taps = Tap(prefill), Tap(decode)
    assert await is_served(prefill, decode, attempt=1)
    send, receive = await stall(prefill, decode, attempt=2)
    receive.cancel(), gate.open()
    await asyncio.gather(send.released(), receive.released())
    earlier = [list(tap.passed) for tap in taps]
    decode.kv.poison(decode.table(send.ticket))

    send, receive = await stall(prefill, decode, attempt=3, salt=3)
    for tap, packets in zip(taps, earlier, strict=True):
        tap.replay(packets), tap.replay(reversed(packets))
    await round_trip(decode, prefill)

    assert (send.done(), receive.done(), len(gate.writes)) == (False, False, 3)
    gate.open()
    await asyncio.gather(send, receive)
    assert decode.holds(send.ticket, salt=3)


@pytest.mark.parametrize("restarted", ["sender", "receiver"])
async def test_every_message_comes_from_an_earlier_incarnation(start, gate, restarted):
    workers = {role: await start(listen=free_address()) for role in ("sender", "receiver")}
    old, tap = workers[restarted], Tap(workers[restarted])
    assert await is_served(*workers.values())
    await old.runtime.__aexit__(None, None, None)
    workers[restarted] = await start(listen=old.runtime.address)
    new = Tap(workers[restarted])
    send, receive = await stall(*workers.values(), attempt=1 + (restarted == "receiver"), salt=2)

    new.replay((new.passed[-1][0], data) for _, data in tap.passed)
    await round_trip(workers["receiver"], workers["sender"])

    assert any(isinstance(decode_packet(data), Batch) for _, data in tap.passed)
    assert (send.done(), receive.done(), len(gate.writes)) == (False, False, 2)
    gate.open()
    await asyncio.gather(send, receive)
    assert workers["receiver"].holds(send.ticket, salt=2)


@pytest.mark.host_only
@pytest.mark.parametrize("call", ["submit", "poll"], ids=["submission raises", "polling raises"])
async def test_an_error_frees_nothing_until_it_has_been_revoked(pair, gate, path, call):
    prefill, decode = await pair(path, fence_timeout=0.05)
    setattr(gate, f"{call}_error", OSError("link flapped"))
    gate.close_error = OSError("not yet")
    transfers = prefill.send(prefill.ticket()), decode.receive(prefill.ticket())
    await gate.reached.wait()
    for transfer in transfers:
        transfer.cancel()
    if path != "tcp":
        await transfers[1].released()
    await pause()
    assert (prefill.leased, decode.leased) == (3, 3 if path == "tcp" else 0)
    assert "or of its connection" in prefill.runtime.held()[0].missing

    gate.close_error = None
    setattr(gate, f"{call}_error", None)
    await asyncio.gather(*(transfer.released() for transfer in transfers))

    await until(lambda: gate.revoked.keys() == {"outlet", "inlet"})
    assert await is_served(prefill, decode)
    decode.assert_uses(path)


async def test_a_handle_never_settles(start, gate, path):
    prefill, decode = await start(path=path, **HASTY), await start(path=path)
    send, receive = await stall(prefill, decode)
    receive.cancel()
    await asyncio.gather(send.released(), receive.released())
    await until(lambda: gate.revoked == {"outlet": 1, "inlet": 1})
    gate.open()
    await pause()
    assert decode.kv.written() == 0


@pytest.mark.host_only
async def test_done_arrives_after_the_timeout(start, gate, path):
    prefill, decode = await start(path=path), await start(path=path)
    await round_trip(decode, prefill)
    send, receive = await stall(prefill, decode, timeout=4)
    await fails(akv.TransferTimeoutError, send)
    if path != "tcp":
        await receive.released()
    assert (send.is_released(), receive.is_released()) == (False, path != "tcp")
    gate.open()
    for transfer in send, receive:
        await transfer.released()
        await fails(akv.TransferTimeoutError, transfer)
    assert (decode.holds(send.ticket), gate.revoked) == (path == "tcp", {})


async def test_the_pages_finish_before_the_auxiliary_payload(prefill, decode):
    """The payload travels ahead of any grant, so only pages that are there already can."""
    ticket, tap = prefill.ticket(), Tap(prefill)
    tap.hold(OfferMessage)
    prefill.send(ticket, aux="first token")
    receive = decode.receive(ticket, have=ticket.tokens)
    await until(lambda: tap.held)
    await pause()
    assert not receive.done()
    tap.lift()
    assert (await receive).aux == "first token"


async def test_the_auxiliary_payload_finishes_before_the_pages(start, stages):
    decode, ticket = await start(path="tcp"), joint_ticket(stages)
    stages[1].gate.shut()
    stages[0].send(ticket, aux="first token"), stages[1].send(ticket)
    receive = decode.receive(ticket)
    await until(decode.kv.written)
    await round_trip(decode, stages[0])
    assert not receive.done()
    stages[1].gate.open()
    assert ((await receive).aux, decode.holds(ticket)) == ("first token", True)


@pytest.mark.host_only
async def test_decode_aborts_while_prefill_writes(start, gate, path):
    prefill, decode = await start(path=path), await start(path=path)
    send, receive = await stall(prefill, decode)
    receive.cancel()
    await fails(akv.TransferCancelledError, send, "the receiver cancelled")
    if path != "tcp":
        await receive.released()
    assert (prefill.leased, decode.leased) == (3, 3 if path == "tcp" else 0)
    gate.open()
    await asyncio.gather(send.released(), receive.released())
    assert await is_served(prefill, decode)


async def test_decode_aborts_when_prefill_is_dead(start, path):
    decode = await start(Kv(**SHAPE), path=path)
    async with remote(path) as child:
        receive = await child.stall_a_write(decode)
        os.kill(child.pid, signal.SIGKILL)
        receive.cancel()
        await fails(akv.TransferCancelledError, receive)
        await receive.released()
        await child.kill()
    assert decode.kv.written() == 0


async def test_decode_rejects_a_request_that_prefill_holds(prefill, decode, gate):
    ticket = prefill.ticket()
    send = prefill.send(ticket, claim_timeout=600)
    await decode.runtime.expect(ticket)
    decode.runtime.decline(ticket)
    await fails(akv.DeclinedError, send)
    assert (send.is_released(), prefill.leased, gate.writes) == (True, 0, [])


@pytest.mark.parametrize("leaving", ["sender", "receiver"])
async def test_shutdown_races_first_contact(start, path, leaving):
    """One side leaves after each of the packets that a first transfer takes."""
    staying = await start(path=path, **HASTY)
    tap = Tap(staying)
    for packets in range(5):
        leaver = await start(path=path, fence_timeout=1)
        sender, receiver = (leaver, staying) if leaving == "sender" else (staying, leaver)
        ticket, before = sender.ticket(attempt=packets), len(tap.passed)
        send, receive = sender.send(ticket), receiver.receive(ticket)
        while len(tap.passed) < before + packets and not receive.done():  # noqa: ASYNC110
            await asyncio.sleep(0)

        await leaver.runtime.__aexit__(None, None, None)

        assert leaver.leased == 0
        for transfer in send, receive:
            transfer.cancel()
            await transfer.released()


async def test_admission_is_full_on_both_sides_of_a_two_way_exchange(start, path):
    limits = {"max_sends": 2, "max_receives": 2, "max_peer_claims": 2, "isolation": "always"}
    limits |= {"staging_bytes": 8192, "slot_bytes": 4096, "spare_bytes": 0, "path": path}
    pair, transfers, expected = [await start(**limits) for _ in range(2)], [], []
    for sender, receiver in pair, pair[::-1]:
        for number in range(2):
            ticket, pages = sender.ticket(str(number), 80), [*range(10 * number, 10 * number + 10)]
            theirs = [32 + page for page in pages]
            transfers += sender.send(ticket, pages, number), receiver.receive(ticket, theirs)
            expected.append((receiver.kv, theirs, number))
    for worker, peer in pair, pair[::-1]:
        with pytest.raises(akv.OverloadedError):
            worker.runtime.send(worker.ticket("one more", 0), [])
        with pytest.raises(akv.OverloadedError):
            worker.receive(peer.ticket("one more", 0), [])

    await asyncio.gather(*transfers)

    assert all(kv.holds(pages, 80, salt) for kv, pages, salt in expected)
