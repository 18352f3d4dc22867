"""The writer's mapping and its copies, with a driver whose GPU is host memory."""
# ruff: noqa: N802, N815 - the names are the driver's

import asyncio
import ctypes
import itertools
import math
import mmap
import os
import socket

import msgspec
import numpy as np
import pytest

import akv_nixl.transport
from akv.backends import Block, Region
from akv.copy.sockets import FramedSocket
from akv_nixl import cuda_driver
from akv_nixl.cuda_ipc import ExportedSlots, cuda_ipc
from tests.support.caches import Kv
from tests.support.workers import pause, until

SIZE = 1 << 16
LAUNCH_FAILED = 719


def address_of(memory):
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


class IpcDriver:
    """A stream's work waits until `run`. A handle is mapped at another address than its owner's."""

    def __init__(self):
        self._descriptor = os.memfd_create("slots")
        os.ftruncate(self._descriptor, SIZE)
        self.slots = mmap.mmap(self._descriptor, SIZE)
        self.mapped, self.objects, self.queued, self.failing = {}, set(), [], set()
        self._unfired, self._numbers = set(), itertools.count(1)

    def __getattr__(self, name):
        if name in self.failing:
            return lambda *_: LAUNCH_FAILED
        function = getattr(type(self), f"_{name.removesuffix('_v2')}", lambda *_: 0)
        return lambda *arguments: function(self, *arguments) or 0

    def run(self):
        while self.queued:
            self.queued.pop(0)()

    def close(self):
        os.close(self._descriptor)

    def _cuIpcOpenMemHandle(self, address, handle, flags):
        mapping = mmap.mmap(self._descriptor, SIZE)
        address._obj.value = address_of(mapping)
        self.mapped[address_of(mapping)] = mapping

    def _cuIpcCloseMemHandle(self, address):
        assert not self.queued, "memory was unmapped under a copy"
        self.mapped.pop(address.value).close()

    def _cuMemGetAddressRange(self, start, size, address):
        start._obj.value, size._obj.value = address.value, SIZE

    def _create(self, handle, *_):
        handle._obj.value = next(self._numbers)
        self.objects.add(handle._obj.value)

    def _destroy(self, handle):
        self.objects.remove(handle.value)

    _cuStreamCreateWithPriority = _cuEventCreate = _create
    _cuStreamDestroy = _cuEventDestroy = _destroy

    def _cuMemcpyDtoDAsync(self, to, source, size, stream):
        self.queued.append(lambda: ctypes.memmove(to.value, source.value, size.value))

    def _cuEventRecord(self, event, stream):
        self._unfired.add(event.value)
        self.queued.append(lambda: self._unfired.remove(event.value))

    def _cuEventQuery(self, event):
        return cuda_driver.NOT_READY * (event.value in self._unfired)

    def _cuStreamSynchronize(self, stream):
        self.run()


class Link:
    """An inlet and an outlet, and the sockets of one connection."""

    def __init__(self, driver):
        self.driver, path = driver, cuda_ipc(0)
        self.source = np.arange(SIZE // 4, dtype=np.int32)
        self.inlet = path.open_inlet([Region(address_of(driver.slots), SIZE)])
        self.outlet = path.open_outlet([Region(self.source.ctypes.data, SIZE)])
        self.sockets = [FramedSocket(each) for each in socket.socketpair()]
        self.reader = self.inlet.accept(self.sockets[1])

    def connect(self, **changes):
        """Connect and probe, as if the inlet were in another process."""
        slots = msgspec.msgpack.decode(self.inlet.metadata, type=ExportedSlots)
        slots = msgspec.structs.replace(slots, **{"process": os.getppid()} | changes)
        self.writer = self.outlet.connect(self.sockets[0], msgspec.msgpack.encode(slots))
        self.writer.write([], [], b"probe")
        assert (self.writer.poll(), self.reader.poll(None)) == (1, [b"probe"])

    def write(self, at, size=64, signal=b"filled"):
        ends = self.source.ctypes.data + 4, address_of(self.driver.slots) + at
        self.writer.write(*([Block.at(each, size)] for each in ends), signal)

    def has_landed(self, at):
        return self.driver.slots[at : at + 64] == self.source[1:17].tobytes()


@pytest.fixture
def link(monkeypatch):
    driver = IpcDriver()
    monkeypatch.setattr(cuda_driver, "_library", lambda _: driver)
    link = Link(driver)
    yield link
    for each in driver, *link.sockets:
        each.close()


@pytest.mark.parametrize("own_process", [False, True])
def test_a_write_is_signalled_only_once_its_bytes_are_in_the_slot(link, own_process):
    link.connect(**{"process": os.getpid()} if own_process else {})
    assert len(link.driver.mapped) == (not own_process)
    link.write(128, signal=b"first")
    assert (link.writer.poll(), link.reader.poll(None)) == (0, [])
    assert link.outlet.progress() < math.inf
    link.driver.run()
    link.write(SIZE - 64, signal=b"second")
    assert (link.writer.poll(), link.reader.poll(None)) == (1, [b"first"])
    assert (link.has_landed(128), link.has_landed(SIZE - 64)) == (True, False)
    link.driver.run()
    assert (link.writer.poll(), link.reader.poll(None)) == (1, [b"second"])
    assert link.has_landed(SIZE - 64)
    assert link.outlet.progress() == math.inf


def test_a_connection_that_closes_unmaps_the_receiver_and_keeps_nothing(link):
    link.connect()
    for _ in range(20):
        link.write(0)
        link.driver.run()
        assert link.writer.poll() == 1
    assert len(link.driver.objects) == 2, "one stream and one event serve every write"
    link.writer.close()
    assert (link.driver.mapped, link.driver.objects, link.outlet.writers) == ({}, set(), set())


@pytest.mark.parametrize("failing", ["cuEventRecord", "cuEventQuery"])
def test_an_outlet_closes_only_after_a_copy_that_is_in_doubt_has_ended(link, failing):
    def write_and_poll():
        link.write(0)
        link.writer.poll()

    link.connect()
    link.driver.failing = {failing, "cuStreamSynchronize"}
    with pytest.raises(RuntimeError, match=f"{failing} failed: CUDA error 719"):
        write_and_poll()
    assert link.outlet.progress() == math.inf
    with pytest.raises(RuntimeError, match="cuStreamSynchronize failed"):
        link.outlet.close()
    assert link.driver.mapped
    link.driver.failing.clear()
    link.outlet.close()
    assert (link.has_landed(0), link.driver.mapped, link.driver.objects) == (True, {}, set())


@pytest.mark.parametrize("at", [-1, SIZE - 63, SIZE])
def test_nothing_is_written_outside_the_slots(link, at):
    link.connect()
    with pytest.raises(ValueError, match="outside the slots"):
        link.write(at)
    assert not link.driver.queued


def test_a_receiver_that_overstates_its_slots_is_refused_and_unmapped(link):
    with pytest.raises(ValueError, match="fewer than the 65537 bytes"):
        link.connect(size=SIZE + 1)
    assert not link.driver.mapped


def test_a_failure_to_unmap_is_logged_and_ends_only_that_connection(link, caplog):
    link.connect()
    link.driver.failing = {"cuIpcCloseMemHandle"}
    link.writer.close()
    assert "cuIpcCloseMemHandle failed" in caplog.text
    assert not link.outlet.writers


@pytest.mark.host_only
async def test_a_request_moves_through_the_slots_as_the_device_makes_its_copies(
    link, start, monkeypatch
):
    def with_cuda_ipc(paths, memory, _, reserve, inner=akv_nixl.transport.Transport):
        return inner([cuda_ipc(0), *paths], memory, False, reserve)

    monkeypatch.setattr(akv_nixl.transport, "Transport", with_cuda_ipc)
    options = {"uses": ["cuda-ipc"], "staging_bytes": 2 * SIZE}
    prefill, decode = [await start(Kv(dim=32), **options) for _ in range(2)]
    ticket = prefill.ticket(tokens=400)
    assert prefill.kv.bytes_of(ticket.tokens) > 4 * SIZE
    transfers = asyncio.gather(prefill.send(ticket), decode.receive(ticket))
    await until(lambda: link.driver.queued)
    await pause()
    assert decode.kv.written() == 0
    await until(lambda: link.driver.run() or transfers.done())
    await transfers
    assert decode.holds(ticket)
    assert decode.paths == {"cuda-ipc"}
