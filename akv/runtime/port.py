"""A ZeroMQ socket that is read in the loop's callbacks.

`zmq.asyncio` makes a future and wakes a task for each packet, which is most of a round trip.
"""

import asyncio
import time
from collections.abc import Callable

import zmq

# Plain numbers, because arithmetic on pyzmq's flags takes longer than the calls that they are for.
_EVENTS, _POLLIN, _NOW = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.DONTWAIT)
_NOW_WITH_MORE = _NOW | int(zmq.SNDMORE)
# Seconds of reading in a turn of the loop. One packet a turn would fall behind on a busy loop.
_TURN = 0.0005

Deliver = Callable[[list[zmq.Frame]], None]


class Port:
    """The socket's descriptor signals only changes, and any call on the socket may swallow one.

    So each call here is followed by a look at what is unread.
    """

    def __init__(self, context: zmq.Context, kind: int) -> None:  # type: ignore[type-arg]
        self.socket: zmq.Socket[bytes] = context.socket(kind, socket_class=zmq.Socket)
        self._descriptor = self.socket.fileno()
        self._loop = asyncio.get_running_loop()
        self._reader: tuple[Deliver, Callable[[], None], asyncio.Future[None]] | None = None
        self._next_read: asyncio.Handle | None = None

    async def read(self, deliver: Deliver, behind: Callable[[], None] = lambda: None) -> None:
        """Call `deliver` with the frames of each packet, until it raises or this is cancelled.

        `behind` is called whenever a turn leaves packets for the next.
        """
        if self.socket.closed:
            return
        failure = self._loop.create_future()
        self._reader = deliver, behind, failure
        self._loop.add_reader(self._descriptor, self._signalled)
        try:
            self.look()
            await failure
        finally:
            self._stop_reading()

    def send(self, data: bytes, to: bytes | None = None) -> None:
        """Drop a packet that does not fit. A ROUTER needs `to`."""
        try:
            if to is not None:
                self.socket.send(to, _NOW_WITH_MORE)
            self.socket.send(data, _NOW)
        except zmq.Again:
            pass
        self.look()

    def look(self) -> None:
        """Have a packet read, if one waits. Call this after using `socket` directly."""
        if self._next_read is None and self._reader is not None and self._unread():
            self._next_read = self._loop.call_soon(self._read)

    def close(self) -> None:
        self._stop_reading()  # first, since the descriptor's number will be reused
        self.socket.close()

    def _unread(self) -> bool:
        return bool(self.socket.get(_EVENTS) & _POLLIN)  # type: ignore[operator]

    def _signalled(self) -> None:
        if self._next_read is None:
            self._read()

    def _read(self) -> None:
        assert self._reader is not None
        (deliver, behind, failure), end = self._reader, time.perf_counter() + _TURN
        self._next_read = None
        try:
            while self._reader is not None and self._unread():
                frames = [self.socket.recv(_NOW, copy=False)]
                while frames[-1].more:
                    frames.append(self.socket.recv(_NOW, copy=False))
                deliver(frames)
                if time.perf_counter() > end:
                    self.look()
                    if self._next_read is not None:
                        behind()
                    return
        except Exception as error:
            self._stop_reading()
            if not failure.done():
                failure.set_exception(error)

    def _stop_reading(self) -> None:
        if self._reader is not None:
            self._reader = None
            self._loop.remove_reader(self._descriptor)
        if self._next_read is not None:
            self._next_read.cancel()
            self._next_read = None
