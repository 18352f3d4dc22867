"""Each mistake gets a typed error that names its cause. No byte moves, and no lease is left."""

import asyncio
import errno

import pytest
import torch
import zmq.asyncio

import akv
from akv.protocol import wire
from tests.support.caches import AXES, SCOPE, Kv
from tests.support.tap import HEADER
from tests.support.workers import fails_and_is_released, free_address, round_trip, until


@pytest.fixture(autouse=True)
def no_byte_moves(gate):
    yield
    assert gate.writes == []


async def both_fail(kind, cause, *transfers):
    for transfer in transfers:
        await fails_and_is_released(kind, transfer, cause)


def open_send(sender, ticket):
    """Its claim timeout passes as soon as it is finished, and not before."""
    return sender.runtime.stream(ticket, claim_timeout=0)


async def expires_with(cause, send):
    send.finish([0, 1, 2])
    await both_fail(akv.IncompatiblePeerError, f"no receiver that fits .*{cause}", send)


@pytest.mark.parametrize("call", ["send", "receive"])
async def test_a_bad_page_table_is_refused(prefill, call):
    for pages, cause in [
        ([0, 1, 64], "page 64 at position 2 is out of range"),
        ([0, -1, 2], "page -1 .* position 1 is out of range"),
        ([0, 1, -2], "page -2 .* out of range"),
        ([0, 1, 2**70], "integers"),
        ([0, 1], "too few pages: 20 tokens need 3"),
        ([0.0, 1.0, 2.0], "integers"),
        ([[0, 1, 2]], "flat"),
        ([[0], [1, 2]], "flat"),
        (torch.tensor([True, False, True]), "integers"),
        (None, "integers"),
    ]:
        with pytest.raises(akv.PageError, match=cause):
            getattr(prefill.runtime, call)(prefill.ticket(), pages)
        assert prefill.leased == 0


async def test_a_bad_destination_is_refused(prefill, decode):
    for pages, have, cause in [
        ([4, 5, 4], 0, "page 4 is listed twice"),
        ([4, 5, 4], 8, "page 4 is listed twice"),
        ([4, 5, 6], 5, "boundary"),
        ([4, 5, 6], 24, "have must be"),
        ([5, 6], 8, "counting those of the prefix"),
    ]:
        with pytest.raises(akv.PageError, match=cause):
            decode.receive(prefill.ticket(), pages, have=have)
        assert decode.leased == 0


async def test_a_page_in_use_is_refused(prefill, decode):
    decode.receive(prefill.ticket("a"), [0, 1, 2])
    decode.send(decode.ticket("b"), [3, 4, 5])
    with pytest.raises(akv.PageBusyError, match="page 2 is already being written"):
        decode.receive(prefill.ticket("c"), [7, 8, 2])
    with pytest.raises(akv.PageBusyError, match="page 2 is already being written"):
        decode.runtime.send(decode.ticket("c"), [7, 8, 2])
    with pytest.raises(akv.PageBusyError, match="page 5 is already being read"):
        decode.receive(prefill.ticket("c"), [7, 8, 5])
    assert decode.leased == 6


@pytest.mark.parametrize("receiver_first", [False, True])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tokens": 19}, "token count is 20 on the sender and 19 on the receiver"),
        ({"content": "b"}, "content tag is '' on the sender and 'b' on the receiver"),
    ],
)
async def test_tickets_that_differ_fail_both_sides(prefill, decode, fields, cause, receiver_first):
    receive = decode.receive(prefill.ticket(**fields))
    if receiver_first:
        await round_trip(decode, prefill)
    await both_fail(akv.TicketMismatchError, cause, prefill.send(prefill.ticket()), receive)


@pytest.mark.parametrize("call", ["expect", "decline"])
async def test_a_differing_ticket_is_named_even_if_it_takes_no_pages(prefill, decode, call):
    await round_trip(decode, prefill)
    send = open_send(prefill, prefill.ticket())
    asked = getattr(decode.runtime, call)(prefill.ticket(content="b"))
    await both_fail(akv.TicketMismatchError, "content tag", asked)
    send.finish([0, 1, 2])
    await both_fail(akv.TicketMismatchError, "content tag", send)


async def test_a_ticket_is_sent_once(prefill):
    send = prefill.send(prefill.ticket(), [0, 1, 2])
    with pytest.raises(akv.TicketInUseError, match="'req' attempt 0 is already in use"):
        prefill.send(prefill.ticket(), [3, 4, 5])
    send.cancel()
    with pytest.raises(akv.TicketExpiredError, match="use a new attempt"):
        prefill.send(prefill.ticket())
    assert prefill.leased == 0


async def test_a_ticket_from_a_restarted_source_is_refused_on_both_sides(start, decode):
    async with akv.Runtime(Kv().cache, SCOPE, listen=free_address()) as before:
        await decode.runtime.connect(before.endpoint)
        stale = akv.Ticket("req", source=before.endpoint, tokens=20)
    after = await start(listen=before.address)
    with pytest.raises(akv.SourceRestartedError, match="restart"):
        after.send(stale)
    after.send(after.ticket())  # the same key, in the new incarnation
    await both_fail(akv.SourceRestartedError, "restarted", decode.receive(stale))


async def test_a_bad_payload_or_argument_is_refused(prefill):
    for options, kind, cause in [
        ({"aux": bytes(1 << 20)}, akv.PayloadError, "oversized"),
        ({"aux": torch.zeros(1)}, akv.PayloadError, "Tensor"),
        ({"aux": 2**80}, akv.PayloadError, "encode"),
        ({"receivers": 0}, akv.ConfigError, "receivers"),
        ({"timeout": float("nan")}, akv.ConfigError, "timeout"),
        ({"claim_timeout": "5"}, akv.ConfigError, "claim_timeout"),
    ]:
        with pytest.raises(kind, match=cause):
            prefill.send(prefill.ticket(), **options)
        assert prefill.leased == 0
    with pytest.raises(akv.TicketError, match="from_dict"):
        prefill.runtime.send(prefill.ticket().to_dict(), [0, 1, 2])


@pytest.mark.parametrize(
    "listen", ["5600", "localhost:5600", "tcp://*:1", "tcp://127.0.0.1:99999", "tcp://0.0.0.0:1"]
)
def test_a_malformed_address_is_refused(listen):
    with pytest.raises(akv.AddressError, match="tcp://"):
        akv.Runtime(Kv().cache, SCOPE, listen=listen)


async def test_an_occupied_address_is_refused(start, prefill):
    with pytest.raises(akv.AddressError, match=f"{prefill.runtime.address}.*in use"):
        await start(listen=prefill.runtime.address)


def test_every_problem_with_a_configuration_is_named_at_once():
    settings = akv.Settings(staging_bytes=-1, max_sends="many")
    with pytest.raises(akv.ConfigError) as caught:
        akv.Runtime(Kv().cache, "model", listen="x", settings=settings, transport="pigeon")
    for word in "scope", "staging_bytes", "max_sends", "malformed address", "pigeon", "nixl":
        assert word in str(caught.value)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"transport_options": {"tls": "tcp"}}, "tls='tcp'"),
        ({"transport_options": "TLS=tcp"}, "transport_options must be a Mapping"),
        ({"transport": ["nixl"]}, "transport must be a str"),
        ({"advertise": 5}, "advertise must be a str"),
        ({"advertise": "host:5600"}, "no port"),
    ],
)
def test_a_bad_option_is_refused(options, cause):
    with pytest.raises(akv.ConfigError, match=cause):
        akv.Runtime(Kv().cache, SCOPE, **options)


async def test_running_out_of_sockets_fails_only_the_request_that_needs_one(
    start, prefill, decode, monkeypatch
):
    def refuse(*_, **__):
        raise zmq.ZMQError(errno.EMFILE)

    other = await start()
    await round_trip(decode, prefill)
    monkeypatch.setattr(zmq.asyncio.Context, "socket", refuse)
    await both_fail(akv.TransportError, "Too many open files", decode.receive(other.ticket()))
    await round_trip(decode, prefill)
    monkeypatch.undo()
    await round_trip(decode, other)


async def test_use_before_entry_and_after_drain_is_refused(prefill):
    ticket = prefill.ticket()
    await prefill.runtime.drain()
    async with akv.Runtime(Kv().cache, SCOPE) as closed:
        pass
    for runtime, cause in [
        (akv.Runtime(Kv().cache, SCOPE), "not started"),
        (prefill.runtime, "draining"),
        (closed, "closed"),
    ]:
        for call in runtime.send, runtime.receive:
            with pytest.raises(akv.ClosedError, match=cause):
                call(ticket, [0, 1, 2])
        with pytest.raises(akv.ClosedError, match=cause):
            runtime.expect(ticket)


async def test_a_call_from_another_thread_is_refused(prefill):
    with pytest.raises(RuntimeError, match="loop that entered it"):
        await asyncio.to_thread(prefill.send, prefill.ticket())


def half_precision():
    kv = Kv()
    kv.cache = akv.Cache.from_tensors([torch.zeros(2, 64, 8, 2, 8).half() for _ in range(2)], AXES)
    return kv


@pytest.mark.parametrize("receiver_first", [False, True])
@pytest.mark.parametrize(
    ("kv", "scope", "cause"),
    [
        (Kv, {"model": "other"}, 'model differs: the sender has "toy" and the receiver "other"'),
        (Kv, {"revision": "2"}, 'revision differs: the sender has "1" and the receiver "2"'),
        (half_precision, {}, "layers 0 to 1 key: int32 .* on the sender, float16 .* the receiver"),
        (lambda: Kv(heads=4, dim=4), {}, "geometry differs"),
        (lambda: Kv(layers=1), {}, "layer 1 key: the receiver does not have it"),
    ],
)
async def test_a_peer_of_another_meaning_is_refused_and_both_are_told_why(
    start, prefill, gate, caplog, kv, scope, cause, receiver_first
):
    gate.connect_error = AssertionError("a refused peer was given transport metadata")
    stranger = await start(kv(), akv.Scope(**{"model": "toy", "revision": "1"} | scope))
    send = None if receiver_first else open_send(prefill, prefill.ticket())
    await both_fail(akv.IncompatiblePeerError, cause, stranger.receive(prefill.ticket()))
    await until(lambda: not prefill.runtime.statistics().peers)
    await expires_with(cause, send or open_send(prefill, prefill.ticket()))
    assert [record.message.count("peer_refused") for record in caplog.records] == [1, 1]


async def test_sources_that_lack_a_layer_or_share_one_are_refused(start, prefill):
    decode, twin = await start(Kv(layers=3)), await start(Kv(layers=3))
    alone = prefill.ticket()
    cause = "layer 2 key: none of the sources has it"
    send = open_send(prefill, alone)
    await both_fail(akv.IncompatiblePeerError, cause, decode.receive(alone))
    await round_trip(decode, prefill)
    await expires_with(cause, send)
    both = akv.Ticket("both", source=[prefill.runtime.endpoint, twin.runtime.endpoint], tokens=20)
    sends, cause = (
        [open_send(each, both) for each in (prefill, twin)],
        "0 to 1 key: several sources",
    )
    await both_fail(akv.IncompatiblePeerError, cause, decode.receive(both))
    for sender, send in zip((prefill, twin), sends, strict=True):
        await round_trip(decode, sender)
        await expires_with(cause, send)


async def test_full_admission_fails_at_once_in_that_direction_only(start, prefill):
    full = await start(max_sends=1, max_receives=2, max_peer_claims=1)
    full.send(full.ticket("a"), [0, 1, 2])
    with pytest.raises(akv.OverloadedError, match="max_sends") as caught:
        full.send(full.ticket("b"), [3, 4, 5])
    assert caught.value.retry == "same_ticket"
    full.receive(prefill.ticket("a"), [3, 4, 5])
    with pytest.raises(akv.OverloadedError, match="max_peer_claims"):
        full.receive(prefill.ticket("b"), [6, 7, 8])
    await full.runtime.decline(prefill.ticket("b"))
    full.receive(full.ticket("c"), [6, 7, 8])
    with pytest.raises(akv.OverloadedError, match="max_receives"):
        full.receive(prefill.ticket("d"), [9, 10, 11])
    assert full.leased == 9

    prefill.receive(full.ticket("e"), [0, 1, 2])
    await both_fail(
        akv.OverloadedError, "max_peer_claims", prefill.receive(full.ticket("f"), [3, 4, 5])
    )


async def test_garbage_leaves_the_listener_up_and_another_version_is_told_ours(prefill, decode):
    with zmq.asyncio.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.connect(prefill.runtime.address)
        for data in b"", b"GET /", HEADER, HEADER + b"\x91\xa5Batch", b"akv\x63...":
            await socket.send(data)
        assert await socket.recv() == wire.encode_versions(wire.VERSIONS)
    assert (await decode.runtime.connect(prefill.runtime.endpoint)).bytes == 0
