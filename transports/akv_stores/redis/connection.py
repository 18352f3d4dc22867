"""One connection to a Redis server, which receives values straight into their buffers.

redis-py's connections would copy each value six times, and have no public way to reach their
socket. So redis-py only chooses the class of each error here.
"""

import asyncio
import re
import socket
from collections.abc import Generator, Iterable, Sequence
from typing import Any, cast

from redis import exceptions
from redis.asyncio.connection import DefaultParser

_STEP = 256 << 10  # bytes to pack between two turns of the loop
_COMMAND_COST = 512  # the work on a command is about that of copying this many more bytes
_MOST_UNANSWERED = 1024  # values; after a stall they come at once, and are parsed in one turn
_SCRATCH = 16 << 10  # bytes, which is also the limit on a string that has no buffer
_DEEPEST, _MOST_ITEMS = 8, 1 << 17  # limits on an array
_ONE_LINERS = re.compile(rb"(?:[-+:][^\r]*\r\n)+")
_KEEPALIVE = (
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3),
)


class ErrorReply(bytes):
    """The text of an error with which a server answered one command."""

    @property
    def code(self) -> bytes:
        return self.partition(b" ")[0]

    def exception(self) -> Exception:
        # The arguments that a server quotes from an unknown command may be a part of a password.
        text = self.partition(b", with args beginning with")[0].decode(errors="replace")
        return cast(Exception, DefaultParser.parse_error(text))  # type: ignore[no-untyped-call]


def pack(*arguments: bytes | memoryview) -> bytes:
    """Encode a command. This copies a buffer, as asyncio may keep unsent bytes beyond a call."""
    pieces: list[bytes | memoryview] = [b"*%d\r\n" % len(arguments)]
    for each in arguments:
        pieces += b"$%d\r\n" % len(each), each, b"\r\n"
    return b"".join(pieces)


def checked(reply: object) -> Any:
    """Return a reply, or raise it if it is an error."""
    if isinstance(reply, ErrorReply):
        raise reply.exception()
    return reply


class RedisConnection(asyncio.BufferedProtocol):
    """Runs one pipeline at a time, in version 2 of Redis's protocol."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self._buffers: Sequence[memoryview | None] = ()
        self._replies: list[Any] = []
        self._sent = 0  # commands of this pipeline
        self._failure: BaseException | None = None
        self._writable, self._answered = asyncio.Event(), asyncio.Event()
        self._writable.set()
        self._scratch, self._unread = memoryview(bytearray(_SCRATCH)), bytearray()
        self._parser = self._parse()
        self._target = next(self._parser)

    async def ask(self, *arguments: bytes) -> Any:
        """Send one command, and return its reply or raise its error."""
        return checked((await self.exchange([pack(*arguments)]))[0])

    async def exchange(
        self, commands: Iterable[bytes], buffers: Sequence[memoryview | None] = ()
    ) -> list[Any]:
        """Send packed commands in a pipeline, and return all their replies, errors included.

        A reply that has a buffer at its index is a value. It goes into that buffer, and is returned
        as its size, or as `None` for a key of another type. No buffer is touched once this call has
        ended, however it ends.

        Raises:
            RedisError: The connection has failed.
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
        if self._failure:
            raise self._failure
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

    async def _send(self, commands: Iterable[bytes]) -> None:
        pieces: list[bytes] = []
        work = 0
        for command in commands:
            pieces.append(command)
            self._sent += 1
            work += len(command) + _COMMAND_COST
            if work >= _STEP and not self._failure:
                self.transport.writelines(pieces)
                await self._writable.wait()
                await asyncio.sleep(0)
                pieces, work = [], 0
                if self._buffers and self._sent - len(self._replies) > _MOST_UNANSWERED:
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
                raise _unexpected(header)
            if self._buffers and (buffer := self._buffers[len(self._replies)]) is not None:
                self._replies.append((yield from self._parse_value(header, buffer)))
            else:
                self._replies.append((yield from self._parse_reply(header, _DEEPEST)))
            if not self._buffers:
                self._parse_one_liners()
            if len(self._replies) == self._sent:
                self._answered.set()

    def _line(self) -> Generator[memoryview, int, bytes]:
        while (end := self._unread.find(b"\r\n")) < 0:
            if len(self._unread) > _SCRATCH:
                raise exceptions.InvalidResponse("a reply has no end")
            self._unread.extend(self._scratch[: (yield self._scratch)])
        line, self._unread[: end + 2] = bytes(self._unread[:end]), b""
        return line

    def _parse_one_liners(self) -> None:
        """Take a run of one-line replies in one step. A lookup gets thousands of them."""
        if run := _ONE_LINERS.match(self._unread):
            lines = bytes(run[0][:-2]).split(b"\r\n")[: self._sent - len(self._replies)]
            del self._unread[: sum(map(len, lines)) + 2 * len(lines)]
            self._replies += map(_one_liner, lines)

    def _parse_reply(self, header: bytes, depth: int) -> Generator[memoryview, int, object]:
        if header.startswith((b"-", b"+", b":")):
            return _one_liner(header)
        if header in (b"$-1", b"*-1"):
            return None
        if header.startswith(b"*") and depth and (count := int(header[1:])) <= _MOST_ITEMS:
            items = []
            for _ in range(count):
                items.append((yield from self._parse_reply((yield from self._line()), depth - 1)))
            return items
        value = bytearray((size := _size(header, _SCRATCH)) + 2)
        yield from self._fill(memoryview(value))
        return bytes(value[:size])

    def _parse_value(self, header: bytes, buffer: memoryview) -> Generator[memoryview, int, object]:
        if header.startswith(b"-"):
            return None if header.startswith(b"-WRONGTYPE") else _one_liner(header)
        size = _size(header, len(buffer) + 1)
        yield from self._fill(value := buffer[:size])
        yield from self._fill(self._scratch[: size - len(value) + 2])  # any excess, and "\r\n"
        return size

    def _fill(self, target: memoryview) -> Generator[memoryview, int, None]:
        done = min(len(self._unread), len(target))
        target[:done], self._unread[:done] = self._unread[:done], b""
        while done < len(target):
            done += yield target[done:]


def _one_liner(line: bytes) -> bytes | int:
    kind, text = line[:1], line[1:]
    return text if kind == b"+" else int(text) if kind == b":" else ErrorReply(text)


def _size(header: bytes, most: int) -> int:
    if not header.startswith(b"$") or not 0 <= (size := int(header[1:])) <= most:
        raise _unexpected(header)
    return size


def _unexpected(header: bytes) -> Exception:
    if header.startswith(b"-"):
        return ErrorReply(header[1:]).exception()
    return exceptions.InvalidResponse(f"Protocol Error: {header[:200]!r}")
