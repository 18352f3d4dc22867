"""The receiving side of plain TCP. It stores bytes only during a poll, where `locate` says."""

import ctypes
import math

from akv.backends import Block, Locate, SignalSocket
from akv.backends.calls import brief, last_error, would_block
from akv_tcp.vectors import HEADER, NOW, Vectors, configure

_SCRATCH_BYTES = 256 << 10


class TcpInlet:
    """An inlet with one connection, which is therefore its own reader."""

    metadata = b""

    def __init__(self) -> None:
        self._descriptor = -1
        self._scratch = ctypes.create_string_buffer(_SCRATCH_BYTES)
        self._head = b""  # as much of the next header and signal as has arrived
        self._stored = 0  # how many of that write's bytes have been stored

    def accept(self, socket: SignalSocket) -> "TcpInlet":
        configure(socket)
        self._descriptor = socket.fileno()
        return self

    def poll(self, locate: Locate) -> list[bytes]:
        """Take one write at most, since `locate` knows only the next chunk of each grant."""
        if not (self._has_head(HEADER.size) and self._has_head(HEADER.size + self._sizes[0])):
            return []
        signal, size = self._head[HEADER.size :], self._sizes[1]
        if not size and locate(signal) is not None:
            raise ConnectionError("a write has no bytes, and its signal names some")
        if size:
            vectors = self._place_for(signal, size, locate)
            wanted = vectors.left
            vectors.move(self._descriptor, sending=False)
            self._stored += wanted - vectors.left
        if self._stored < size:
            return []
        self._head, self._stored = b"", 0
        return [signal]

    def progress(self) -> float:
        return math.inf  # bytes make the socket readable

    def outdated(self) -> bool:
        return False

    def close(self) -> None:
        """The runtime has closed the socket, and nothing else stores."""

    @property
    def _sizes(self) -> tuple[int, ...]:
        return HEADER.unpack_from(self._head)

    def _place_for(self, signal: bytes, size: int, locate: Locate) -> Vectors:
        """Return where the rest of a write goes. An unwanted write goes into scratch memory."""
        if (blocks := locate(signal)) is None:
            unwanted = min(size - self._stored, _SCRATCH_BYTES)
            return Vectors([Block.at(ctypes.addressof(self._scratch), unwanted)])
        if (vectors := Vectors(blocks)).left != size:
            raise ConnectionError(f"a write has {size} bytes, and its signal names {vectors.left}")
        vectors.skip(self._stored)
        return vectors

    def _has_head(self, size: int) -> bool:
        if len(self._head) < size:
            count = brief.recv(self._descriptor, self._scratch, size - len(self._head), NOW)
            if not count:
                raise ConnectionError("the peer closed the connection")
            if count < 0 and not would_block():
                raise last_error()
            self._head += ctypes.string_at(self._scratch, max(count, 0))
        return len(self._head) >= size
