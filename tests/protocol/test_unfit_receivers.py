"""A receiver that could never have taken a send leaves it to one that can."""

import asyncio

import pytest

import akv
from tests.support.caches import Kv
from tests.support.workers import round_trip, until

OTHER_REVISION = akv.Scope(model="toy", revision="2")


async def failure_of(transfer):
    with pytest.raises(akv.AkvError) as raised:
        await transfer
    return raised.value


async def is_taken(decode, send):
    await decode.receive(send.ticket)
    return (await send).receivers == 1 and decode.holds(send.ticket)


@pytest.mark.parametrize("receiver_first", [False, True])
@pytest.mark.parametrize(
    ("shape", "options", "kind"),
    [
        ({}, {"scope": OTHER_REVISION}, akv.IncompatiblePeerError),
        ({"layers": 3}, {}, akv.IncompatiblePeerError),
        ({}, {"path": "plain"}, akv.IncompatiblePeerError),
    ],
    ids=["another revision", "a layer that no source has", "another transport"],
)
async def test_the_ticket_stays_good_for_a_receiver_that_fits(
    start, prefill, decode, shape, options, kind, receiver_first
):
    unfit, ticket = await start(Kv(**shape), **options), prefill.ticket()
    send = None if receiver_first else prefill.send(ticket)
    error = await failure_of(unfit.receive(ticket))
    assert (type(error), error.retry) == (kind, "same_ticket")
    await unfit.runtime.drain(60)  # so that the sender has heard all that it had to say
    assert await is_taken(decode, send or prefill.send(ticket))


async def test_a_refused_worker_cannot_end_the_send_by_declining_it(start, prefill, decode):
    unfit, send = await start(scope=OTHER_REVISION), prefill.send(prefill.ticket())
    for call in unfit.runtime.expect, unfit.runtime.decline:
        assert isinstance(await failure_of(call(send.ticket)), akv.IncompatiblePeerError)
    await unfit.runtime.drain(60)
    assert await is_taken(decode, send)


async def test_a_receiver_whose_budget_is_too_small_leaves_the_send_to_another(start):
    prefill, decode = await start(path="tcp"), await start(path="tcp")
    unfit = await start(path="tcp", staging_bytes=0, spare_bytes=0, peer_quarantine_bytes=4096)
    send = prefill.send(prefill.ticket(tokens=200))
    error = await failure_of(unfit.receive(send.ticket))
    assert (type(error), error.retry) == (akv.ConfigError, "same_ticket")
    await round_trip(unfit, prefill)
    assert await is_taken(decode, send)


async def test_a_receive_that_one_source_has_no_room_for_uses_no_place_on_the_other(start, decode):
    first = await start(Kv(layers=1))
    second = await start(Kv(layers=1, first_layer=1), max_peer_claims=1)
    sources = [first.runtime.endpoint, second.runtime.endpoint]
    ticket, blocker = akv.Ticket("both", source=sources, tokens=20), second.ticket("blocker")
    sends = first.send(ticket), second.send(ticket)
    await decode.runtime.connect(sources)
    await decode.runtime.expect(blocker)
    receive = decode.receive(ticket)
    assert isinstance(await failure_of(receive), akv.OverloadedError)
    await decode.runtime.decline(blocker)
    await receive.released()
    await asyncio.gather(decode.receive(ticket), *sends)
    assert decode.holds(ticket)


async def test_a_send_that_nobody_fits_says_why_and_is_worth_another_prefill(start, prefill):
    unfit = await start(scope=OTHER_REVISION)
    send = prefill.runtime.stream(prefill.ticket(), claim_timeout=0)
    await failure_of(unfit.receive(send.ticket))
    await until(lambda: not prefill.runtime.statistics().peers)
    assert not send.done()
    send.finish([0, 1, 2])
    error = await failure_of(send)
    assert (type(error), error.retry) == (akv.IncompatiblePeerError, "prefill_again")
    assert "revision differs" in str(error)


async def test_a_claim_of_a_receiver_that_has_just_died_takes_no_place(start, prefill, decode):
    dead = await start(fence_timeout=0.05)
    dead.receive(prefill.ticket())
    await round_trip(dead, prefill)
    prefill.runtime.confirm_dead(dead.runtime.endpoint)
    assert await is_taken(decode, prefill.send(prefill.ticket()))
