"""A connection's socket. It keeps order, and may be slow, or break and lose what was on its way."""

from collections import deque

from tests.simulation.world import SIMULATED

_END = object()


class Socket:
    """One end. Within a host, what is sent is at the other end when the call returns."""

    def __init__(self, node, *, local):
        self.node, self.world, self.local = node, node.world, local
        self.peer = self.thread = self.error = None
        self.arrived = deque()
        self.ended = self.closed = False  # by the other end or the network, and by this end
        self.on_send = None
        self._flying, self._moving, self._severed = deque(), False, False
        node.sockets[self] = None

    @classmethod
    def pair(cls, one, other, *, local):
        ours, theirs = cls(one, local=local), cls(other, local=local)
        ours.peer, theirs.peer = theirs, ours
        return ours, theirs

    @property
    def unread(self):
        return len(self._flying) + len(self.arrived)

    def send(self, frame):
        if self.on_send:
            self.on_send(frame)
        if self.ended and self.world.chance(0.7):
            self.error = f"{SIMULATED} broken pipe"
        elif self.error is None:
            self.peer.carry(frame)

    def flush(self):
        return True

    def receive(self):
        frames, self.arrived = list(self.arrived), deque()
        if self.ended and not frames:
            self.error = f"{SIMULATED} end of the stream"
        return frames

    def close(self):
        if not self.closed:
            self.closed, self.error = True, f"{SIMULATED} closing"
            del self.node.sockets[self]
            self.peer.end(abruptly=self.world.chance(0.3))

    def sever(self):
        """Each end learns of it in its own time."""
        self.end(abruptly=True)
        self.peer.end(abruptly=True)

    def end(self, *, abruptly):
        if not self._severed:
            for _ in range(self.world.rng.randint(0, len(self._flying)) if abruptly else 0):
                self._flying.pop()
            self.carry(_END)
            self._severed = True

    def carry(self, item):
        if self._severed:
            return
        if self.local:
            self._arrive(item)
        else:
            self._flying.append(item)
            self._move()

    def _move(self):
        if self._flying and not self._moving:
            self._moving = True
            if self.world.chance(self.world.faults.straggle):
                self.world.later(self.world.rng.uniform(0, 0.5), None, self._fly)
            else:
                self.world.soon(None, self._fly)

    def _fly(self):
        if self.world.cut(self.node, self.peer.node):
            self.world.later(0.5, None, self._fly)
            return
        self._moving = False
        for _ in range(min(len(self._flying), self.world.rng.choice([1, 8]))):
            self._arrive(self._flying.popleft())
        self._move()

    def _arrive(self, item):
        if item is _END:
            self.ended = True
        else:
            self.arrived.append(item)
        if self.thread is not None:
            self.thread.notice()
