"""The clock, the dice and the control network."""

import heapq
import itertools
import random
from collections import Counter
from dataclasses import dataclass

from tests.simulation.wiretap import Wiretap

SIMULATED = "simulated"
"""Every error that the simulation causes says so. Any other is a bug."""


@dataclass
class Faults:
    loss: float = 0.0
    repeat: float = 0.0
    delay: float = 0.001  # of a packet: with none, packets keep their order
    straggle: float = 0.0  # the chance that a packet is seconds late
    step_delay: float = 0.001  # of each step of a thread, a signal or a write
    link_delay: float = 0.0  # that a write takes to cross the network, beside its steps
    errors: float = 0.0  # the chance that a call of the transport fails
    copy_errors: float = 0.0  # the chance that a local copy fails, or that checked bytes change
    strikes: float = 0.0  # the chance that a write is interrupted by trouble at one of its ends


class World:
    """All that happens follows from the seed.

    Attributes:
        honest: Whether peers tell the truth. If not, only a node's own accesses are checked.
        touched: The attempts whose requests a fault was aimed at.
        seen: How often each thing has happened that the tests want to have covered.
    """

    def __init__(self, seed, spread):
        self.rng, self.now, self.faults = random.Random(seed), 0.0, Faults()
        self._spread = spread
        self.listening = {}  # the node at each address
        self.nodes = []  # every incarnation, dead or alive
        self.invitations, self.ports = {}, {}
        self.trace, self.trouble = [], None
        self.honest, self.wiretap = True, Wiretap()
        self.touched, self.seen = set(), Counter()
        self._events, self._order = [], itertools.count()

    def chance(self, probability):
        return self.rng.random() < probability

    def pause(self):
        """How long an engine takes to make its next call."""
        return self.rng.uniform(0, self._spread)

    def later(self, delay, node, event):
        """Run `event()` once `node` is not frozen, unless it dies. With no node it always runs."""
        heapq.heappush(self._events, (self.now + delay, next(self._order), node, event))

    def soon(self, node, event):
        self.later(self.rng.expovariate(1 / self.faults.step_delay), node, event)

    def note(self, node, *what):
        self.trace.append((round(self.now, 6), node.endpoint, *what))

    def strike(self, *nodes):
        """A write between these nodes has begun."""
        if self.chance(self.faults.strikes):
            self.soon(None, lambda: self.trouble(self.rng.choice(nodes)))

    def transmit(self, sender, to, data):
        dialled, faults = isinstance(to, str), self.faults
        origin = sender.endpoint.encode() if dialled else sender.address
        address = to if dialled else to.decode().partition("#")[0]
        if self.honest:
            self.wiretap.hear(sender.endpoint, to, data)

        def arrive():
            target = self.listening[address]
            if (dialled or to.decode() == target.endpoint) and not self.cut(sender, target):
                target.later(0, lambda core: core.packet(origin, data))

        for _ in range(1 + self.chance(faults.repeat)):
            if not self.chance(faults.loss):
                mean = 3 if self.chance(faults.straggle) else faults.delay
                self.later(mean * self.rng.expovariate(1), None, arrive)

    def cut(self, one, other):
        return one is not other and self.now < max(one.cut_until, other.cut_until)

    def run(self, seconds):
        stop = self.now + seconds
        while self._events and self._events[0][0] <= stop:
            self.now, _, node, event = heapq.heappop(self._events)
            if node is None or not (node.dead or node.frozen_until > self.now):
                event()
            elif not node.dead:
                heapq.heappush(self._events, (node.frozen_until, next(self._order), node, event))
        self.now = stop
