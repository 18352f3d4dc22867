"""One grant covers an offer, and what a fault leaves unplaced is granted again."""

import asyncio
import threading

import pytest

import akv
from akv.protocol.messages import Batch, ClaimMessage, GrantMessage
from akv.protocol.wire import decode as decode_packet
from tests.support.caches import SCOPE, Kv
from tests.support.gate import Gate
from tests.support.tap import Tap
from tests.support.workers import PATIENT, fails, options_for, pause, round_trip, stall, until

LAYERS, TOKENS = 8, 1024
SHAPE = {"pages": 64, "page_tokens": 16, "layers": LAYERS, "dim": 32}
LAYER, CHUNK = 512 << 10, 128 << 10  # bytes
HASTY = {"fence_timeout": 0.05, "rotation_timeout": 0.05}


@pytest.fixture(params=["local", "tcp", "tcp, staged", "plain", "plain, staged"])
async def chunked(request, start):
    """A sender and a receiver with gates of their own, between which a request is 32 chunks."""
    path, _, staged = request.param.partition(",")
    isolation = "always" if staged else "when_needed"
    options = {"slot_bytes": CHUNK, "stage_below": 0, "isolation": isolation}
    workers = [await start(Kv(**SHAPE), path=path, gate=Gate(), **options) for _ in range(2)]
    yield workers
    workers[1].assert_uses(path)


def grants_of(tap):
    """The grants that have passed, whether alone or with their claims."""
    packets = [decode_packet(data) for _, data in tap.passed]
    messages = [each for batch in packets if isinstance(batch, Batch) for each in batch.messages]
    grants = (each.early if isinstance(each, ClaimMessage) else each for each in messages)
    return list({each.grant: each for each in grants if isinstance(each, GrantMessage)}.values())


async def halfway(prefill, decode):
    """Return a send and its receive, once the first layer has arrived and the second cannot."""
    ticket = prefill.ticket(tokens=TOKENS)
    prefill.gate.shut(after=6)
    send, receive = prefill.send(ticket), decode.receive(ticket)
    await receive.layer(0)
    await prefill.gate.reached.wait()
    return send, receive


@pytest.mark.parametrize("tokens", [1, 100, TOKENS])
async def test_an_offer_takes_one_grant_however_many_chunks_it_has(chunked, tokens):
    prefill, decode = chunked
    ticket, tap = prefill.ticket(tokens=tokens), Tap(decode)
    await asyncio.gather(prefill.send(ticket), decode.receive(ticket))

    assert decode.holds(ticket)
    assert len(grants_of(tap)) == len(decode.gate.allowed) == 1
    assert len(prefill.gate.writes) >= decode.kv.bytes_of(tokens) / CHUNK


async def test_each_feed_of_a_stream_takes_one_grant(chunked):
    prefill, decode = chunked
    stream, tap = prefill.runtime.stream(ticket := prefill.ticket(tokens=TOKENS)), Tap(decode)
    receive = decode.receive(ticket)
    prefill.kv.fill(range(64), TOKENS)
    for layer in range(LAYERS):
        stream.feed(range(64), layers=[layer])
        await receive.layer(layer)
    stream.finish()
    await receive

    assert decode.holds(ticket)
    served = {chunk.grant for write in prefill.gate.writes for chunk in write.chunks}
    assert [each.grant for each in grants_of(tap)[-LAYERS:]] == sorted(served)


async def test_each_layer_can_be_awaited_within_one_grant(chunked):
    prefill, decode = chunked
    ticket, passed = prefill.ticket(tokens=TOKENS), 0
    prefill.gate.shut()
    send, receive = prefill.send(ticket), decode.receive(ticket)
    for layer in range(LAYERS):
        waiting = asyncio.ensure_future(receive.layer(layer))
        while sum(each.size for each in prefill.gate.writes[:passed]) < (layer + 1) * LAYER:
            await prefill.gate.reached.wait()
            await round_trip(decode, prefill)
            assert not waiting.done()
            prefill.gate.shut(after=1)
            passed += 1
        await waiting
        assert decode.holds(ticket, layers=range(layer + 1))
    await asyncio.gather(send, receive)

    assert len(decode.gate.allowed) == 1


@pytest.mark.parametrize("fault", ["submit", "poll", "sender's socket", "receiver's socket"])
async def test_after_a_fault_the_rest_is_granted_again_from_where_it_stopped(chunked, fault):
    prefill, decode = chunked
    tap, gate = Tap(decode), prefill.gate
    send, receive = await halfway(prefill, decode)
    if fault == "submit":
        gate.fail_once(OSError("link flapped"))
    elif fault == "poll":
        gate.fail_waiting(OSError("link flapped"))
    else:
        (gate if fault == "sender's socket" else decode.gate).cut()
    gate.open()

    sent, received = await asyncio.gather(send, receive)

    assert decode.holds(send.ticket)
    assert sent.bytes == received.bytes == decode.kv.written() == LAYERS * LAYER
    first, *later = grants_of(tap)
    assert (first.start, later[0].tiles) == (0, first.tiles)
    assert all(LAYER <= each.start < LAYERS * LAYER and each.via != first.via for each in later)
    chunks = [c for write in gate.writes for c in write.chunks if c.grant == later[-1].grant]
    assert sum(chunk.size for chunk in chunks) == LAYERS * LAYER - later[-1].start


async def test_faults_that_leave_room_for_progress_never_fail_a_request(chunked):
    prefill, decode = chunked
    ticket, gate = prefill.ticket(tokens=TOKENS), prefill.gate
    gate.shut()
    send, receive = prefill.send(ticket), decode.receive(ticket)
    for layer in range(6):  # more faults than a claim may have with no progress
        gate.shut(after=5)
        await receive.layer(layer)
        await until(lambda: gate.reached.is_set() or receive.done())
        gate.fail_waiting(OSError("link flapped"))
    gate.open()

    await asyncio.gather(send, receive)

    assert decode.holds(ticket)
    assert len(decode.gate.allowed) >= 7


async def test_a_write_that_always_fails_ends_its_request_with_the_cause(pair, gate, path):
    prefill, decode = await pair(path)
    gate.submit_error = OSError("bad address")
    for transfer in prefill.send(prefill.ticket()), decode.receive(prefill.ticket()):
        await fails(akv.TransportError, transfer, "failed 5 times.*bad address")
        await transfer.released()

    gate.submit_error, retry = None, prefill.ticket(attempt=1)
    await asyncio.gather(prefill.send(retry), decode.receive(retry))
    assert decode.holds(retry)
    decode.assert_uses(path)


@pytest.mark.parametrize("side", ["sender", "receiver"])
async def test_revoking_a_cancelled_request_fails_none_of_its_neighbours(pair, gate, path, side):
    prefill, decode = await pair(path, **HASTY)
    tickets = [prefill.ticket(str(page), 8) for page in range(4)]
    gate.shut()
    sends = [prefill.send(ticket, [n], salt=n) for n, ticket in enumerate(tickets)]
    receives = [decode.receive(ticket, [n]) for n, ticket in enumerate(tickets)]
    await until(lambda: sum(len(write.chunks) for write in gate.writes) == 4)

    (sends if side == "sender" else receives)[0].cancel()
    await asyncio.gather(sends[0].released(), receives[0].released())
    await until(lambda: gate.revoked["outlet"] and gate.revoked["inlet"])
    gate.open()

    await asyncio.gather(*sends[1:], *receives[1:])
    assert all(decode.kv.holds([n], 8, salt=n) for n in (1, 2, 3))
    assert decode.kv.poisoned([0])
    decode.assert_uses(path)


async def test_revoking_one_peer_fails_no_request_of_another_that_is_slow(start, path):
    failing, slow, decode = [await start(path=path, gate=Gate(), **HASTY) for _ in range(3)]
    _, doomed = await stall(failing, decode, pages=[60, 61, 62])
    healthy = await stall(slow, decode, "healthy", pages=[0, 1, 2])

    doomed.cancel()
    await doomed.released()
    await until(lambda: decode.gate.revoked["inlet"])
    slow.gate.open()

    await asyncio.gather(*healthy)
    assert decode.kv.holds([0, 1, 2], 20)
    decode.assert_uses(path)


async def test_a_cancellation_while_the_senders_loop_is_stalled_fails_no_other_request(
    start, gate, path
):
    decode, kv = await start(path=path, gate=Gate(), **HASTY), Kv()
    settings, stalled, resume = akv.Settings(**PATIENT), threading.Event(), threading.Event()
    prefill = akv.BlockingRuntime(kv.cache, SCOPE, settings=settings, **options_for(path))
    await asyncio.to_thread(prefill.__enter__)
    try:
        tickets = [akv.Ticket(str(n), source=prefill.sources, tokens=8) for n in range(8)]
        await decode.runtime.connect(prefill.sources)
        (tap := Tap(decode)).hold(GrantMessage)
        gate.shut()
        for n, ticket in enumerate(tickets):
            kv.fill([n], 8, salt=n)
            prefill.send(ticket, [n])
        receives = [decode.receive(ticket, [n]) for n, ticket in enumerate(tickets)]
        await until(lambda: len(decode.gate.allowed) == 8)
        stalling = asyncio.to_thread(prefill.call, lambda _: (stalled.set(), resume.wait()))
        stalling = asyncio.ensure_future(stalling)
        await until(stalled.is_set)
        tap.lift(), tap.replay(tap.held)

        receives[0].cancel()
        await receives[0].released()
        await pause()
        gate.open(), resume.set()

        await asyncio.gather(stalling, *receives[1:])
        assert all(decode.kv.holds([n], 8, salt=n) for n in range(1, 8))
        assert decode.kv.poisoned([0])
        decode.assert_uses(path)
    finally:
        gate.open(), resume.set()
        await asyncio.to_thread(prefill.__exit__, None, None, None)
