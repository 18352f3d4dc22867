"""Writing: an outlet, its connection, and the handles of the writes on it."""

import asyncio
import socket
import struct
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

import msgspec
import numpy as np

from akv.backends import Ranges, resolve
from akv_tcp.line import Line
from akv_tcp.memory import Memory, Views
from akv_tcp.wire import HEADER, MAGIC, REASONS, TABLE, Card, Verdict

# Otherwise the kernel keeps a closed socket's unsent bytes for as long as its peer stays frozen.
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class TcpOutlet:
    def __init__(self, memory: Memory, on_closed: Callable[["TcpOutlet"], None]) -> None:
        self._memory = memory
        self._on_closed = on_closed
        self._stopped = False
        self._dialling: set[socket.socket] = set()
        self._connections: list[TcpConnection] = []

    async def connect(self, host: str, metadata: bytes) -> "TcpConnection":
        try:
            card = msgspec.msgpack.decode(metadata, type=Card)
        except msgspec.DecodeError as error:
            raise ValueError(f"the metadata from {host} is not a tcp inlet's: {error}") from None
        failures = []
        for family, address in await resolve(host, card.port):
            try:
                return await self._dial(family, address, card.token)
            except OSError as error:
                failures.append(str(error))
        raise ConnectionError(f"cannot connect to {host} port {card.port}: {'; '.join(failures)}")

    def stop(self) -> None:
        self._stopped = True
        for sock in self._dialling:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
        for connection in self._connections:
            connection.stop()

    async def outdated(self) -> bool:
        return False

    async def close(self) -> None:
        self.stop()
        for connection in self._connections:
            await connection.closed.wait()
        self._on_closed(self)

    async def _dial(self, family: int, address: Any, token: bytes) -> "TcpConnection":
        self._check_open()
        loop, sock = asyncio.get_running_loop(), socket.socket(family)
        self._dialling.add(sock)
        try:
            sock.setblocking(False)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            await loop.sock_connect(sock, address)
            await loop.sock_sendall(sock, MAGIC + token)
            if await loop.sock_recv(sock, 1) != bytes([Verdict.OK]):
                raise ConnectionError("its inlet has closed, or has had its one connection")
            self._check_open()
        except BaseException:
            sock.close()
            raise
        finally:
            self._dialling.remove(sock)
        self._connections.append(TcpConnection(sock, self._memory))
        return self._connections[-1]

    def _check_open(self) -> None:
        if self._stopped:
            raise ConnectionError("the outlet has closed")


class TcpHandle:
    def __init__(self, grant: int) -> None:
        self._grant = grant
        self._over = asyncio.Event()
        self._failure: str | None = None

    async def done(self) -> None:
        await self._over.wait()
        if self._failure:
            raise ConnectionError(f"the write of grant {self._grant} failed: {self._failure}")

    def end(self, failure: str | None) -> None:
        self._failure = failure
        self._over.set()


class TcpConnection(Line):
    """Verdicts have a thread of their own, so that a write that stalls delays no earlier one's."""

    def __init__(self, sock: socket.socket, memory: Memory) -> None:
        super().__init__(sock)
        self._memory = memory
        self._unsent = SimpleQueue[tuple[int, Ranges] | None]()
        self._unanswered: deque[TcpHandle] = deque()
        self._refused = False
        self._start({"akv-tcp-send": self._write, "akv-tcp-verdicts": self._read})

    async def submit(self, grant: int, ranges: Ranges) -> TcpHandle:
        if self._stopping:
            raise ConnectionError(f"cannot write grant {grant}: {self._why()}")
        self._unanswered.append(TcpHandle(grant))
        self._unsent.put((grant, ranges))
        return self._unanswered[-1]

    def close(self) -> None:
        self.stop()

    def stop(self) -> None:
        super().stop()
        self._unsent.put(None)

    def _write(self) -> None:
        while (write := self._unsent.get()) and not self._stopping:
            grant, (sources, destinations, lengths) = write
            if not self._memory.cover.holds(sources, lengths):
                raise ValueError(f"grant {grant} has a source that is empty or is not registered")
            table = np.array([destinations, lengths], TABLE)
            for part in HEADER.pack(grant, len(lengths)), table.data:
                self._sock.sendall(part, socket.MSG_NOSIGNAL | socket.MSG_MORE)
            self._memory.move(sources, lengths, self._send)

    def _send(self, views: Views) -> int:
        return self._sock.sendmsg(views, (), socket.MSG_NOSIGNAL)

    def _read(self) -> None:
        while verdicts := self._sock.recv(4096):
            self._post(partial(self._answer, verdicts))

    def _answer(self, verdicts: bytes) -> None:
        for verdict in verdicts:
            if self._refused:
                return
            if verdict == Verdict.OK and self._unanswered:
                self._unanswered.popleft().end(None)
                continue
            # This says more than the broken pipe that the sending thread may have met first.
            reason = REASONS.get(verdict, f"its verdict, {verdict}, makes no sense")
            self._refused, self._failure = True, f"the receiver refused a write: {reason}"
            self.stop()

    def _on_closed(self) -> None:
        while self._unanswered:
            self._unanswered.popleft().end(self._why())

    def _why(self) -> str:
        return self._failure or "the connection has closed"
