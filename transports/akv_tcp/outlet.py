"""The sending side of plain TCP. A write is done once the kernel has taken its bytes."""

import ctypes
import math
from collections import deque
from collections.abc import Sequence

from akv.backends import Block, Network, SignalSocket
from akv_tcp.vectors import HEADER, Vectors, configure


class TcpOutlet:
    """An outlet with one connection, which is therefore its own writer."""

    depth = 1  # the socket's buffer keeps the link busy
    stage_below = 4096  # the kernel gathers and scatters larger ranges faster than a copy would
    network = Network("tcp")

    def __init__(self) -> None:
        self._descriptor = -1
        self._unsent: deque[tuple[Vectors, object]] = deque()  # each with its header's memory

    def connect(self, socket: SignalSocket, metadata: bytes) -> "TcpOutlet":
        configure(socket)
        self._descriptor = socket.fileno()
        return self

    def write(self, sources: Sequence[Block], destinations: Sequence[Block], signal: bytes) -> None:
        data = HEADER.pack(len(signal), sum(block.size for block in sources)) + signal
        header = ctypes.create_string_buffer(data, len(data))
        blocks = Block.at(ctypes.addressof(header), len(data)), *sources
        self._unsent.append((Vectors(blocks), header))

    def poll(self) -> int:
        before = len(self._unsent)
        try:
            while self._unsent and self._unsent[0][0].move(self._descriptor, sending=True):
                self._unsent.popleft()
        except OSError:
            self._unsent.clear()
            raise
        return before - len(self._unsent)

    def progress(self) -> float:
        return 0 if self._unsent else math.inf  # a poll does its own waiting

    def outdated(self) -> bool:
        return False

    def close(self) -> None:
        """Drop what is unsent. That is enough, because sources are read only during a poll."""
        self._unsent.clear()
