"""Ending a request is not releasing its memory."""

import asyncio

import anyio
import pytest

import akv
from akv.copy.device import DeviceCopier
from akv.copy.host import HostCopier
from tests.support.caches import Kv
from tests.support.gate import Gate
from tests.support.tap import Tap
from tests.support.workers import (
    fails,
    fails_and_is_released,
    name_of,
    pause,
    round_trip,
    stall,
    until,
)

IN_PLACE, STAGED = 20, 400  # token counts


async def by_method(transfer):
    transfer.cancel()


async def by_task(transfer):
    task = asyncio.ensure_future(transfer)
    await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def by_asyncio_timeout(transfer):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0):
            await transfer


async def by_anyio_scope(transfer):
    with anyio.move_on_after(0) as scope:
        await transfer
    assert scope.cancelled_caught


@pytest.mark.parametrize("side", ["sender", "receiver"])
@pytest.mark.parametrize("cancel", [by_method, by_task, by_asyncio_timeout, by_anyio_scope])
async def test_cancelling_ends_the_request_at_once_and_only_evidence_releases(
    pair, gate, cancel, side
):
    prefill, decode = await pair("tcp")
    ticket = prefill.ticket(tokens=IN_PLACE)
    gate.shut()
    transfers = {"sender": prefill.send(ticket, aux=1), "receiver": decode.receive(ticket)}
    await gate.reached.wait()

    await cancel(transfers[side])

    assert transfers[side].done()
    for transfer in transfers.values():
        with pytest.raises(akv.TransferCancelledError, match=f"the {side} cancelled"):
            await transfer
    await round_trip(decode, prefill)
    assert not any(transfer.is_released() for transfer in transfers.values())
    assert (prefill.leased, decode.leased, decode.kv.written()) == (3, 3, 0)

    gate.open()
    for transfer in transfers.values():
        await transfer.released()
        with pytest.raises(akv.TransferCancelledError):  # a late proof revives nothing
            transfer.result()
    assert decode.holds(ticket)  # the write did land after the request had ended


@pytest.mark.host_only
@pytest.mark.parametrize("tokens", [IN_PLACE, STAGED])
@pytest.mark.parametrize("path", ["local", "plain"])
async def test_a_receiver_that_stores_the_bytes_itself_needs_no_word_from_the_writer(
    pair, gate, path, tokens
):
    prefill, decode = await pair(path, stage_below=1024)
    send, receive = await stall(prefill, decode, tokens=tokens)
    (tap := Tap(prefill)).hold()

    receive.cancel()

    await receive.released()
    await until(lambda: not decode.runtime.held())
    assert (decode.leased, gate.revoked) == (0, {})
    gate.open(), tap.lift(), tap.replay(tap.held)
    await fails(akv.TransferCancelledError, send)
    await until(lambda: not prefill.runtime.held())
    retry = prefill.ticket(attempt=1, tokens=8)  # its bytes follow the late ones
    await asyncio.gather(prefill.send(retry, salt=1), decode.receive(retry))
    assert decode.holds(retry, salt=1)
    assert decode.kv.written() == decode.kv.bytes_of(8)


async def test_pages_that_timed_out_are_held_reported_and_kept_from_reuse(pair, gate):
    prefill, decode = await pair("tcp")
    pool, ticket = akv.PagePool(decode.kv.cache), prefill.ticket(tokens=IN_PLACE)
    pages = await pool.allocate(tokens=ticket.tokens)
    await round_trip(decode, prefill)
    gate.shut()
    prefill.send(ticket)
    receive = decode.receive(ticket, pages, timeout=5)

    with pytest.raises(akv.TransferTimeoutError, match=r"waiting for up to \d+ bytes"):
        await receive
    pool.free(pages)

    (held,) = decode.runtime.held()
    assert (held.ticket, held.peer, held.memory) == (ticket, prefill.runtime.endpoint, "pages")
    assert held.bytes == 3 * decode.kv.cache.page_bytes
    assert "writer's report" in held.missing
    assert not set(await pool.allocate(tokens=61 * 8)) & set(pages)
    with pytest.raises(akv.PageBusyError):
        decode.receive(prefill.ticket(tokens=IN_PLACE, attempt=1), pages)
    gate.open()
    assert await pool.allocate(tokens=IN_PLACE) == pages
    assert decode.runtime.held() == ()


async def test_a_staged_transfer_holds_only_slots_and_late_bytes_reach_no_page(pair, gate):
    prefill, decode = await pair("tcp")
    ticket = prefill.ticket(tokens=STAGED)
    gate.shut()
    send, receive = prefill.send(ticket), decode.receive(ticket)
    await gate.reached.wait()

    receive.cancel()

    await receive.released()
    await send.released()
    for worker in prefill, decode:
        assert [held.memory for held in worker.runtime.held()] == ["slot"]
    gate.open()
    await until(lambda: not decode.runtime.held())
    assert decode.kv.written() == 0


async def test_a_receive_that_only_waits_for_prefill_is_released_at_its_timeout(
    prefill, decode, gate
):
    ticket = prefill.ticket()
    await round_trip(decode, prefill)
    receive = decode.receive(ticket, timeout=0.01)
    await fails_and_is_released(TimeoutError, receive, "waiting for the source to send it")

    await round_trip(decode, prefill)
    send = prefill.send(ticket)
    await round_trip(decode, prefill)
    assert (send.done(), gate.writes) == (False, [])


async def test_a_send_times_out_though_a_receiver_expects_it(prefill, decode):
    ticket = prefill.ticket()
    await decode.runtime.expect(ticket)
    with pytest.raises(akv.TransferTimeoutError):
        await prefill.send(ticket, timeout=0.01)


async def test_cancelling_the_wait_for_a_release_or_a_finished_transfer_changes_nothing(
    prefill, decode
):
    ticket = prefill.ticket()
    send = prefill.send(ticket)
    await by_asyncio_timeout(send.released())
    result, _ = await asyncio.gather(send, decode.receive(ticket))
    send.cancel()
    assert await send is result


async def test_a_transfer_outlives_the_task_that_started_it(prefill, decode):
    ticket = prefill.ticket()
    with anyio.CancelScope() as scope:
        send = prefill.send(ticket)
        scope.cancel()
        await anyio.sleep_forever()
    await decode.receive(ticket)
    assert (await send).receivers == 1


async def test_a_failed_probe_fails_the_receive_and_leaves_the_send_for_a_retry(pair, path, gate):
    prefill, decode = await pair(path)
    ticket, gate.connect_error = prefill.ticket(), OSError("no route")
    send = prefill.send(ticket)
    with pytest.raises(akv.TransportError, match=r"cannot reach the receiver.*no route"):
        await decode.receive(ticket)
    gate.connect_error = None
    await asyncio.gather(decode.receive(ticket), send)
    assert decode.holds(ticket)


@pytest.mark.parametrize("copy", ["gather", "scatter"])
async def test_a_copy_that_raises_fails_both_sides_and_releases_them(pair, path, monkeypatch, copy):
    def fail(*_):
        raise MemoryError("no room")

    for copier in HostCopier, DeviceCopier:
        monkeypatch.setattr(copier, copy, fail)
    prefill, decode = await pair(path, stage_below=1024)
    ticket = prefill.ticket(tokens=STAGED)
    for transfer in prefill.send(ticket), decode.receive(ticket):
        await fails(akv.TransportError, transfer, "no room")
        await transfer.released()
    decode.assert_uses(path)


@pytest.mark.parametrize("busy", [0, 1], ids=["sender", "receiver"])
async def test_nothing_moves_until_work_queued_on_the_device_is_over(pair, path, gate, marks, busy):
    prefill, decode = await pair(path)
    await round_trip(decode, prefill)
    ticket = prefill.ticket()
    transfers = prefill.send(ticket), decode.receive(ticket)
    marks[not busy].set()
    await pause()
    assert gate.writes == []
    marks[busy].set()
    await asyncio.gather(*transfers)
    assert decode.holds(ticket)


@pytest.mark.parametrize("side", ["sender", "receiver"])
async def test_others_are_served_while_every_slot_is_held_for_a_stalled_peer(start, path, side):
    on_gpu, options = name_of("local") == "cuda-ipc", {"path": path, "stage_below": 1024}
    if on_gpu and side == "sender" and path != "tcp":
        pytest.skip("these paths read a GPU's pages only through slots")
    if on_gpu and path == "local":
        options["uses"] = ["cuda-ipc", "nixl"]  # the other peer moves to the network
    one_each = {"staging_bytes": 128 << 10, "slot_bytes": 64 << 10, "spare_bytes": 0}
    here = await start(gate=Gate(), **options, **one_each)
    stalled, healthy = [await start(gate=Gate(), **options) for _ in range(2)]

    def ends(peer):
        return (here, peer) if side == "sender" else (peer, here)

    sender, receiver = ends(stalled)
    send, receive = await stall(sender, receiver, tokens=STAGED, source=range(50))
    send.cancel()
    await receive.released()
    sender.gate.spare_later_connections()

    sender, receiver = ends(healthy)
    ticket = sender.ticket("healthy", STAGED)
    await asyncio.gather(sender.send(ticket, range(50)), receiver.receive(ticket))

    assert receiver.holds(ticket)
    held = {"tcp": ["slot"], "plain": ["slot"] * (side == "sender")}
    if path in held:  # shared slots belong to one connection, and so keep nobody else waiting
        assert [each.memory for each in here.runtime.held()] == held[path]


async def test_a_timeout_names_the_source_that_the_others_are_waiting_for(start):
    feeding, silent = await start(Kv(layers=1)), await start(Kv(layers=1, first_layer=1))
    decode = await start(Kv(layers=2))
    ticket = akv.Ticket("req", source=(silent.runtime.endpoint, feeding.runtime.endpoint), tokens=8)
    await decode.runtime.connect(ticket.source)
    stream = feeding.runtime.stream(ticket)
    stream.feed([0, 1], tokens=4)
    receive = decode.runtime.receive(ticket, [0, 1], timeout=1)
    await fails(TimeoutError, receive, f"{silent.runtime.endpoint}.*waiting for the source to send")
    stream.cancel()
