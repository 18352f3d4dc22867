"""Receiving values straight into their buffers. redis-py's parser would copy each six times."""

import asyncio
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager

from redis import exceptions
from redis.asyncio import Connection

_SCRATCH = 16 << 10
_Sizes = list[int | None]
_Parser = Generator[memoryview, int, _Sizes]
"""Yields where the next bytes are to go, and is told how many came."""


@contextmanager
def receiving(line: Connection, buffers: Sequence[memoryview]) -> Iterator[asyncio.Future[_Sizes]]:
    """Take one reply for each buffer from an idle connection. None is touched after the block."""
    assert line._reader is not None
    assert line._writer is not None
    if line._reader.at_eof():  # the transport would never say so again
        raise exceptions.ConnectionError("the server has closed the connection")
    transport, receiver = line._writer.transport, _Receiver(_parse(buffers))
    receiver.usual = transport.get_protocol()
    transport.set_protocol(receiver)
    try:
        yield receiver.sizes
    finally:
        receiver.sizes.cancel()
        if not transport.is_closing():
            transport.set_protocol(receiver.usual)


class _Receiver(asyncio.BufferedProtocol):
    usual: asyncio.BaseProtocol

    def __init__(self, parser: _Parser) -> None:
        self.sizes: asyncio.Future[_Sizes] = asyncio.get_running_loop().create_future()
        self._parser, self._target = parser, next(parser)

    def get_buffer(self, sizehint: int) -> memoryview:
        return memoryview(bytearray(_SCRATCH)) if self.sizes.done() else self._target

    def buffer_updated(self, nbytes: int) -> None:
        if not self.sizes.done():
            try:
                self._target = self._parser.send(nbytes)
            except StopIteration as stop:
                self.sizes.set_result(stop.value)
            except (exceptions.RedisError, ValueError) as error:
                self.sizes.set_exception(error)

    def connection_lost(self, exc: Exception | None) -> None:
        self.usual.connection_lost(exc)
        if not self.sizes.done():
            self.sizes.set_exception(exceptions.ConnectionError("the server closed the connection"))

    def pause_writing(self) -> None:
        self.usual.pause_writing()

    def resume_writing(self) -> None:
        self.usual.resume_writing()


def _parse(buffers: Sequence[memoryview]) -> _Parser:
    scratch, unread, sizes = memoryview(bytearray(_SCRATCH)), bytearray(), _Sizes()

    def line() -> Generator[memoryview, int, bytes]:
        while (end := unread.find(b"\r\n")) < 0:
            if len(unread) > _SCRATCH:
                raise exceptions.InvalidResponse("a reply has no end")
            unread.extend(scratch[: (yield scratch)])
        text, unread[: end + 2] = bytes(unread[:end]), b""
        return text

    def fill(target: memoryview) -> Generator[memoryview, int, None]:
        done = min(len(unread), len(target))
        target[:done], unread[:done] = unread[:done], b""
        while done < len(target):
            done += yield target[done:]

    for buffer in buffers:
        if (header := (yield from line())).startswith(b"-WRONGTYPE"):
            sizes.append(None)
            continue
        if not header.startswith(b"$") or not 0 <= (size := int(header[1:])) <= len(buffer) + 1:
            raise exceptions.ResponseError(header[:200].decode(errors="replace"))
        yield from fill(buffer[:size])
        yield from fill(memoryview(bytearray(2 + (size > len(buffer)))))  # and the line's end
        sizes.append(size)
    return sizes
