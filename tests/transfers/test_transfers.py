"""Transfers that succeed, over real sockets and real NIXL."""

import asyncio
import gc
import itertools
import sys
import tracemalloc

import msgspec
import numpy as np
import pytest
import torch

import akv
from tests.support.caches import Kv, scattered
from tests.support.workers import free_address, round_trip


def fragments(gate):
    return sum(len(ranges.lengths) for ranges in gate.writes)


async def test_large_ranges_are_written_in_place_over_a_network(pair, gate, path):
    shape = {"pages": 128, "page_tokens": 16, "heads": 4, "dim": 256}  # 64 KiB a page and buffer
    prefill, decode = await pair(path, shape)
    ticket = prefill.ticket(tokens=1008)
    send = prefill.send(ticket)
    receive = decode.receive(ticket)

    result = await receive

    assert receive.is_released()
    assert decode.holds(ticket)
    assert result.bytes == decode.kv.written() == decode.kv.bytes_of(1008)
    in_place = path == "tcp" or (path == "plain" and decode.kv.cache.device.type == "cpu")
    assert {write.staged for write in gate.writes} == {not in_place}
    assert (fragments(gate) > 200) == in_place
    assert ((await send).bytes, send.result().receivers) == (result.bytes, 1)
    assert send.is_released()
    decode.assert_uses(path)


async def test_small_ranges_are_staged_through_bounded_slots(pair, gate, path):
    limits = {"staging_bytes": 64 << 10, "slot_bytes": 8 << 10}
    prefill, decode = await pair(path, {"pages": 512, "dim": 4}, **limits)  # ranges of 256 bytes
    ticket = prefill.ticket(tokens=2003)
    prefill.send(ticket)

    result = await decode.receive(ticket)

    assert decode.holds(ticket)
    assert result.bytes == decode.kv.written() == decode.kv.bytes_of(2003)
    assert fragments(gate) == len(gate.writes) > 30
    assert max(ranges.lengths[0] for ranges in gate.writes) <= 8 << 10


@pytest.mark.host_only
@pytest.mark.parametrize(
    ("path", "stage_below", "range_bytes", "staged"),
    [
        ("plain", None, 2048, True),
        ("plain", None, 4096, False),
        ("tcp", None, 32 << 10, True),
        ("tcp", None, 128 << 10, False),
        ("plain", 8 << 10, 4 << 10, True),
        ("tcp", 0, 256, False),
        ("local", 0, 128 << 10, True),
    ],
)
async def test_the_path_decides_which_ranges_are_staged_unless_a_setting_does(
    pair, gate, path, stage_below, range_bytes, staged
):
    prefill, decode = await pair(path, {"dim": range_bytes // 64}, stage_below=stage_below)
    ticket = prefill.ticket(tokens=8 * 24)
    prefill.send(ticket, range(0, 48, 2))
    await decode.receive(ticket, range(1, 49, 2))
    assert decode.kv.holds(range(1, 49, 2), 8 * 24)
    assert {write.staged for write in gate.writes} == {staged}


async def test_small_pages_in_a_run_merge_and_go_in_place(pair, gate):
    prefill, decode = await pair("tcp", {"pages": 512})
    ticket = prefill.ticket(tokens=2000)
    prefill.send(ticket, range(250))
    await decode.receive(ticket, range(100, 350))
    assert decode.kv.holds(range(100, 350), 2000)
    assert [len(ranges.lengths) for ranges in gate.writes] == [4]


@pytest.mark.parametrize("odd", ["sender", "receiver"])
@pytest.mark.parametrize("sizes", [{"staging_bytes": 0}, {"slot_bytes": 4096}], ids=str)
async def test_peers_need_not_stage_alike(start, path, odd, sizes):
    uses = ["nixl"] if path == "local" and "staging_bytes" in sizes else None
    options = {"path": path, "uses": uses, "stage_below": 1024}
    workers = [await start(**options, **sizes), await start(**options)]
    prefill, decode = workers if odd == "sender" else workers[::-1]
    ticket = prefill.ticket(tokens=400)
    prefill.send(ticket)
    await decode.receive(ticket)
    assert decode.holds(ticket)


@pytest.mark.parametrize("tokens", [5, 300])
async def test_page_sizes_and_axis_orders_may_differ(start, prefill, tokens):
    decode = await start(Kv(page_tokens=12, axes="page layer head kv token dim"))
    ticket = prefill.ticket(tokens=tokens)
    prefill.send(ticket)
    await decode.receive(ticket)
    assert decode.holds(ticket)
    assert decode.kv.written() == decode.kv.bytes_of(tokens)


async def test_pipeline_stages_fill_one_receiver(start):
    stages = [await start(Kv(layers=2)), await start(Kv(layers=1, first_layer=2))]
    decode = await start(Kv(layers=3))
    ticket = akv.Ticket("req", source=[stage.runtime.endpoint for stage in stages], tokens=300)
    sends = [stages[0].send(ticket), stages[1].send(ticket, aux="from the last stage")]
    assert (await decode.receive(ticket)).aux == "from the last stage"
    assert decode.holds(ticket)
    assert sum(result.bytes for result in await asyncio.gather(*sends)) == decode.kv.written()


async def test_the_receiver_may_start_first(prefill, decode):
    ticket = prefill.ticket()
    receive = decode.receive(ticket)
    await round_trip(decode, prefill)
    assert not receive.done()
    await asyncio.gather(prefill.send(ticket), receive)
    assert decode.holds(ticket)


async def test_the_receiver_may_start_before_the_senders_runtime(start, decode):
    ticket = akv.Ticket("req", source=free_address(), tokens=20)
    receive = decode.receive(ticket)
    prefill = await start(listen=ticket.source)
    await asyncio.gather(prefill.send(ticket), receive)
    assert decode.holds(ticket)


async def test_a_runtime_can_send_to_itself(prefill):
    ticket = prefill.ticket()
    prefill.send(ticket, [0, 1, 2])
    await prefill.receive(ticket, [5, 3, 4])
    assert prefill.kv.holds([5, 3, 4], 20)


@pytest.mark.parametrize("kind", [list, tuple, np.array, np.uint16, torch.tensor])
async def test_pages_may_be_a_list_an_array_or_a_tensor(prefill, decode, kind):
    ticket = prefill.ticket()
    prefill.kv.fill([9, 3, 5], 20)
    prefill.runtime.send(ticket, kind([9, 3, 5]))
    await decode.receive(ticket, kind([7, 1, 2]))
    assert decode.kv.holds([7, 1, 2], 20)


async def test_padding_past_the_tickets_tokens_is_ignored(prefill, decode):
    ticket = prefill.ticket()
    transfers = prefill.send(ticket, [9, 3, 5, 9999]), decode.receive(ticket, [7, 0, 2, 0, 0])
    assert (prefill.leased, decode.leased) == (3, 3)
    await asyncio.gather(*transfers)
    assert decode.kv.holds([7, 0, 2], 20)


async def test_the_caller_may_change_its_page_table_after_the_call(prefill, decode):
    ticket, pages = prefill.ticket(), np.array([7, 1, 2])
    receive = decode.receive(ticket, pages)
    pages[:] = 0
    await asyncio.gather(prefill.send(ticket), receive)
    assert decode.kv.holds([7, 1, 2], 20)


class Sample(msgspec.Struct):
    token: int
    logprobs: list[float]


async def test_the_payload_arrives_with_the_pages_as_it_was_when_sent(prefill, decode):
    ticket, sample = prefill.ticket(), Sample(7, [-0.5] * 100_000)
    prefill.send(ticket, aux=sample)
    sample.token = 8
    result = await decode.receive(ticket)
    assert msgspec.convert(result.aux, Sample) == Sample(7, [-0.5] * 100_000)


@pytest.mark.parametrize("prefix", [[10, 11], [akv.NO_PAGE] * 2])
async def test_a_prefix_is_neither_moved_nor_leased(prefill, decode, prefix):
    ticket = prefill.ticket(tokens=30)
    receive = decode.receive(ticket, [*prefix, 4, 2], have=16)
    assert decode.leased == 2
    prefill.send(ticket)
    assert (await receive).bytes == decode.kv.written() == decode.kv.bytes_of(14)
    assert decode.kv.holds([*prefix, 4, 2], 30, have=16)


async def test_a_receiver_that_lacks_nothing_still_completes_both_sides(prefill, decode, gate):
    ticket = prefill.ticket()
    sent, received = await asyncio.gather(
        prefill.send(ticket, aux=7), decode.receive(ticket, [], have=ticket.tokens)
    )
    assert (sent.receivers, received.bytes, received.aux, gate.writes) == (1, 0, 7, [])


async def test_attempts_of_one_request_are_kept_apart(prefill, decode):
    first, second = prefill.ticket(attempt=0), prefill.ticket(attempt=1)
    prefill.send(first, [0, 1, 2], salt=1)
    prefill.send(second, [3, 4, 5], salt=2)
    await decode.receive(second)
    assert decode.holds(second, salt=2)


async def test_a_page_shared_by_two_sends_stays_leased_until_both_are_released(prefill, decode):
    tickets = prefill.ticket("a"), prefill.ticket("b")
    one, other = prefill.send(tickets[0], [0, 1, 2]), prefill.send(tickets[1], [0, 1, 3])
    await asyncio.gather(decode.receive(tickets[0]), one)
    assert prefill.leased == 3
    await asyncio.gather(decode.receive(tickets[1]), other)
    assert prefill.leased == 0


async def test_the_release_can_be_awaited_polled_or_called_back(prefill, decode):
    ticket, pool, calls = prefill.ticket(), akv.PagePool(prefill.kv.cache), asyncio.Queue()
    pages = await pool.allocate(tokens=ticket.tokens)
    send = prefill.send(ticket, pages)
    send.on_release(calls.put_nowait)
    pool.free(pages)
    assert (send.is_released(), pool.free_pages) == (False, 61)
    with pytest.raises(RuntimeError, match="no outcome yet"):
        send.result()

    decode.receive(ticket)
    await send.released()
    send.on_release(calls.put_nowait)

    assert (send.is_released(), pool.free_pages) == (True, 64)
    assert [await calls.get(), await calls.get(), calls.empty()] == [send, send, True]


async def test_hundreds_of_transfers_run_at_once_in_both_directions_among_peers(start, path):
    limits = {"staging_bytes": 32 << 10, "slot_bytes": 8 << 10, "path": path}
    workers = [await start(Kv(pages=8000, page_tokens=2), **limits) for _ in range(3)]
    free = {id(worker): iter(scattered(worker.kv, 16000)) for worker in workers}
    pairs, transfers, expected = itertools.cycle(itertools.permutations(workers, 2)), [], []
    for number, (sender, receiver) in zip(range(480), pairs, strict=False):
        tokens = 3 if number // 6 % 2 else 60  # in place, and staged
        ticket = sender.ticket(str(number), tokens)
        ours, theirs = (
            list(itertools.islice(free[id(worker)], (tokens + 1) // 2))
            for worker in (sender, receiver)
        )
        transfers += sender.send(ticket, ours, salt=number), receiver.receive(ticket, theirs)
        expected.append((receiver.kv, theirs, tokens, number))

    await asyncio.gather(*transfers)

    assert all(kv.holds(pages, tokens, salt) for kv, pages, tokens, salt in expected)


@pytest.mark.parametrize("path", ["local", "tcp"])
async def test_nothing_grows_with_the_number_of_finished_transfers(pair, gate, path):
    prefill, decode = await pair(path, remembered_tickets=50)
    keys = map(str, itertools.count())

    async def footprint_after(rounds):
        for _ in range(rounds):
            done, cancelled, declined = (prefill.ticket(next(keys), n) for n in (200, 8, 8))
            transfers = [prefill.send(ticket) for ticket in (done, cancelled, declined)]
            transfers += decode.runtime.expect(done), decode.receive(done)
            decode.receive(cancelled, [0], have=8).cancel()
            decode.runtime.decline(declined)
            await asyncio.gather(*transfers, return_exceptions=True)
            gate.writes.clear()
            gate.allowed.clear()
        gc.collect()
        sys._clear_type_cache()  # it keeps up to 4096 of the attribute names that pyzmq builds
        ours = [tracemalloc.Filter(True, f"*/{name}/*") for name in ("akv", "akv_nixl", "zmq")]
        traces = tracemalloc.take_snapshot().filter_traces(ours).traces
        return len(traces), len(asyncio.all_tasks())

    await round_trip(decode, prefill)
    tracemalloc.start()
    try:
        blocks, tasks = await footprint_after(60)
        later_blocks, later_tasks = await footprint_after(240)
    finally:
        tracemalloc.stop()
    assert later_blocks - blocks < 200  # one block leaked in each round would add 240
    assert later_tasks <= tasks + 2
