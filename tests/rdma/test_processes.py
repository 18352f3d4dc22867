"""Workers in processes of their own that talk over verbs, and freeze and die for real."""

import asyncio

import pytest

import akv
from tests.rdma.peers import TOKEN_BYTES, UNHURRIED, serve
from tests.support.slowdown import SLOWDOWN
from tests.support.workers import until

LONG = 2048  # tokens, which make 16 MiB and many chunks
PAGES = list(range(128))[::-1]  # theirs, on both sides. Each range is 32 KiB.
RECOVERY = 5 * SLOWDOWN  # seconds. The default fence and rotation timeouts are 3 s together.
IN_PLACE, STAGED = {"stage_below": 0}, {"isolation": "always"}
TRUSTING = {"peer_timeout": 600}  # so that memory does not come back by giving up on the peer
ONLY_VERBS = {"UCX_TLS": "rc,ud,self"}

any_placement = pytest.mark.parametrize("placement", [IN_PLACE, STAGED], ids=["in place", "staged"])


async def freeze_halfway(sender, receiver):
    """Return the ticket of a request whose sender has frozen with a write in its hand."""
    ticket = sender.ticket("stalled", LONG)
    await sender.call("freeze_at_next_write", after=4)  # more than it keeps under way at once
    await sender.call("send", ticket=ticket, pages=PAGES, **UNHURRIED)
    await receiver.call("receive", ticket=ticket, pages=PAGES, timeout=None)
    await until(lambda: sender.frozen)
    return ticket


async def serve_until_released(sender, neighbour, ticket):
    """Keep the neighbour's requests going until the sender has the ticket's pages back."""
    async with asyncio.timeout(RECOVERY):
        served = 0
        while not served or not await sender.call("is_released", ticket=ticket):
            await serve(sender, neighbour, f"meanwhile-{served}")
            served += 1
    await serve(sender, neighbour, "afterwards")
    assert await sender.call("statistic", name="leased_bytes") == 0


@pytest.fixture
async def sender_and_neighbour(worker_apart):
    """They have met, so their connection is on the agent that a fault will put in doubt."""
    pair = [await worker_apart(**TRUSTING | IN_PLACE) for _ in range(2)]
    await serve(*pair, "beforehand")
    return pair


@any_placement
async def test_workers_with_no_ucx_settings_choose_verbs_beyond_loopback(
    worker_apart, wire, placement
):
    sender = await worker_apart("local", staging_bytes=0)  # or they would share slots
    receiver = await worker_apart("local", **placement)
    await serve(sender, receiver, "req", LONG)
    assert await receiver.call("statistic", name="paths") == {"nixl": 1}
    wire.assert_rdma_carried(LONG * TOKEN_BYTES)


async def test_a_frozen_sender_on_this_host_is_revoked_by_rotation(worker_apart, wire):
    options = {"path": "local", "environment": ONLY_VERBS} | TRUSTING | IN_PLACE
    sender, receiver = [await worker_apart(**options) for _ in range(2)]
    ticket = await freeze_halfway(sender, receiver)
    await receiver.call("give_up", ticket=ticket)
    assert not await receiver.call("is_released", ticket=ticket)
    async with asyncio.timeout(RECOVERY):
        error = await receiver.call("outcome_of", ticket=ticket)
    assert isinstance(error, akv.TransferCancelledError)
    assert await receiver.call("statistic", name="rotations") == 1
    assert 0 < await receiver.call("kv", action="written") < LONG * TOKEN_BYTES
    assert sender.frozen

    await receiver.call("kv", action="poison", pages=PAGES)
    sender.thaw()
    assert isinstance(await sender.call("outcome_of", ticket=ticket), akv.AkvError)
    wire.restart()
    await serve(sender, receiver, "again", LONG)
    assert await receiver.call("kv", action="poisoned", pages=PAGES)
    wire.assert_rdma_carried(LONG * TOKEN_BYTES)


async def test_a_sender_gets_its_pages_back_when_the_receivers_agent_is_destroyed(
    worker_apart, sender_and_neighbour
):
    """NIXL may never end the write that the sender posts when it thaws."""
    sender, neighbour = sender_and_neighbour
    receiver = await worker_apart(**TRUSTING | IN_PLACE)
    ticket = await freeze_halfway(sender, receiver)
    await receiver.call("give_up", ticket=ticket)
    await receiver.call("outcome_of", ticket=ticket)
    assert (await receiver.call("facts")).revoked == {"inlet": 1}
    await receiver.call("kv", action="poison", pages=PAGES)

    sender.thaw()
    await serve_until_released(sender, neighbour, ticket)
    assert (await sender.call("facts")).revoked["outlet"] > 0  # nothing else could end that write
    await serve(sender, receiver, "again")
    assert await receiver.call("kv", action="poisoned", pages=PAGES)


@pytest.mark.parametrize("seen", [True, False], ids=["exit seen", "exit unseen"])
async def test_a_sender_gets_its_pages_back_when_the_receiver_is_killed(
    worker_apart, sender_and_neighbour, seen
):
    sender, neighbour = sender_and_neighbour
    receiver = await worker_apart(own_namespace=not seen, **IN_PLACE)
    ticket = await freeze_halfway(sender, receiver)
    await receiver.kill()

    sender.thaw()
    if not seen:
        await sender.call("give_up", ticket=ticket)  # as its timeout would
    await serve_until_released(sender, neighbour, ticket)
    error = await sender.call("outcome_of", ticket=ticket)
    assert isinstance(error, akv.PeerLostError if seen else akv.TransferCancelledError)
    assert (await sender.call("facts")).revoked["outlet"] > 0


@any_placement
async def test_a_sender_gets_its_pages_back_while_the_receiver_is_frozen(
    worker_apart, sender_and_neighbour, placement
):
    """The receiver's device goes on storing, and must get nothing of the pages' next owner."""
    sender, neighbour = sender_and_neighbour
    receiver = await worker_apart(**TRUSTING | placement)
    ticket = await freeze_halfway(sender, receiver)
    await receiver.freeze()

    sender.thaw()
    await sender.call("give_up", ticket=ticket)
    await serve_until_released(sender, neighbour, ticket)
    assert receiver.frozen
    await sender.call("scribble", pages=PAGES)

    receiver.thaw()
    error = await receiver.call("outcome_of", ticket=ticket)
    assert error or await receiver.call("kv", action="holds", pages=PAGES, tokens=LONG)
    await serve(sender, receiver, "again")
    assert await receiver.call("count_scribbles") == 0
