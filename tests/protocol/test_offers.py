"""Expiry, renewal, declining, and several receivers of one send."""

import asyncio

import pytest

import akv
from tests.support.workers import fails_and_is_released, round_trip


async def outlive_a_claim_timeout(prefill, seconds):
    """Return when a send that nobody claims has expired, and so any older one was due to."""
    with pytest.raises(akv.TicketExpiredError):
        await prefill.send(prefill.ticket("clock"), [60, 61, 62], claim_timeout=seconds)


async def test_an_unclaimed_send_expires_and_is_released_and_a_late_claim_fails(prefill, decode):
    ticket = prefill.ticket()
    send = prefill.send(ticket, claim_timeout=0.01)
    with pytest.raises(akv.TicketExpiredError, match="nobody claimed"):
        await send
    assert send.is_released()
    for late in decode.receive(ticket), decode.runtime.expect(ticket):
        with pytest.raises(akv.TicketExpiredError, match="nobody claimed") as caught:
            await late
        assert caught.value.retry == "prefill_again"
    assert decode.kv.written() == 0


async def test_a_queued_receiver_keeps_the_offer_open_without_pages(prefill, decode):
    ticket = prefill.ticket()
    await decode.runtime.expect(ticket)
    send = prefill.send(ticket, [0, 1, 2], claim_timeout=0.01)
    await outlive_a_claim_timeout(prefill, 0.1)
    assert (send.done(), decode.leased) == (False, 0)
    await asyncio.gather(decode.receive(ticket), send)
    assert decode.holds(ticket)


async def test_an_expectation_that_times_out_lets_the_send_expire(prefill, decode):
    ticket, now = prefill.ticket(), asyncio.get_running_loop().time
    await round_trip(decode, prefill)
    asked = now()
    decode.runtime.expect(ticket, timeout=0.5)
    await round_trip(decode, prefill)
    with pytest.raises(akv.TicketExpiredError):
        await prefill.send(ticket, claim_timeout=0.01)
    assert now() >= asked + 0.5


async def test_a_receiver_that_closes_stops_renewing(prefill, decode):
    ticket = prefill.ticket()
    await decode.runtime.expect(ticket)
    send = prefill.send(ticket, claim_timeout=0.01)
    assert await decode.runtime.drain(timeout=60) == ()
    with pytest.raises(akv.TicketExpiredError):
        await send


@pytest.mark.parametrize("first", ["send", "decline", "expect"])
async def test_declining_ends_the_send_at_once(prefill, decode, first):
    ticket = prefill.ticket()
    if first != "send":
        await getattr(decode.runtime, first)(ticket)
    send = prefill.send(ticket, claim_timeout=600)
    if first != "decline":
        await decode.runtime.decline(ticket)
    with pytest.raises(akv.DeclinedError):
        await send
    assert send.is_released()


async def test_one_send_serves_several_receivers_and_a_surplus_one_fails(start, prefill, gate):
    one, other, surplus = await start(), await start(), await start()
    ticket = prefill.ticket()
    gate.shut()
    send = prefill.send(ticket, receivers=3)
    receives = (
        one.receive(ticket),
        other.receive(ticket, [0, 1, 2]),
        other.receive(ticket, [3, 4, 5]),
    )
    await asyncio.gather(round_trip(one, prefill), round_trip(other, prefill))
    await fails_and_is_released(akv.TicketInUseError, surplus.receive(ticket))

    gate.open()
    await asyncio.gather(*receives)

    assert (await send).receivers == 3
    assert one.holds(ticket)
    assert other.kv.holds([0, 1, 2], 20)
    assert other.kv.holds([3, 4, 5], 20)
    with pytest.raises(akv.TicketExpiredError):
        await surplus.receive(ticket)


async def test_a_failed_claim_ends_only_itself_and_a_retry_is_served(start, prefill, decode, gate):
    retry, ticket = await start(), prefill.ticket()
    gate.shut()
    send = prefill.send(ticket, receivers=2)
    failed = decode.receive(ticket)
    await gate.reached.wait()
    failed.cancel()
    await round_trip(decode, prefill)
    assert not send.done()

    gate.open()
    await retry.receive(ticket)

    assert retry.holds(ticket)
    assert (await send).receivers == 1


async def test_a_send_with_a_place_to_spare_succeeds_at_its_claim_timeout(prefill, decode):
    ticket = prefill.ticket()
    receive = decode.receive(ticket)
    await round_trip(decode, prefill)
    assert (await prefill.send(ticket, receivers=2, claim_timeout=0.01)).receivers == 1
    assert receive.result().bytes == decode.kv.bytes_of(20)


@pytest.mark.parametrize("ending", ["cancel", "drain"])
async def test_a_delivered_send_succeeds_however_its_spare_place_ends(prefill, decode, ending):
    ticket = prefill.ticket()
    send = prefill.send(ticket, receivers=2)
    await decode.receive(ticket)
    await round_trip(decode, prefill)
    send.cancel() if ending == "cancel" else await prefill.runtime.drain(timeout=0)
    assert send.result().receivers == 1


async def test_a_receive_replaces_its_expectation_though_admission_is_full(start):
    prefill, decode = await start(max_peer_claims=1), await start(max_receives=1)
    ticket = prefill.ticket()
    await decode.runtime.expect(ticket)
    await asyncio.gather(prefill.send(ticket), decode.receive(ticket))
    assert decode.holds(ticket)
