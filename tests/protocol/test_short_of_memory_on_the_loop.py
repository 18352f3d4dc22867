"""The loop's allocations that grow with a request can fail, and then cost at most that request."""

import asyncio
import pkgutil

import pytest

import akv
from tests.support.caches import AXES, SCOPE, Kv
from tests.support.workers import options_for, round_trip


def fail_once(monkeypatch, name, when=lambda *_: True):
    """Return a list that gets an item when the call has failed."""
    usual, failed = pkgutil.resolve_name(name), []

    def short(*arguments, **named):
        if not failed and when(*arguments):
            failed.append(name)
            raise MemoryError
        return usual(*arguments, **named)

    monkeypatch.setattr(name, short)
    return failed


async def move(prefill, decode, key):
    ticket = prefill.ticket(key)
    transfers = prefill.send(ticket, aux=[1]), decode.receive(ticket)
    _, received = await asyncio.gather(*transfers, return_exceptions=True)
    await asyncio.gather(*(transfer.released() for transfer in transfers))
    return received if isinstance(received, Exception) else decode.holds(ticket)


@pytest.mark.parametrize(
    "name",
    ["akv.protocol.wire.encode", "akv.protocol.wire.decode", "akv.cache.space.PageSpace.release"],
)
async def test_a_packet_or_a_release_is_tried_again(pair, monkeypatch, name):
    prefill, decode = await pair("plain")
    await round_trip(decode, prefill)
    failed = fail_once(monkeypatch, name)
    assert await move(prefill, decode, "req") is True
    assert failed


@pytest.mark.parametrize(
    "name",
    [
        "akv.protocol.receiver.scheduler._listed",
        "akv.protocol.sender.writes.target_of",
        "akv.runtime.peers.driver.payload.decode",
    ],
)
async def test_only_the_request_that_needed_the_memory_fails(pair, monkeypatch, name):
    prefill, decode = await pair("plain")
    await round_trip(decode, prefill)
    fail_once(monkeypatch, name, lambda *_: decode.leased)  # so not while `send` checks its payload
    error = await move(prefill, decode, "first")
    assert isinstance(error, akv.TransportError)
    assert "no memory" in str(error)
    assert await move(prefill, decode, "next") is True


async def test_a_release_that_is_tried_again_does_not_end_another_sends_lease(start, monkeypatch):
    kv, calls = Kv(), []
    groups = (akv.Group(akv.Buffers({n: tensor}, AXES)) for n, tensor in enumerate(kv.storage))
    kv.cache = akv.Cache(dict(zip("ab", groups, strict=True)))
    prefill = await start(kv)
    first, second = (
        prefill.runtime.send(prefill.ticket(key, 8), {"a": [0], "b": [0]}) for key in "12"
    )
    failed = fail_once(
        monkeypatch,
        "akv.cache.space.PageSpace.release",
        lambda *_: calls.append(0) or len(calls) == 2,
    )
    first.cancel()
    await first.released()
    assert (len(failed), prefill.leased) == (1, 2)
    second.cancel()
    assert prefill.leased == 0


@pytest.mark.parametrize(
    "place",
    ["akv.protocol.receiver.receives.Receives.supersede", "akv.transfers.table.TransferTable.add"],
)
async def test_a_receive_that_raises_after_it_has_begun_gets_no_bytes(start, monkeypatch, place):
    def short(*_):
        raise MemoryError

    prefill, kv = await start(), Kv()
    decode = await akv.Runtime(kv.cache, SCOPE, **options_for("local")).__aenter__()
    await decode.connect(prefill.runtime.endpoint)
    send = prefill.send(ticket := prefill.ticket())
    monkeypatch.setattr(place, short)
    with pytest.raises(MemoryError):
        decode.receive(ticket, range(8))
    with pytest.raises(MemoryError):
        await decode.__aexit__(None, None, None)
    assert (kv.written(), prefill.gate.writes, send.done()) == (0, [], False)
    send.cancel()
