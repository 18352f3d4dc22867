"""The listening socket, and the connections that have yet to show a token."""

import asyncio
import socket
from collections.abc import Callable

from akv.backends import Addresses
from akv_tcp.wire import MAGIC, TOKEN_BYTES

MAX_STRANGERS = 128
HELLO_TIMEOUT = 10.0
_ACCEPT_PAUSE = 0.1
_HELLO_BYTES = len(MAGIC) + TOKEN_BYTES


class Listener:
    """Hands each connection to whoever awaits its token. It has no task, so it closes at once."""

    def __init__(self, addresses: Addresses) -> None:
        self.awaited: dict[bytes, Callable[[socket.socket], None]] = {}
        self._loop = asyncio.get_running_loop()
        self._strangers: dict[socket.socket, asyncio.TimerHandle] = {}  # oldest first
        self._pause: asyncio.TimerHandle | None = None
        family, address = addresses[0]
        self._sock = socket.create_server(
            address, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=address[0] == "::"
        )
        self._sock.setblocking(False)
        self.port: int = self._sock.getsockname()[1]
        self._listen()

    def close(self) -> None:
        if self._pause:
            self._pause.cancel()
        for sock in list(self._strangers):
            self._drop(sock)
        self._loop.remove_reader(self._sock.fileno())
        self._sock.close()

    def _listen(self) -> None:
        self._loop.add_reader(self._sock.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            sock, _ = self._sock.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError:  # short of descriptors or memory, and the socket stays readable
            self._loop.remove_reader(self._sock.fileno())
            self._pause = self._loop.call_later(_ACCEPT_PAUSE, self._listen)
            return
        if len(self._strangers) >= MAX_STRANGERS:
            # Refusing the newest would let silent connections lock every real writer out.
            self._drop(next(iter(self._strangers)))
        sock.setblocking(False)
        self._strangers[sock] = self._loop.call_later(HELLO_TIMEOUT, self._drop, sock)
        self._loop.add_reader(sock.fileno(), self._hear, sock, bytearray())

    def _hear(self, sock: socket.socket, hello: bytearray) -> None:
        try:
            more = sock.recv(_HELLO_BYTES - len(hello))
        except BlockingIOError:
            return
        except OSError:
            more = b""
        hello += more
        if more and len(hello) < _HELLO_BYTES:
            return
        self._forget(sock)
        if hello.startswith(MAGIC) and (take := self.awaited.pop(bytes(hello[len(MAGIC) :]), None)):
            take(sock)
        else:
            sock.close()

    def _forget(self, sock: socket.socket) -> None:
        self._strangers.pop(sock).cancel()
        self._loop.remove_reader(sock.fileno())

    def _drop(self, sock: socket.socket) -> None:
        self._forget(sock)
        sock.close()
