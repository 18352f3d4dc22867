"""Writing: one agent, whose destruction is the only way to stop a write that is under way."""

import time
import zlib
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from akv.backends import Block, Network, Region, SignalSocket
from akv_nixl.agent import Agent, Card
from akv_nixl.lanes import is_one_sided
from akv_nixl.polling import ASK, BUSY, IDLE, Help, Pace

# When a send fails for want of buffers, UCX can drop a message of its handshake and wait for ever.
_PROBE_TIMEOUT = 10.0
# A range costs a system call over TCP and a descriptor over RDMA. Staging costs two copies, which a
# GPU makes far faster than a link carries them.
_STAGE_BELOW_TCP, _STAGE_BELOW_RDMA, _STAGE_BELOW_GPU = 64 << 10, 8 << 10, 32 << 10


class NixlOutlet:
    def __init__(self, agent: Agent, regions: list[Region], *, on_host: bool) -> None:
        agent.create(regions)
        self.agent, self.on_host, self.pace = agent, on_host, Pace()
        self.busy: set[NixlWriter] = set()
        self._loaded: Counter[str] = Counter()  # two connections may lead to one receiving agent
        self._networks: dict[str, Network] = {}

    def connect(self, socket: SignalSocket, metadata: bytes) -> "NixlWriter":
        return NixlWriter(self, socket, msgspec.msgpack.decode(metadata, type=Card))

    def load(self, card: Card) -> Network:
        # Loading a name again could revive a broken connection for the writers that already have
        # it, and their writes may have been revoked.
        if not self._loaded[card.name]:
            self._networks[card.name] = self.agent.load(card)
        self._loaded[card.name] += 1
        return self._networks[card.name]

    def unload(self, card: Card) -> None:
        self._loaded[card.name] -= 1
        if not self._loaded[card.name]:
            del self._loaded[card.name], self._networks[card.name]
            with suppress(Exception):  # NIXL complains of a peer that has gone
                self.agent.unload(card)

    def progress(self) -> float:
        """Checking a write drives the agent."""
        return self.pace.pause(busy=bool(self.busy))

    def outdated(self) -> bool:
        return self.agent.outdated()

    def close(self) -> None:
        self.agent.destroy()


class NixlWriter:
    """A handle is kept until NIXL says that it is done: a released one can prove nothing."""

    depth = 3
    network = Network("unknown")

    def __init__(self, outlet: NixlOutlet, socket: SignalSocket, card: Card) -> None:
        self._outlet, self._agent, self._socket, self._card = outlet, outlet.agent, socket, card
        self._writes: deque[tuple[int, bool, bytes]] = deque()  # handle, done already, signal
        self._unflushed = 0  # writes that are done, and whose signals have not left
        self._probed, self._probe_due = False, time.monotonic() + _PROBE_TIMEOUT
        self._probe = b""  # its signal, while it waits for the reader's answer
        self._help, self._helped = Help(one_sided=False), False  # what the reader was last told
        self._asking = self._agent.backend.may_need_detour_at(card.reach)
        if self._asking:
            socket.send(ASK + msgspec.msgpack.encode(self._agent.backend.reach))
        else:
            self._load()

    @property
    def stage_below(self) -> int:
        if not self._outlet.on_host:
            return _STAGE_BELOW_GPU
        return _STAGE_BELOW_RDMA if self.network.kind == "rdma" else _STAGE_BELOW_TCP

    def write(self, sources: Sequence[Block], destinations: Sequence[Block], signal: bytes) -> None:
        if self._asking:
            self._probe = signal
            self._outlet.busy.add(self)
            return
        if not self._writes:
            self._agent.backend.note_write(self._card.reach)
            self._help.moved()
            self._ask_for_help()
        try:
            handle = self._agent.prepare(self._card, sources, destinations)
            self._writes.append((handle, False, signal))
            if self._agent.post(handle):
                self._writes[-1] = handle, True, signal
        except Exception:
            self._outlet.busy.discard(self)
            raise
        self._outlet.busy.add(self)
        self._outlet.pace.quicken()

    def poll(self) -> int:
        """Check only the oldest write. Later ones seldom finish first, and signals keep order."""
        self._outlet.busy.discard(self)  # for good, if this raises
        try:
            self._signal_done()
            if not self._probed:
                self._await_probe()
        except Exception:
            if not self._probed and self._socket.error is None:  # or the receiver has just left
                self._agent.backend.missed(self._card.reach)
            raise
        if self._writes:
            self._ask_for_help()
        done = self._unflushed if self._socket.flush() else 0
        self._unflushed -= done
        if self._writes or self._unflushed or self._asking:
            self._outlet.busy.add(self)
        return done

    def close(self) -> None:
        self._outlet.busy.discard(self)
        for probe, _, _ in self._writes:
            self._agent.release(probe)
        if not self._asking:
            self._outlet.unload(self._card)

    def _load(self) -> None:
        try:
            self.network = self._outlet.load(self._card)
        except ConnectionError:
            self._agent.backend.missed(self._card.reach)
            raise
        if self.network.kind == "tcp" and self._agent.backend.missed(self._card.reach):
            self._outlet.unload(self._card)
            raise ConnectionError("the nearest RDMA ports have no way to the receiver's")

    def _signal_done(self) -> None:
        while self._writes and (self._writes[0][1] or self._agent.check(self._writes[0][0])):
            handle, _, signal = self._writes.popleft()
            self._agent.release(handle)
            if not self._probed:
                self._probed, self._help = True, Help(one_sided=is_one_sided(self.network))
            self._help.moved()
            self._helped = bool(self._writes) and self._help.needed()
            self._socket.send((BUSY if self._helped else IDLE) + signal)
            self._unflushed += 1
            self._outlet.pace.quicken()

    def _ask_for_help(self) -> None:
        if not self._helped and self._help.needed():
            self._helped = True
            self._socket.send(BUSY)
            self._outlet.pace.quicken()

    def _await_probe(self) -> None:
        frames = self._socket.receive()  # this also shows a receiver that has closed it
        if frames and self._asking:
            self._follow(frames[0])
        if time.monotonic() > self._probe_due:
            raise TimeoutError(f"NIXL's probe had no answer in {_PROBE_TIMEOUT:g} s")

    def _follow(self, answer: bytes) -> None:
        """Connect to the agent that the reader has named, and probe it."""
        if answer:
            self._card = msgspec.msgpack.decode(zlib.decompress(answer), type=Card)
        self._load()
        self._asking = False
        self.write((), (), self._probe)
