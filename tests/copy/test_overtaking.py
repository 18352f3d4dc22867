"""Small transfers pass large ones wherever they queue, and do not starve them."""

import asyncio
import itertools

import pytest

from akv.protocol.receiver import scheduler
from tests.support import devices
from tests.support.workers import round_trip, until

SHAPE = {"page_tokens": 16, "layers": 1, "heads": 8, "dim": 128}  # 128 KiB a page
LARGE, PAGES = 12, 9  # of over 1 MiB each


@pytest.mark.parametrize("staged", [False, True], ids=["by default", "staged"])
async def test_it_is_granted_and_submitted_while_large_ones_fill_every_window(
    pair, gate, path, staged, monkeypatch
):
    monkeypatch.setattr(scheduler, "MAX_OPEN_GRANTS", 8)
    monkeypatch.setattr(scheduler, "_LARGE_GRANTS", 6)
    isolation = "always" if staged else "when_needed"
    # With so many slots, one connection may borrow four.
    sizes = {"staging_bytes": 256 << 20, "slot_bytes": 16 << 20}
    prefill, decode = await pair(
        path, SHAPE | {"pages": LARGE * PAGES + 1}, isolation=isolation, **sizes
    )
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
    await until(lambda: any(write.size == 128 << 10 for write in gate.writes))

    assert len(gate.writes) <= 4
    gate.open()
    await asyncio.gather(*receives)
    assert decode.kv.holds(last, 16)


@pytest.mark.host_only
@pytest.mark.parametrize("path", ["tcp", "plain"])
async def test_small_ones_in_flight_do_not_use_up_the_senders_room_for_large_ones(pair, gate, path):
    prefill, decode = await pair(path, SHAPE | {"pages": 7 + PAGES})
    gate.shut()
    receives = []
    for number, pages in enumerate([*([page] for page in range(7)), range(7, 7 + PAGES)]):
        ticket = prefill.ticket(str(number), tokens=16 * len(pages))
        prefill.runtime.send(ticket, pages)
        receives.append(decode.receive(ticket, pages))
        await until(lambda: len(gate.writes) == len(receives))

    assert gate.writes[-1].size > 1 << 20
    gate.open()
    await asyncio.gather(*receives)


@pytest.mark.parametrize("isolation", ["when_needed", "always"])
async def test_a_steady_flow_of_small_ones_lets_a_large_one_through(
    pair, path, isolation, monkeypatch
):
    monkeypatch.setattr(scheduler, "MAX_OPEN_GRANTS", 64)
    monkeypatch.setattr(scheduler, "_LARGE_GRANTS", 48)
    streams, names = 160, itertools.count()  # more than a session has grants
    prefill, decode = await pair(path, SHAPE | {"pages": streams + PAGES}, isolation=isolation)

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


async def test_a_small_one_is_written_between_the_chunks_of_a_large_one(pair, gate, path):
    chunks = {} if devices.on_host() else {"slot_bytes": 2 << 20}  # a GPU's would hold it all
    prefill, decode = await pair(path, SHAPE | {"pages": 193}, **chunks)
    large, small = prefill.ticket("large", 16 * 192), prefill.ticket("small", 16)
    gate.shut()
    transfers = [prefill.runtime.send(large, range(192)), decode.receive(large, range(192))]
    await gate.reached.wait()
    transfers += prefill.send(small, [192]), decode.receive(small, [192])
    await until(lambda: any(write.size == 128 << 10 for write in gate.writes))
    gate.open()

    await asyncio.gather(*transfers)

    sizes = [write.size for write in gate.writes]
    assert 0 < sizes.index(128 << 10) < len(sizes) - 1
    assert decode.kv.holds([192], 16)


@pytest.mark.host_only
@pytest.mark.parametrize("path", ["tcp", "plain"])
@pytest.mark.parametrize("dim", [1, 512], ids=["small ranges", "large ranges"])
async def test_writes_in_place_are_within_their_limits_and_move_each_byte_once(
    pair, gate, path, dim
):
    pages = 2000 if dim == 1 else 100
    prefill, decode = await pair(path, {"pages": pages, "dim": dim}, stage_below=0)
    ticket = prefill.ticket(tokens=8 * pages - 3)
    await asyncio.gather(prefill.send(ticket), decode.receive(ticket))

    assert decode.holds(ticket)
    assert all(write.size <= 8 << 20 and len(write.lengths) <= 1024 for write in gate.writes)
    moved = sum(write.lengths.sum() for write in gate.writes)
    assert moved == decode.kv.written() == decode.kv.bytes_of(ticket.tokens)
