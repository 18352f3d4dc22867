"""What is particular to the tcp transport. The contract is in test_conformance.py."""

import asyncio
import fcntl
import gc
import socket
import sys
import termios
import threading
import tracemalloc
from contextlib import closing

import anyio
import numpy as np
import pytest

import akv
import akv_tcp
from akv.backends import Block, TransportSpec
from akv.conformance.arena import ArenaWrite
from akv.conformance.leaks import held
from akv.conformance.rig import Rig, TransportUnderTest
from akv_tcp.vectors import HEADER
from tests.copy.by_hand import ByHand
from tests.support.caches import SCOPE, Kv
from tests.support.ports import free_ports
from tests.support.workers import Worker, until


@pytest.fixture
def hand():
    with closing(ByHand("tcp")) as hand:
        yield hand


@pytest.fixture
def rig():
    with Rig(TransportUnderTest("tcp", {}, "127.0.0.1", 30, 0.2), "tcp") as rig:
        yield rig


@pytest.mark.parametrize("size", [0, 49, 51, 2**63, 2**64 - 1])
def test_a_write_of_another_size_than_its_signal_names_stores_nothing(hand, size):
    hand.grant(1, 100, 50)
    hand.write((1, 0, 50, 0), size=size)
    assert (hand.stored, hand.ended) == ([], {1: 0})
    assert "its signal names" in hand.broken.cause


def test_no_memory_is_allocated_for_a_write_that_nobody_wants(hand):
    tracemalloc.start()
    try:
        hand.write((1, 0, 2**40, 0))
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
    assert (hand.stored, hand.events) == ([], [])


def test_a_write_may_arrive_a_byte_at_a_time(hand):
    hand.grant(1, 100, 5)
    for byte in hand.packet([(1, 0, 5, 0)]):
        assert not hand.ended
        hand.send(bytes([byte]))
    assert (hand.stored, hand.ended) == (list(range(100, 105)), {1: 5})


def test_garbage_for_a_signal_stores_nothing(hand):
    hand.grant(1, 100, 5)
    hand.send(HEADER.pack(5, 5) + b"GET /hello")
    assert (hand.stored, hand.broken.violation) == ([], True)


def test_a_write_that_is_cut_off_does_not_count(hand):
    hand.grant(1, 100, 5)
    hand.send(hand.packet([(1, 0, 5, 0)])[:-1])
    hand.hang_up()
    assert (hand.ended, hand.broken.violation) == ({1: 0}, False)


def test_ranges_longer_than_one_system_call_land_whole(rig):
    link = rig.link((20 << 20) + 3)
    rig.write(link, write := link.outlet.arena.whole())
    link.inlet.arena.check(link.outlet.arena.after(write), "a long range was cut")


def test_many_ranges_do_not_set_off_the_garbage_collector(rig):
    link = rig.link()
    blocks = [Block(link.outlet.arena.whole().sources[0].bases, np.arange(33_000) * 2, 1)]
    before = gc.get_stats()[0]["collections"]
    rig.write(link, ArenaWrite(blocks, blocks))
    assert gc.get_stats()[0]["collections"] - before < 10


async def transfer(prefill, decode, key="req"):
    ticket = prefill.ticket(key)
    await asyncio.gather(prefill.send(ticket), decode.receive(ticket))
    assert decode.holds(ticket)


@pytest.mark.parametrize("direction", ["send", "receive"])
async def test_a_thread_that_cannot_start_costs_only_time(start, monkeypatch, direction):
    def refuse_once(thread, inner=threading.Thread.start):
        if thread.name == f"akv-tcp-{direction}" and not refused:
            refused.append(thread)
            raise RuntimeError("can't start new thread")
        inner(thread)

    refused = []
    monkeypatch.setattr(threading.Thread, "start", refuse_once)
    await transfer(await start(path="plain"), await start(path="plain"))
    assert refused


async def test_a_close_that_is_cancelled_still_releases_everything():
    async def use_and_cancel():
        kv = Kv()
        with anyio.CancelScope() as scope:
            async with akv.Runtime(kv.cache, SCOPE, transport="tcp") as runtime:
                ticket = Worker(kv, runtime).ticket()
                await asyncio.gather(
                    runtime.send(ticket, [0, 1, 2]), runtime.receive(ticket, [3, 4, 5])
                )
                scope.cancel()

    await use_and_cancel()  # a library may keep what it makes on first use
    before = held()
    await use_and_cancel()
    await until(lambda: held() <= before)


@pytest.mark.parametrize("transport", ["tcp", "nixl"])
async def test_it_listens_on_the_port_that_it_is_given(transport):
    [port] = free_ports(1)
    options = {"transport": transport, "transport_options": {"port": str(port)}}
    refused = pytest.raises(akv.TransportError, match="in use")
    with socket.create_server(("127.0.0.1", port)), refused:
        await akv.Runtime(Kv().cache, SCOPE, **options).__aenter__()
    async with akv.Runtime(Kv().cache, SCOPE, **options):
        with pytest.raises(OSError, match="in use"):
            socket.create_server(("127.0.0.1", port))


@pytest.mark.parametrize(
    "options", [{"prot": "1"}, *({"port": port} for port in ["", "-1", "65536", "8 ", "²", 80])]
)
def test_a_bad_option_is_named(options):
    with pytest.raises(akv.ConfigError, match=f"port.*got {next(iter(options))}="):
        akv.Runtime(Kv().cache, SCOPE, transport="tcp", transport_options=options)


@pytest.mark.parametrize("memory", ["cpu", "cuda"])
def test_it_asks_for_host_slots_and_no_shared_ones(memory):
    transport = akv_tcp.create(TransportSpec("test", memory, 0, "127.0.0.1", True, {}))
    assert (transport.memory, transport.shared_slots) == ("cpu", False)


async def test_signals_of_ended_loans_do_not_pile_up_at_the_sender(pair, gate):
    prefill, decode = await pair(path="plain", isolation="always")
    for number in range(100):  # each has a loan of its own, and is written within one round
        ticket = prefill.ticket(f"req{number}")
        await asyncio.gather(prefill.send(ticket), decode.receive(ticket))
    [outlet] = gate.outlets
    unread = fcntl.ioctl(outlet._descriptor, termios.FIONREAD, bytes(4))
    assert int.from_bytes(unread, sys.byteorder) < 32
