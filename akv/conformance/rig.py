"""Drives one path of a transport as a runtime would, with a time limit on every wait."""

import itertools
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from typing import Any, NamedTuple, Self, TypeVar

from akv.backends import (
    TRANSPORT_ENTRY_POINTS,
    Gateway,
    Inlet,
    Outlet,
    Path,
    Region,
    Transport,
    TransportSpec,
)
from akv.conformance.arena import SMALL, Arena, ArenaWrite, placed
from akv.conformance.ends import GatewayThread, ReaderEnd, WriterEnd, connected_pair
from akv.copy.sockets import FramedSocket

G = TypeVar("G", bound=Gateway)

PROBE = b"probe"
NO_BLOCKS = ArenaWrite([], [])

_in_doubt: list[object] = []  # memory that a transport may still touch is never freed


@dataclass(frozen=True)
class TransportUnderTest:
    """The transport under test. See `TransportSuite` for the fields."""

    transport: str
    options: dict[str, str]
    host: str | None
    patience: float
    quiet: float

    def create(self) -> Transport:
        installed = entry_points(group=TRANSPORT_ENTRY_POINTS)
        if ":" in self.transport:
            entry = EntryPoint("", self.transport, TRANSPORT_ENTRY_POINTS)
        elif self.transport in installed.names:
            entry = installed[self.transport]
        else:
            raise LookupError(f"{self.transport!r} is not among {sorted(installed.names)}")
        loopback = self.host in (None, "localhost", "::1") or str(self.host).startswith("127.")
        host = self.host or "127.0.0.1"
        spec = TransportSpec(secrets.token_hex(8), "cpu", 0, host, loopback, self.options)
        transport: Transport = entry.load()(spec)
        return transport

    def path(self, name: str) -> Path:
        """Return a path of a new transport, as a runtime of its own would have."""
        return next(path for path in self.create().paths if path.name == name)


class RigConnection(NamedTuple):
    """A connection whose ends are both in this process."""

    outlet: GatewayThread[Outlet]
    sending: WriterEnd
    inlet: GatewayThread[Inlet]
    receiving: ReaderEnd


class Rig:
    """A sending and a receiving transport on one path. It closes all that a test has left open."""

    def __init__(self, subject: TransportUnderTest, path: str) -> None:
        self.subject, self._sender, self.path = subject, subject.path(path), subject.path(path)
        self._open: list[GatewayThread[Any]] = []
        self._used: list[Arena] = []
        self._signals = (b"write %d" % number for number in itertools.count())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close_all()

    def until(self, what: str, condition: Callable[[], object]) -> None:
        """Let the gateways take turns, and stop after the very round that meets `condition`."""
        if not self._run(self.subject.patience, condition):
            errors = [end.error for each in self._open for end in each.ends if end.error]
            raise AssertionError(f"waited {self.subject.patience} s for {what} (errors: {errors})")

    def settle(self) -> None:
        """Run for a while, so that a fault can show. Slowness can hide a fault but not fake one."""
        self._run(self.subject.quiet, lambda: False)

    def inlet(self, arena: Arena, *, registered: bool = True) -> GatewayThread[Inlet]:
        return self._start("Inlet", self.path.open_inlet, arena, registered)

    def outlet(self, arena: Arena, *, registered: bool = True) -> GatewayThread[Outlet]:
        return self._start("Outlet", self._sender.open_outlet, arena, registered)

    def accept(self, inlet: GatewayThread[Inlet], connected: socket.socket) -> ReaderEnd:
        signals = FramedSocket(connected)
        reader = inlet.call("Inlet.accept", lambda: inlet.gateway.accept(signals))
        inlet.ends.append(receiving := ReaderEnd(signals, reader))
        return receiving

    def connect(
        self, outlet: GatewayThread[Outlet], connected: socket.socket, metadata: bytes
    ) -> WriterEnd:
        """Connect, and start the probe."""
        signals = FramedSocket(connected)
        writer = outlet.call("Outlet.connect", lambda: outlet.gateway.connect(signals, metadata))
        outlet.ends.append(sending := WriterEnd(signals, writer))
        self.post(outlet, sending, NO_BLOCKS, 0, PROBE)
        return sending

    def post(
        self,
        outlet: GatewayThread[Outlet],
        sending: WriterEnd,
        write: ArenaWrite,
        address: int,
        signal: bytes,
    ) -> None:
        """Start a write into the arena at `address`, unless the writer has raised."""

        def start() -> None:
            sending.started += 1
            sources = placed(write.sources, outlet.arena.base)
            try:
                sending.writer.write(sources, placed(write.destinations, address), signal)
            except Exception as error:
                sending.error = error

        if sending.error is None:
            outlet.call("Writer.write", start)

    def join(self, outlet: GatewayThread[Outlet], inlet: GatewayThread[Inlet]) -> RigConnection:
        ours, theirs = connected_pair(self.subject.host)
        receiving = self.accept(inlet, theirs)
        link = RigConnection(
            outlet, self.connect(outlet, ours, inlet.gateway.metadata), inlet, receiving
        )
        self.finish(link, PROBE)
        return link

    def link(self, size: int = SMALL, *, beside: RigConnection | None = None) -> RigConnection:
        """Join a new outlet to a new inlet. They get new arenas, or those of another link."""
        source = beside.outlet.arena if beside else Arena(size, source=True)
        destination = beside.inlet.arena if beside else Arena(size, source=False)
        return self.join(self.outlet(source), self.inlet(destination))

    def start(self, link: RigConnection, write: ArenaWrite) -> bytes:
        """Start a write that the receiver wants, and return its signal."""
        signal, address = next(self._signals), link.inlet.arena.base
        link.receiving.places[signal] = placed(write.destinations, address)
        self.post(link.outlet, link.sending, write, address, signal)
        return signal

    def finish(self, link: RigConnection, signal: bytes) -> None:
        self.until(
            f"{signal.decode()} to be done and to land",
            lambda: link.sending.done == link.sending.started and signal in link.receiving.landed,
        )

    def write(self, link: RigConnection, write: ArenaWrite) -> None:
        self.finish(link, self.start(link, write))

    def disconnect(self, link: RigConnection) -> None:
        link.outlet.ends.remove(link.sending)
        link.inlet.ends.remove(link.receiving)
        link.outlet.call("Writer.close", link.sending.writer.close)
        link.inlet.call("Reader.close", link.receiving.reader.close)
        link.sending.socket.close()
        link.receiving.socket.close()

    def close(self, thread: GatewayThread[Any]) -> None:
        self._open.remove(thread)
        try:
            thread.close()
        except BaseException:
            _in_doubt.extend([thread, *self._used])
            raise

    def close_all(self) -> None:
        with ExitStack() as stack:
            for thread in self._open:
                stack.callback(self.close, thread)

    def _start(
        self, kind: str, opener: Callable[[list[Region]], G], arena: Arena, registered: bool
    ) -> GatewayThread[G]:
        self._used.append(arena)
        thread = GatewayThread[G](kind, arena, self.subject.patience)
        regions = arena.regions if registered else []
        try:
            thread.gateway = thread.call(f"open_{kind.lower()}", lambda: opener(regions))
        except BaseException:
            _in_doubt.append(arena)
            thread.stop()
            raise
        self._open.append(thread)
        return thread

    def _run(self, seconds: float, condition: Callable[[], object]) -> bool:
        end = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > end:
                return False
            busy = False
            for thread in self._open:
                if thread.step():
                    busy = True
                    if condition():
                        return True
            if not busy:
                time.sleep(0.0005)
        return True
