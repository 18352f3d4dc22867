"""Following the connects, handshakes and disconnects of a ZeroMQ socket."""

import secrets
from typing import Any, NamedTuple

import anyio.lowlevel
import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message


class SocketEvent(NamedTuple):
    kind: int
    value: int  # for a connection that is made or lost, its descriptor


class Monitor:
    """Make it before the socket binds or connects, and close it before the socket."""

    def __init__(self, watched: zmq.Socket[Any], events: int) -> None:
        self._watched, name = watched, f"inproc://{secrets.token_hex(8)}"
        self._socket: zmq.asyncio.Socket = watched.context.socket(zmq.PAIR)
        self._socket.rcvhwm = 0  # a full queue would block the thread that serves every peer
        try:
            watched.monitor(name, events)
            self._socket.connect(name)
        except zmq.ZMQError:
            self._socket.close()
            raise

    async def next(self) -> SocketEvent:
        await anyio.lowlevel.checkpoint()
        message = parse_monitor_message(await self._socket.recv_multipart())
        await anyio.lowlevel.checkpoint_if_cancelled()
        return SocketEvent(message["event"], message["value"])

    def close(self) -> None:
        self._watched.disable_monitor()  # first, or an event would block ZeroMQ's thread for ever
        self._socket.close()
