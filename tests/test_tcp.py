"""What is particular to the tcp transport. The contract is in test_conformance.py."""

import asyncio
import errno
import gc
import socket
import subprocess
import sys
import threading
import tracemalloc

import anyio
import msgspec
import numpy as np
import pytest

import akv_tcp
from akv.backends import MAX_RANGES, Ranges, Region, Spans, TransportSpec
from akv.conformance.leaks import held
from akv_tcp import listener
from akv_tcp.wire import HEADER, MAGIC, Card, Verdict

SIZE = 4096
HUGE = 2**63 - 1


def create(host="127.0.0.1", memory="cpu", **options):
    return akv_tcp.create(TransportSpec("test", memory, 0, host, True, options))


def columns(rows):
    return np.array(rows, np.int64).T


class Pair:
    """One transport that writes to itself. Offsets count from the first of two adjacent regions."""

    def __init__(self, host, size):
        self.host = host
        self.source = np.random.default_rng(0).integers(1, 256, 2 * size, np.uint8)
        self.memory = np.zeros(4 * size, np.uint8)
        self.base = self.memory.ctypes.data + size
        self.regions = [Region(self.base, size), Region(self.base + size, size)]
        self.regions.append(Region(self.source.ctypes.data, 2 * size))
        self.transport = create(host)
        self.streams = []

    async def start(self):
        await self.transport.start(self.regions)
        self.inlet = await self.transport.open_inlet()
        self.card = msgspec.msgpack.decode(self.inlet.metadata, type=Card)

    async def connect(self, metadata=None):
        outlet = await self.transport.open_outlet()
        self.connection = await outlet.connect(self.host, metadata or self.inlet.metadata)

    def allow(self, grant, *spans):
        starts, lengths = columns(spans).reshape(2, -1)
        self.inlet.allow(grant, lambda: Spans(starts + self.base, lengths))

    async def submit(self, grant, *ranges):
        starts, lengths = columns(ranges)
        sources = np.full_like(starts, self.source.ctypes.data)
        return await self.connection.submit(grant, Ranges(sources, starts + self.base, lengths))

    async def write(self, grant, *ranges):
        await (await self.submit(grant, *ranges)).done()

    async def dial(self, data=b""):
        reader, writer = await asyncio.open_connection(self.host, self.card.port)
        self.streams.append(writer)
        writer.write(data)
        return reader, writer

    async def greet(self):
        reader, writer = await self.dial(MAGIC + self.card.token)
        assert await reader.read(1) == bytes([Verdict.OK])
        return reader, writer

    async def check_it_works(self):
        await self.connect()
        self.allow(99, (0, 8))
        await self.write(99, (0, 8))
        assert np.count_nonzero(self.memory) == 8


@pytest.fixture
async def make():
    pairs = []

    async def make(host="127.0.0.1", size=SIZE):
        pairs.append(Pair(host, size))
        await pairs[-1].start()
        return pairs[-1]

    yield make
    for pair in pairs:
        for writer in pair.streams:
            writer.transport.abort()
        await pair.transport.close()


@pytest.fixture
async def pair(make):
    return await make()


async def is_dropped(reader):
    try:
        return await asyncio.wait_for(reader.read(), 30) == b""
    except ConnectionResetError:
        return True


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


@pytest.mark.parametrize(
    ("spans", "bad", "reason"),
    [
        ([(100, 50)], (99, 2), "outside its grant"),
        ([(100, 50)], (149, 2), "outside its grant"),
        ([(100, 50)], (150, 1), "outside its grant"),
        ([(100, 50), (151, 50)], (140, 20), "outside its grant"),
        ([(100, 50), (-10, 20)], (-1, 2), "registered region"),
        ([(100, 50), (2 * SIZE - 5, 10)], (2 * SIZE - 1, 2), "registered region"),
        ([(100, 50), (SIZE - 5, 10)], (SIZE - 1, 2), "registered region"),
        ([(100, 50)], (100, 50), "more ranges or bytes"),
        ([], (101, 1), "more ranges or bytes"),
    ],
)
async def test_one_bad_range_refuses_the_whole_write(pair, spans, bad, reason):
    await pair.connect()
    pair.allow(1, *spans)
    with pytest.raises(ConnectionError, match=reason):
        await pair.write(1, (100, 1), bad)
    assert not pair.memory.any()
    pair.allow(2, (0, 1))
    with pytest.raises(ConnectionError, match=reason):
        await pair.write(2, (0, 1))


async def test_a_range_may_cover_spans_that_touch_or_overlap(pair):
    await pair.connect()
    pair.allow(1, (30, 10), (0, 20), (5, 2), (20, 10))
    await pair.write(1, (0, 40))
    assert (pair.memory[SIZE : SIZE + 40] == pair.source[:40]).all()


@pytest.mark.parametrize(
    ("start", "length"), [(0, HUGE), (0, -1), (0, 0), (0, -HUGE - 1), (HUGE, 2), (-HUGE - 1, 1)]
)
async def test_no_overflow_gets_a_range_past_the_check(pair, start, length):
    reader, writer = await pair.greet()
    pair.allow(1, (0, SIZE))
    writer.write(HEADER.pack(1, 1) + columns([(start or pair.base, length)]).tobytes() + b"xx")
    assert await reader.read(1) == bytes([Verdict.OUTSIDE_GRANT])
    assert await is_dropped(reader)
    assert not pair.memory.any()


@pytest.mark.parametrize(
    ("granted", "count"), [(10, 0), (10, 11), (10, MAX_RANGES), (2**40, MAX_RANGES + 1)]
)
async def test_a_table_that_the_grant_cannot_need_is_never_allocated(pair, granted, count):
    reader, writer = await pair.greet()
    pair.allow(1, (0, granted))
    tracemalloc.start()
    try:
        writer.write(HEADER.pack(1, count))
        assert await asyncio.wait_for(reader.read(1), 30) == bytes([Verdict.WRONG_SIZE])
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("state", ["unknown", "used", "withdrawn", "another inlet's"])
async def test_only_a_live_grant_is_written(pair, state):
    await pair.connect()
    if state == "another inlet's":
        pair.inlet = await pair.transport.open_inlet()
    if state != "unknown":
        pair.allow(1, (0, 10))
    if state == "used":
        await pair.write(1, (0, 5))
        pair.memory.fill(0)
    if state == "withdrawn":
        pair.inlet.withdraw(1)
    with pytest.raises(ConnectionError, match="unknown, used or withdrawn"):
        await pair.write(1, (5, 5))
    assert not pair.memory.any()


async def test_a_grant_withdrawn_after_its_header_is_refused(pair):
    reader, writer = await pair.greet()
    asked = threading.Event()
    pair.inlet.allow(1, lambda: asked.set() or Spans(*columns([(pair.base, 1)])))
    writer.write(HEADER.pack(1, 1))
    await until(asked.is_set)
    pair.inlet.withdraw(1)
    writer.write(columns([(pair.base, 1)]).tobytes() + b"x")
    assert await reader.read(1) == bytes([Verdict.NOT_ALLOWED])
    assert not pair.memory.any()


async def test_spans_that_raise_refuse_the_write(pair):
    await pair.connect()
    pair.inlet.allow(1, lambda: 1 / 0)
    with pytest.raises(ConnectionError, match="could not work out"):
        await pair.write(1, (0, 1))


async def test_a_refusal_spares_earlier_writes_and_reaches_a_writer_with_more_to_send(make):
    pair = await make(size=16 << 20)
    await pair.connect()
    pair.allow(1, (0, 10))
    pair.allow(3, (10, 10))
    writes = (1, (0, 10)), (2, (0, 16 << 20)), (3, (10, 10))
    first, *rest = [await pair.submit(*write) for write in writes]
    await first.done()
    for handle in rest * 2:
        with pytest.raises(ConnectionError, match="unknown, used or withdrawn"):
            await handle.done()
    assert np.count_nonzero(pair.memory) == 10


async def test_ranges_longer_than_one_system_call_land_whole(make):
    size = (20 << 20) + 3
    pair = await make(size=size)
    await pair.connect()
    pair.allow(1, (0, 2 * size))
    await pair.write(1, (size, size), (0, 7), (7, size - 7))
    expected = np.concatenate([pair.source[:7], pair.source[: size - 7], pair.source[:size]])
    assert (pair.memory[size : 3 * size] == expected).all()


async def test_many_ranges_do_not_set_off_the_garbage_collector(make):
    count = 100_000
    pair = await make(size=count)
    await pair.connect()
    pair.allow(1, (0, count))
    offsets = np.arange(count)
    ranges = Ranges(offsets + pair.source.ctypes.data, offsets + pair.base, np.ones_like(offsets))
    before = gc.get_stats()[0]["collections"]
    await (await pair.connection.submit(1, ranges)).done()
    assert gc.get_stats()[0]["collections"] - before < 10


async def test_a_source_that_is_not_registered_is_never_read(pair):
    await pair.connect()
    pair.allow(1, (0, 10))
    handle = await pair.connection.submit(1, Ranges(*columns([(pair.base - 1, pair.base, 10)])))
    with pytest.raises(ConnectionError, match="not registered"):
        await handle.done()


async def test_an_inlet_takes_one_connection_ever(pair):
    await pair.check_it_works()
    first = pair.connection
    with pytest.raises(ConnectionError, match="one connection"):
        await pair.connect()
    pair.allow(1, (0, 1))
    await pair.write(1, (0, 1))
    first.close()
    await first.closed.wait()
    with pytest.raises(ConnectionError, match="one connection"):
        await pair.connect()


async def test_garbage_costs_only_its_own_connection(pair):
    for garbage in b"GET / HTTP/1.1\r\n" * 9, MAGIC + bytes(16), b"akv-tcp0" + pair.card.token:
        reader, _ = await pair.dial(garbage)
        assert await is_dropped(reader)
    reader, writer = await pair.dial(MAGIC + pair.card.token[:-1])
    writer.write_eof()
    assert await is_dropped(reader)
    await pair.check_it_works()


async def test_a_token_may_arrive_in_pieces(pair):
    reader, writer = await pair.dial(MAGIC + pair.card.token[:3])
    await asyncio.sleep(0.05)
    writer.write(pair.card.token[3:])
    assert await reader.read(1) == bytes([Verdict.OK])


@pytest.mark.parametrize("card", [None, [0, bytes(16)], [1 << 16, bytes(16)], [1, b"short"]])
async def test_bad_metadata_is_a_value_error(pair, card):
    with pytest.raises(ValueError, match="not a tcp inlet's"):
        await pair.connect(msgspec.msgpack.encode(card))


async def test_silent_connections_are_dropped_in_time(pair, monkeypatch):
    monkeypatch.setattr(listener, "HELLO_TIMEOUT", 0.05)
    reader, _ = await pair.dial()
    assert await is_dropped(reader)


async def test_silent_connections_are_bounded_and_lock_nobody_out(pair, monkeypatch):
    monkeypatch.setattr(listener, "MAX_STRANGERS", 4)
    monkeypatch.setattr(listener, "HELLO_TIMEOUT", 1000)
    readers = [(await pair.dial())[0] for _ in range(7)]
    for reader in readers[:3]:
        assert await is_dropped(reader)
    await pair.check_it_works()


async def test_the_listener_outlasts_a_lack_of_descriptors_without_spinning(pair, monkeypatch):
    loop, accept, tries = asyncio.get_running_loop(), socket.socket.accept, []

    def fail_at_first(sock):
        tries.append(loop.time())
        if len(tries) < 3:
            raise OSError(errno.EMFILE, "Too many open files")
        return accept(sock)

    monkeypatch.setattr(socket.socket, "accept", fail_at_first)
    await asyncio.wait_for(pair.check_it_works(), 30)
    assert tries[2] - tries[0] > 0.1


async def test_a_thread_that_cannot_start_costs_only_its_connection(pair, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        with pytest.raises(ConnectionError):
            await pair.connect()
    await pair.inlet.close()
    pair.inlet = await pair.transport.open_inlet()
    await pair.check_it_works()


async def test_an_inlet_closes_while_its_writer_is_silent_halfway(pair):
    _, writer = await pair.greet()
    pair.allow(1, (0, 100))
    writer.write(HEADER.pack(1, 1) + columns([(pair.base, 100)]).tobytes() + b"x" * 40)
    await until(lambda: np.count_nonzero(pair.memory) == 40)
    await asyncio.wait_for(pair.inlet.close(), 30)
    writer.write(b"x" * 60)
    await asyncio.sleep(0.05)
    assert np.count_nonzero(pair.memory) == 40


async def test_an_inlet_is_not_closed_until_its_reader_has_ended(pair):
    asked, answer = threading.Event(), threading.Event()

    def spans():
        asked.set()
        answer.wait(30)
        return Spans(*columns([(pair.base, 1)]))

    await pair.connect()
    pair.inlet.allow(1, spans)
    await pair.submit(1, (0, 1))
    await until(asked.is_set)
    with anyio.move_on_after(0.05) as scope:
        await pair.inlet.close()
    answer.set()
    assert scope.cancelled_caught
    await pair.inlet.close()
    assert not pair.memory.any()


@pytest.mark.parametrize("ending", ["anyio", "asyncio", "close"])
async def test_a_connect_that_gets_no_answer_leaves_nothing(pair, ending):
    outlet = await pair.transport.open_outlet()
    with socket.create_server(("127.0.0.1", 0)) as mute:
        metadata, before = msgspec.msgpack.encode(Card(mute.getsockname()[1], bytes(16))), held()
        if ending == "anyio":
            with anyio.move_on_after(0.05):
                await outlet.connect("127.0.0.1", metadata)
        else:
            task = asyncio.create_task(outlet.connect("127.0.0.1", metadata))
            await asyncio.sleep(0.05)
            await outlet.close() if ending == "close" else task.cancel()
            with pytest.raises(ConnectionError if ending == "close" else asyncio.CancelledError):
                await task
        assert held() <= before


async def test_a_close_that_is_cancelled_still_releases_everything(make):
    before = held()
    pair = await make()
    await pair.check_it_works()
    with anyio.CancelScope() as scope:
        scope.cancel()
        await pair.transport.close()
    await until(lambda: held() <= before)


async def test_a_slow_name_server_does_not_block_the_loop(pair, monkeypatch):
    look_up, answer = socket.getaddrinfo, threading.Event()

    def slow(host, port, **how):
        if how["flags"] & socket.AI_NUMERICHOST:
            raise socket.gaierror
        assert answer.wait(30)
        return look_up("127.0.0.1", port, **how)

    monkeypatch.setattr(socket, "getaddrinfo", slow)
    pair.host = "localhost"
    asyncio.get_running_loop().call_later(0.05, answer.set)
    await pair.check_it_works()


@pytest.mark.parametrize("host", ["localhost", "::1"])
async def test_a_host_may_be_a_name_or_ipv6(make, host):
    if host == "::1":
        try:
            socket.create_server((host, 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("there is no IPv6 loopback")
    await (await make(host)).check_it_works()


async def test_it_listens_on_the_port_that_it_is_given():
    with socket.create_server(("127.0.0.1", 0)) as other:
        transport = create(port=str(other.getsockname()[1]))
        with pytest.raises(OSError, match="in use"):
            await transport.start([])
    await transport.close()


@pytest.mark.parametrize(
    "options", [{"prot": "1"}, *({"port": port} for port in ["", "-1", "65536", "8 ", "²", 80])]
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=f"one option, port.*got {next(iter(options))}="):
        create(**options)


def test_it_asks_for_host_slots_in_place_of_a_devices_memory():
    assert (create(memory="cpu").in_place, create(memory="cuda").in_place) == (True, False)


STALLED = """
import asyncio, threading
from tests.test_tcp import Pair

async def stall():
    pair = Pair("127.0.0.1", 16 << 20)
    await pair.start()
    await pair.connect()
    pair.inlet.allow(1, threading.Event().wait)
    await pair.submit(1, (0, 16 << 20))
    await asyncio.sleep(0.1)
    return pair

kept, abandoned = asyncio.run(stall()), []

async def abandon():
    abandoned.append(await stall())
    abandoned[0].transport.abandon()

asyncio.run(abandon())
"""


def test_stalled_threads_do_not_keep_the_process_alive(request):
    command, root = [sys.executable, "-c", STALLED], request.config.rootpath
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=100)
    assert (result.returncode, result.stderr) == (0, "")
