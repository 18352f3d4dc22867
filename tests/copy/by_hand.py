"""A receiving copy engine on a real inlet. The test plays its sender, byte by byte."""

import socket

import numpy as np

from akv.backends import Block
from akv.conformance.ends import is_readable
from akv.copy import signals
from akv.copy.host import HostCopier, host_bytes
from akv.copy.orders import Attach, Broken, JobEnded, Slots, StartRead
from akv.copy.receiver import ReceiveEngine
from akv.copy.shared_slots import SharedInlet
from akv.copy.sockets import FramedSocket
from akv.planning.description import Copy
from akv_tcp.inlet import TcpInlet
from akv_tcp.vectors import HEADER

SLOT, SLOTS = 4096, 4


class ByHand:
    """All memory starts as zeros, and every byte that is sent is a one."""

    def __init__(self, path):
        self.path, self.events, self.pages = path, [], np.zeros(4 * SLOT, np.uint8)
        if path == "tcp":
            self.inlet, self.slots = TcpInlet(), np.zeros(SLOTS * SLOT, np.uint8)
            slots = Slots(self.slots.ctypes.data, SLOT)
        else:
            self.inlet, slots = SharedInlet(SLOTS * SLOT), Slots(None, SLOT)
            self.slots = host_bytes(self.inlet.address, SLOTS * SLOT)
        self.engine = ReceiveEngine(self.inlet, HostCopier(), slots, self.events.append)
        self._sockets = {}
        self.connect(0)

    def connect(self, connection):
        ours, theirs = socket.socketpair()  # what is sent on one can be read at once
        self._sockets[connection] = ours, FramedSocket(theirs)
        self.order(Attach(connection, self._sockets[connection][1]))
        if self.path != "tcp":
            ours.recv(1)  # which carries the slots' descriptor

    def order(self, order):
        self.engine.post(order)
        self.engine.run_orders()

    def grant(self, number, at, size, loan=None, start=0, connection=0):
        copy = Copy([(Block.at(self.pages.ctypes.data + at, size), [0])])
        self.order(StartRead(connection, number, start, size, lambda: copy, loan))

    def packet(self, chunks, loan=0, slot=None, size=None):
        """Return what a sender puts on the socket. On shared slots, it fills them all first."""
        signal = signals.encode([chunks, loan, slot])
        if self.path != "tcp":
            self.slots.fill(1)
            return len(signal).to_bytes(2, "little") + signal
        if size is None:
            size = chunks[-1][3] + chunks[-1][2] - chunks[0][3]
        return HEADER.pack(len(signal), size) + signal + b"\1" * min(max(size, 0), 2 * SLOT)

    def write(self, *chunks, connection=0, **fields):
        self.send(self.packet(chunks, **fields), connection)

    def send(self, data, connection=0):
        """Return once the engine has read all of it, or has stopped listening."""
        ours, theirs = self._sockets[connection]
        ours.sendall(data)
        self._drain(theirs)

    def hang_up(self):
        ours, theirs = self._sockets[0]
        ours.close()
        self._drain(theirs)

    def freed(self):
        ours = FramedSocket(self._sockets[0][0])
        return [(free.loan, free.slot) for free in map(signals.decode_free, ours.receive())]

    @property
    def broken(self):
        return next((event for event in self.events if isinstance(event, Broken)), None)

    @property
    def ended(self):
        return {event.job: event.position for event in self.events if isinstance(event, JobEnded)}

    @property
    def stored(self):
        """Where the engine has stored in the pages, and over TCP in the slots that follow them."""
        memory = [self.pages, self.slots] if self.path == "tcp" else [self.pages]
        return np.flatnonzero(np.concatenate(memory)).tolist()

    def close(self):
        self.engine.close()
        self.inlet.close()
        for ours, _ in self._sockets.values():
            ours.close()

    def _drain(self, theirs):
        while theirs in dict(self.engine.sockets_to_poll) and is_readable(theirs.fileno()):
            self.engine.advance([theirs], 0)
