"""A tap on the packets that one worker sends, to lose, delay or repeat them."""

from akv.protocol import wire
from akv.protocol.messages import Batch

VERSION = wire.VERSIONS.newest
HEADER = b"akv%c" % VERSION


def kinds_in(data):
    packet = wire.decode(data)
    return {type(part) for part in (packet.messages if isinstance(packet, Batch) else [packet])}


class Tap:
    def __init__(self, worker):
        channel = worker.runtime._lifetime.peers._sockets
        self.send, channel.send = channel.send, self._intercept
        self.passed, self.held = [], []
        self.holds = lambda to, data: False
        self.copies = 1

    def hold(self, *kinds):
        """Keep back each packet that carries one of `kinds` or, with none given, every packet."""
        self.holds = lambda to, data: not kinds or kinds_in(data) & set(kinds)

    def lift(self):
        """Let new packets pass. Those that were held are lost, unless they are `replay`ed."""
        self.holds = lambda to, data: False

    def replay(self, packets):
        for to, data in list(packets):
            self.send(to, data)

    def let_pass(self, kind):
        return any(kind in kinds_in(data) for _, data in self.passed)

    def _intercept(self, to, data):
        if self.holds(to, data):
            self.held.append((to, data))
        else:
            self.passed.append((to, data))
            self.replay([(to, data)] * self.copies)
