"""A stream that its caller has lost can never be finished, so it is ended."""

import asyncio
import gc

import akv
from akv.protocol.sender import sends
from tests.support.workers import fails, until

PAGES = [0, 1, 2]


async def test_a_dropped_stream_returns_its_pages_and_tells_its_receiver(prefill, decode, caplog):
    receive, freed = decode.receive(prefill.ticket()), asyncio.Queue()
    stream = prefill.runtime.stream(prefill.ticket())
    stream.on_release(freed.put_nowait)
    stream.feed(PAGES, layers=[0])
    await receive.layer(0)
    assert prefill.leased == 3

    del stream

    await fails(akv.TransferCancelledError, receive, "dropped without finish or cancel")
    send = await freed.get()
    assert (send.ticket, send.done(), send.is_released()) == (prefill.ticket(), True, True)
    assert prefill.leased == 0
    assert "stream_dropped" in caplog.text


async def test_so_does_one_that_another_thread_collects_from_a_cycle(prefill):
    cycle = [prefill.runtime.stream(prefill.ticket())]
    cycle[0].feed(PAGES, layers=[0])
    cycle.append(cycle)
    del cycle
    await asyncio.to_thread(gc.collect)
    await until(lambda: prefill.leased == 0)
    assert prefill.runtime.statistics().transfers == {"send": {"TransferCancelledError": 1}}


async def test_a_finished_stream_needs_no_reference(prefill, decode, caplog):
    prefill.kv.fill(PAGES, 20)
    prefill.runtime.stream(prefill.ticket()).finish(PAGES)
    prefill.runtime.stream(prefill.ticket("cancelled")).cancel()
    await decode.receive(prefill.ticket())
    assert decode.holds(prefill.ticket())
    assert "stream_dropped" not in caplog.text


async def test_a_stream_that_is_kept_is_itself_given_to_its_callback(prefill):
    stream, freed = prefill.runtime.stream(prefill.ticket()), asyncio.Queue()
    stream.on_release(freed.put_nowait)
    [verdict] = await prefill.runtime.agree([stream])
    assert (verdict.transfer, verdict.ended) == (stream, False)
    stream.cancel()
    assert await freed.get() is stream


async def test_one_that_is_kept_and_forgotten_times_out_from_its_last_feed(prefill, monkeypatch):
    monkeypatch.setattr(sends, "_IDLE_STREAM", 20)
    loop, ahead = asyncio.get_running_loop(), 0
    monkeypatch.setattr(loop, "time", lambda now=loop.time: now() + ahead)
    fed, queued = (prefill.runtime.stream(prefill.ticket(key), claim_timeout=1) for key in "ab")
    for layer in range(2):
        fed.feed(PAGES, layers=[layer])
        ahead += 15
        await asyncio.sleep(0.02)
    assert (fed.done(), prefill.leased) == (False, 3)
    ahead += 15
    await fails(akv.TransferTimeoutError, fed, "neither fed nor finished for 20 s")
    assert (queued.done(), prefill.leased) == (False, 0)
