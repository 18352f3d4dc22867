"""Moving blocks through a socket with vectored calls, and no copy but the kernel's."""

import ctypes
import os
import socket
import struct
from collections.abc import Sequence

import numpy as np

from akv.backends import Block, SignalSocket, merged
from akv.backends.calls import blocking, borrowed, brief, last_error, would_block

HEADER = struct.Struct("<HQ")
"""Before each write: the sizes of its signal and of its bytes, which follow in that order."""

_IOV_MAX = os.sysconf("SC_IOV_MAX")
_BRIEF_BYTES = 256 << 10  # a call for at most this many keeps the GIL, and does not wait
# Any other call waits at most 20 ms, so that its thread soon gets back to its other work.
_PATIENCE = struct.pack("ll", 0, 20_000)
NOW, _QUIETLY, _ALL = int(socket.MSG_DONTWAIT), int(socket.MSG_NOSIGNAL), int(socket.MSG_WAITALL)


class _Message(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_void_p),
        ("name_length", ctypes.c_uint32),
        ("vectors", ctypes.c_void_p),
        ("count", ctypes.c_size_t),
        ("control", ctypes.c_void_p),
        ("control_length", ctypes.c_size_t),
        ("flags", ctypes.c_int),
    )


def configure(signals: SignalSocket) -> None:
    with borrowed(signals.fileno(), blocks=True) as connection:
        for option in socket.SO_SNDTIMEO, socket.SO_RCVTIMEO:
            connection.setsockopt(socket.SOL_SOCKET, option, _PATIENCE)
        # Reset on close. Otherwise the kernel keeps a closed socket's unsent bytes for as long as
        # its peer is frozen.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


class Vectors:
    """The `iovec` array of some blocks, which shrinks as their bytes are sent or received."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        ranges = [(starts, lengths) for [starts], lengths in map(merged, blocks)]
        self.left = sum(block.size for block in blocks)
        self._table = np.empty((sum(len(lengths) for _, lengths in ranges), 2), np.int64)
        self._table[:, 0], self._table[:, 1] = map(np.concatenate, zip(*ranges, strict=True))
        self._first = 0

    def skip(self, size: int) -> None:
        self.left -= size
        if self.left and size:
            rest = self._table[self._first :]
            ends = rest[:, 1].cumsum()
            whole = int(ends.searchsorted(size, "right"))
            inside = size - (int(ends[whole - 1]) if whole else 0)
            rest[whole] += inside, -inside
            self._first += whole

    def move(self, descriptor: int, *, sending: bool) -> bool:
        """Move what the socket takes or has, waiting briefly. Return whether that was all."""
        while self.left:
            rest = self._table[self._first :][:_IOV_MAX]
            message = ctypes.byref(_Message(None, 0, rest.ctypes.data, len(rest)))
            name, flags = ("sendmsg", _QUIETLY) if sending else ("recvmsg", _ALL)
            size = -1
            if self.left <= _BRIEF_BYTES:
                size = getattr(brief, name)(descriptor, message, flags | NOW)
            if self.left > _BRIEF_BYTES or (size < 0 and would_block()):
                size = getattr(blocking, name)(descriptor, message, flags)
            if not size:
                raise ConnectionError("the peer closed the connection")
            if size < 0 and not would_block():
                raise last_error()
            before = self._first
            self.skip(max(size, 0))
            if self.left and self._first < before + len(rest):
                return False
        return True
