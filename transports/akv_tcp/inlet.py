"""Receiving: an inlet, and the thread that checks each write before it stores a byte."""

import secrets
import socket
from collections.abc import Callable

import msgspec
import numpy as np
from numpy.typing import NDArray

from akv.backends import MAX_RANGES, Revokes, Spans
from akv_tcp.line import Line
from akv_tcp.listener import Listener
from akv_tcp.memory import Cover, Memory, Views
from akv_tcp.wire import HEADER, TABLE, TOKEN_BYTES, Card, Verdict

Grants = dict[int, Callable[[], Spans]]


class TcpInlet:
    revokes = Revokes.ANY_WRITER  # only its own reader stores to memory

    def __init__(
        self, listener: Listener, memory: Memory, on_closed: Callable[["TcpInlet"], None]
    ) -> None:
        self._listener = listener
        self._memory = memory
        self._on_closed = on_closed
        self._grants: Grants = {}
        self._reader: _Reader | None = None
        self._token = secrets.token_bytes(TOKEN_BYTES)
        self.metadata = msgspec.msgpack.encode(Card(listener.port, self._token))
        listener.awaited[self._token] = self._take

    def allow(self, grant: int, spans: Callable[[], Spans]) -> None:
        self._grants[grant] = spans

    def withdraw(self, grant: int) -> None:
        self._grants.pop(grant, None)

    def expect(self, writes: int) -> None:
        """The reader sleeps in the kernel until bytes come."""

    def stop(self) -> None:
        self._listener.awaited.pop(self._token, None)
        self._grants.clear()
        if self._reader:
            self._reader.stop()

    async def outdated(self) -> bool:
        return False

    async def close(self) -> None:
        self.stop()
        if self._reader:
            await self._reader.closed.wait()
        self._on_closed(self)

    def _take(self, sock: socket.socket) -> None:
        self._reader = _Reader(sock, self._memory, self._grants)


class _Reader(Line):
    def __init__(self, sock: socket.socket, memory: Memory, grants: Grants) -> None:
        super().__init__(sock)
        self._memory = memory
        self._grants = grants
        self._start({"akv-tcp-receive": self._serve})

    def _serve(self) -> None:
        verdict = Verdict.OK  # on the token
        while True:
            self._sock.sendall(bytes([verdict]), socket.MSG_NOSIGNAL)
            if verdict is not Verdict.OK:
                return
            verdict = self._take_write()

    def _take_write(self) -> Verdict:
        grant, count = HEADER.unpack(self._read(HEADER.size).data)
        if (find_spans := self._grants.get(grant)) is None:
            return Verdict.NOT_ALLOWED
        try:
            spans = find_spans()
            granted, size = Cover(spans, join=True), int(spans.lengths.sum())
        except Exception:
            return Verdict.NO_SPANS
        if not 0 < count <= min(size, MAX_RANGES):  # each range has at least a byte
            return Verdict.WRONG_SIZE
        starts, lengths = self._read(2 * count * TABLE.itemsize).view(TABLE).reshape(2, count)
        if not granted.holds(starts, lengths):
            return Verdict.OUTSIDE_GRANT
        if not self._memory.cover.holds(starts, lengths):
            return Verdict.OUTSIDE_REGIONS
        if lengths.sum(dtype=np.float64) > size:  # repeated ranges could overflow an integer
            return Verdict.WRONG_SIZE
        if self._grants.pop(grant, None) is None:  # it was withdrawn while the table came
            return Verdict.NOT_ALLOWED
        self._memory.move(starts, lengths, self._receive)
        return Verdict.OK

    def _read(self, size: int) -> NDArray[np.uint8]:
        rest = data = np.empty(size, np.uint8)
        while len(rest):
            rest = rest[self._receive([rest]) :]
        return data

    def _receive(self, views: Views) -> int:
        # A socket that is shut down still gives up what it has buffered.
        if self._stopping or not (size := self._sock.recvmsg_into(views, 0, socket.MSG_WAITALL)[0]):
            raise EOFError
        return size
