"""Small transfers pass large ones wherever they queue, and do not starve them."""

import asyncio
import itertools
import threading

import numpy as np
import pytest

from akv.backends import Ranges
from akv_nixl import outlet
from akv_nixl.worker import Worker
from tests.support.caches import Kv
from tests.support.workers import round_trip, until

SHAPE = {"page_tokens": 16, "layers": 1, "heads": 8, "dim": 128}  # 128 KiB a page
LARGE, PAGES = 70, 9  # more grants than a session has, of over 1 MiB each


async def test_it_is_granted_and_submitted_while_large_ones_fill_every_window(start, gate):
    prefill, decode = [await start(Kv(pages=LARGE * PAGES + 1, **SHAPE)) for _ in range(2)]
    gate.shut()
    receives = []
    for number in range(LARGE):
        ticket = prefill.ticket(f"large-{number}", tokens=16 * PAGES)
        pages = range(number * PAGES, (number + 1) * PAGES)
        prefill.runtime.send(ticket, pages)
        receives.append(decode.receive(ticket, pages))
    await gate.reached.wait()
    await round_trip(decode, prefill)

    ticket, last = prefill.ticket("small", tokens=16), [LARGE * PAGES]
    prefill.send(ticket, last)
    receives.append(decode.receive(ticket, last))
    await until(lambda: any(write.lengths.sum() == 128 << 10 for write in gate.writes))

    assert len(gate.writes) <= 8
    gate.open()
    await asyncio.gather(*receives)
    assert decode.kv.holds(last, 16)


async def test_small_ones_in_flight_do_not_use_up_the_senders_room_for_large_ones(start, gate):
    prefill, decode = [await start(Kv(pages=7 + PAGES, **SHAPE)) for _ in range(2)]
    gate.shut()
    receives = []
    for number, pages in enumerate([*([page] for page in range(7)), range(7, 7 + PAGES)]):
        ticket = prefill.ticket(str(number), tokens=16 * len(pages))
        prefill.runtime.send(ticket, pages)
        receives.append(decode.receive(ticket, pages))
        await until(lambda: len(gate.writes) == len(receives))

    assert gate.writes[-1].lengths.sum() > 1 << 20
    gate.open()
    await asyncio.gather(*receives)


async def test_a_steady_flow_of_small_ones_lets_a_large_one_through(start):
    streams = 160  # more than a session has grants
    kvs = [Kv(pages=streams + PAGES, **SHAPE) for _ in range(2)]
    (prefill, decode), names = [await start(kv, path="plain") for kv in kvs], itertools.count()

    async def move(pages):
        ticket = prefill.ticket(str(next(names)), tokens=16 * len(pages))
        await asyncio.gather(prefill.runtime.send(ticket, pages), decode.receive(ticket, pages))

    async def flow(page):
        for _ in range(20):
            await move([page])
            if large.done():
                return

    async def later():
        await move([streams])
        await move(range(streams, streams + PAGES))

    flows = [asyncio.create_task(flow(page)) for page in range(streams)]
    large = asyncio.create_task(later())
    ended, _ = await asyncio.wait([large, *flows], return_when=asyncio.FIRST_COMPLETED)
    await asyncio.gather(large, *flows)
    assert large in ended


async def test_an_urgent_call_runs_between_the_steps_of_a_long_one():
    worker, order, queued = Worker("test", lambda: 0), [], threading.Event()

    def long():
        order.append("first step")
        queued.wait()
        worker.give_way()
        order.append("second step")

    calls = [asyncio.create_task(worker.call(long))]
    await until(lambda: order)
    assert worker.call_here(lambda: "the loop used the agent too") is None
    calls.append(asyncio.create_task(worker.call(lambda: order.append("ordinary"))))
    calls.append(asyncio.create_task(worker.call(lambda: order.append("urgent"), urgent=True)))
    await asyncio.sleep(0)
    queued.set()
    await asyncio.gather(*calls)
    worker.stop()
    assert order == ["first step", "urgent", "second step", "ordinary"]


def each_byte(ranges):
    return [(s + n, d + n) for s, d, length in zip(*ranges, strict=True) for n in range(length)]


@pytest.mark.parametrize("longest", [3, 20, 300])
def test_slices_are_within_their_limits_and_move_each_byte_once(monkeypatch, longest):
    monkeypatch.setattr(outlet, "_SLICE", outlet._Size(bytes=64, ranges=8))
    random = np.random.default_rng(longest)
    for count in range(1, 40):
        ranges = Ranges(
            *random.integers(1 << 40, size=(2, count)), random.integers(1, longest, count)
        )
        parts = list(outlet._slices(ranges))
        assert all(p.lengths.sum() <= 64 and len(p.lengths) <= 8 and p.lengths.all() for p in parts)
        assert [pair for part in parts for pair in each_byte(part)] == each_byte(ranges)
