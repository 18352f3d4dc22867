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
from akv.conformance.rig import Rig, Subject

EVERYTHING = b"everything"
"""The signal of each write between the two processes, which covers the whole of a large arena."""


class Talk:
    """Messages between the two processes. Standard output is the transport's to spoil."""

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock

    def say(self, message: object = None) -> None:
        self.sock.send(msgspec.msgpack.encode(message))

    def has_news(self) -> bool:
        return is_readable(self.sock.fileno())

    def hear(self) -> Any:
        if not (message := self.sock.recv(1 << 18)):
            raise AssertionError("the other process has ended: see its standard error")
        return msgspec.msgpack.decode(message)


class Child:
    """Starts on first use, and serves one test after another because starting is slow."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    @contextmanager
    def playing(self, role: str, rig: Rig) -> Iterator[socket.socket]:
        """Yield this side's end of a connection to the child."""
        self._rig = rig
        try:
            if self._process is None:
                self._spawn()
            ours, theirs = connected_pair(rig.subject.host)
            with ours:
                with theirs:
                    self._talk.say([role, asdict(rig.subject), rig.path.name])
                    socket.send_fds(self._talk.sock, [b"\0"], [theirs.fileno()])
                yield ours
                self.ask("close its gateway")
        except BaseException:
            self.end()
            raise

    def ask(self, what: str, message: object = None) -> Any:
        """Have the child take the next step of its role."""
        self._talk.say(message)
        self._rig.until(f"the child to {what}", self._talk.has_news)
        return self._talk.hear()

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
            self._talk.sock.close()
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
        self._talk = Talk(ours)
        with theirs:
            self._process = self.launch(theirs)
        self._talk.hear()


def main(descriptor: int) -> None:
    die_with_parent()
    talk = Talk(socket.socket(fileno=descriptor))
    while True:
        talk.say()
        role, subject, path = talk.hear()
        connected = socket.socket(fileno=socket.recv_fds(talk.sock, 1, 1)[1][0])
        with Rig(Subject(**subject), path) as rig:
            {"writer": _write, "receiver": _receive}[role](rig, talk, connected)
            talk.hear()


def _write(rig: Rig, talk: Talk, connected: socket.socket) -> None:
    """Write without a pause, so that more is to come wherever the freeze falls."""
    metadata, address = talk.hear()
    outlet = rig.outlet(Arena(LARGE, source=True))
    sending = rig.connect(outlet, connected, metadata)
    rig.until("the probe", lambda: sending.done)

    def flood() -> None:
        if not sending.waiting:
            rig.post(outlet, sending, outlet.arena.whole(), address, EVERYTHING)
        if not outlet.step():
            time.sleep(0.0005)

    talk.say()
    while not talk.has_news():
        flood()
    talk.hear()
    end = time.monotonic() + rig.subject.quiet
    while time.monotonic() < end and sending.error is None:
        flood()
    rig.close(outlet)
    talk.say()


def _receive(rig: Rig, talk: Talk, connected: socket.socket) -> None:
    talk.hear()
    inlet = rig.inlet(arena := Arena(LARGE, source=False))
    rig.accept(inlet, connected).places[EVERYTHING] = placed(arena.whole().destinations, arena.base)
    talk.say([inlet.gateway.metadata, arena.base])
    rig.until("the parent to ask for a count", talk.has_news)
    talk.hear()
    rig.settle()
    talk.say(int(np.count_nonzero(arena.bytes == CHANGED)))
