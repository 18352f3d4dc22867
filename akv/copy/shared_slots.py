"""The path within a host: slots in a `memfd` that the receiver and one sender both map.

The sender gathers straight into the slots, and never maps the receiver's pages. So the receiver
gets its pages back by stopping its own scatters. When the connection ends it unmaps the slots, and
a frozen sender keeps only its own mapping of memory that nobody reads.
"""

import ctypes
import fcntl
import math
import mmap
import os
import socket
import struct
from collections.abc import Sequence
from contextlib import suppress

from akv.backends import Block, Locate, Network, Path, Revocation, SignalSocket
from akv.backends.calls import borrowed

NAME = "shared-slots"

_DESCRIPTOR = struct.Struct("i")
_SEALS = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
_OVERCOMMIT = "/proc/sys/vm/overcommit_memory"


def shared_slots(size: int) -> Path:
    """Return the path. Each incoming connection gets `size` bytes of slots."""
    return Path(
        name=NAME,
        shared=False,
        revocation=Revocation.AT_ONCE,
        open_inlet=lambda _regions: SharedInlet(size),
        open_outlet=lambda _regions: SharedOutlet(),
    )


class _Mapping:
    """What the inlet and the outlet have in common: a mapping of the slots at `address`."""

    def __init__(self) -> None:
        self.address = 0
        self._memory: mmap.mmap | None = None

    def progress(self) -> float:
        return math.inf

    def outdated(self) -> bool:
        return False

    def close(self) -> None:
        if self._memory is not None:
            self._memory.close()
            self._memory = None

    def _map(self, descriptor: int, size: int) -> None:
        self._memory = mmap.mmap(descriptor, size)
        self._memory.madvise(mmap.MADV_DONTFORK)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))


class SharedInlet(_Mapping):
    """The receiver's end, which makes the slots and passes their descriptor to the sender.

    The kernel supplies the memory as the sender first touches it. A kernel that never overcommits
    could refuse at that point, and kill the sender with `SIGBUS`. On such a kernel the memory is
    therefore all allocated at once.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.metadata = str(size).encode()
        self._descriptor = os.memfd_create("akv-slots", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        try:
            os.ftruncate(self._descriptor, size)
            if _never_overcommits():
                os.posix_fallocate(self._descriptor, 0, size)
            fcntl.fcntl(self._descriptor, fcntl.F_ADD_SEALS, _SEALS)  # truncating would kill a peer
            self._map(self._descriptor, size)
        except BaseException:
            os.close(self._descriptor)
            raise

    def accept(self, signals: SignalSocket, /) -> "_SharedReader":
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, _DESCRIPTOR.pack(self._descriptor)
        with borrowed(signals.fileno(), blocks=False) as unix:
            unix.sendmsg([b"\0"], [rights], socket.MSG_NOSIGNAL)
        return _SharedReader(signals)

    def close(self) -> None:
        if self._memory is not None:
            with suppress(OSError):  # only so that a frozen sender does not keep the memory
                self._memory.madvise(mmap.MADV_REMOVE)
            super().close()
            os.close(self._descriptor)


class _SharedReader:
    def __init__(self, socket: SignalSocket) -> None:
        self._socket = socket

    def poll(self, locate: Locate) -> list[bytes]:
        return self._socket.receive()

    def close(self) -> None:
        """Do nothing, since the inlet owns the memory."""


class SharedOutlet(_Mapping):
    def connect(self, socket: SignalSocket, metadata: bytes) -> "_SharedWriter":
        return _SharedWriter(self, socket, int(metadata))

    def map_from(self, signals: SignalSocket, size: int) -> bool:
        """Map the receiver's slots, if their descriptor has come."""
        with borrowed(signals.fileno(), blocks=False) as unix:
            flags = socket.MSG_DONTWAIT | socket.MSG_CMSG_CLOEXEC
            try:
                _, rights, _, _ = unix.recvmsg(1, socket.CMSG_LEN(_DESCRIPTOR.size), flags)
            except BlockingIOError:
                return False
        if not rights or len(rights[0][2]) != _DESCRIPTOR.size:
            raise ConnectionError("the receiver has closed, or no descriptor is free for its slots")
        [descriptor] = _DESCRIPTOR.unpack(rights[0][2])
        try:
            sealed = fcntl.fcntl(descriptor, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK
            if not sealed or os.fstat(descriptor).st_size != size:
                raise ValueError(f"the receiver's slots are not {size} bytes of sealed memory")
            self._map(descriptor, size)
        finally:
            os.close(descriptor)
        return True


class _SharedWriter:
    """A writer that only sends signals, since the engine has gathered into the slot already."""

    depth, stage_below, network = 1, 0, Network("local")

    def __init__(self, outlet: SharedOutlet, socket: SignalSocket, size: int) -> None:
        self._outlet, self._socket, self.size = outlet, socket, size
        self._done = 0

    @property
    def address(self) -> int:
        return self._outlet.address

    def write(self, sources: Sequence[Block], destinations: Sequence[Block], signal: bytes) -> None:
        self._socket.send(signal)  # the socket cannot be full, with one signal for each slot
        self._done += 1

    def poll(self) -> int:
        """Return how many more writes are done. The probe is done once the slots are mapped."""
        if not self.address and not self._outlet.map_from(self._socket, self.size):
            return 0
        done, self._done = self._done, 0
        return done

    def close(self) -> None:
        """Do nothing, since the outlet owns the memory."""


def _never_overcommits() -> bool:
    with suppress(FileNotFoundError, PermissionError), open(_OVERCOMMIT) as policy:
        return int(policy.read()) == 2
    return False
