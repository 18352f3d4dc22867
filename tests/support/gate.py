"""Real paths, shared slots included, with a gate in front of their writes.

A test works the gate from the loop, and the wrappers read it from the copy threads.
"""

import asyncio
import contextvars
import math
import socket
import threading
import time
from collections import Counter, deque
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

import akv_nixl
import akv_tcp
from akv.backends import Revocation, merged
from akv.copy import signals
from akv.copy.orders import StartRead
from akv.runtime import configuration
from akv.runtime.peers import paths, service

WITH_WRITER = "with-writer"  # the name of the path that `Gate(with_writer=True)` adds
_GLANCE = 0.002  # seconds between two looks at a gate that is shut


class Flag(threading.Event):
    """Any thread sets it, and the loop awaits it."""

    async def wait(self):
        while not self.is_set():  # noqa: ASYNC110
            await asyncio.sleep(_GLANCE)


class Write(NamedTuple):
    """On shared slots it has no blocks, since the sender has gathered into the slot already."""

    path: str
    sources: list
    destinations: list
    chunks: list  # each has a `grant`, and the `start` and `size` of its bytes in that
    staged: bool  # it goes into one of the receiver's slots

    @property
    def size(self):
        return sum(chunk.size for chunk in self.chunks)

    @property
    def lengths(self):
        """Of the ranges that it moves. A slot of shared slots counts as one."""
        ranges = [lengths for _, lengths in map(merged, self.sources, self.destinations)]
        return np.concatenate(ranges or [[self.size]])


class Gate:
    """While it is shut, a submitted write waits before its bytes move, as on a stalled network.

    Probes always pass, and are not recorded. On shared slots what waits is the signal.

    Args:
        slots_only: The transport cannot reach the cache's memory, as with a GPU under plain TCP.
        with_writer: As with CUDA IPC, the best path is revoked only `WITH_WRITER`. It is a copy of
            the transport's last, which stays behind it, and there are no shared slots.
    """

    def __init__(self, slots_only=False, with_writer=False):
        self.slots_only, self.with_writer = slots_only, with_writer
        self.reached = Flag()  # by a write that was held or failed, or by any while it is open
        self.writes = []  # those that were submitted
        self.allowed = []  # the grants that a receiving engine was told to place
        self.submit_error = self.poll_error = self.connect_error = self.close_error = None
        self.open_errors = {}  # by the name of the path whose inlets and outlets cannot open
        self.revoked = Counter()  # inlets and outlets that have closed
        self.inlets, self.outlets = [], []  # the real ones that are open
        self.regions = None  # of the last of those to open
        self.hearing = True
        self._lock = threading.Lock()
        self._passes = math.inf
        self._stalled = None  # the writers that it is shut for, unless that is all
        self._waiting = set()  # the writers that it has held
        self._doomed = {}  # the error that each of some writers is to raise
        self._faults = deque()
        self._sockets = []

    @property
    def is_open(self):
        return self._passes == math.inf

    def shut(self, after=0):
        """Hold every write but the next `after`, which may be among those that wait already."""
        with self._lock:
            self._passes, self._stalled = after, None
            self.reached.clear()

    def open(self):
        with self._lock:
            self._passes, self.hearing = math.inf, True

    def spare_later_connections(self):
        """Stay shut only for the connections that have a write waiting."""
        with self._lock:
            self._stalled = set(self._waiting)

    def fail_once(self, error, after=0):
        """Have one write raise as it is submitted, once `after` more have been."""
        self._faults.extend([None] * after + [error])

    def fail_waiting(self, error):
        """Have the connections that have a write waiting raise when they are next polled."""
        with self._lock:
            self._doomed |= dict.fromkeys(self._waiting, error)
            self._waiting.clear()

    def deafen(self):
        """On a network path, have inlets leave what arrives in their sockets until `open`."""
        self.hearing = False

    def cut(self):
        """Break the socket of every connection, as a reset from the network would."""
        sockets, self._sockets = self._sockets, []
        for each in sockets:
            with suppress(OSError, ValueError):  # it has closed
                borrowed = socket.socket(fileno=each.fileno())
                try:
                    borrowed.shutdown(socket.SHUT_RDWR)
                finally:
                    borrowed.detach()

    def _admits(self, writer):
        with self._lock:
            if writer in self._doomed:
                raise self._doomed.pop(writer)
            if self._stalled is not None and writer not in self._stalled:
                return True
            admitted = self._passes > 0
            self._passes -= admitted
            (self._waiting.discard if admitted else self._waiting.add)(writer)
            if self.is_open or not admitted:
                self.reached.set()
            return admitted

    def _fault(self):
        with self._lock:
            return self._faults.popleft() if self._faults else self.submit_error


class _GatedPaths(list):
    """A transport's paths. They take its gate to where the runtime adds shared slots."""

    def __init__(self, inner, gate):
        super().__init__(_gated(path, gate) for path in inner)
        self.gate = gate


def install(gate_for, patch=setattr):
    """Put `gate_for()` in front of each runtime that is built from now on."""
    for module in akv_nixl, akv_tcp:

        def create(spec, inner=module.create):
            transport, gate = inner(spec), gate_for()
            if gate.with_writer:
                last = transport.paths[-1]
                best = replace(last, name=WITH_WRITER, revocation=Revocation.WITH_WRITER)
                transport = transport._replace(paths=[best, last], shared_slots=False)
            return transport._replace(paths=_GatedPaths(transport.paths, gate))

        patch(module, "create", create)

    building = contextvars.ContextVar("gate", default=None)

    def build(transport, *arguments, inner=service.Paths):
        building.set(getattr(transport.paths, "gate", None))
        return inner(transport, *arguments)

    def shared_slots(*arguments, inner=paths.shared_slots):
        path, gate = inner(*arguments), building.get()
        return _gated(path, gate) if gate else path

    def reaches_pages(transport, cache, inner=paths.reaches_pages):
        gate = getattr(transport.paths, "gate", None)
        return inner(transport, cache) and not (gate and gate.slots_only)

    class ReceiveEngine(paths.ReceiveEngine):
        def __init__(self, inlet, *arguments):
            super().__init__(inlet, *arguments)
            self.allowed = inlet.gate.allowed if isinstance(inlet, _Inlet) else []

        def post(self, order):
            if isinstance(order, StartRead):
                self.allowed.append(order.job)
            return super().post(order)

    patch(service, "Paths", build)
    patch(paths, "shared_slots", shared_slots)
    patch(paths, "ReceiveEngine", ReceiveEngine)
    for module in service, configuration, paths:
        patch(module, "reaches_pages", reaches_pages)


def _gated(path, gate):
    def opener(wrapper, inner):
        def open_gateway(regions):
            if path.shared and not regions:  # the check at start-up, which serves no peer
                return inner(regions)
            if error := gate.open_errors.get(path.name):
                raise error
            gate.regions = regions
            return wrapper(inner(regions), gate, path.name)

        return open_gateway

    return replace(
        path,
        open_inlet=opener(_Inlet, path.open_inlet),
        open_outlet=opener(_Outlet, path.open_outlet),
    )


class _Wrapper:
    def __init__(self, inner, gate):
        self._inner, self.gate = inner, gate

    def __getattr__(self, name):
        return getattr(self._inner, name)


class _Gateway(_Wrapper):
    def __init__(self, inner, gate, path):
        super().__init__(inner, gate)
        self.path, self._open = path, getattr(gate, f"{self.kind}s")
        self._open.append(inner)

    def close(self):
        if error := self.gate.close_error:
            raise error
        self._inner.close()
        with self.gate._lock:
            self._open.remove(self._inner)
            self.gate.revoked[self.kind] += 1


class _Inlet(_Gateway):
    kind = "inlet"

    def accept(self, signal_socket):
        self.gate._sockets.append(signal_socket)
        return _Reader(self._inner.accept(signal_socket), self.gate)

    def progress(self):
        return self._inner.progress() if self.gate.hearing else _GLANCE


class _Reader(_Wrapper):
    def poll(self, locate):
        if self.gate.hearing:
            return self._inner.poll(locate)
        time.sleep(_GLANCE)  # its socket stays readable
        return []


class _Outlet(_Gateway):
    kind = "outlet"

    def __init__(self, inner, gate, path):
        super().__init__(inner, gate, path)
        self.holding = set()  # writers

    def connect(self, signal_socket, metadata):
        if error := self.gate.connect_error:
            raise error
        self.gate._sockets.append(signal_socket)
        return _Writer(self._inner.connect(signal_socket, metadata), self)

    def progress(self):
        return min(self._inner.progress(), _GLANCE if self.holding else math.inf)


class _Writer(_Wrapper):
    def __init__(self, inner, outlet):
        super().__init__(inner, outlet.gate)
        self._outlet, self._held = outlet, deque()

    def write(self, sources, destinations, signal):
        filled, gate = signals.decode_filled(signal), self.gate
        if not filled.chunks:
            self._inner.write(sources, destinations, signal)
            return
        staged, error = filled.slot is not None, gate._fault()
        gate.writes.append(Write(self._outlet.path, sources, destinations, filled.chunks, staged))
        if error:
            self._outlet.holding.discard(self)
            gate.reached.set()
            raise error
        self._held.append((sources, destinations, signal))

    def poll(self):
        self._outlet.holding.discard(self)  # for good, if this raises
        if self._held and (error := self.gate.poll_error):
            self.gate.reached.set()
            raise error
        while self._held and self.gate._admits(self):
            self._inner.write(*self._held.popleft())
        done = self._inner.poll()
        if self._held:
            self._outlet.holding.add(self)
        return done
