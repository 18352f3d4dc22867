"""What a peer may send: past a limit it is refused, and only that peer pays."""

import asyncio
import sys
import time
from unittest import mock

import msgspec
import pytest
import zmq.asyncio

import akv
from akv.planning import group_plan as group_plan
from akv.planning.group_plan import Tile
from akv.protocol import messages, wire
from akv.protocol.receiver import scheduler
from akv.protocol.sender import validation
from akv_nixl.library import bindings
from tests.support.caches import SCOPE, Kv
from tests.support.tap import HEADER, Tap
from tests.support.workers import fails, fails_and_is_released, round_trip, until


async def is_served(prefill, decode):
    ticket = prefill.ticket("fine")
    await asyncio.gather(prefill.send(ticket), decode.receive(ticket))
    return decode.holds(ticket)


@pytest.mark.parametrize("culprit", ["sender", "receiver"])
async def test_a_malformed_packet_costs_its_sender_the_link_and_nobody_else(start, culprit):
    here, rude, polite = [await start() for _ in range(3)]
    tap = Tap(rude)
    pairs = [(peer, here) if culprit == "sender" else (here, peer) for peer in (rude, polite)]
    waiting = []
    for page, (sender, receiver) in enumerate(pairs):
        waiting.append(receiver.receive(sender.ticket(str(page), 8), [page]))
        await round_trip(receiver, sender)

    tap.send(tap.passed[-1][0], HEADER + b"\x91\xa5Batch")

    await fails(akv.ProtocolError, waiting[0], "malformed packet")
    await asyncio.gather(pairs[1][0].send(waiting[1].ticket), waiting[1])
    assert await is_served(*pairs[0])  # over a new link


async def test_an_oversized_packet_is_cut_off_and_the_listener_stays_up(prefill, decode):
    with zmq.asyncio.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger, monitor = 0, socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        socket.connect(prefill.runtime.address)
        await socket.send(bytes(wire.MAX_PACKET_BYTES + 1))
        await monitor.recv_multipart()
        socket.disable_monitor(), monitor.close()
    assert await is_served(prefill, decode)


async def test_a_flood_of_garbage_is_logged_rarely(prefill, caplog):
    with zmq.asyncio.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.connect(prefill.runtime.address)
        for _ in range(200):
            await socket.send_multipart([HEADER, b"in two frames"])
        await socket.send(b"akv\x63")
        await socket.recv()
    assert 1 <= caplog.text.count("packet_dropped") < 50


async def test_timers_that_fall_due_together_wait_for_a_busy_socket_once(prefill, monkeypatch):
    channel = prefill.runtime._lifetime.peers._driver._sockets
    monkeypatch.setattr(channel, "catch_up", catch_up := mock.AsyncMock())
    sends = [prefill.runtime.send(prefill.ticket(str(n), 0), [], timeout=0.1) for n in range(640)]
    time.sleep(0.1)  # noqa: ASYNC251 (all are due before the first fires)
    await asyncio.gather(*(send.released() for send in sends))
    assert catch_up.await_count == 1


def test_the_decoder_refuses_what_is_too_deep_or_too_long():
    def batch(*items):
        return HEADER + msgspec.msgpack.encode(["Batch", "session", 0, 0, *items])

    deep = msgspec.Raw(b"\x91" * 1_000_000 + b"\x00")
    assert wire.decode(batch([["Noted", 1]] * 32))
    for data, cause in [
        (batch([], deep), "recursion"),
        (batch([["Noted", deep]]), "Expected `int`, got `array`"),
        (batch([["Noted", 1]] * 33), "length <= 32"),
        (batch([["Noted", 2**63]]), "<= "),
        (batch([["Fence", 1, ["AkvError", "x" * 9000, "give_up"]]]), "length <= 8192"),
        (batch([["Offer", 1, [1], [1], bytes((1 << 20) + 1)]]), "length <= 1048576"),
        (HEADER + b"\x95\xa5Batch\xa1s\x00\x00\xdd\xff\xff\xff\xff", "malformed"),
    ]:
        with pytest.raises(akv.ProtocolError, match=cause):
            wire.decode(data)


async def test_a_grant_that_takes_too_much_to_describe_is_refused(pair, path, gate, monkeypatch):
    monkeypatch.setattr(validation, "MAX_OFFSETS", 1)
    prefill, decode = await pair(path)
    transfers = prefill.send(prefill.ticket()), decode.receive(prefill.ticket())
    for transfer in transfers:
        await fails(akv.ProtocolError, transfer, "over 1 offsets")
        await transfer.released()
    assert gate.writes == []


async def test_a_receiver_keeps_its_grants_under_that_limit(pair, path, gate, monkeypatch):
    for module in group_plan, scheduler, validation:
        monkeypatch.setattr(module, "MAX_OFFSETS", 16)
    prefill, decode = await pair(path)
    ticket = prefill.ticket(tokens=400)
    await asyncio.gather(prefill.send(ticket), decode.receive(ticket))
    assert decode.holds(ticket)
    assert len(gate.allowed) >= 50 / 16  # a page takes an offset


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tiles": [Tile(0, 0, 4, 0, 21)]}, "was not offered"),
        ({"target": bytes(8)}, "wrong number of pages"),
        ({"target": bytes(8) + b"\xff\0\0\0"}, "a page that its cache does not have"),
        ({"target": messages.Loan(0, (10**6,))}, "one that it lacks"),
        ({"target": messages.Loan(0, (1, 1))}, "lends a slot twice"),
        ({"start": 10**6}, "starts past its end"),
    ],
)
async def test_a_bad_grant_moves_nothing(pair, gate, monkeypatch, fields, cause):
    prefill, decode = await pair("tcp")
    post = akv.protocol.session.Session.post

    def spoil(session, message):
        spoilt = isinstance(message, messages.GrantMessage)
        post(session, msgspec.structs.replace(message, **fields) if spoilt else message)

    monkeypatch.setattr(akv.protocol.session.Session, "post", spoil)
    for transfer in prefill.send(prefill.ticket()), decode.receive(prefill.ticket()):
        await fails(akv.ProtocolError, transfer, cause)
        await transfer.released()
    assert gate.writes == []


@pytest.mark.parametrize(
    ("fields", "kind", "cause"),
    [
        ({"tiles": [Tile(0, 0, 4, 0, 21)]}, akv.ProtocolError, "was not offered"),
        ({"target": bytes(12)}, akv.ProtocolError, "reaches only slots"),
        ({"target": messages.Loan(0, (4,))}, akv.ProtocolError, "one that it lacks"),
        ({"via": 10**6}, akv.TransportError, "did not write what it was granted"),
    ],
)
@pytest.mark.host_only
async def test_a_bad_early_grant_moves_nothing(
    prefill, decode, gate, monkeypatch, fields, kind, cause
):
    post, replace = akv.protocol.session.Session.post, msgspec.structs.replace

    def spoil(session, message):
        if isinstance(message, messages.ClaimMessage) and message.early:
            message = replace(message, early=replace(message.early, **fields))
        post(session, message)

    monkeypatch.setattr(akv.protocol.session.Session, "post", spoil)
    for transfer in prefill.send(prefill.ticket()), decode.receive(prefill.ticket()):
        await fails(kind, transfer, cause)
        await transfer.released()
    assert gate.writes == []


async def test_one_peer_too_many_is_refused_until_another_leaves(start):
    full, first, second = await start(max_peers=1), await start(), await start()
    await round_trip(first, full)
    await fails(akv.OverloadedError, second.receive(full.ticket(), timeout=None), "max_peers")
    await round_trip(full, second)
    with pytest.raises(akv.OverloadedError, match="max_peers"):
        full.receive(first.ticket())
    await first.runtime.drain()
    await until(lambda: not full.runtime._lifetime.peers._driver.core._sender_sessions.sessions)
    assert await is_served(full, second)


async def test_one_unmatched_claim_too_many_is_refused_and_matched_ones_are_not(start):
    prefill, first, second = await start(max_unmatched=1), await start(), await start()
    await first.runtime.expect(early := prefill.ticket("early"))
    waiting = first.receive(early)  # it takes its expectation's place
    await fails_and_is_released(
        akv.OverloadedError, second.receive(prefill.ticket()), "max_unmatched"
    )
    assert await is_served(prefill, second)
    await asyncio.gather(prefill.send(early), waiting)
    await second.runtime.expect(prefill.ticket())


async def test_a_peer_that_acknowledges_nothing_cannot_fill_our_memory(start, monkeypatch, caplog):
    monkeypatch.setattr(akv.protocol.sender.sessions, "_MAX_BACKLOG", 10)
    prefill, decode = await start(max_peer_claims=1), await start()
    await round_trip(decode, prefill)
    (tap := Tap(prefill)).hold()
    asked = [decode.runtime.decline(prefill.ticket(str(number))) for number in range(20)]
    await until(lambda: "acknowledges no answer" in caplog.text)
    tap.lift()
    await asyncio.gather(*asked, return_exceptions=True)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"isolation": True}, "isolation must be one of"),
        ({"isolation": "always", "staging_bytes": 0}, "needs staging"),
        ({"staging_bytes": 4096, "slot_bytes": 4096}, "hold a slot for each direction"),
        ({"peer_quarantine_bytes": 1}, "must hold a slot"),
    ],
)
def test_settings_that_cannot_work_together_are_refused(settings, cause):
    with pytest.raises(akv.ConfigError, match=cause):
        akv.Runtime(Kv(pages=1, dim=1024).cache, SCOPE, settings=akv.Settings(**settings))


async def test_a_token_that_is_larger_than_a_slot_is_split_over_several(pair, path, gate):
    shape = {"pages": 4, "dim": 1024}  # 8 KiB a token and buffer
    prefill, decode = await pair(path, shape, isolation="always", slot_bytes=4096)
    assert await is_served(prefill, decode)
    assert max(write.size for write in gate.writes) <= 4096


async def test_peers_on_different_transports_are_refused_and_never_fall_back(start, prefill):
    decode = await start(path="plain")
    cause = "transport differs: the sender has nixl and the receiver tcp"
    await fails(akv.IncompatiblePeerError, decode.receive(prefill.ticket()), cause)


async def test_without_nixl_the_default_transport_says_what_to_do(start, monkeypatch):
    monkeypatch.setitem(sys.modules, "nixl", None)
    bindings.cache_clear()
    with pytest.raises(akv.TransportError, match=r'NIXL cannot be imported.*transport="tcp"'):
        await start()
    assert await is_served(await start(path="plain"), await start(path="plain"))
