"""A connected socket and the threads that block on it."""

import asyncio
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from akv.backends import defer_to_loop


class Line:
    """When any thread ends, all are stopped. The socket closes once they have been joined.

    Only the loop shuts the socket down or closes it, so no call can meet a reused descriptor. It
    does so in callbacks, which no cancellation interrupts.
    """

    def __init__(self, sock: socket.socket) -> None:
        self.closed = asyncio.Event()
        self._sock = sock
        self._stopping = False
        self._failure: str | None = None
        self._loop = asyncio.get_running_loop()
        self._threads: set[threading.Thread] = set()

    def stop(self) -> None:
        """Wake every thread, whatever the peer is doing, and have it end."""
        if not self._stopping:
            self._stopping = True
            with suppress(OSError):  # the peer has reset it, which woke them too
                self._sock.shutdown(socket.SHUT_RDWR)

    def _start(self, bodies: dict[str, Callable[[], None]]) -> None:
        try:
            self._sock.setblocking(True)
            self._sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for name, body in bodies.items():
                thread = threading.Thread(target=self._run, args=[body], name=name, daemon=True)
                thread.start()
                self._threads.add(thread)
        except (OSError, RuntimeError) as error:
            self._end(repr(error))

    def _post(self, callback: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # the loop has closed, so nobody is waiting
            self._loop.call_soon_threadsafe(callback)

    def _run(self, body: Callable[[], None]) -> None:
        defer_to_loop()
        thread, failure = threading.current_thread(), None
        try:
            body()
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"

        def join() -> None:
            thread.join()  # it has nothing left to do but return
            self._threads.remove(thread)
            self._end(failure)

        self._post(join)

    def _end(self, failure: str | None) -> None:
        self._failure = self._failure or failure
        self.stop()
        if not self._threads:
            self._sock.close()
            self.closed.set()
            self._on_closed()

    def _on_closed(self) -> None:
        """Runs on the loop, once no thread is left."""
