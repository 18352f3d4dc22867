"""A fleet can be upgraded one worker at a time."""

import asyncio
from contextlib import contextmanager
from pathlib import Path

import msgspec
import pytest
import zmq.asyncio

import akv
from akv.copy import signals
from akv.protocol import operator, wire
from akv.protocol.messages import Batch, Failure, Message, Packet
from akv.protocol.wire import Versions
from tests.support.tap import Tap
from tests.support.workers import fails, free_address, round_trip

SAMPLE = Path(__file__).parents[1] / "samples" / "protocol-2.txt"


@pytest.fixture
def release(start, monkeypatch):
    """Starts a worker that speaks the versions from `oldest` to `newest`."""

    async def release(oldest, newest, **options):
        monkeypatch.setattr(wire, "VERSIONS", Versions(newest, oldest))
        return await start(**options)

    return release


async def is_served(prefill, decode, key="req"):
    ticket = prefill.ticket(key)
    await asyncio.gather(prefill.send(ticket), decode.receive(ticket))
    return decode.holds(ticket)


def versions_of_batches(*taps):
    packets = (data for tap in taps for _, data in tap.passed if not wire.decode_versions(data))
    return {wire.version_of(data) for data in packets if isinstance(wire.decode(data), Batch)}


@pytest.mark.parametrize(
    ("sender", "receiver", "agreed"),
    [((2, 2), (2, 3), 2), ((2, 3), (2, 2), 2), ((2, 4), (3, 5), 4), ((3, 5), (2, 4), 4)],
)
async def test_peers_use_the_newest_version_that_both_speak(
    release, sender, receiver, agreed, caplog
):
    prefill, decode = await release(*sender), await release(*receiver)
    taps = Tap(prefill), Tap(decode)
    assert await is_served(prefill, decode)
    assert versions_of_batches(*taps) == {agreed}
    assert caplog.records == []


@pytest.mark.parametrize(
    ("sender", "receiver", "advice"),
    [
        ((2, 3), (4, 4), "versions 2 to 3, and this worker version 4: upgrade akv on the peer"),
        ((4, 4), (2, 3), "version 4, and this worker versions 2 to 3: upgrade akv on this worker"),
    ],
)
async def test_peers_that_share_none_say_which_to_upgrade(release, sender, receiver, advice):
    prefill, decode = await release(*sender), await release(*receiver)
    await fails(akv.IncompatiblePeerError, decode.receive(prefill.ticket()), advice)


@pytest.mark.parametrize("after", [(2, 2), (4, 4)], ids=["rolled back", "upgraded"])
async def test_a_receive_that_waits_outlives_a_change_of_its_sources_release(release, after):
    address, decode = free_address(), await release(2, 4)
    before = await release(3, 3, listen=address, fence_timeout=0.01)
    ticket = akv.Ticket("waits", source=address, tokens=20)
    receive = decode.receive(ticket)
    await round_trip(decode, before)
    Tap(before).hold()  # as if it were killed: it says no goodbye
    await before.runtime.__aexit__(RuntimeError, RuntimeError(), None)
    prefill, tap = await release(*after, listen=address), Tap(decode)
    await asyncio.gather(prefill.send(ticket), receive, round_trip(decode, prefill))
    assert decode.holds(ticket)
    assert after[1] in versions_of_batches(tap)


@contextmanager
def socket_of(kind):
    with zmq.asyncio.Context() as context, context.socket(kind) as socket:
        yield socket


async def test_a_source_of_version_1_is_refused_with_what_to_do(decode):
    with socket_of(zmq.ROUTER) as source:
        contact = decode.runtime.connect(
            f"tcp://127.0.0.1:{source.bind_to_random_port('tcp://127.0.0.1')}"
        )
        caller, _ = await source.recv_multipart()
        await source.send_multipart([caller, b"akv\x01"])
        await fails(akv.IncompatiblePeerError, contact, "version 1, .*upgrade akv on the peer")


async def test_so_is_a_receiver_of_version_1(prefill, caplog):
    with socket_of(zmq.DEALER) as receiver:
        receiver.connect(prefill.runtime.address)
        await receiver.send(b"akv\x01\x93\xa5Hello\xa1n\x90")
        assert await receiver.recv() == b"akv\x02\x02"  # it reads the first four bytes
    assert "version 1, and this worker version 2: upgrade akv on the peer" in caplog.text


def from_a_later_release(value):
    """Return `value` as plain data, with two more fields in each of its records."""
    if isinstance(value, msgspec.Struct):
        tag = value.__struct_config__.tag
        fields = map(from_a_later_release, msgspec.structs.astuple(value))
        return [*([tag] if tag else []), *fields, 7, {"new": [b"field"]}]
    if isinstance(value, list | tuple):
        return list(map(from_a_later_release, value))
    return value


async def test_fields_that_a_later_release_has_added_are_ignored(pair, path, monkeypatch):
    def encode(record):
        return msgspec.msgpack.encode(from_a_later_release(record))

    monkeypatch.setattr(wire, "encode", lambda each, version: b"akv%c" % version + encode(each))
    monkeypatch.setattr(signals, "encode", encode)
    prefill, decode = await pair(path, isolation="always", slot_bytes=4096)
    assert await is_served(prefill, decode)
    await decode.runtime.decline(prefill.ticket("declined"))
    await fails(akv.DeclinedError, prefill.send(prefill.ticket("declined")))
    ask = operator.HEADER + msgspec.msgpack.encode({"confirm_dead": None, "new": 1})
    assert operator.decode_request(ask) == operator.OperatorRequest()


def test_an_error_that_a_later_release_has_added_keeps_its_advice():
    error = Failure("FabricError", "a cause", "prefill_again").error("a request")
    assert (type(error), error.retry) == (akv.AkvError, "prefill_again")


def starts_with(newer, older):
    """Whether `newer` is `older`, but for fields that were added at the ends of its records."""
    if isinstance(older, list):
        return len(newer) >= len(older) and all(map(starts_with, newer, older))
    return newer == older


def test_version_2_is_still_read_and_written_as_it_was_first_released():
    """The sample has each kind of packet and message. A new version gets one of its own."""
    kinds = set()
    for data in map(bytes.fromhex, SAMPLE.read_text().split()):
        packet = wire.decode(data)
        kinds |= set(map(type, [packet, *getattr(packet, "messages", ())]))
        ours, theirs = (msgspec.msgpack.decode(each[4:]) for each in (wire.encode(packet, 2), data))
        assert starts_with(ours, theirs)
    assert kinds == {*Packet.__args__, *Message.__args__}
