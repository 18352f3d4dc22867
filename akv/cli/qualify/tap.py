"""The tap: a layer between a worker's runtime and its transport, which stops a writer halfway.

A signal from outside cannot be aimed at a transfer that takes milliseconds. So the tap holds the
write that crosses the middle, after akv has made all its checks and before the transport has it.
That is the worst moment for a freeze: the write is posted on the thaw, whatever has happened since.
The tap changes no byte and no call, and revokes nothing.
"""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast
from unittest import mock

from akv.backends import (
    TRANSPORT_ENTRY_POINTS,
    Block,
    Gateway,
    Inlet,
    Outlet,
    Path,
    Region,
    Revocation,
    SignalSocket,
    Transport,
    TransportFactory,
    TransportSpec,
    Writer,
)
from akv.cli.qualify.records import Progress
from akv.copy import shared_slots
from akv.copy.signals import decode_filled
from akv.runtime import configuration
from akv.runtime.load_backends import factory_of
from akv.runtime.peers import paths

_TICK = 0.001


class Gate:
    """Follows the writes of one send, and holds the one that crosses its middle if asked to.

    Attributes:
        moved_at: When a write was last posted or done.
        fatal: The process kills itself once the held write is on its way.
        passed: The held write has been given to the transport.
    """

    def __init__(self, size: int, *, holds: bool) -> None:
        self.progress, self.moved_at = Progress(size), time.monotonic()
        self.fatal = self.passed = False
        self._open = threading.Event()
        if not holds:
            self._open.set()

    @property
    def is_open(self) -> bool:
        return self._open.is_set()

    def open(self) -> None:
        self.moved_at = time.monotonic()
        self._open.set()

    def stops(self, size: int) -> bool:
        """Whether to hold a write of this size. The first write is never held."""
        posted = self.progress.posted
        return not self.is_open and posted > 0 and 2 * (posted + size) >= self.progress.size

    def hold(self) -> None:
        self.progress.held = True
        self._open.wait()
        self.progress.held = False


class Tap:
    """Wraps a process's transport. After `install`, its runtimes take only the path in `path`.

    Attributes:
        gate: The gate of the latest send.
        receiving: The memory that inlets have been given, and that the runtime may use again.
        sending: The memory that outlets have been given, and that the runtime may use again.
        memory: The kind of memory that the transport's slots are in.
        awaits_writer: The path's slots come back only when their writer has stopped.
        fallback: Why the latest connection uses TCP, if one of the two hosts has RDMA.
    """

    def __init__(self) -> None:
        self.path, self.memory, self.awaits_writer = "", "cpu", False
        self.gate = Gate(0, holds=False)
        self.receiving: set[Region] = set()
        self.sending: set[Region] = set()
        self.fallback: str | None = None

    def install(self, transport: str) -> TransportFactory:
        """Put the tap under this process's runtimes, and return the transport's real factory.

        A runtime has no option for this. So the tap replaces the two functions from which a runtime
        gets its paths: one finds the transport's factory, and the other makes akv's shared slots.
        """
        factory: TransportFactory = factory_of(TRANSPORT_ENTRY_POINTS, transport, "transport")
        self._factory = factory
        mock.patch.object(configuration, "factory_of", return_value=self.create).start()
        mock.patch.object(
            paths, "shared_slots", lambda size: self._tapped(shared_slots.shared_slots(size))
        ).start()
        return factory

    def create(self, spec: TransportSpec) -> Transport:
        """Stand in for the transport's factory."""
        transport = self._factory(spec)
        if not self.path:
            return transport
        kept = [self._tapped(path) for path in transport.paths if path.name == self.path]
        shares = transport.shared_slots and self.path == shared_slots.NAME
        if not (kept or shares):
            raise ValueError(f"this host's options leave it no path {self.path!r}")
        self.receiving, self.sending, self.fallback = set(), set(), None
        self.memory = transport.memory
        self.awaits_writer = any(path.revocation is Revocation.WITH_WRITER for path in kept)
        return transport if shares else transport._replace(paths=kept, shared_slots=False)

    def _tapped(self, path: Path) -> Path:
        def noted(known: set[Region], regions: list[Region]) -> Callable[[], None]:
            """Return what to do on closing. An unproven path's slots go with their gateway."""
            known.update(regions)
            gone = regions if path.revocation is Revocation.UNPROVEN else []
            return partial(known.difference_update, gone)

        def open_inlet(regions: list[Region]) -> Inlet:
            inlet = path.open_inlet(regions)
            return cast("Inlet", _TappedGateway(inlet, noted(self.receiving, regions)))

        def open_outlet(regions: list[Region]) -> Outlet:
            outlet = path.open_outlet(regions)
            return cast("Outlet", _TappedOutlet(outlet, noted(self.sending, regions), self))

        return replace(path, open_inlet=open_inlet, open_outlet=open_outlet)


class _TappedGateway:
    def __init__(self, gateway: Gateway, closed: Callable[[], None]) -> None:
        self._gateway, self._closed = gateway, closed

    def __getattr__(self, name: str) -> Any:
        return getattr(self._gateway, name)

    def close(self) -> None:
        self._gateway.close()
        self._closed()


class _TappedOutlet(_TappedGateway):
    def __init__(self, outlet: Outlet, closed: Callable[[], None], tap: Tap) -> None:
        super().__init__(outlet, closed)
        self._outlet, self._tap = outlet, tap

    def connect(self, socket: SignalSocket, metadata: bytes, /) -> "_TappedWriter":
        return _TappedWriter(self._outlet.connect(socket, metadata), self._outlet, self._tap)


class _TappedWriter:
    """Passes each write on to the real writer, once the latest send's gate lets it."""

    def __init__(self, writer: Writer, outlet: Outlet, tap: Tap) -> None:
        self._writer, self._outlet, self._tap = writer, outlet, tap
        self._pending: deque[Gate | None] = deque()  # the probe has no gate
        self._served: Gate | None = None  # the gate of the latest write that is done
        self._unreported = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._writer, name)

    def write(self, sources: Sequence[Block], destinations: Sequence[Block], frame: bytes) -> None:
        gate, filled = self._tap.gate, decode_filled(frame)
        if not (size := sum(chunk.size for chunk in filled.chunks)):
            self._pending.append(None)
            self._writer.write(sources, destinations, frame)
            return
        gate.progress.staged = filled.slot is not None
        if stopped := gate.stops(size):
            self._finish_one(gate)
            gate.hold()
        try:
            self._pending.append(gate)
            gate.progress.pending += 1
            self._writer.write(sources, destinations, frame)
            if stopped and gate.fatal:
                self._reap()  # a transport may only queue a write until it is polled
        finally:
            gate.moved_at = time.monotonic()
            gate.progress.posted += size
            gate.passed |= stopped
            if stopped and gate.fatal:
                os.kill(os.getpid(), signal.SIGKILL)

    def poll(self) -> int:
        self._reap()
        done, self._unreported = self._unreported, 0
        return done

    def _finish_one(self, gate: Gate) -> None:
        """Wait until a write of this send is done, so that some bytes land before the hold."""
        while self._served is not gate and self._pending and not gate.is_open:
            time.sleep(min(self._outlet.progress(), _TICK))
            self._reap()

    def _reap(self) -> None:
        for _ in range(self._writer.poll()):
            self._unreported += 1
            if gate := self._pending.popleft():
                self._served, gate.moved_at = gate, time.monotonic()
                gate.progress.pending -= 1
            else:
                self._tap.fallback = self._writer.network.fallback


TAP = Tap()
