"""A peer in a process of its own, which a test can freeze."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import msgspec
import numpy as np

from akv.conformance.arena import CHANGED, LARGE, Arena, placed
from akv.conformance.ends import connected_pair, is_readable
from akv.conformance.processes import START_LIMIT, die_with_parent, environment
from akv.conformance.rig import Rig, TransportUnderTest

EVERYTHING = b"everything"
"""The signal of each write between the two processes, which covers the whole of a large arena."""


class _MessagePipe:
    """Messages between the two processes. A transport may print, so standard output will not do."""

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock

    def send(self, message: object = None) -> None:
        self.sock.send(msgspec.msgpack.encode(message))

    def has_message(self) -> bool:
        return is_readable(self.sock.fileno())

    def receive(self) -> Any:
        if not (message := self.sock.recv(1 << 18)):
            raise AssertionError("the other process has ended: see its standard error")
        return msgspec.msgpack.decode(message)


class PeerProcess:
    """The child process. It starts on first use and serves many tests, because starting is slow."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    @contextmanager
    def playing(self, role: str, rig: Rig) -> Iterator[socket.socket]:
        """Have the child act as "writer" or "receiver", and yield our end of a connection to it."""
        self._rig = rig
        try:
            if self._process is None:
                self._spawn()
            ours, theirs = connected_pair(rig.subject.host)
            with ours:
                with theirs:
                    self._pipe.send([role, asdict(rig.subject), rig.path.name])
                    socket.send_fds(self._pipe.sock, [b"\0"], [theirs.fileno()])
                yield ours
                self.ask("close its gateway")
        except BaseException:
            self.end()
            raise

    def ask(self, what: str, message: object = None) -> Any:
        """Have the child take the next step of its role."""
        self._pipe.send(message)
        self._rig.until(f"the child to {what}", self._pipe.has_message)
        return self._pipe.receive()

    def freeze(self) -> None:
        assert self._process is not None
        self._process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def thaw(self) -> None:
        assert self._process is not None
        self._process.send_signal(signal.SIGCONT)

    def end(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._pipe.sock.close()
            self._process = None

    def launch(self, end: socket.socket) -> subprocess.Popen[bytes]:
        """Start a process that calls `main` with the descriptor of `end`."""
        return subprocess.Popen(
            [sys.executable, "-c", f"from {__name__} import main; main({end.fileno()})"],
            stdin=subprocess.DEVNULL,
            pass_fds=[end.fileno()],
            env=environment(),
        )

    def _spawn(self) -> None:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        ours.settimeout(START_LIMIT)
        self._pipe = _MessagePipe(ours)
        with theirs:
            self._process = self.launch(theirs)
        self._pipe.receive()


def main(descriptor: int) -> None:
    die_with_parent()
    pipe = _MessagePipe(socket.socket(fileno=descriptor))
    while True:
        pipe.send()
        role, subject, path = pipe.receive()
        connected = socket.socket(fileno=socket.recv_fds(pipe.sock, 1, 1)[1][0])
        with Rig(TransportUnderTest(**subject), path) as rig:
            {"writer": _write, "receiver": _receive}[role](rig, pipe, connected)
            pipe.receive()


def _write(rig: Rig, pipe: _MessagePipe, connected: socket.socket) -> None:
    """Write without a pause, so that more is to come wherever the freeze falls."""
    metadata, address = pipe.receive()
    outlet = rig.outlet(Arena(LARGE, source=True))
    sending = rig.connect(outlet, connected, metadata)
    rig.until("the probe", lambda: sending.done)

    def flood() -> None:
        if not sending.waiting:
            rig.post(outlet, sending, outlet.arena.whole(), address, EVERYTHING)
        if not outlet.step():
            time.sleep(0.0005)

    pipe.send()
    while not pipe.has_message():
        flood()
    pipe.receive()
    end = time.monotonic() + rig.subject.quiet
    while time.monotonic() < end and sending.error is None:
        flood()
    rig.close(outlet)
    pipe.send()


def _receive(rig: Rig, pipe: _MessagePipe, connected: socket.socket) -> None:
    pipe.receive()
    inlet = rig.inlet(arena := Arena(LARGE, source=False))
    rig.accept(inlet, connected).places[EVERYTHING] = placed(arena.whole().destinations, arena.base)
    pipe.send([inlet.gateway.metadata, arena.base])
    rig.until("the parent to ask for a count", pipe.has_message)
    pipe.receive()
    rig.settle()
    pipe.send(int(np.count_nonzero(arena.bytes == CHANGED)))
