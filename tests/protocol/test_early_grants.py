"""On shared slots a claim carries its grant, which holds only if the first offer is complete."""

import asyncio

import pytest

import akv
from akv.protocol.messages import GrantMessage, OfferMessage, ReportMessage
from akv.protocol.receiver import scheduler
from akv.protocol.sender import writes
from tests.support.gate import Gate
from tests.support.tap import Tap
from tests.support.workers import fails, free_address, pause, round_trip, until

pytestmark = pytest.mark.host_only

PAGES = [5, 2, 9]  # for the 20 tokens of a ticket


def served(gate):
    return {chunk.grant for write in gate.writes for chunk in write.chunks}


async def test_only_shared_slots_are_granted_before_the_offer(pair, gate, path):
    prefill, decode = await pair(path)
    await round_trip(decode, prefill)
    ticket, tap = prefill.ticket(), Tap(decode)
    receive = decode.receive(ticket)
    await round_trip(decode, prefill)
    assert (len(gate.allowed), gate.writes) == (path == "local", [])

    await asyncio.gather(prefill.send(ticket), receive)

    assert decode.holds(ticket)
    assert (tap.let_pass(GrantMessage), len(gate.allowed)) == (path != "local", 1)
    decode.assert_uses(path)


async def test_a_partial_offer_stops_it_and_is_granted_by_itself(prefill, decode, gate):
    receive = decode.receive(ticket := prefill.ticket())
    await until(lambda: gate.allowed)
    prefill.kv.fill(PAGES, 20, layers=[0])
    (stream := prefill.runtime.stream(ticket)).feed(PAGES, layers=[0])

    await receive.layer(0)

    assert decode.kv.written() == decode.kv.bytes_of(20) // 2
    prefill.kv.fill(PAGES, 20)
    stream.finish()
    assert (await receive).bytes == decode.kv.bytes_of(20)
    assert decode.holds(ticket)
    assert (len(gate.allowed), served(gate)) == (3, set(gate.allowed[1:]))
    decode.assert_uses("local")


@pytest.mark.parametrize(
    ("refusal", "kind"),
    [
        ("the send was over", akv.TicketExpiredError),
        ("the send is cancelled", akv.TransferCancelledError),
        ("the tickets differ", akv.TicketMismatchError),
    ],
)
async def test_a_refused_claim_moves_nothing_and_its_grant_is_reported(
    prefill, decode, gate, refusal, kind
):
    await round_trip(decode, prefill)
    if refusal == "the send was over":
        prefill.send(prefill.ticket()).cancel()
    tap, receive = Tap(prefill), decode.receive(prefill.ticket())
    await round_trip(decode, prefill)
    if refusal == "the send is cancelled":
        prefill.runtime.stream(prefill.ticket()).cancel()
    elif refusal == "the tickets differ":
        prefill.send(prefill.ticket(content="other"))

    await fails(kind, receive)
    await receive.released()

    await round_trip(decode, prefill)
    assert (len(gate.allowed), gate.writes, decode.runtime.held()) == (1, [], ())
    assert tap.let_pass(ReportMessage)
    decode.assert_uses("local")


async def test_one_that_is_cancelled_while_the_sender_serves_it_stores_nothing(
    prefill, decode, gate
):
    await round_trip(decode, prefill)
    (tap := Tap(prefill)).hold(OfferMessage)
    send, receive = prefill.send(ticket := prefill.ticket()), decode.receive(ticket)
    await until(lambda: gate.writes and tap.held)

    receive.cancel()
    await receive.released()

    tap.lift(), tap.replay(tap.held)
    await fails(akv.TransferCancelledError, send)
    await round_trip(decode, prefill)
    assert decode.kv.written() == 0
    decode.assert_uses("local")


async def test_one_whose_connection_breaks_before_the_send_is_granted_again(prefill, decode, gate):
    receive = decode.receive(ticket := prefill.ticket())
    await round_trip(decode, prefill)
    gate.cut()
    await until(lambda: gate.revoked["inlet"])

    await asyncio.gather(prefill.send(ticket), receive)

    assert decode.holds(ticket)
    assert (len(gate.allowed), gate.allowed[-1] in served(gate)) == (2, True)
    decode.assert_uses("local")


async def test_a_claim_that_is_dialled_again_gets_only_the_new_sources_bytes(start, decode):
    """The old source served the grant, but the receiver never heard its offer."""
    old = await start(listen=free_address(), gate=Gate(), fence_timeout=0.05)
    ticket = akv.Ticket("req", source=old.runtime.address, tokens=20)
    await round_trip(decode, old)
    Tap(old).hold()
    old.send(ticket, salt=1)
    receive = decode.receive(ticket)
    await until(lambda: old.gate.writes)
    await pause()
    await old.runtime.__aexit__(None, None, None)
    assert not receive.done()

    new = await start(listen=old.runtime.address)
    await asyncio.gather(new.send(ticket, salt=2), receive)

    assert decode.holds(ticket, salt=2)
    assert receive.result().bytes == decode.kv.bytes_of(20)
    decode.assert_uses("local")


async def test_claims_that_wait_for_their_sends_keep_no_other_request_from_a_grant(
    prefill, decode, monkeypatch
):
    for module in scheduler, writes:
        monkeypatch.setattr(module, "MAX_OPEN_GRANTS", 8)
    await round_trip(decode, prefill)
    waiting = [decode.receive(prefill.ticket(str(n), 1), [n]) for n in range(60)]
    stream = prefill.runtime.stream(ticket := prefill.ticket())
    prefill.kv.fill(PAGES, 20)
    stream.feed(PAGES, layers=[0])

    await decode.receive(ticket, [60, 61, 62]).layer(0)

    assert decode.kv.holds([60, 61, 62], 20, layers=[0])
    assert not any(receive.done() for receive in waiting)
