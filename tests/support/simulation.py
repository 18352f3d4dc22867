"""Real cores and real caches on a virtual clock, with a network and a transport that misbehave.

Writes move real bytes, late. Pages are poisoned on release, and checked whenever they are reused.
"""

import ctypes
import heapq
import itertools
import random
from dataclasses import dataclass, field

import numpy as np

import akv
from akv.cache.scope import meaning_of
from akv.planning.route import DESTINATION, SOURCE
from akv.protocol import actions
from akv.protocol.core import Core
from akv.protocol.messages import Intent, Profile
from akv.runtime.copying import HostCopier
from tests.support.caches import SCOPE, Kv

SETTINGS = akv.Settings(staging_bytes=4 * 4096, slot_bytes=4096, peer_timeout=4.0)


@dataclass
class Job:
    ticket: akv.Ticket
    pages: list
    have: int | None  # none for a send
    end: actions.End | None = None


@dataclass
class Faults:
    loss: float = 0.0
    repeat: float = 0.0
    delay: float = 0.001
    write_delay: float = 0.001
    errors: float = 0.0


@dataclass
class Simulation:
    seed: int
    faults: Faults = field(default_factory=Faults)

    def __post_init__(self):
        self.rng, self.now = random.Random(self.seed), 0.0
        self.nodes, self._events, self._order = {}, [], itertools.count()

    def node(self, **shape):
        node = Node(self, f"tcp://node:{len(self.nodes) + 1}", Kv(pages=96, dim=2, **shape))
        self.nodes[node.address] = node
        return node

    def later(self, delay, node, event):
        heapq.heappush(self._events, (self.now + delay, next(self._order), node, event))

    def chance(self, probability):
        return self.rng.random() < probability

    def run(self, seconds):
        stop = self.now + seconds
        while self._events and self._events[0][0] <= stop:
            self.now, _, node, event = heapq.heappop(self._events)
            if node.frozen_until > self.now:
                self.later(node.frozen_until - self.now + 1e-9, node, event)
            else:
                node.step(event)
        self.now = stop


class Node:
    def __init__(self, simulation, address, kv):
        self.sim, self.address, self.kv = simulation, address, kv
        self.copier, layout = HostCopier(kv.cache, SETTINGS), kv.cache._layout
        name = f"{len(simulation.nodes):x}"
        self.endpoint, meaning = f"{address}#{name}", meaning_of(SCOPE, layout)
        profile = Profile(
            name, self.endpoint, "sim", meaning, layout, self.copier.staging, SETTINGS.peer_timeout
        )
        self.core = Core(profile, SETTINGS, b"")
        self.free = list(range(kv.cache.pages))
        self.jobs, self.ended = {}, []
        self.frozen_until, self._alarm = 0.0, None

    def step(self, event):
        event(self.core.at(self.sim.now))
        self.core.flush()
        while action := self.core.next_action():
            self._perform(action)
        if self._alarm is None or self.core.deadline < self._alarm:
            self._alarm = alarm = self.core.deadline
            self.sim.later(max(alarm - self.sim.now, 0) + 1e-9, self, lambda _: self._ring(alarm))

    def send(self, ticket, receivers=1, claim_timeout=3.0, timeout=None):
        if (pages := self._allocate(ticket)) is not None:
            self.kv.fill(pages, ticket.tokens, salt=int(ticket.content))
            options = {"receivers": receivers, "claim_timeout": claim_timeout, "timeout": timeout}
            self._start(self.core.send, Job(ticket, pages, None), aux=_aux(ticket), **options)

    def receive(self, ticket, have=0, timeout=8.0, intent=Intent.TAKE):
        takes = intent is Intent.TAKE
        if (pages := self._allocate(ticket) if takes else []) is not None:
            job = Job(ticket, pages, have if takes else None)
            self._start(self.core.receive, job, have=have, intent=intent, timeout=timeout)

    def _start(self, call, job, **options):
        ready = not job.pages or self.sim.chance(0.8)
        number = call(job.ticket, np.array(job.pages, np.int64), ready=ready, **options)
        self.jobs[number] = job
        if not ready:
            self.sim.later(self.sim.rng.uniform(0, 0.01), self, lambda core: core.ready(number))

    def _allocate(self, ticket):
        count = -(-ticket.tokens // self.kv.page_tokens)
        if count > len(self.free):
            return None
        self.sim.rng.shuffle(self.free)
        pages, self.free = self.free[:count], self.free[count:]
        assert self.kv.poisoned(pages), "a page was written after its release"
        return pages

    def _ring(self, alarm):
        if alarm == self._alarm:
            self._alarm = None
            self.core.fire_timers()

    def _perform(self, action):
        match action:
            case actions.Transmit():
                self._transmit(action)
            case actions.OpenConnection():
                error = self._error()
                self._soon(lambda core: core.connected(action.session, error))
            case actions.StartWrite():
                self._soon(lambda core: self._submit(action))
            case actions.Scatter():
                self._soon(lambda core: self._scatter(action))
            case actions.End():
                self._end(self.jobs[action.transfer], action)
            case actions.Release():
                job = self.jobs.pop(action.transfer)
                assert job.end is not None, "a release came before its outcome"
                self.kv.poison(job.pages)
                self.free += job.pages

    def _end(self, job, end):
        assert job.end is None, "an outcome changed"
        job.end = end
        self.ended.append(job)
        if job.have is not None and end.error is None:
            salt = int(job.ticket.content)
            assert self.kv.holds(job.pages, job.ticket.tokens, salt, job.have), "wrong bytes"
            assert end.aux == _aux(job.ticket)

    def _transmit(self, action):
        sim, dialled = self.sim, isinstance(action.to, str)
        target = sim.nodes[action.to if dialled else action.to.decode()]
        origin = self.address.encode() if dialled else self.address
        for _ in range(1 + sim.chance(sim.faults.repeat)):
            if not sim.chance(sim.faults.loss):
                delay = sim.rng.expovariate(1 / sim.faults.delay)
                sim.later(delay, target, lambda core: core.packet(origin, action.data))

    def _submit(self, job):
        if isinstance(job.target, actions.InPlace):
            ranges = list(zip(*job.route.plan(job.piece, job.pages, job.target.pages), strict=True))
        elif job.target.slot is None:
            plan = job.route.pack(job.piece, job.pages, job.target.address)
            ranges = list(zip(*plan, strict=True))
        else:
            slot = self.copier.gather(job.route.rows(SOURCE, job.piece, job.pages), job.target.slot)
            ranges = [(slot, job.target.address, job.route.size(job.piece))]
        if not self.core.may_submit(job.write, self._error()):
            return
        if self._error():
            self.core.write_failed(job.write, "submission raised")
        else:
            self.core.submitted(job.write)
            if self._error():
                self.core.write_failed(job.write, "polling raised")

        def land(core):  # whatever the errors said
            for source, destination, length in ranges:
                ctypes.memmove(int(destination), int(source), int(length))
            core.write_done(job.write)

        self._soon(land)

    def _scatter(self, job):
        if (error := self._error()) is None:
            self.copier.scatter(job.route.rows(DESTINATION, job.piece, job.pages), job.slot)
        self.core.scattered(job.grant, error)

    def _error(self):
        return "injected" if self.sim.chance(self.sim.faults.errors) else None

    def _soon(self, event):
        self.sim.later(self.sim.rng.expovariate(1 / self.sim.faults.write_delay), self, event)


def _aux(ticket):
    return f"{ticket.key}/{ticket.attempt}".encode()
