"""One incarnation: a real core and a real cache, and an engine that reuses pages at once."""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

import akv
from akv.cache.scope import geometry_of, meaning_of
from akv.protocol import actions
from akv.protocol.core import Core
from akv.protocol.messages import Intent, PathProfile, ProcessId, Profile, Replica
from akv.settings import staging_of
from akv.trust import TrustedPeers
from tests.simulation.checks import require
from tests.simulation.memory import SLOT_BYTES, Job, Memory, Slots, ranges
from tests.simulation.threads import Threads
from tests.simulation.transport import PATHS
from tests.simulation.world import SIMULATED
from tests.support.caches import SCOPE

_ANYONE = TrustedPeers(["*"])


class Place(NamedTuple):
    """Shared slots need one host and one network. Seeing an exit needs one host and one `pids`."""

    host: str
    network: str
    pids: str


class Node:
    """With `pages` false, its transport reaches only slots."""

    def __init__(self, world, address, kv, settings, paths, place, replica=None, *, pages=True):
        self.world, self.address, self.kv, self.settings = world, address, kv, settings
        world.nodes.append(self)
        world.listening[address] = self
        self.incarnation, self.place = f"{len(world.nodes):x}", place
        self.endpoint = f"{address}#{self.incarnation}"
        self.memory, self.threads, self.sockets = Memory(self, kv), Threads(self), {}
        self.chunk_bytes = world.rng.choice([900, 2000, SLOT_BYTES])
        self._checks = world.rng.choice([0, 0.2, 0.8])  # the share of receives with a checksum
        profiles = self._make_slots(paths, pages)
        layout = kv.cache.internals.layout
        profile = Profile(
            incarnation=self.incarnation,
            endpoint=self.endpoint,
            transport="simulated",
            meaning=meaning_of(SCOPE, geometry_of(layout)),
            layout=layout,
            paths=profiles,
            slot_bytes=SLOT_BYTES,
            peer_timeout=settings.peer_timeout,
            process=ProcessId(place.host, place.pids, len(world.nodes), 0),
            replica=replica
            or Replica(self.incarnation, 0, 1, [buffer.key for buffer in layout.buffers]),
        )
        ours = [PATHS[each.name] for each in profiles]
        self.core = Core(profile, settings, _ANYONE, ours, self.send_slots.count)
        self.jobs, self.ended, self.watched = {}, [], set()
        self.dead, self.frozen_until, self.cut_until = False, 0.0, 0.0
        self.errors = 0  # of its transport and its sockets
        self._alarm, self._flush_due, self._work_due = math.inf, False, False

    def later(self, delay, event):
        """Have the loop run `event(core)`."""
        self.world.later(delay, self, lambda: self.step(event))

    def soon(self, event):
        self.world.soon(self, lambda: self.step(event))

    def step(self, event):
        """Like the runtime, it sometimes takes several events before it flushes."""
        event(self.core.at(self.world.now))
        self.perform()
        if self.world.chance(0.85):
            self._flush()
        elif not self._flush_due:
            self._flush_due = True
            self.world.later(self.world.faults.step_delay / 4, self, self._flush)

    def perform(self):
        while action := self.core.next_action():
            self._perform(action)

    def send(self, ticket, receivers=1, claim_timeout=3.0, timeout=None):
        job = Job(ticket, [], None, fed=[0] * len(self.kv.logical))
        options = {"receivers": receivers, "claim_timeout": claim_timeout, "timeout": timeout}
        if (number := self._start(job, lambda: self.core.send(ticket, **options))) is not None:
            self._feed(number, job, at_once=self.world.chance(0.6))

    def receive(self, ticket, have=0, timeout=8.0, intent=Intent.TAKE):
        takes, chance = intent is Intent.TAKE, self.world.chance
        job = Job(ticket, [], have if takes else None)
        job.ready, job.checked = not takes or chance(0.8), chance(self._checks)

        def admit():
            tables = (np.array(job.pages, np.int64),) * takes
            options = {"timeout": timeout, "ready": job.ready, "checked": job.checked}
            return self.core.receive(ticket, tables, have=(have,) * takes, intent=intent, **options)

        def ready(core):
            job.ready = True
            core.ready(number)

        def await_layers(_):
            job.announced = []
            self._ask_for_layers(number)

        if (number := self._start(job, admit, needs_pages=takes)) is not None:
            if not job.ready:
                self.later(self.world.pause(), ready)
            if takes and chance(0.6):
                self.later(self.world.pause() * chance(0.3), await_layers)

    def crash(self):
        """Its peers on other hosts may never hear that its sockets have closed."""
        self.dead, self.frozen_until = True, 0.0
        for socket in list(self.sockets):
            if socket.peer.node.place.host == self.place.host or self.world.chance(0.5):
                socket.close()
        for other in self.world.nodes:
            if self.incarnation in other.watched:
                other.soon(lambda core: core.exited(self.incarnation, "it exited"))

    def may_fail(self, call):
        if self.world.chance(self.world.faults.errors):
            self.errors += 1
            raise OSError(f"{SIMULATED} failure to {call}")

    def _make_slots(self, paths, pages):
        _, working, spare = staging_of(self.settings, on_host=True)
        self.send_slots, self.receive_slots, profiles = Slots(working), {}, []
        for name in paths:
            if name in ("shared", "exported") and not working:
                continue
            if name == "shared":
                profiles.append(PathProfile(name, False, working, None))
                continue
            exported = name == "exported"
            self.receive_slots[name] = slots = Slots(working + (0 if exported else spare))
            profiles.append(PathProfile(name, pages and not exported, slots.count, slots.address))
        return profiles

    def _flush(self):
        core, self._flush_due, heard = self.core.at(self.world.now), False, True
        while heard:
            core.advance()
            self.perform()
            heard = self.threads.kick(core)
        core.transmit()
        self.perform()
        if self.world.chance(0.1):
            self._check_waiters()
        if core.busy and not self._work_due:
            self._work_due = True
            self.soon(self._work)
        if any(thread.wanted for thread in self.threads.all.values()):
            self._flush()
        elif (alarm := core.deadline) < self._alarm:
            self._alarm = alarm
            self.world.later(max(alarm - self.world.now, 0) + 1e-9, self, lambda: self._ring(alarm))

    def _ring(self, alarm):
        if alarm == self._alarm:
            self._alarm = math.inf
            self.step(lambda core: self._for_a_while(core.fire_timer))

    def _work(self, core):
        self._work_due = False
        self._for_a_while(core.work)

    def _for_a_while(self, step):
        """Its share of a turn may be over after any step, and other events then come between."""
        while step() and self.world.chance(0.6):
            self.perform()

    def _start(self, job, admit, *, needs_pages=True):
        if not needs_pages or self.memory.allocate(job):
            try:
                number = admit()
            except akv.AkvError:
                self.memory.release(job)
            else:
                self.jobs[number] = job
                self.world.note(self, "started", number, job.ticket.attempt, job.have, job.pages)
                return number
        self.world.touched.add(job.ticket.attempt)
        return None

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
            self.later(self.world.pause() / 3, lambda _: self._feed(number, job, at_once=False))

    def _ask_for_layers(self, number):
        """Return whether more have come. A receive that has failed must announce no more."""
        if (job := self.jobs.get(number)) is None or job.announced is None:
            return False
        first, lacking = self.kv.first_layer, range(len(self.kv.logical))
        lacking = [index for index in lacking if index not in job.announced]
        if come := [index for index in lacking if self.core.has_layer(number, first + index)]:
            job.announced += come
            self.world.seen["layer before the rest"] += len(come) < len(lacking)
            self.memory.check_announced(job)
        return bool(come)

    def _check_waiters(self):
        for number in list(self.jobs):
            require(not self._ask_for_layers(number), "a layer came, and its waiter slept on")
        self.perform()

    def _perform(self, action):
        match action:
            case actions.Transmit():
                self.world.transmit(self, action.to, action.data)
            case actions.End():
                self._end(self.jobs[action.transfer], action)
            case actions.LayersArrived():
                self._ask_for_layers(action.transfer)
            case actions.Release():
                job = self.jobs.pop(action.transfer)
                require(job.end is not None, "a release came before its outcome")
                self.world.note(self, "released", action.transfer)
                self.memory.release(job)
            case actions.TakeChecksum():
                copy = action.describe()
                [job] = self.memory.owners(ranges(copy.blocks))
                self.soon(lambda _: self._hash(action.job, copy, job))
            case actions.Watch() if self.world.chance(0.95):
                self.watched.add(action.incarnation)
                if any(n.dead for n in self.world.nodes if n.incarnation == action.incarnation):
                    self.soon(lambda core: core.exited(action.incarnation, "it exited"))
            case actions.Watch():
                self.core.set_watched(action.incarnation, False)
            case actions.Unwatch():
                self.watched.discard(action.incarnation)
            case actions.Log():
                self.world.note(self, action.event, action.fields)
                self.world.seen[action.event, action.fields.get("path")] += 1
            case _:
                self.threads.perform(action)

    def _hash(self, number, copy, job):
        checksum = self.memory.checksum(copy, job)
        error = f"{SIMULATED} failure to hash" if self.memory.fails([job]) else None
        self.core.checksum_taken(number, checksum, error)

    def _end(self, job, end):
        require(job.end is None, "an outcome changed")
        job.end = end
        self.ended.append(job)
        self.world.note(self, "ended", end.transfer, str(end.error))
        if not self.world.honest:
            return
        require(not isinstance(end.error, akv.ProtocolError), f"a peer was blamed: {end.error}")
        if job.have is not None and end.error is None:
            ticket = job.ticket
            require(
                self.kv.holds(job.pages, ticket.tokens, ticket.attempt, job.have), "wrong bytes"
            )
            had = job.pages[: job.have // self.kv.page_tokens]
            require(self.kv.poisoned(had), "wrong bytes in pages that it had already")
            require(end.aux == _aux(ticket), "wrong payload")
        elif job.have is not None:
            self._check_budgets()

    def _check_budgets(self):
        quarantine = Counter()
        for held in self.core.held():
            if "report on grant" in held.missing or "carried grant" in held.missing:
                isolated = self.settings.isolation == "always"
                require(held.memory == "slot" or not isolated, "a writer holds isolated pages")
                quarantine[held.peer] += held.bytes
        require(quarantine.total() <= self.settings.quarantine_bytes, "over budget")
        most = max(quarantine.values(), default=0)
        require(most <= self.settings.peer_quarantine_bytes, "over budget")


def _aux(ticket):
    return f"{ticket.key}/{ticket.attempt}".encode()
