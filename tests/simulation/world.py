"""The clock, the dice and the control network."""

import heapq
import itertools
import random
from dataclasses import dataclass


@dataclass
class Faults:
    loss: float = 0.0
    repeat: float = 0.0
    delay: float = 0.001
    straggle: float = 0.0  # the chance that a packet is seconds late
    write_delay: float = 0.001
    errors: float = 0.0
    strikes: float = 0.0  # the chance that a write is interrupted by trouble at one of its ends


class World:
    """All that happens follows from the seed."""

    def __init__(self, seed, faults=None):
        self.rng, self.now, self.faults = random.Random(seed), 0.0, faults or Faults()
        self.listening = {}  # the node at each address
        self.nodes = []  # every incarnation, dead or alive
        self.trace, self.trouble = [], None
        self._events, self._order = [], itertools.count()

    def chance(self, probability):
        return self.rng.random() < probability

    def later(self, delay, node, event):
        """Have `node` run `event(core)` when it can. With no node, `event()` runs regardless."""
        heapq.heappush(self._events, (self.now + delay, next(self._order), node, event))

    def soon(self, node, event):
        self.later(self.rng.expovariate(1 / self.faults.write_delay), node, event)

    def note(self, node, *what):
        self.trace.append((round(self.now, 6), node.endpoint, *what))

    def transmit(self, sender, to, data):
        dialled, faults = isinstance(to, str), self.faults
        origin = sender.endpoint.encode() if dialled else sender.address
        address = to if dialled else to.decode().partition("#")[0]

        def arrive():
            target = self.listening[address]
            if (dialled or to.decode() == target.endpoint) and not self.cut(sender, target):
                self.later(0, target, lambda core: core.packet(origin, data))

        for _ in range(1 + self.chance(faults.repeat)):
            if not self.chance(faults.loss):
                mean = 3 if self.chance(faults.straggle) else faults.delay
                self.later(self.rng.expovariate(1 / mean), None, arrive)

    def cut(self, one, other):
        return one is not other and self.now < max(one.cut_until, other.cut_until)

    def run(self, seconds, until=None):
        stop = self.now + seconds
        while self._events and self._events[0][0] <= stop:
            self.now, _, node, event = heapq.heappop(self._events)
            if node is None:
                event()
            elif node.dead:
                pass
            elif node.frozen_until > self.now:
                heapq.heappush(self._events, (node.frozen_until, next(self._order), node, event))
            else:
                node.step(event)
                if until is not None and until():
                    return
        self.now = stop
