"""The scenario that a seed draws: a cluster, its requests and its faults, and then a calm."""

import functools
import itertools
from unittest.mock import patch

import akv
from akv.protocol.messages import Intent, Team
from akv.protocol.receiver import publication
from tests.simulation.node import Node
from tests.simulation.transport import PATHS
from tests.simulation.world import Faults, World
from tests.support.caches import Kv

_SHAPES = {  # two whole workers, and two pipeline stages that send and receive together
    "tcp://whole:1": {"page_tokens": 2},
    "tcp://whole:2": {"page_tokens": 3},
    "tcp://stage:1": {"page_tokens": 2, "layers": 1},
    "tcp://stage:2": {"page_tokens": 2, "layers": 1, "first_layer": 1},
}
_WHOLE, _STAGES = list(_SHAPES)[:2], list(_SHAPES)[2:]


@functools.cache
def _memory(address):
    """An incarnation inherits its memory. Nothing reaches the dead one's: see `Transport`."""
    return Kv(pages=32, dim=2, device="cpu", **_SHAPES[address])


class Storm:
    def __init__(self, seed, faults=None):
        self.world = world = World(seed)
        self.rng = rng = world.rng
        world.faults = faults or Faults(
            loss=rng.choice([0, 0.05, 0.2]),
            repeat=0.1,
            delay=rng.choice([0.002, 0.03]),
            straggle=0.02,
            write_delay=rng.choice([0.01, 0.1]),
            errors=rng.choice([0, 0.01, 0.04]),
            strikes=0.12,
        )
        world.trouble = self.trouble
        self.path = rng.choice(list(PATHS))
        self._places = {address: (rng.choice("ab"), rng.choice("1112")) for address in _SHAPES}
        for address in _SHAPES:
            self.start(address)

    @property
    def living(self):
        return [node for node in self.world.nodes if not node.dead]

    def start(self, address):
        choice = self.rng.choice
        settings = akv.Settings(
            slot_bytes=256,
            staging_bytes=choice([512, 2048]),
            spare_bytes=choice([0, 512]),
            isolation=choice(["off", "off", "off", "when_needed", "always"]),
            peer_quarantine_bytes=choice([1024, 1 << 20]),
            quarantine_bytes=choice([2048, 1 << 20]),
            peer_timeout=8.0,
        )
        buffers = [buffer.key for buffer in _memory(_WHOLE[0]).cache._layout.buffers]
        team = Team("stages", _STAGES.index(address), 2, buffers) if address in _STAGES else None
        place = self._places[address]
        Node(self.world, address, _memory(address), settings, self.path, *place, team)

    def at(self, delay, address, call):
        """Have whichever incarnation then listens at `address` run `call(node)`."""

        def begin():
            node = self.world.listening[address]
            self.world.later(0, node, lambda _: call(node))

        self.world.later(delay, None, begin)

    def request(self, number, *, gentle=False):
        """Only the attempt tells requests apart, and confusing them shows as wrong bytes."""
        rng, world = self.rng, self.world
        sources = _STAGES if world.chance(0.15) else [rng.choice(_WHOLE)]
        tokens = rng.choice([1, 7, 12])
        for attempt in [number] if gentle or world.chance(0.8) else [number, number + 10]:
            self._attempt(attempt, sources, tokens, gentle)

    def _attempt(self, number, sources, tokens, gentle):
        rng, world = self.rng, self.world
        named = [world.listening[a].endpoint if world.chance(0.7) else a for a in sources]
        ticket = akv.Ticket("r", source=named, tokens=tokens, attempt=number)
        engines = [[address] for address in _WHOLE] + [_STAGES] * world.chance(0.4)
        receivers = rng.sample(engines, 1 if gentle else rng.choice([1, 1, 2]))
        sending = (1, 60, None) if gentle else (len(receivers), 3, rng.choice([None, 1.5]))
        for address in sources:
            self.at(rng.uniform(0, 0.3), address, lambda node: node.send(ticket, *sending))
        for address in itertools.chain(*receivers):
            have = rng.choice([0, 0, 0, 6 * (tokens // 12), tokens])
            intent = rng.choice([Intent.TAKE] * 10 + [Intent.EXPECT, Intent.DECLINE])
            how = (0, 60) if gentle else (have, rng.choice([0.7, 6]), intent)
            self.at(rng.uniform(0, 0.3), address, lambda node, how=how: node.receive(ticket, *how))

    def trouble(self, node=None):
        rng, world = self.rng, self.world
        node = node or world.listening[rng.choice(_WHOLE * 3 + _STAGES)]
        kind = rng.choice(["cancel"] * 3 + ["freeze"] * 3 + ["cut", "crash", "remap"])
        world.note(node, kind)
        if kind == "cancel" and node.jobs:
            number = rng.choice(list(node.jobs))
            world.later(0, node, lambda core: core.cancel(number))
        elif kind == "freeze":
            node.frozen_until = world.now + rng.choice([0.5, 2, 4, 10, 12, 14])
        elif kind == "remap":
            world.later(0, node, lambda core: core.renew())
        elif kind == "cut":
            node.cut_until = world.now + rng.choice([2, 4, 10])
        elif kind == "crash" and not node.dead:
            node.crash()
            world.later(rng.uniform(0, 2), None, lambda: self.start(node.address))

    def blow(self):
        for number in range(6):
            begin = self.rng.uniform(0, 4)
            self.world.later(begin, None, functools.partial(self.request, number))
            if self.world.chance(0.3):
                self.world.later(begin + self.rng.uniform(0.2, 0.8), None, self.trouble)
        self.world.run(7)

    def calm(self):
        """Once faults stop, everything comes back."""
        world = self.world
        world.faults = Faults()
        world.run(3)  # for the last strikes and restarts
        world.run(max(0, *(max(n.frozen_until, n.cut_until) - world.now for n in self.living)))
        if self.path in ("hosts", "mapped"):  # elsewhere, nobody needs to vouch for a death
            for dead in (node for node in world.nodes if node.dead):
                for node in self.living:
                    if self.path == "mapped" or node.process.boot == dead.process.boot:
                        node.step(lambda core, dead=dead: core.exited(dead.incarnation, "vouched"))
        self.settle()

    def settle(self):
        def released():
            return not any(node.jobs or node.core.held() for node in living)

        living = self.living
        if not released():
            self.world.run(90, until=released)
        assert released(), f"memory is still held: {[node.core.held() for node in living]}"

    def close(self):
        living = self.living
        for node in living:
            node.step(lambda core: core.drain() or core.close())
        self.world.run(30)  # to the end: any write that is still about must have its chance
        for node in living:
            assert node.core.quiet, "a session outlived its use"
            assert node.kv.written() == 0, "a page was touched after its release"
            assert not node.watched


def small_pieces():
    """So that a few hundred bytes make several grants."""
    return patch.object(publication, "_SMALLEST_PIECE", 256)


def run(seed):
    storm = Storm(seed)
    try:
        with small_pieces():
            storm.blow()
            storm.calm()
            storm.close()
    except Exception as error:
        error.add_note(f"Replay it with: python -m tests.simulation {seed}")
        error.trace = storm.world.trace
        raise
    return storm.world
