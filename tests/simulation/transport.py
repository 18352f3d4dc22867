"""A transport that moves real bytes, late, and is as hard to stop as NIXL.

- Bytes in the network outlive their writer and its outlet. Only closing the inlet stops them.
- A writer that has mapped the receiver's memory outlives the inlet. Only its own end stops it.
- Metadata names a port, and a connection that has not been used reaches whoever has that port now.
- An error says nothing: the write carries on.
"""

import ctypes
import itertools
from dataclasses import dataclass

from akv.backends import Revokes
from akv.protocol import actions

PATHS = {
    "sockets": (False, Revokes.ANY_WRITER),
    "network": (True, Revokes.ANY_WRITER),
    "hosts": (True, Revokes.OTHER_HOSTS),
    "mapped": (True, Revokes.NO_WRITER),
}


@dataclass(eq=False)
class Gateway:
    node: object
    closing: bool = False  # the core hears no more of what goes through it
    closed: bool = False


@dataclass(eq=False)
class Connection:
    outlet: Gateway
    inlet: Gateway | None = None
    mapped: bool = False
    dropped: bool = False
    pending: int = 0


class Transport:
    def __init__(self, node, path):
        self.node, self.world = node, node.world
        self.shared, self.revokes = PATHS[path]
        self.ports = {}
        self._gateways, self._connections = {}, {}

    def perform(self, action):
        match action:
            case actions.OpenGateway():
                self.world.soon(self.node, lambda core: self._open(action))
            case actions.CloseGateway():
                self._gateways[action.gateway].closing = True
                self.world.soon(self.node, lambda core: self._close(action.gateway))
            case actions.ExamineGateway():
                gateway = self._gateways[action.gateway]
                assert not gateway.closing
                if self.node.error():
                    self.world.soon(
                        self.node,
                        lambda core: gateway.closing or core.gateway_outdated(action.gateway),
                    )
            case actions.OpenConnection():
                assert not self._gateways[action.outlet].closing
                connection = Connection(self._gateways[action.outlet])
                self._connections[action.connection] = connection
                self.world.soon(self.node, lambda core: self._probe(action, connection))
            case actions.CloseConnection() if action.connection in self._connections:
                connection = self._connections.pop(action.connection)
                assert not connection.pending, "a connection was closed with a write in doubt"
                connection.dropped = True
            case actions.Expect() | actions.Withdraw():
                assert not self._gateways[action.inlet].closing

    def submit(self, job, ranges, check_source):
        """The core has said that it may be."""
        world, core, connection = self.world, self.node.core, self._connections[job.connection]
        outlet, inlet = connection.outlet, connection.inlet
        assert inlet is not None, "a write was submitted before its probe had landed"
        assert not outlet.closing
        connection.pending += 1
        has_handle, failed = not self.node.error(), False
        parts = [ranges[: len(ranges) // 2], ranges[len(ranges) // 2 :]]

        def fail(core):
            nonlocal failed
            if not failed and not outlet.closing:
                failed = True
                core.write_failed(job.write, "injected")

        def done(core):
            if has_handle and not outlet.closing and not self.node.error():  # or it never settles
                connection.pending -= 1
                core.write_done(job.write)

        def read(core):
            if not outlet.closed:
                check_source()
                data = [(to, ctypes.string_at(source, size)) for source, to, size in parts.pop()]
                if connection.mapped:
                    store(data)
                else:
                    world.soon(None, lambda: arrive(data))

        def arrive(data):
            if world.cut(self.node, inlet.node) or inlet.node.frozen_until > world.now:
                world.later(0.5, None, lambda: arrive(data))
            elif not inlet.closed:
                store(data)
            elif world.chance(0.8):  # or the writer never hears
                world.soon(self.node, fail)

        def store(data):
            if inlet.node.dead:
                world.soon(self.node, fail)
            else:
                inlet.node.store(job.grant, data)
                world.soon(self.node, read if parts else done)

        if world.chance(world.faults.strikes):
            world.soon(None, lambda: world.trouble(world.rng.choice([self.node, inlet.node])))
        if has_handle:
            core.submitted(job.write)
        if not has_handle or self.node.error():
            fail(core)
        world.soon(self.node, read)

    def _open(self, action):
        if error := self.node.error():
            self.node.core.gateway_failed(action.gateway, error)
            return
        self._gateways[action.gateway] = gateway = Gateway(self.node)
        port = next(n for n in itertools.count() if n not in self.ports or self.ports[n].closed)
        if action.direction == "inlet":
            self.ports[port] = gateway
        metadata = f"{self.node.address} {port}".encode()
        self.node.core.gateway_opened(action.gateway, metadata, self.revokes)

    def _close(self, number):
        self._gateways.pop(number).closed = True
        self.world.note(self.node, "closed", number)
        self.node.core.gateway_closed(number)

    def _probe(self, action, connection):
        if connection.dropped or connection.outlet.closing:
            return
        address, port = action.metadata.decode().split()
        peer = self.world.listening[address]
        inlet = peer.transport.ports.get(int(port))
        if self.world.cut(self.node, peer) or peer.frozen_until > self.world.now:
            self.world.later(0.5, self.node, lambda core: self._probe(action, connection))
        elif inlet is None or inlet.closed or peer.dead or self.node.error():
            self.node.core.connected(action.connection, "refused")
        else:
            same_host = peer.process.boot == self.node.process.boot
            may_map = self.revokes is Revokes.NO_WRITER or (
                self.revokes is Revokes.OTHER_HOSTS and same_host
            )
            connection.inlet, connection.mapped = inlet, may_map and self.world.chance(0.8)
            self.node.core.connected(action.connection, None)
