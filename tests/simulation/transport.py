"""Four paths that move real bytes, late, and are as hard to stop as the real ones.

- "shared" is like shared slots. A writer keeps its mapping for as long as it likes.
- "stream" is like plain TCP. A write is done when the socket has taken it, and a reader that does
  not read holds it up. The reader stores each tile where its engine says at that moment.
- "network" is like NIXL. Writes go on by themselves, in any order, and an error does not stop them.
  Bytes in the network outlive their writer and its outlet: only closing the inlet stops them.
  Metadata names a port, and a probe reaches whoever has that port now.
- "exported" is like CUDA IPC. It is the same, but a writer outlives the inlet: only its own end or
  its outlet's stops it.

No gateway asks to be polled. It wakes its thread when a poll would find something.
"""

import itertools
import math
from collections import deque
from dataclasses import dataclass

from akv.backends import Network, Path, Revocation
from tests.simulation.checks import require
from tests.simulation.memory import Slots, cut, ranges, read
from tests.simulation.world import SIMULATED

_SOCKET_BUFFER = 3  # tiles of writes


class _Gateway:
    metadata = b""

    def __init__(self, thread):
        self.thread, self.node, self.world = thread, thread.node, thread.world
        self.profile = self.node.core.profile.path(thread.path.name)
        self.closed = False

    def progress(self):
        return math.inf

    def outdated(self):
        return self.world.chance(0.2)

    def close(self):
        self.closed = True


class _Inlet(_Gateway):
    """Its signals come on the socket."""

    def __init__(self, thread):
        super().__init__(thread)
        self.slots = self.node.receive_slots.get(self.profile.name)

    def accept(self, socket):
        self.node.may_fail("accept")
        socket.on_send = lambda frame: self.node.memory.freed(self, frame)
        return self._reader(socket)

    def _reader(self, socket):
        return _SignalReader(socket)


class _SignalReader:
    def __init__(self, socket):
        self._socket = socket

    def poll(self, locate):
        return self._socket.receive()

    def close(self):
        """The socket is the engine's to close."""


class _Outlet(_Gateway):
    def __init__(self, thread):
        super().__init__(thread)
        self.slots = self.node.send_slots

    def connect(self, socket, metadata):
        self.node.may_fail("connect")
        return self.writer(self, socket, metadata)


class _Writer:
    """Checks that its engine keeps to the contract."""

    def __init__(self, outlet, socket, metadata):
        self._outlet, self._socket, self._metadata = outlet, socket, metadata
        self._node, self._world = outlet.node, outlet.world
        self.depth = self._world.rng.choice([1, 3])
        self.stage_below = self._world.rng.choice([0, 1 << 16])
        self.network = Network("local")
        self._writes = deque()
        self._raised = False

    def write(self, sources, destinations, signal):
        self._enter()
        spans = ranges(sources)
        if spans and not self._outlet.slots.holds(*spans[0]):
            require(self._outlet.profile.pages, "pages were read on a path that reaches only slots")
            self._outlet.thread.may_touch(spans)
            self._world.seen[self._outlet.profile.name, "from the pages"] += 1
        else:
            inside = all(self._outlet.slots.holds(*span) for span in spans)
            require(inside, "a write read outside its slots")
        self._writes.append(_Write(signal, spans, read(spans), ranges(destinations)))
        self._world.strike(self._node, self._socket.peer.node)
        self._start(self._writes[-1])
        self._node.may_fail("write")
        self._raised = False

    def poll(self):
        self._enter()
        self._node.may_fail("poll")
        before = len(self._writes)
        while self._writes and self._finish(self._writes[0]):
            self._writes.popleft()
        self._raised = False
        return before - len(self._writes)

    def close(self):
        over = not any(write.sources for write in self._writes)
        require(over, "a writer was closed with a write in doubt")

    def _enter(self):
        require(not self._raised, "a writer was used after it had raised")
        require(not self._outlet.closed, "a writer was used after its outlet had closed")
        self._raised = True  # until the call returns

    def _start(self, write):
        """Most paths move nothing before a poll."""


@dataclass(eq=False)
class _Write:
    signal: bytes
    sources: list
    expected: bytes  # what its sources held when it began
    destinations: list
    taken: int = 0
    begun: bool = False
    done: bool = False
    error: str | None = None

    def take(self):
        """Read the next half of its sources, and return where that starts."""
        start, size = self.taken, len(self.expected)
        self.taken = min(start + (size + 1) // 2, size)
        data = read(cut(self.sources, start, self.taken))
        require(data == self.expected[start : self.taken], "a source was read after its release")
        return start, data


class SharedInlet(_Inlet):
    def __init__(self, thread):
        super().__init__(thread)
        self.slots = Slots(self.profile.slots)
        self.address = self.slots.address

    def close(self):
        super().close()
        for slot in range(self.slots.count):
            self.slots.spoil(slot)

    def _reader(self, socket):
        socket.peer.carry(self.slots)
        return _SignalReader(socket)


class _SharedWriter(_Writer):
    address = size = 0

    def poll(self):
        if not self.address:
            if not self._socket.arrived:
                if self._socket.ended:
                    raise ConnectionError(f"{SIMULATED} receiver that has closed")
                return 0
            self._outlet.slots = slots = self._socket.arrived.popleft()
            self.address, self.size = slots.address, slots.size
        return super().poll()

    def _start(self, write):
        self._socket.send(write.signal)

    def _finish(self, write):
        return True


class SharedOutlet(_Outlet):
    writer = _SharedWriter


class _StreamReader:
    def __init__(self, inlet, socket):
        self._inlet, self._socket = inlet, socket
        self._signal, self._size, self._stored = None, 0, 0

    def poll(self, locate):
        """Take one write at most."""
        socket, memory = self._socket, self._inlet.node.memory
        if not socket.arrived and socket.ended:
            raise ConnectionError(f"{SIMULATED} end of the stream")
        if socket.arrived and socket.peer.thread and socket.unread >= _SOCKET_BUFFER:
            socket.peer.thread.wake()
        if self._signal is None and socket.arrived:
            (self._signal, self._size), self._stored = socket.arrived.popleft(), 0
        while self._stored < self._size and socket.arrived:
            data = socket.arrived.popleft()
            start, self._stored = self._stored, self._stored + len(data)
            if (blocks := locate(self._signal)) is None:
                self._inlet.world.seen["bytes thrown away"] += 1
                continue
            if sum(block.size for block in blocks) != self._size:
                raise ConnectionError("a write and its signal differ in size")
            spans = cut(ranges(blocks), start, self._stored)
            if not self._inlet.slots.holds(*spans[0]):
                self._inlet.thread.may_touch(spans)
            require(all(self._inlet.reaches(*span) for span in spans), "a store was astray")
            memory.store(self._inlet, self._signal, spans, data)
        if self._signal is None or self._stored < self._size:
            return []
        signal, self._signal = self._signal, None
        return [signal]

    def close(self):
        """Only a poll stores."""


class _RegisteredInlet(_Inlet):
    def reaches(self, address, size):
        pages = self.profile.pages and self.node.memory.in_cache(address, size)
        return pages or self.slots.holds(address, size)


class StreamInlet(_RegisteredInlet):
    def _reader(self, socket):
        return _StreamReader(self, socket)


class _StreamWriter(_Writer):
    def _finish(self, write):
        socket = self._socket
        if socket.ended:
            raise ConnectionError(f"{SIMULATED} broken pipe")
        while socket.peer.unread < _SOCKET_BUFFER:
            if not write.begun:
                write.begun = True
                socket.send((write.signal, len(write.expected)))
            else:
                socket.send(write.take()[1])
            if write.taken == len(write.expected):
                return True
        return False


class StreamOutlet(_Outlet):
    writer = _StreamWriter


class NetworkInlet(_RegisteredInlet):
    def __init__(self, thread):
        super().__init__(thread)
        ports, host = self.world.ports, self.node.address
        names = (f"{host} {port}".encode() for port in itertools.count())
        self.metadata = next(name for name in names if name not in ports or ports[name].gone)
        ports[self.metadata] = self

    @property
    def gone(self):
        return self.closed or self.node.dead


class _NetworkWriter(_Writer):
    _inlet = None  # from its probe on

    def _start(self, write):
        if write.sources:
            require(self._inlet is not None, "a write began before its probe had landed")
        step = self._read if write.sources else self._probe
        self._world.soon(self._node, lambda: step(write))

    def _finish(self, write):
        if write.error is not None:
            raise ConnectionError(write.error)
        if write.done:
            self._socket.send(write.signal)
        return write.done

    def _blocked(self, inlet):
        return self._world.cut(self._node, inlet.node) or inlet.node.frozen_until > self._world.now

    def _probe(self, write):
        inlet = self._world.ports.get(self._metadata)
        if self._outlet.closed:
            return
        if inlet is not None and self._blocked(inlet):
            self._world.later(0.5, self._node, lambda: self._probe(write))
        elif inlet is None or inlet.gone:
            self._end(write, f"{SIMULATED} refusal")
        else:
            self._inlet = inlet
            self._end(write)

    def _read(self, write):
        if not self._outlet.closed:
            start, data = write.take()
            self._carry(write, cut(write.destinations, start, write.taken), data)

    def _carry(self, write, spans, data):
        def arrive():
            if self._blocked(self._inlet):
                world.later(0.5, None, arrive)
            elif not self._inlet.gone:
                self._store(write, spans, data)
            elif world.chance(0.8):  # or the writer never hears
                world.soon(self._node, lambda: self._end(write, f"{SIMULATED} reset"))

        world = self._world
        if world.chance(world.faults.straggle):
            world.later(world.rng.uniform(0, 1.5), None, arrive)
        else:
            world.later(world.faults.link_delay / 2, None, lambda: world.soon(None, arrive))

    def _store(self, write, spans, data):
        inlet, world = self._inlet, self._world
        if not all(inlet.reaches(*span) for span in spans):
            require(not world.honest, "a write was aimed at memory that is not registered")
            self._end(write, f"{SIMULATED} access error")
            return
        if not inlet.node.dead:
            inlet.node.memory.store(inlet, write.signal, spans, data)
        step = self._read if write.taken < len(write.expected) else self._end
        world.soon(self._node, lambda: step(write))

    def _end(self, write, error=None):
        write.done, write.error = error is None, error
        self._outlet.thread.wake()


class NetworkOutlet(_Outlet):
    writer = _NetworkWriter


class _ExportedWriter(_NetworkWriter):
    def _carry(self, write, spans, data):
        self._store(write, spans, data)


class ExportedOutlet(_Outlet):
    writer = _ExportedWriter


def _path(name, shared, revocation, inlet, outlet):
    """A gateway is opened with its thread, from which it learns what is registered."""
    return Path(
        name=name, shared=shared, revocation=revocation, open_inlet=inlet, open_outlet=outlet
    )


PATHS = {
    path.name: path
    for path in [
        _path("shared", False, Revocation.AT_ONCE, SharedInlet, SharedOutlet),
        _path("stream", False, Revocation.AT_ONCE, StreamInlet, StreamOutlet),
        _path("network", True, Revocation.BY_CLOSING, NetworkInlet, NetworkOutlet),
        _path("exported", True, Revocation.WITH_WRITER, NetworkInlet, ExportedOutlet),
    ]
}
