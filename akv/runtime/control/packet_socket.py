"""A ZeroMQ socket that is read in the loop's callbacks.

`zmq.asyncio` makes a future and wakes a task for each packet, which is most of a round trip.
"""

import asyncio
import time
from collections.abc import Callable

import zmq

from akv.runtime.control import libzmq

# Plain numbers, because arithmetic on pyzmq's flags takes longer than the calls that they are for.
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)
# Seconds of reading in a turn of the loop. One packet a turn would fall behind on a busy loop.
_TURN = 0.0005

Deliver = Callable[[list[bytes], str], None]
"""Takes the frames of a packet, and the user id of its sender if the port identifies them."""


class PacketSocket:
    """A ZeroMQ socket whose packets are passed to a callback.

    ZeroMQ's descriptor is edge-triggered, and any call on the socket may swallow the edge. So each
    call here is followed by a check for unread packets.
    """

    def __init__(self, context: zmq.Context, kind: int) -> None:  # type: ignore[type-arg]
        self.identifies = False
        self.socket: zmq.Socket[bytes] = context.socket(kind, socket_class=zmq.Socket)
        self._descriptor, self._handle = self.socket.fileno(), self.socket.underlying
        self._loop = asyncio.get_running_loop()
        self._reader: tuple[Deliver, Callable[[bool], None], asyncio.Future[None]] | None = None
        self._next_read: asyncio.Handle | None = None

    async def read(self, deliver: Deliver, paused: Callable[[bool], None] = lambda _: None) -> None:
        """Call `deliver` with each packet, until it raises or this is cancelled.

        `paused` is called after each turn's packets, with whether some are left for the next.
        """
        if self.socket.closed:
            return
        failure = self._loop.create_future()
        self._reader = deliver, paused, failure
        self._loop.add_reader(self._descriptor, self._signalled)
        try:
            self.look()
            await failure
        finally:
            self._stop_reading()

    def send(self, data: bytes, to: bytes | None = None) -> None:
        """Drop a packet that does not fit. A ROUTER needs `to`, and may send an empty one."""
        if self.socket.closed:
            return
        if to is None:
            libzmq.send(self._handle, data)
        elif libzmq.send(self._handle, to, more=True) and not libzmq.send(self._handle, data):
            libzmq.send(self._handle, b"")  # or the next routing id would be taken for the data
        self.look()

    @property
    def unread(self) -> bool:
        return bool(self.socket.get(_EVENTS) & _POLLIN)  # type: ignore[operator]

    def look(self) -> None:
        """Have a packet read, if one waits. Call this after using `socket` directly."""
        if self._next_read is None and self._reader is not None and self.unread:
            self._next_read = self._loop.call_soon(self._read)

    def close(self) -> None:
        self._stop_reading()  # first, since the descriptor's number will be reused
        self.socket.close()

    def _signalled(self) -> None:
        if self._next_read is None:
            self._read()

    def _read(self) -> None:
        assert self._reader is not None
        (deliver, paused, failure), end = self._reader, time.perf_counter() + _TURN
        self._next_read = None
        try:
            delivered = False
            while self._reader and (
                packet := libzmq.receive(self._handle, identify=self.identifies)
            ):
                deliver(*packet)
                delivered = True
                if time.perf_counter() > end:
                    break
            self.look()
            if delivered:
                paused(self._next_read is not None)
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
