"""One connection to a Redis server, which receives values straight into their buffers.

redis-py's connections would copy each value six times, and have no public way to reach their
socket. So redis-py only packs the commands here, and chooses the class of each error.
"""

import asyncio
import socket
from collections.abc import Generator, Iterable, Sequence
from typing import Any, cast

from redis import exceptions
from redis.asyncio.connection import Connection, DefaultParser

Command = Sequence[Any]

_STEP = 256 << 10  # bytes to pack between two turns of the loop
_ARGUMENT_COST = 1 << 10  # packing an argument takes about as long as packing this many bytes
_MOST_UNANSWERED = 1024  # after a stall their replies come at once, and are parsed in one turn
_SCRATCH = 16 << 10  # bytes, which is also the limit on a reply that has no buffer
_KEEPALIVE = (
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3),
)

_pack = Connection().pack_command  # this object never connects


class RedisConnection(asyncio.BufferedProtocol):
    """Runs one pipeline at a time, in version 2 of Redis's protocol."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self._buffers: Sequence[memoryview] = ()
        self._replies: list[Any] = []
        self._sent = 0  # commands of this pipeline
        self._failure: BaseException | None = None
        self._writable, self._answered = asyncio.Event(), asyncio.Event()
        self._writable.set()
        self._scratch, self._unread = memoryview(bytearray(_SCRATCH)), bytearray()
        self._parser = self._parse()
        self._target = next(self._parser)

    async def exchange(
        self, commands: Iterable[Command], buffers: Sequence[memoryview] = ()
    ) -> list[Any]:
        """Send the commands in a pipeline, and return all their replies.

        With `buffers`, each reply is a value that goes into the buffer at the same index. It is
        returned as its size, or as `None` for a key of another type. No buffer is touched once this
        call has ended, however it ends.

        Raises:
            RedisError: The connection has failed, or one of the replies is an error.
        """
        self._buffers, self._replies, self._sent = buffers, [], 0
        try:
            await self._send(commands)
            await self._all_answered()
        except BaseException:
            self.abort()  # the replies that are still due must never answer another call
            raise
        finally:
            self._buffers = ()
        for reply in *self._replies, self._failure:
            if isinstance(reply, BaseException):
                raise reply
        return self._replies

    def abort(self, reason: BaseException | None = None) -> None:
        """Stop receiving, and close the socket without waiting for a frozen server to read."""
        self._failure = self._failure or reason or exceptions.ConnectionError("it was closed")
        self._parser.close()
        self._target = self._scratch
        self._writable.set()
        self._answered.set()
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        for option in _KEEPALIVE:
            transport.get_extra_info("socket").setsockopt(*option)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self._failure:
            error = exceptions.ConnectionError(exc or "the server closed the connection")
            error.__context__ = exc  # which may be a shortage
            self.abort(error)

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._target

    def buffer_updated(self, nbytes: int) -> None:
        if not self._failure:
            try:
                self._target = self._parser.send(nbytes)
            except (exceptions.RedisError, ValueError, MemoryError) as error:
                self.abort(error)

    async def _send(self, commands: Iterable[Command]) -> None:
        pieces: list[bytes] = []
        work = 0
        for command in commands:
            pieces += (packed := _pack(*command))
            self._sent += 1
            work += sum(map(len, packed)) + len(command) * _ARGUMENT_COST
            if work >= _STEP and not self._failure:
                self.transport.writelines(pieces)
                await self._writable.wait()
                await asyncio.sleep(0)
                pieces, work = [], 0
                if self._sent - len(self._replies) > _MOST_UNANSWERED:
                    await self._all_answered()
            if self._failure:
                return
        if pieces:
            self.transport.writelines(pieces)

    async def _all_answered(self) -> None:
        while len(self._replies) < self._sent and not self._failure:
            self._answered.clear()
            await self._answered.wait()

    def _parse(self) -> Generator[memoryview, int, None]:
        """Parse replies for ever. It yields where the next bytes go, and is told how many came."""
        while True:
            header = yield from self._line()
            if len(self._replies) == self._sent:  # a server that refuses a client may speak first
                raise _error(header)
            self._replies.append((yield from self._parse_reply(header)))
            if len(self._replies) == self._sent:
                self._answered.set()

    def _line(self) -> Generator[memoryview, int, bytes]:
        while (end := self._unread.find(b"\r\n")) < 0:
            if len(self._unread) > _SCRATCH:
                raise exceptions.InvalidResponse("a reply has no end")
            self._unread.extend(self._scratch[: (yield self._scratch)])
        line, self._unread[: end + 2] = bytes(self._unread[:end]), b""
        return line

    def _parse_reply(self, header: bytes) -> Generator[memoryview, int, object]:
        buffer = self._buffers[len(self._replies)] if self._buffers else None
        if header.startswith(b"-"):
            return None if self._buffers and header.startswith(b"-WRONGTYPE") else _error(header)
        if buffer is None and header.startswith((b"+", b"$-1")):
            return None  # no caller needs a status
        if buffer is None and header.startswith(b":"):
            return int(header[1:])
        if buffer is None and header.startswith(b"*"):
            items = []
            for _ in range(int(header[1:])):
                items.append((yield from self._parse_reply((yield from self._line()))))
            return items
        most = _SCRATCH if buffer is None else len(buffer) + 1
        if not header.startswith(b"$") or not 0 <= (size := int(header[1:])) <= most:
            raise _error(header)
        value = memoryview(bytearray(size)) if buffer is None else buffer[:size]
        yield from self._fill(value)
        yield from self._fill(self._scratch[: size - len(value) + 2])  # any excess, and "\r\n"
        return bytes(value) if buffer is None else size

    def _fill(self, target: memoryview) -> Generator[memoryview, int, None]:
        done = min(len(self._unread), len(target))
        target[:done], self._unread[:done] = self._unread[:done], b""
        while done < len(target):
            done += yield target[done:]


def _error(header: bytes) -> Exception:
    if header.startswith(b"-"):
        text = header[1:].decode(errors="replace")
        return cast(Exception, DefaultParser.parse_error(text))  # type: ignore[no-untyped-call]
    return exceptions.InvalidResponse(f"Protocol Error: {header[:200]!r}")
