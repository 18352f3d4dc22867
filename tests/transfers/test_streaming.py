"""Sends that are fed while prefill runs, and receivers that await a layer."""

import asyncio
from functools import partial

import pytest

import akv
from tests.support.caches import Kv
from tests.support.workers import fails, pause, round_trip, until

PAGES = [5, 2, 9]  # for the 20 tokens of a ticket


async def test_a_layer_moves_and_can_be_awaited_before_the_next_exists(start, path):
    prefill, decode = [await start(Kv(layers=3), path=path) for _ in range(2)]
    ticket = prefill.ticket()
    stream, receive = prefill.runtime.stream(ticket), decode.receive(ticket)
    for count, layer in enumerate([1, 0, 2], 1):
        prefill.kv.fill(PAGES, 20, layers=[layer])
        stream.feed(PAGES if count == 1 else None, layers=[layer])
        await receive.layer(layer)
        assert decode.holds(ticket, layers=[layer])
        assert decode.kv.written() == decode.kv.bytes_of(20) * count // 3
    await round_trip(decode, prefill)
    assert not receive.done()  # the payload is still to come
    stream.finish(aux="last")
    assert (await receive).aux == "last"
    assert (await stream).bytes == decode.kv.bytes_of(20)
    await receive.layer(0)


async def test_chunks_move_as_their_table_grows_and_only_their_pages_are_leased(prefill, decode):
    ticket = prefill.ticket()
    stream, receive = prefill.runtime.stream(ticket), decode.receive(ticket)
    for tokens, pages in (5, 1), (13, 2), (16, 2):
        prefill.kv.fill(PAGES, tokens)
        stream.feed([*PAGES[:pages], 999], tokens=tokens)  # an engine pads with anything
        assert prefill.leased == pages
        await until(lambda n=tokens: decode.kv.written() == decode.kv.bytes_of(n))
    prefill.kv.fill(PAGES, 20)
    stream.finish(PAGES)
    await receive
    assert decode.holds(ticket)


async def test_a_layer_that_the_receiver_has_already_is_not_waited_for(prefill, decode):
    stream = prefill.runtime.stream(ticket := prefill.ticket())
    waiting = asyncio.ensure_future(decode.receive(ticket, have=20).layer(1))
    await round_trip(decode, prefill)
    stream.feed(PAGES, layers=[0])
    await waiting


async def test_a_receiver_that_comes_late_gets_what_was_fed_before(prefill, decode):
    stream = prefill.runtime.stream(ticket := prefill.ticket(), claim_timeout=0)
    prefill.kv.fill(PAGES, 20)
    stream.feed(PAGES, layers=[0])
    await pause()  # the claim timeout has not begun
    await (receive := decode.receive(ticket)).layer(0)
    stream.finish()
    await receive
    assert decode.holds(ticket)


async def test_a_stream_that_fails_halfway_holds_its_pages_until_its_write_is_over(pair, gate):
    prefill, decode = await pair("tcp", stage_below=0)
    ticket = prefill.ticket()
    stream, receive = prefill.runtime.stream(ticket), decode.receive(ticket)
    prefill.kv.fill(PAGES, 20)
    stream.feed(PAGES, tokens=8)
    await until(lambda: decode.kv.written() == decode.kv.bytes_of(8))
    gate.shut()
    stream.feed(PAGES, tokens=16)
    await gate.reached.wait()
    waiting = asyncio.ensure_future(receive.layer(1))
    stream.cancel()
    for awaitable in stream, receive, waiting, receive.layer(0):
        await fails(akv.TransferCancelledError, awaitable)
    stream.finish(PAGES)  # the prefill need not know
    await pause()
    assert (prefill.leased, decode.leased) == (2, 3)
    gate.open()
    await asyncio.gather(stream.released(), receive.released())
    assert decode.kv.written() <= decode.kv.bytes_of(16)


async def test_a_stream_ends_when_its_receiver_gives_up(prefill, decode):
    stream = prefill.runtime.stream(ticket := prefill.ticket())
    stream.feed(PAGES, layers=[0])
    await (receive := decode.receive(ticket)).layer(0)
    receive.cancel()
    await fails(akv.TransferCancelledError, stream, "the receiver cancelled")
    await stream.released()
    stream.feed(PAGES)
    assert prefill.leased == 0


async def test_cancelling_the_wait_for_a_layer_leaves_the_receive_alone(prefill, decode):
    receive = decode.receive(ticket := prefill.ticket())
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(receive.layer(0), 0.01)
    prefill.send(ticket)
    await receive


async def test_feeds_wait_for_the_device_and_keep_their_order(prefill, decode, marks):
    stream = prefill.runtime.stream(ticket := prefill.ticket())
    receive = decode.receive(ticket)
    stream.feed(PAGES, layers=[0])
    stream.finish()
    of_receive, first, second = marks
    of_receive.set(), second.set()  # as on another of the device's streams
    await pause()
    assert not receive.done()
    prefill.kv.fill(PAGES, 20)
    first.set()
    await receive
    assert decode.holds(ticket)


@pytest.mark.parametrize(
    ("arguments", "kind", "cause"),
    [
        ({"tokens": 21}, akv.PageError, "from 0 to 20"),
        ({"tokens": 1.0}, akv.PageError, "1.0"),
        ({"tokens": 9}, akv.PageError, "too few pages"),
        ({"pages": [6, 2, 9]}, akv.PageError, "was fed as page 5, and is now 6"),
        ({"pages": [5, akv.NO_PAGE, 9]}, akv.PageError, "position 1"),
        ({"pages": [5, 2, 40]}, akv.PageBusyError, "page 40"),
        ({"pages": PAGES, "layers": [2]}, akv.ConfigError, r"\[0, 1\]: not \[2\]"),
        ({"pages": PAGES, "layers": 1}, akv.ConfigError, "must list"),
    ],
)
async def test_a_bad_feed_changes_nothing(start, arguments, kind, cause):
    prefill, decode = await start(path="plain"), await start(path="plain")
    busy = prefill.receive(decode.ticket("busy", tokens=1), [40])
    stream = prefill.runtime.stream(ticket := prefill.ticket())
    prefill.kv.fill(PAGES, 20)
    stream.feed(PAGES[:1], tokens=8)
    with pytest.raises(kind, match=cause):
        stream.feed(**arguments)
    busy.cancel()
    assert prefill.leased == 1
    stream.finish(PAGES)
    await decode.receive(ticket)
    assert decode.holds(ticket)


async def test_a_stream_is_finished_once_and_only_a_receive_has_layers(prefill):
    stream = prefill.runtime.stream(prefill.ticket())
    with pytest.raises(akv.PayloadError):
        stream.finish(PAGES, aux=object())
    stream.finish(PAGES)
    with pytest.raises(akv.ConfigError, match="has been finished"):
        stream.feed()
    with pytest.raises(akv.ConfigError, match="this send"):
        await stream.layer(0)
    with pytest.raises(akv.ConfigError, match="not 2"):
        await prefill.receive(prefill.ticket("other"), [0, 1, 3]).layer(2)


async def test_closing_ends_a_stream_that_was_never_finished(prefill, decode):
    stream = prefill.runtime.stream(ticket := prefill.ticket())
    stream.feed(PAGES, layers=[0])
    await (receive := decode.receive(ticket)).layer(0)
    assert await prefill.runtime.drain() == ()
    await fails(akv.ClosedError, receive)
    stream.finish()
    assert stream.is_released()


async def test_a_runtime_can_be_driven_from_callbacks_where_anyio_sees_no_task(start, path):
    prefill, decode = [await start(path=path) for _ in range(2)]
    ticket, soon, started = prefill.ticket(), asyncio.get_running_loop().call_soon, []
    stream = prefill.runtime.stream(ticket)
    soon(lambda: started.append(decode.receive(ticket)))  # a first contact starts tasks
    await round_trip(decode, prefill)
    prefill.kv.fill(PAGES, 20)
    soon(partial(stream.feed, PAGES, layers=[0]))
    await started[0].layer(0)
    soon(stream.finish)
    await started[0]
    assert decode.holds(ticket)


async def test_a_stream_says_why_it_was_refused_and_stays_open(start, prefill, decode):
    stream = prefill.runtime.stream(ticket := prefill.ticket())
    assert stream.refusal is None
    stranger = await start(Kv(), akv.Scope(model="another", revision="1"))
    await fails(akv.IncompatiblePeerError, stranger.receive(ticket), "another")
    await until(lambda: stream.refusal)
    assert isinstance(stream.refusal, akv.IncompatiblePeerError)
    assert "another" in str(stream.refusal)
    receive = decode.receive(ticket)
    stream.finish(PAGES)
    await asyncio.gather(receive, stream)
    assert stream.refusal is None


async def test_a_stream_is_claimed_by_a_receive_and_not_by_an_expectation(prefill, decode):
    stream = prefill.runtime.stream(ticket := prefill.ticket())
    await decode.runtime.expect(ticket)
    assert not stream.claimed
    decode.receive(ticket)
    await until(lambda: stream.claimed)
    stream.cancel()
    assert not stream.claimed
