"""The sockets that carry signals, and waiting on several. Only a wait releases the GIL."""

import ctypes
import math
import os
import select
import socket
import struct
import threading
from collections.abc import Sequence
from functools import cached_property

from akv.backends import SignalSocket
from akv.backends.calls import blocking, brief, last_error, would_block

_LENGTH = struct.Struct("<H")
_READ_BYTES = 1 << 14
_NOW = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
_NO_TIME = (ctypes.c_long * 2)()
_ONE = struct.pack("=Q", 1)


class FramedSocket:
    """A `SignalSocket` that puts each frame's length before it."""

    def __init__(self, connected: socket.socket) -> None:
        self.error: str | None = None
        self._socket, self._descriptor = connected, connected.fileno()
        self._unsent = self._unread = b""

    @cached_property
    def _buffer(self) -> ctypes.Array[ctypes.c_char]:
        """The read buffer. It is made on first use, so a failure costs only this connection."""
        return ctypes.create_string_buffer(_READ_BYTES)

    def fileno(self) -> int:
        return self._descriptor

    def send(self, frame: bytes) -> None:
        self._unsent += _LENGTH.pack(len(frame)) + frame
        self.flush()

    def flush(self) -> bool:
        if self._unsent and self.error is None:
            if (sent := brief.send(self._descriptor, self._unsent, len(self._unsent), _NOW)) >= 0:
                self._unsent = self._unsent[sent:]
            elif not would_block():
                self.error = str(last_error())
        if self.error is not None:
            self._unsent = b""
        return not self._unsent

    def receive(self) -> list[bytes]:
        if (size := brief.recv(self._descriptor, self._buffer, _READ_BYTES, _NOW)) <= 0:
            if not size or not would_block():
                self.error = self.error or (str(last_error()) if size else "the peer closed it")
            return []
        data, frames, start = self._unread + ctypes.string_at(self._buffer, size), [], 0
        while (first := start + _LENGTH.size) <= len(data):
            if (stop := first + _LENGTH.unpack_from(data, start)[0]) > len(data):
                break
            frames.append(data[first:stop])
            start = stop
        self._unread = data[start:]
        return frames

    def close(self) -> None:
        self.error, self._descriptor = self.error or "it has been closed", -1
        self._socket.close()


class EventFd:
    """Wakes a thread, or the loop, that is polling its descriptor."""

    def __init__(self) -> None:
        self.descriptor = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._lock = threading.Lock()  # keeps `ring` from writing to a descriptor that was reused
        self._count = ctypes.create_string_buffer(len(_ONE))

    def ring(self) -> None:
        with self._lock:
            brief.write(self.descriptor, _ONE, len(_ONE))

    def silence(self) -> None:
        brief.read(self.descriptor, self._count, len(_ONE))

    def close(self) -> None:
        """Close the descriptor, which no thread may be waiting on. A later `ring` does nothing."""
        with self._lock:
            descriptor, self.descriptor = self.descriptor, -1
        os.close(descriptor)


class _PollEntry(ctypes.Structure):
    _fields_ = ("fd", ctypes.c_int), ("events", ctypes.c_short), ("revents", ctypes.c_short)


class Poller:
    """Waits for sockets, or for a wake-up.

    Unlike `select.poll`, it can wait for less than a millisecond, and it keeps the GIL if something
    is ready at once.
    """

    def __init__(self, wakeup: EventFd) -> None:
        self._wakeup = wakeup
        self._timeout = (ctypes.c_long * 2)()
        self._watch(())

    def wait(
        self, awaited: Sequence[tuple[SignalSocket, bool]], timeout: float
    ) -> list[SignalSocket]:
        """Return the sockets that are ready. `awaited` is as in `CopyEngine.sockets_to_poll`."""
        if awaited != self._awaited:
            self._watch(awaited)
        table, limit = self._table, None
        if timeout < math.inf:
            limit = self._timeout
            limit[0], limit[1] = divmod(int(timeout * 1e9), 10**9)
        ready = brief.ppoll(table, len(table), _NO_TIME, None)
        if not ready and timeout:
            ready = blocking.ppoll(table, len(table), limit, None)
        if ready > 0 and table[len(awaited)].revents:
            self._wakeup.silence()
            ready -= 1
        if ready <= 0:
            return []
        return [each for (each, _), entry in zip(awaited, table, strict=False) if entry.revents]

    def _watch(self, awaited: Sequence[tuple[SignalSocket, bool]]) -> None:
        entries = [
            _PollEntry(each.fileno(), select.POLLRDHUP | select.POLLIN * listens)
            for each, listens in awaited
        ]
        entries.append(_PollEntry(self._wakeup.descriptor, select.POLLIN))
        self._awaited, self._table = awaited, (_PollEntry * len(entries))(*entries)
