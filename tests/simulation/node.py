"""One incarnation: a real core and a real cache, an engine that reuses pages, and the checks."""

import ctypes
from collections import Counter
from dataclasses import dataclass

import numpy as np

import akv
from akv.cache.scope import geometry_of, meaning_of
from akv.planning.leg import DESTINATION, SOURCE
from akv.protocol import actions
from akv.protocol.core import Core
from akv.protocol.messages import Intent, Process, Profile, Team
from akv.registry import Registry
from akv.runtime.copying import HostCopier
from tests.simulation.transport import Transport
from tests.support.caches import SCOPE

_ANYONE = Registry(["*"])


@dataclass(eq=False)
class Job:
    ticket: akv.Ticket
    pages: list
    have: int | None  # none unless it receives pages
    end: actions.End | None = None
    released: bool = False
    fed: list | None = None  # for a send, how many tokens of each layer are ready


class Node:
    """Pages are poisoned on release and reused at once. Every read and store is checked."""

    def __init__(self, world, address, kv, settings, path, host="a", namespace="1", team=None):
        self.world, self.address, self.kv, self.settings = world, address, kv, settings
        world.nodes.append(self)
        world.listening[address] = self
        self.incarnation = f"{len(world.nodes):x}"
        self.endpoint = f"{address}#{self.incarnation}"
        self.process = Process(host, namespace, len(world.nodes), 0)
        self.copier, self.transport = HostCopier(kv.cache, settings), Transport(self, path)
        layout = kv.cache._layout
        meaning = meaning_of(SCOPE, geometry_of(layout))
        profile = Profile(
            *(self.incarnation, self.endpoint, "sim", meaning, layout),
            *(self.copier.staging, settings.peer_timeout, self.process),
            team or Team(self.incarnation, 0, 1, [buffer.key for buffer in layout.buffers]),
        )
        self.core = Core(profile, settings, _ANYONE, shared=self.transport.shared)
        self.free = list(range(kv.cache.pages))
        self.jobs, self.ended, self.watched = {}, [], set()
        self.dead, self.frozen_until, self.cut_until = False, 0.0, 0.0
        self._owners = {}  # of each page, of each slot, and of the memory of each grant
        self._alarm = np.inf
        kv.poison(self.free)

    def step(self, event):
        event(self.core.at(self.world.now))
        self.core.flush()
        while action := self.core.next_action():
            self._perform(action)
        if (alarm := self.core.deadline) < self._alarm:
            self._alarm = alarm
            self.world.later(
                max(alarm - self.world.now, 0) + 1e-9, self, lambda _: self._ring(alarm)
            )

    def send(self, ticket, receivers=1, claim_timeout=3.0, timeout=None):
        if (pages := self._allocate(ticket)) is not None:
            job = Job(ticket, pages, None, fed=[0] * len(self.kv.logical))
            options = {"receivers": receivers, "claim_timeout": claim_timeout, "timeout": timeout}
            if (number := self._start(job, lambda: self.core.send(ticket, **options))) is not None:
                self._feed(number, job, at_once=self.world.chance(0.6))

    def receive(self, ticket, have=0, timeout=8.0, intent=Intent.TAKE):
        takes = intent is Intent.TAKE
        if (pages := self._allocate(ticket) if takes else []) is not None:
            ready, tables = (
                not pages or self.world.chance(0.8),
                (np.array(pages, np.int64),) * takes,
            )
            options = {
                "have": (have,) * takes,
                "intent": intent,
                "timeout": timeout,
                "ready": ready,
            }
            options["checked"] = self.world.chance(0.2)
            job = Job(ticket, pages, have if takes else None)
            number = self._start(job, lambda: self.core.receive(ticket, tables, **options))
            if number is not None and not ready:
                self.world.soon(self, lambda core: core.ready(number))
            if number is not None and takes:
                self._check_layers(number)

    def crash(self):
        self.dead, self.frozen_until = True, 0.0
        for other in self.world.nodes:
            if self.incarnation in other.watched:
                self.world.soon(other, lambda core: core.exited(self.incarnation, "it exited"))

    def store(self, grant, data):
        """Bytes arrive from a peer."""
        assert ("grant", grant) in self._owners, "a write landed that was never granted here"
        self._owners["grant", grant]()
        for address, chunk in data:
            ctypes.memmove(address, chunk, len(chunk))
        self._check_free_pages()

    def error(self):
        return "injected" if self.world.chance(self.world.faults.errors) else None

    def _start(self, job, admit):
        try:
            number = admit()
        except akv.AkvError:
            self._free(job)
            return None
        self.jobs[number] = job
        self._owners.update(dict.fromkeys(job.pages, job))
        return number

    def _feed(self, number, job, *, at_once):
        """What has not been fed is still poison, so reading it early shows as wrong bytes."""
        if job.end is not None:
            return
        rng, total, count = self.world.rng, job.ticket.tokens, len(job.fed)
        last = at_once or self.world.chance(0.3)
        tokens = total if last else rng.randint(0, total)
        indices = range(count) if last else rng.sample(range(count), rng.randint(1, count))
        self.kv.fill(job.pages, tokens, job.ticket.attempt, layers=indices)
        for index in indices:
            job.fed[index] = max(job.fed[index], tokens)
        table = np.array(job.pages[: -(-max(job.fed) // self.kv.page_tokens)], np.int64)
        layers = [self.kv.first_layer + index for index in indices]
        self.core.offer(number, (table,), layers, tokens, _aux(job.ticket) if last else None)
        if not last:
            self.world.soon(self, lambda _: self._feed(number, job, at_once=False))

    def _check_layers(self, number):
        if (job := self.jobs.get(number)) is not None and job.end is None:
            first, ticket = self.kv.first_layer, job.ticket
            whole = [
                n for n in range(len(self.kv.logical)) if self.core.has_layer(number, first + n)
            ]
            assert self.kv.holds(job.pages, ticket.tokens, ticket.attempt, job.have, whole), (
                "wrong bytes in a layer that has arrived"
            )

    def _allocate(self, ticket):
        count = -(-ticket.tokens // self.kv.page_tokens)
        if count > len(self.free):
            return None
        pages = self.world.rng.sample(self.free[-2 * count :], count)
        self.free = [page for page in self.free if page not in pages]
        return pages

    def _free(self, job):
        job.released = True
        self.kv.poison(job.pages)
        self.free += job.pages

    def _ring(self, alarm):
        if alarm == self._alarm:
            self._alarm = np.inf
            self.core.fire_timers()

    def _perform(self, action):
        match action:
            case actions.Transmit():
                self.world.transmit(self, action.to, action.data)
            case actions.Allow():
                slot = None if action.slot is None else ("receive slot", action.slot)
                self._owners["grant", action.grant] = self._guard(action, slot)
            case actions.StartWrite():
                check = self._guard(action)
                self.world.soon(self, lambda core: self._prepare(action, check))
            case actions.Scatter():
                check = self._guard(action)
                self.world.soon(self, lambda core: self._scatter(action, check))
            case actions.End():
                self._end(self.jobs[action.transfer], action)
            case actions.Progress():
                self._check_layers(action.transfer)
            case actions.Release():
                job = self.jobs.pop(action.transfer)
                assert job.end is not None, "a release came before its outcome"
                self.world.note(self, "released", action.transfer)
                self._free(job)
            case actions.Watch():
                self.watched.add(action.incarnation)
            case actions.Unwatch():
                self.watched.discard(action.incarnation)
            case _:
                self.transport.perform(action)

    def _guard(self, action, slot=None):
        """Return a check that `slot`, or else the action's pages, have not changed hands since."""
        if slot is not None:
            self._owners[slot] = action
        jobs = [] if slot else [self._owners[page] for page in action.pages.tolist()]

        def check():
            assert not any(job.released for job in jobs), "a page was touched after its release"
            assert not slot or self._owners[slot] is action, "a slot was touched after its release"

        return check

    def _end(self, job, end):
        assert job.end is None, "an outcome changed"
        job.end = end
        self.ended.append(job)
        self.world.note(self, "ended", end.transfer, str(end.error))
        if job.have is not None and end.error is None:
            salt = job.ticket.attempt
            assert self.kv.holds(job.pages, job.ticket.tokens, salt, job.have), "wrong bytes"
            assert end.aux == _aux(job.ticket), "wrong payload"
        elif job.have is not None:
            self._check_budgets()

    def _check_free_pages(self):
        assert self.kv.poisoned(self.free), "a page was touched after its release"

    def _check_budgets(self):
        quarantine = Counter()
        for held in self.core.held():
            if "report on grant" in held.missing or "carried grant" in held.missing:
                assert held.memory == "slot" or self.settings.isolation != "always"
                quarantine[held.peer] += held.bytes
        assert quarantine.total() <= self.settings.quarantine_bytes, "over budget"
        assert max(quarantine.values(), default=0) <= self.settings.peer_quarantine_bytes, (
            "over budget"
        )

    def _prepare(self, job, check):
        leg, target = job.leg, job.target
        if isinstance(target, actions.InPlace):
            ranges = leg.plan(job.piece, job.pages, target.pages)
        elif target.slot is None:
            ranges = leg.pack(job.piece, job.pages, target.address)
        else:
            check()
            slot = self.copier.gather(leg.rows(SOURCE, job.piece, job.pages), target.slot)
            ranges = [slot], [target.address], [leg.size(job.piece)]
            check = self._guard(job, ("send slot", target.slot))
        if self.core.may_submit(job.write, self.error()):
            self.transport.submit(job, np.transpose(ranges).tolist(), check)

    def _scatter(self, job, check):
        if (error := self.error()) is None:
            check()
            if job.slot is not None:
                self.copier.scatter(job.leg.rows(DESTINATION, job.piece, job.pages), job.slot)
            self._check_free_pages()
        self.core.scattered(job.grant, error)


def _aux(ticket):
    return f"{ticket.key}/{ticket.attempt}".encode()
