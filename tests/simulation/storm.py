"""The scenario that a seed draws: a cluster, its requests and its faults, and then a calm."""

import functools
import itertools
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import akv
from akv.copy.orders import Outdated
from akv.planning.peer_plan import PeerPlan
from akv.protocol.messages import Intent, Replica
from tests.simulation.checks import Violation, require
from tests.simulation.memory import SLOT_BYTES
from tests.simulation.node import Node, Place
from tests.simulation.world import Faults, World
from tests.support.caches import Kv

MENUS = [  # the paths of a cluster, the best first
    ("shared", "network"),
    ("shared", "stream"),
    ("stream",),
    ("network",),
    ("exported", "network"),
]
_SHAPES = {  # two whole workers, and two pipeline stages that send and receive together
    "tcp://whole:1": {"page_tokens": 2},
    "tcp://whole:2": {"page_tokens": 3},
    "tcp://stage:1": {"page_tokens": 2, "layers": 1},
    "tcp://stage:2": {"page_tokens": 2, "layers": 1, "first_layer": 1},
}
_WHOLE, _STAGES = list(_SHAPES)[:2], list(_SHAPES)[2:]
_PEER_TIMEOUT = 8.0
_BEARABLE = 4.0  # seconds of freezes and cuts in all, which two peers must sit out
_TROUBLES = ["cancel"] * 4 + ["freeze"] * 4 + ["cut", "cut", "crash", "stall", "stall"]
_TROUBLES += ["remap", "rotate", "sever", "sever"]
_SCALED = {  # so that a few kilobytes are a large request, of many ranges and several grants
    "receiver.scheduler.SMALL_JOB": SLOT_BYTES // 2,
    "receiver.scheduler._FEW_RANGES": 4,
    "receiver.scheduler.MAX_OPEN_GRANTS": 4,
    "receiver.scheduler._LARGE_GRANTS": 3,
    "receiver.scheduler._PER_FLUSH": 2,
    "receiver.receives._LARGE_AUX": 4,  # some attempts have two digits
    "sender.offers._PER_FLUSH": 2,
    "reliable._WINDOW": 8,
    "reliable._MOST_OWED": 2,
    "sender.writes.SMALL_JOB": SLOT_BYTES // 2,
    "sender.writes.MAX_OPEN_GRANTS": 4,
    # Seeds draw from a few layouts, and compiling their plans would take much of a run.
    **dict.fromkeys(
        ["receiver.sessions.PeerPlan", "sender.sessions.PeerPlan"], functools.cache(PeerPlan)
    ),
}


@functools.cache
def _memory(address):
    """An incarnation inherits its memory. Nothing reaches the dead one's."""
    axes = "layer kv page token head dim"
    return Kv(pages=48, dim=16, axes=axes, device="cpu", **_SHAPES[address])


class Storm:
    """In a mild one, all that is worse than a delay happens to one address.

    Args:
        spread: The most that an engine takes to make its next call.
        patience: The timeout of a request that must succeed.

    Attributes:
        patient: For each attempt that nothing hurries, its sources and its receivers.
    """

    def __init__(self, seed, faults=None, paths=None, *, spread=0.3, patience=40.0):
        self.world = world = World(seed, spread)
        self.rng = rng = world.rng
        self._mild = world.chance(0.5)
        world.faults = faults or Faults(
            loss=0 if self._mild else rng.choice([0, 0.05, 0.2]),
            repeat=0.1,
            delay=rng.choice([0, 0.002, 0.03]),
            straggle=0.02,
            step_delay=rng.choice([0.003, 0.03]),
            link_delay=rng.choice([0, 0, 0, 0.3]),
            errors=rng.choice([0, 0.003, 0.02]),
            copy_errors=rng.choice([0, 0, 0.02]),
            strikes=rng.choice([0.03, 0.1]),
        )
        world.trouble = self.trouble
        self.paths = paths or rng.choice(MENUS)
        self.patient, self._grace = {}, patience
        self._victim, self._outages = rng.choice(list(_SHAPES)), Counter()
        self._lacking = rng.choice([None, None, "slots", "pages"])  # what some nodes' paths lack
        self._places = {
            address: Place(rng.choice("aaaab"), rng.choice("111112"), rng.choice("111112"))
            for address in _SHAPES
        }
        for address in _SHAPES:
            self.start(address)

    @property
    def living(self):
        return [node for node in self.world.nodes if not node.dead]

    def start(self, address):
        choice, lacking = self.rng.choice, self._lacking if address.endswith(":1") else None
        staged = lacking != "slots"
        settings = akv.Settings(
            slot_bytes=SLOT_BYTES,
            staging_bytes=choice([1, 2, 4]) * 2 * SLOT_BYTES * staged,
            spare_bytes=choice([0, 4]) * SLOT_BYTES,
            isolation=choice(["off", "when_needed", "when_needed", "always" if staged else "off"]),
            peer_quarantine_bytes=choice([2 - staged, 2, 256]) * SLOT_BYTES,
            quarantine_bytes=choice([3, 6, 256]) * SLOT_BYTES,
            peer_timeout=_PEER_TIMEOUT,
        )
        buffers = [buffer.key for buffer in _memory(_WHOLE[0]).cache.internals.layout.buffers]
        replica = (
            Replica("stages", _STAGES.index(address), 2, buffers) if address in _STAGES else None
        )
        memory, place, pages = _memory(address), self._places[address], lacking != "pages"
        Node(self.world, address, memory, settings, self.paths, place, replica, pages=pages)

    def at(self, delay, address, call):
        """Have whichever incarnation then listens at `address` run `call(node)`."""

        def begin():
            node = self.world.listening[address]
            node.later(0, lambda _: call(node))

        self.world.later(delay, None, begin)

    def request(self, number, *, patient=False):
        """Only the attempt tells requests apart, and confusing them shows as wrong bytes."""
        rng, world = self.rng, self.world
        sources = _STAGES if world.chance(0.15) else [rng.choice(_WHOLE)]
        tokens = rng.choice([1, 3, 7, 12, 12])
        for attempt in [number] if world.chance(0.8) else [number, number + 20]:
            self._attempt(attempt, sources, tokens, patient)

    def _attempt(self, number, sources, tokens, patient):
        rng, world = self.rng, self.world
        named = [world.listening[a].endpoint if world.chance(0.7) else a for a in sources]
        ticket = akv.Ticket("r", source=named, tokens=tokens, attempt=number)
        engines = [[address] for address in _WHOLE] + [_STAGES] * world.chance(0.4)
        receivers = rng.sample(engines, rng.choice([1, 1, 2]))
        sending = (self._grace, None) if patient else (3, rng.choice([None, 1.5]))
        for address in sources:
            self.at(world.pause(), address, lambda n: n.send(ticket, len(receivers), *sending))
        for address in itertools.chain(*receivers):
            have = rng.choice([0, 0, 0, 0, 6 * (tokens // 12), tokens * (tokens % 6 == 0)])
            intent = rng.choice([Intent.TAKE] * 10 + [Intent.EXPECT, Intent.DECLINE])
            how = (have, self._grace) if patient else (have, rng.choice([0.7, 6]), intent)
            self.at(world.pause(), address, lambda node, how=how: node.receive(ticket, *how))
        if patient:
            self.patient[number] = sources, list(itertools.chain(*receivers))

    def trouble(self, node=None, kind=None):
        rng, world = self.rng, self.world
        node = node or world.listening[rng.choice(_WHOLE * 3 + _STAGES)]
        kind, seconds = kind or rng.choice(_TROUBLES), 0
        if kind in ("freeze", "cut", "stall", "crash"):
            seconds = rng.choice([0.5, 1.5, 3.5] + [10, 14] * (kind != "stall"))
            seconds = self._grace if kind == "crash" else seconds
            others = self._outages.total() - self._outages[self._victim]
            if self._mild and node.address != self._victim and others + seconds > _BEARABLE:
                return
        if not node.dead:
            self._outages[node.address] += seconds
            world.note(node, kind, seconds)
            getattr(self, f"_{kind}")(node, world.now + seconds)

    def _freeze(self, node, until):
        node.frozen_until = max(node.frozen_until, until)

    def _cut(self, node, until):
        node.cut_until = max(node.cut_until, until)

    def _stall(self, node, until):
        if threads := list(node.threads.all.values()):
            self.rng.choice(threads).stalled_until = until

    def _crash(self, node, _):
        node.crash()
        self.world.later(self.rng.uniform(0, 2), None, lambda: self.start(node.address))

    def _cancel(self, node, _):
        spared = self.patient if self._mild else ()
        if numbers := [n for n, job in node.jobs.items() if job.ticket.attempt not in spared]:
            number = self.rng.choice(numbers)
            self.world.touched.add(node.jobs[number].ticket.attempt)
            node.later(0, lambda core: core.cancel(number))

    def _remap(self, node, _):
        node.later(0, lambda core: core.renew())

    def _rotate(self, node, _):
        if threads := [thread for thread in node.threads.all.values() if thread.serves]:
            self.rng.choice(threads).emit(Outdated())

    def _sever(self, node, _):
        if node.sockets:
            node.errors += 1
            self.rng.choice(list(node.sockets)).sever()

    def blow(self):
        rng, world = self.rng, self.world
        span = rng.choice([1, 4])
        for number in range(7):
            begin, patient = rng.uniform(0, span), world.chance(0.5 if self._mild else 0.2)
            world.later(begin, None, functools.partial(self.request, number, patient=patient))
            if world.chance(0.3):
                world.later(begin + rng.uniform(0.2, 0.8), None, self.trouble)
        world.run(7)

    def calm(self):
        """Once faults stop, everything comes back, and nobody has to vouch for a death."""
        world = self.world
        lossy, world.faults = world.faults.loss, Faults()
        world.run(3)  # for the last strikes and restarts
        world.run(max(0, *(max(n.frozen_until, n.cut_until) - world.now for n in self.living)))
        self.settle()
        if world.honest:
            self._judge(lossy)

    def settle(self):
        living = self.living
        self._run_until(lambda: not any(node.jobs or node.core.held() for node in living))
        held = [(node.endpoint, list(node.jobs), node.core.held()) for node in living]
        require(not any(any(each[1:]) for each in held), f"memory is still held: {held}")

    def close(self):
        living = self.living
        for node in living:
            node.step(lambda core: core.drain() or core.close())
        self.world.run(30)  # to the end: any write that is still about must have its chance
        for node in living:
            core, threads = node.core, node.threads.all.values()
            require(core.quiet and not node.watched, "a session outlived its use")
            require(node.kv.written() == 0, "a page was touched after its release")
            require(not node.sockets, "a socket is still held")
            shared = Counter((t.path.name, t.receives) for t in threads if t.path.shared)
            require(len(shared) == len(threads), "a gateway is still held")
            lenders = core._writes.slots, *core._grants.slots.values()
            counts = [slots.count for slots in (node.send_slots, *node.receive_slots.values())]
            require([len(set(each._free)) for each in lenders] == counts, "a slot is still held")
            require(not core._grants.budget._exposed, "some of the budget is still held")

    def _run_until(self, condition):
        for _ in range(int(self._grace) + 50):
            if condition():
                return
            self.world.run(1)

    def _judge(self, lossy):
        """A patient request succeeds unless a fault was its own, or its peers' for too long."""
        world = self.world
        for attempt, (sources, receivers) in self.patient.items():
            nodes = [world.listening[address] for address in {*sources, *receivers}]
            if attempt in world.touched or sum(self._outages[n.address] for n in nodes) > _BEARABLE:
                continue
            jobs = [job for node in nodes for job in node.ended if job.ticket.attempt == attempt]
            require(len(jobs) == len(sources) + len(receivers), f"attempt {attempt} has not ended")
            errors = [job.end.error for job in jobs if job.end.error is not None]
            faults = sum(node.errors for node in nodes)
            if not any(_excused(error, faults, lossy) for error in errors):
                require(not errors, f"a request that no fault touched has failed: {errors}")
                world.seen["untouched request"] += 1


def _excused(error, faults, lossy):
    """Whether akv has given up as it says that it will, on so many errors of the transport."""
    if isinstance(error, akv.TransportError):
        if "a write failed 5 times" in str(error):
            return faults >= 5
        first_contact = "cannot reach", "cannot receive", "could not be kept"
        return faults >= 3 and any(each in str(error) for each in first_contact)
    return lossy and isinstance(error, akv.PeerLostError)


@contextmanager
def scaled_down():
    with ExitStack() as stack:
        for name, value in _SCALED.items():
            stack.enter_context(patch(f"akv.protocol.{name}", value))
        yield


def run(seed, paths=None):
    storm = Storm(seed, paths=paths)
    try:
        with scaled_down():
            storm.blow()
            storm.calm()
            storm.close()
    except (Exception, Violation) as error:
        chosen = f" --paths {' '.join(paths)}" if paths else ""
        error.add_note(f"Replay it with: python -m tests.simulation {seed}{chosen}")
        error.trace = storm.world.trace
        raise
    return storm.world
