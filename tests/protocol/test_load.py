"""Work within the limits waits its turn. It fails nothing, and never takes one long turn."""

import asyncio
import itertools
from collections import Counter
from types import SimpleNamespace

import pytest

import akv
from akv.protocol import wire
from akv.protocol.messages import Batch, ClaimMessage, OfferMessage
from akv.protocol.sender import sessions
from akv.runtime.peers import driver
from tests.support.caches import Kv
from tests.support.tap import Tap
from tests.support.workers import free_address, round_trip, until

MANY = 600


def sent(packets, kind):
    """The distinct messages of a kind among the packets that a tap has seen."""
    batches = (each for _, data in packets if isinstance(each := wire.decode(data), Batch))
    numbered = {n: m for batch in batches for n, m in enumerate(batch.messages, batch.first)}
    return [message for message in numbered.values() if isinstance(message, kind)]


class Turns:
    """Counts events by the turn of the loop in which they happen."""

    def __init__(self):
        self.counts, self._turn = Counter(), 0
        self._handle = asyncio.get_running_loop().call_soon(self._next)

    def _next(self):
        self._turn += 1
        self._handle = asyncio.get_running_loop().call_soon(self._next)

    def count(self):
        self.counts[self._turn] += 1

    def most(self):
        self._handle.cancel()
        return max(self.counts.values())


@pytest.fixture
def slow_clock(monkeypatch):
    """To the driver, each of its steps seems to take 0.2 ms, whatever the machine is doing."""
    ticks = itertools.count()
    monkeypatch.setattr(driver, "time", SimpleNamespace(perf_counter=lambda: next(ticks) * 2e-4))


def counting(monkeypatch, owner, name):
    turns, usual = Turns(), getattr(owner, name)

    def counted(*arguments, **named):
        turns.count()
        return usual(*arguments, **named)

    monkeypatch.setattr(owner, name, counted)
    return turns


async def crowd(start, path="local", **options):
    return [await start(Kv(pages=MANY, dim=1), path=path, **options) for _ in range(2)]


def receive_many(decode, source):
    tickets = (akv.Ticket(str(page), source=source, tokens=8) for page in range(MANY))
    return [decode.receive(ticket, [page]) for page, ticket in enumerate(tickets)]


async def errors_of(transfers):
    return {type(each) for each in await asyncio.gather(*transfers, return_exceptions=True)}


async def test_streams_to_a_receiver_that_pauses_wait_for_it_and_succeed(start, monkeypatch):
    monkeypatch.setattr(sessions, "_MAX_BACKLOG", 2000)
    shape, pages = {"pages": 400, "layers": 8, "dim": 1}, list(range(400))
    prefill, decode = [await start(Kv(**shape), max_peer_claims=8) for _ in range(2)]
    ticket = prefill.ticket(tokens=3200)
    prefill.kv.fill(pages, ticket.tokens)
    stream, receive = prefill.runtime.stream(ticket), decode.receive(ticket, pages)
    await round_trip(decode, prefill)
    offers, pause = Tap(prefill), Tap(decode)
    pause.hold()
    for page, layer in itertools.product(pages, range(8)):
        stream.feed(None if layer else pages, layers=[layer], tokens=8 * (page + 1))
        await asyncio.sleep(0)
    stream.finish(aux="last")
    pause.lift()
    assert (await receive).aux == "last"
    assert decode.kv.holds(pages, ticket.tokens)
    assert (
        len(sent(offers.passed, OfferMessage)) < 1100
    )  # one window, and one that covers all the rest


async def test_only_a_few_payloads_are_on_their_way_to_a_receiver_that_pauses(prefill, decode):
    tickets, aux = [prefill.ticket(str(number), 8) for number in range(24)], bytes(1_000_000)
    receives = [decode.receive(ticket, [page]) for page, ticket in enumerate(tickets)]
    await round_trip(decode, prefill)
    offers, pause = Tap(prefill), Tap(decode)
    pause.hold()
    sends = [prefill.send(ticket, [0], aux=aux) for ticket in tickets]
    await until(lambda: len(sent(offers.passed, OfferMessage)) >= 2)
    for _ in range(50):
        await asyncio.sleep(0)
    assert len(sent(offers.passed, OfferMessage)) <= 3
    pause.lift()
    assert all(result.aux == aux for result in await asyncio.gather(*receives))
    await asyncio.gather(*sends)


async def test_large_payloads_that_arrive_together_are_decoded_a_few_in_a_turn(
    start, slow_clock, monkeypatch
):
    prefill, decode = await start(), await start()
    tickets = [prefill.ticket(str(number), 0) for number in range(56)]
    sends = [prefill.send(ticket, [], aux=bytes(33_000)) for ticket in tickets]
    await round_trip(decode, prefill)
    (tap := Tap(prefill)).hold(OfferMessage)
    receives = [decode.receive(ticket, []) for ticket in tickets]
    await until(lambda: len(sent(tap.held, OfferMessage)) == 56)
    turns = counting(monkeypatch, decode.runtime._lifetime.peers._driver, "_end")
    tap.lift()
    tap.replay(tap.held)
    await asyncio.gather(*receives)
    assert turns.most() <= 20
    await asyncio.gather(*sends)


@pytest.mark.parametrize("survivor", ["sender", "receiver"])
async def test_the_requests_of_a_peer_that_fails_end_a_few_in_a_turn(
    start, path, survivor, slow_clock, monkeypatch
):
    prefill, decode = await crowd(start, path, fence_timeout=0.05)  # nobody answers a goodbye
    receives = receive_many(decode, prefill.runtime.endpoint)
    streams = [prefill.runtime.stream(receive.ticket) for receive in receives]
    await round_trip(decode, prefill)
    here, peer, transfers = prefill, decode, streams
    if survivor == "receiver":
        here, peer, transfers = decode, prefill, receives
    turns = counting(monkeypatch, here.runtime._lifetime.peers._driver, "_end")
    here.runtime.confirm_dead(peer.runtime.endpoint)
    assert await errors_of(transfers) == {akv.PeerLostError}
    assert turns.most() <= 40


@pytest.mark.parametrize("why", ["refused", "confirmed dead"])
async def test_so_do_those_that_wait_for_a_first_contact(start, why, slow_clock, monkeypatch):
    prefill, decode = await start(peers=["127.0.0.2"]), await start(Kv(pages=MANY, dim=1))
    receives = receive_many(decode, prefill.runtime.endpoint)
    turns = counting(monkeypatch, decode.runtime._lifetime.peers._driver, "_end")
    if why == "confirmed dead":
        decode.runtime.confirm_dead(prefill.runtime.endpoint)
    expected = akv.UntrustedPeerError if why == "refused" else akv.SourceRestartedError
    assert await errors_of(receives) == {expected}
    assert turns.most() <= 40


async def test_so_do_those_that_a_drain_ends(start, slow_clock, monkeypatch):
    prefill, decode = await crowd(start)
    receives = receive_many(decode, prefill.runtime.endpoint)
    await round_trip(decode, prefill)
    turns = counting(monkeypatch, prefill.runtime._lifetime.peers.core._sends, "_close")
    await prefill.runtime.drain(60)
    assert await errors_of(receives) == {akv.ClosedError}
    assert turns.most() <= 40


async def test_claims_that_waited_for_their_source_are_made_in_order_and_a_few_in_a_turn(
    start, slow_clock, monkeypatch
):
    address, decode = free_address(), await start(Kv(pages=MANY, dim=1))
    receives, tap = receive_many(decode, address), Tap(decode)
    prefill = await start(Kv(dim=1), listen=address)
    turns = counting(monkeypatch, decode.runtime._lifetime.peers.core._receives, "announce")
    await until(lambda: turns.counts)
    await decode.runtime.expect(late := prefill.ticket("late"))
    assert turns.most() <= 40
    keys = [claim.key for claim in sent(tap.passed, ClaimMessage)]
    assert keys == [*(receive.ticket.key for receive in receives), late.key]
