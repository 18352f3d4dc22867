"""An inlet or an outlet on its thread, and the ends of its connections."""

import queue
import select
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from akv.backends import Block, Gateway, Reader, Writer
from akv.conformance.arena import Arena
from akv.copy.sockets import FramedSocket

T = TypeVar("T")
G = TypeVar("G", bound=Gateway)


@dataclass(eq=False)
class WriterEnd:
    """A writer, and how many of its writes have started and are done, including the probe."""

    socket: FramedSocket
    writer: Writer
    started: int = 0
    done: int = 0
    error: Exception | None = None

    @property
    def waiting(self) -> bool:
        return self.done < self.started and self.error is None

    def poll(self) -> None:
        if self.waiting:
            self.done += self.writer.poll()


@dataclass(eq=False)
class ReaderEnd:
    """A reader, where the bytes of each signal belong, and the signals that have landed."""

    socket: FramedSocket
    reader: Reader
    places: dict[bytes, Sequence[Block]] = field(default_factory=dict)
    landed: list[bytes] = field(default_factory=list)
    error: Exception | None = None

    @property
    def waiting(self) -> bool:
        return self.error is None and self.socket.error is None

    def poll(self) -> None:
        if _is_readable(self):
            self.landed += self.reader.poll(self.places.get)


class GatewayThread(Generic[G]):
    """An inlet or an outlet, and the one thread that makes all its calls, as in a runtime.

    The test waits for each call. So nothing moves between two steps of a test, unless the transport
    moves bytes without being called.
    """

    def __init__(self, kind: str, arena: Arena, patience: float) -> None:
        self.kind, self.arena, self._patience = kind, arena, patience
        self.ends: list[WriterEnd | ReaderEnd] = []
        self.paused = self.hung = False
        self.due = 0.0  # when `progress` wants the next round
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
        self._calls = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=f"akv-{kind}", daemon=True)
        self._thread.start()
        self.gateway: G

    def call(self, what: str, function: Callable[[], T]) -> T:
        self._calls.put((function, future := Future[T]()))
        if not wait([future], self._patience).done:
            self.hung = True
            raise AssertionError(f"waited {self._patience} s for {what}")
        self.due = 0.0
        return future.result()

    def step(self) -> bool:
        """Run a round if a runtime would run one now, and return whether it did."""
        if self.paused or (time.monotonic() < self.due and not any(map(_is_readable, self.ends))):
            return False
        self.due = self.call(f"a poll or {self.kind}.progress", self._round) + time.monotonic()
        return True

    def close(self) -> None:
        for end in self.ends:
            end.socket.close()
        try:
            self.call(f"{self.kind}.close", self.gateway.close)
        finally:
            self.stop()

    def stop(self) -> None:
        self._calls.put(None)
        self._thread.join(0 if self.hung else None)

    def _round(self) -> float:
        for end in self.ends:
            try:
                end.poll()
            except Exception as error:
                end.error = error
        return self.gateway.progress()

    def _serve(self) -> None:
        for function, future in iter(self._calls.get, None):
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)


def connected_pair(host: str | None) -> tuple[socket.socket, socket.socket]:
    """Return both ends of a TCP connection on `host` or, with none, of a Unix one."""
    if host is None:
        pair = socket.socketpair()
    else:
        family, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        with socket.create_server(address, family=family) as listener:
            pair = socket.create_connection(listener.getsockname()[:2]), listener.accept()[0]
        for each in pair:
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for each in pair:
        each.setblocking(False)
    return pair


def is_readable(descriptor: int) -> bool:
    (poller := select.poll()).register(descriptor, select.POLLIN)
    return bool(poller.poll(0))


def _is_readable(end: WriterEnd | ReaderEnd) -> bool:
    return end.waiting and is_readable(end.socket.fileno())
