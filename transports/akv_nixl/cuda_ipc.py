"""The path between GPUs of one host. The writer maps the receiver's slots, and copies into them.

This calls the driver and not UCX, whose `cuda_ipc` never unmaps a peer. Each receiver that has gone
would then keep its slots allocated on its GPU, for as long as any of its writers lives.
"""

import ctypes
import logging
import math
import os
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import byref, c_size_t, c_uint64, c_void_p
from functools import partial
from typing import Annotated

import msgspec

from akv.backends import Block, Locate, Network, Path, Region, Revocation, SignalSocket
from akv_nixl.cuda_driver import NOT_READY, call, work_on
from akv_nixl.polling import PollInterval
from akv_nixl.ranges import ranges_of

NAME = "cuda-ipc"

_HANDLE_BYTES = 64
_LAZY_PEER_ACCESS = 1  # CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING, so that the stream never waits for the default one
_HIGH_PRIORITY = -1
_NO_TIMING = 2  # CU_EVENT_DISABLE_TIMING


class IpcHandle(ctypes.Structure):
    """The driver's name for an allocation, by which another process can map it."""

    _fields_ = (("reserved", ctypes.c_ubyte * _HANDLE_BYTES),)


class ExportedSlots(msgspec.Struct, frozen=True, array_like=True):
    """An inlet's metadata. `address` is where the slots are in the receiver's process."""

    process: int
    handle: Annotated[bytes, msgspec.Meta(min_length=_HANDLE_BYTES, max_length=_HANDLE_BYTES)]
    address: int
    size: int


def cuda_ipc(gpu: int) -> Path:
    return Path(
        name=NAME,
        shared=True,
        revocation=Revocation.WITH_WRITER,
        open_inlet=partial(IpcInlet, gpu),
        open_outlet=lambda _: IpcOutlet(gpu),
    )


class IpcInlet:
    """Exports the slots, which are one whole allocation. Nothing can take an export back."""

    def __init__(self, gpu: int, regions: list[Region]) -> None:
        work_on(gpu)
        self.metadata = b""
        if regions:
            [(address, size)] = regions
            call("cuIpcGetMemHandle", byref(handle := IpcHandle()), c_uint64(address))
            slots = ExportedSlots(os.getpid(), bytes(handle), address, size)
            self.metadata = msgspec.msgpack.encode(slots)

    def accept(self, socket: SignalSocket, /) -> "IpcReader":
        return IpcReader(socket)

    def progress(self) -> float:
        return math.inf

    def outdated(self) -> bool:
        return False

    def close(self) -> None:
        """Do nothing, since only a writer can end its own copies."""


class IpcReader:
    def __init__(self, socket: SignalSocket) -> None:
        self._socket = socket

    def poll(self, locate: Locate) -> list[bytes]:
        return self._socket.receive()

    def close(self) -> None:
        """Do nothing, since the runtime owns the socket and the slots."""


class IpcOutlet:
    """The sending end, with the writers that are open and those of them that have work."""

    def __init__(self, gpu: int) -> None:
        work_on(gpu)
        self.writers: set[IpcWriter] = set()
        self.busy: set[IpcWriter] = set()
        self.interval = PollInterval()

    def connect(self, socket: SignalSocket, metadata: bytes, /) -> "IpcWriter":
        return IpcWriter(self, socket, msgspec.msgpack.decode(metadata, type=ExportedSlots))

    def progress(self) -> float:
        return self.interval.pause(busy=bool(self.busy))

    def outdated(self) -> bool:
        return False

    def close(self) -> None:
        """Wait for the copies that have started. They need nothing of the peer, and soon end."""
        for writer in list(self.writers):
            writer.finish()
            writer.close()


class IpcWriter:
    """One connection, with its own stream and its own mapping of the receiver's slots."""

    depth, stage_below, network = 3, 0, Network("local")

    def __init__(self, outlet: IpcOutlet, socket: SignalSocket, slots: ExportedSlots) -> None:
        self._outlet, self._socket, self._slots = outlet, socket, slots
        # Each write's signal, and the event behind its copies. The probe has no event.
        self._writes: deque[tuple[bytes, c_void_p | None]] = deque()
        self._spare_events: list[c_void_p] = []
        self._unflushed = 0  # writes that are done, and whose signals have not left
        self._copying = False  # a copy has been queued, and nothing has shown that it has ended
        with ExitStack() as taken:
            self._address = _map(slots, taken)
            self._stream = stream = c_void_p()
            call("cuStreamCreateWithPriority", byref(stream), _NON_BLOCKING, _HIGH_PRIORITY)
            taken.callback(call, "cuStreamDestroy_v2", stream)
            outlet.writers.add(self)
            self._taken = taken.pop_all()

    def write(self, sources: Sequence[Block], destinations: Sequence[Block], signal: bytes) -> None:
        self._outlet.busy.discard(self)  # it is added again below, unless this call raises
        self._writes.append((signal, self._copy(sources, destinations) if sources else None))
        self._outlet.busy.add(self)
        self._outlet.interval.reset()

    def poll(self) -> int:
        self._outlet.busy.discard(self)
        while self._writes:
            signal, event = self._writes[0]
            if event is not None:
                if call("cuEventQuery", event, brief=True, allow=NOT_READY):
                    break
                self._spare_events.append(event)
            self._writes.popleft()
            self._socket.send(signal)
            self._unflushed += 1
            self._outlet.interval.reset()
        self._copying = bool(self._writes)
        done = self._unflushed if self._socket.flush() else 0
        self._unflushed -= done
        if self._writes or self._unflushed:
            self._outlet.busy.add(self)
        return done

    def finish(self) -> None:
        """Wait until every copy has ended. If this raises, some may still be running."""
        if self._copying:
            call("cuStreamSynchronize", self._stream)
            self._copying = False

    def close(self) -> None:
        self._outlet.busy.discard(self)
        self._outlet.writers.discard(self)
        try:
            self._taken.close()
        except RuntimeError as error:  # no copy is under way, so at worst some memory is lost
            logging.getLogger("akv").warning("a CUDA IPC connection did not close: %s", error)

    def _copy(self, sources: Sequence[Block], destinations: Sequence[Block]) -> c_void_p:
        """Queue the copies of one write, and return the event that follows them."""
        if not self._spare_events:
            call("cuEventCreate", byref(event := c_void_p()), _NO_TIMING, brief=True)
            self._taken.callback(call, "cuEventDestroy_v2", event)
            self._spare_events.append(event)
        columns = (each.tolist() for each in ranges_of(sources, destinations))
        for here, there, length in zip(*columns, strict=True):
            if not 0 <= (offset := there - self._slots.address) <= self._slots.size - length:
                raise ValueError("the receiver has granted memory outside the slots that it shares")
            self._copying = True
            ends = c_uint64(self._address + offset), c_uint64(here)
            call("cuMemcpyDtoDAsync_v2", *ends, c_size_t(length), self._stream, brief=True)
        call("cuEventRecord", event := self._spare_events.pop(), self._stream, brief=True)
        return event


def _map(slots: ExportedSlots, taken: ExitStack) -> int:
    """Return where the receiver's slots are in this process, until `taken` closes."""
    address = c_uint64(slots.address)
    if slots.process != os.getpid():  # the driver refuses a process its own handles
        handle = IpcHandle.from_buffer_copy(slots.handle)
        call("cuIpcOpenMemHandle_v2", byref(address), handle, _LAZY_PEER_ACCESS)
        taken.callback(call, "cuIpcCloseMemHandle", address)
    call("cuMemGetAddressRange_v2", byref(start := c_uint64()), byref(size := c_size_t()), address)
    if address.value + slots.size > start.value + size.value:
        raise ValueError(f"the receiver shares fewer than the {slots.size} bytes that it says")
    return address.value
