"""A node's copy threads, whose rounds and reports are late, and the opening of their sockets."""

import math
from collections import deque

from akv.copy import orders
from akv.copy.receiver import ReceiveEngine
from akv.copy.sender import SendEngine
from akv.protocol import actions
from tests.simulation.checks import require
from tests.simulation.memory import SLOT_BYTES, Copier
from tests.simulation.sockets import Socket
from tests.simulation.transport import PATHS
from tests.simulation.world import SIMULATED


class Thread:
    """Runs one real copy engine. It wakes only for what would wake `CopyThread`."""

    def __init__(self, node, action):
        self.node, self.world, self.number = node, node.world, action.gateway
        self.path, self.receives = PATHS[action.path], action.direction == "inlet"
        self.gateway = self.engine = None
        self.closing = self.wanted = False
        self.stalled_until = 0.0
        self.reported = deque()  # what the core has yet to hear
        self._jobs = {}  # whose pages each job may touch, until the engine says that it will not
        self._awaited = ()
        self._serving = self._awake = self._in_round = self._rung = self._examining = False
        self._ringing = False  # the loop's bell
        self.world.soon(node, self._open)

    @property
    def serves(self):
        return self._serving and not self.closing

    def post(self, order):
        require(self.serves, "a gateway that is not open was given an order")
        if isinstance(order, orders.StartRead | orders.StartWrite):
            self._jobs[order.job] = self.node.memory.told(order, self.gateway.slots)
        elif isinstance(order, orders.Attach):
            order.socket.thread = self
        self.wanted |= self.engine.post(order)

    def kick(self):
        """The loop runs a round of small jobs on shared slots itself, unless the thread is busy."""
        self.wanted = False
        if self.path.name == "shared" and self.serves and not self._in_round:
            self.engine.run_orders()
            if self.engine.only_small_jobs:
                self.world.seen["inline round"] += 1
                patience = self.engine.advance((), self.world.now)
                if patience == math.inf and self.engine.sockets_to_poll == self._awaited:
                    return True
        self.wake()
        return False

    def wake(self):
        self._rung = True
        if self._serving and not self._awake:
            self._awake = True
            self._resume(self._round)

    def notice(self):
        if not self._awake and self._readable():
            self.wake()

    def check_outdated(self):
        require(self.serves, "a gateway that is not open was examined")
        self._examining = True
        self.wake()

    def close(self):
        require(self.serves, "a gateway that is not open was closed")
        self.closing = True
        self.wake()

    def may_touch(self, spans):
        """Check that these pages are those of its jobs, and return their owners."""
        owners = self.node.memory.owners(spans)
        ours = all(owner in self._jobs.values() for owner in owners)
        require(ours, "a page was touched after its release, or after its job had ended")
        return owners

    def emit(self, event):
        if isinstance(event, orders.JobEnded | orders.Gathered):
            self._jobs.pop(event.job, None)
            if self.receives:
                self.node.memory.placed(event.job)
        cause = getattr(event, "cause", None) or getattr(event, "error", None)
        if cause and self.world.honest:
            expected = SIMULATED in cause or cause == "its socket is not open"
            require(expected, f"a copy engine met a fault that nobody caused: {cause}")
        self.world.note(self.node, self.number, event)
        self.reported.append(event)
        if not self._ringing:
            self._ringing = True
            self.node.soon(self._ring)

    def deliver(self, core):
        while self.reported:
            core.copy_event(self.number, self.reported.popleft())
            self.node.perform()

    def _ring(self, core):
        self._ringing = False
        self.deliver(core)

    def _open(self):
        node = self.node
        try:
            node.may_fail("open")
        except OSError as error:
            del node.threads.all[self.number]
            self.emit(orders.NotOpened(str(error)))
            return
        self.gateway = (self.path.open_inlet if self.receives else self.path.open_outlet)(self)
        copier = Copier(self, node.chunk_bytes)
        if self.receives:
            slots = orders.Slots(self.gateway.profile.address, SLOT_BYTES)
            self.engine = ReceiveEngine(self.gateway, copier, slots, self.emit)
        else:
            slots = orders.Slots(node.send_slots.address, SLOT_BYTES)
            self.engine = SendEngine(self.gateway, copier, slots, self.emit)
        self._serving = True
        self.emit(orders.Opened(self.gateway.metadata))

    def _readable(self):
        return [each for each, listens in self._awaited if each.ended or (listens and each.arrived)]

    def _resume(self, step):
        def run():
            if (pause := self.stalled_until - self.world.now) > 0:
                self.world.later(pause + 1e-9, self.node, run)
            else:
                step()

        self.world.soon(self.node, run)

    def _round(self):
        self._rung = False
        if self.closing:
            self._serving = False
            self.engine.close()
            self.world.soon(self.node, self._revoke)
            return
        readable = self._readable()
        self.engine.run_orders()
        if self.world.chance(0.3):  # the loop runs beside a round, and its orders then wait
            self._in_round = True
            self._resume(lambda: self._advance(readable))
        else:
            self._advance(readable)

    def _advance(self, readable):
        patience = self.engine.advance(readable, self.world.now)
        self._awaited = self.engine.sockets_to_poll
        self._awake = self._in_round = False
        if self._examining and self.gateway.outdated():
            self.emit(orders.Outdated())
        self._examining = False
        if patience < math.inf or self._rung or self._readable():
            self.wake()

    def _revoke(self):
        if self.world.chance(self.world.faults.errors):  # closing has raised, and proved nothing
            self.world.later(1, self.node, self._revoke)
            return
        self.gateway.close()
        del self.node.threads.all[self.number]
        self.world.seen["closed", self.path.name] += 1
        self.emit(orders.Closed())


class Threads:
    """Carries out the core's actions on gateways and connections."""

    def __init__(self, node):
        self._node, self._world = node, node.world
        self.all = {}
        self._opening = {}  # the thread of each connection that has no socket yet

    def kick(self, core):
        """Start on the orders, and say whether the core has heard of anything at once."""
        heard = False
        for thread in [thread for thread in self.all.values() if thread.wanted]:
            if thread.kick() and thread.reported:
                thread.deliver(core)
                heard = True
        return heard

    def perform(self, action):
        match action:
            case actions.GiveOrder():
                self._world.note(self._node, action.gateway, _summary(action.order))
                self.all[action.gateway].post(action.order)
            case actions.OpenGateway():
                self._world.note(self._node, action)
                self.all[action.gateway] = Thread(self._node, action)
            case actions.CloseGateway():
                thread = self.all[action.gateway]
                self._opening = {n: t for n, t in self._opening.items() if t is not thread}
                thread.close()
            case actions.ExamineGateway():
                self.all[action.gateway].check_outdated()
            case actions.Invite():
                self._opening[action.connection] = self.all[action.inlet]
                invitation = f"{self._node.endpoint} {action.connection}".encode()
                self._world.invitations[invitation] = self._node, action.connection
                self._node.core.invited(action.connection, invitation)
            case actions.Dial():
                self._opening[action.connection] = self.all[action.outlet]
                self._world.soon(self._node, lambda: self._dial(action))
            case actions.CloseConnection():
                self._world.seen["connection replaced"] += bool(self._node.jobs)
                if self._opening.pop(action.connection, None) is None:
                    self.all[action.gateway].post(orders.Detach(action.connection))
            case _:
                require(isinstance(action, actions.HangUp), f"{action} is not simulated")

    def attach(self, order):
        if (thread := self._opening.pop(order.connection, None)) is None:
            order.socket.close()
        else:
            thread.post(order)
            thread.wake()

    def awaits(self, connection):
        return connection in self._opening

    def _dial(self, action):
        node, world = self._node, self._world
        if (thread := self._opening.get(action.connection)) is None:
            return
        peer, theirs = world.invitations.get(action.invitation, (None, None))
        local = thread.path.name == "shared"
        cut = peer and not local and world.cut(node, peer)
        if peer and (peer.frozen_until > world.now or (cut and world.chance(0.7))):
            world.later(0.5, node, lambda: self._dial(action))
            return
        absent = peer is None or peer.dead or not peer.threads.awaits(theirs)
        if cut or absent or (local and peer.place[:2] != node.place[:2]):
            thread.emit(orders.Broken(action.connection, f"{SIMULATED} failure to dial"))
            return
        ours, other = Socket.pair(node, peer, local=local)
        peer.threads.attach(orders.Attach(theirs, other))
        order = orders.Attach(action.connection, ours, action.metadata, action.slots)
        world.soon(node, lambda: self.attach(order))


def _summary(order):
    """An order without its addresses, which differ from one run to the next."""
    names = "connection", "job", "grant", "start", "size", "loan", "own"
    return type(order).__name__, {n: getattr(order, n) for n in names if hasattr(order, n)}
