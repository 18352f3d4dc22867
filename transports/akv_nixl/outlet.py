"""Writing: one agent, whose destruction is the only way to stop a write that is under way."""

import time
import zlib
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from akv.backends import Block, Region, SignalSocket
from akv_nixl.agent import Agent, Card
from akv_nixl.polling import ASK, BUSY, IDLE, Pace

# When a send fails for want of buffers, UCX can drop a message of its handshake and wait for ever.
_PROBE_TIMEOUT = 10.0
_TCP_PROBE_US = 5  # UCX expects a probe to take 10 us over TCP, and about 1 over RDMA
# A range costs a system call over TCP and a descriptor over RDMA. Staging costs two copies, which a
# GPU makes far faster than a link carries them.
_STAGE_BELOW_TCP, _STAGE_BELOW_RDMA, _STAGE_BELOW_GPU = 64 << 10, 8 << 10, 32 << 10


class NixlOutlet:
    def __init__(self, agent: Agent, regions: list[Region], *, on_host: bool) -> None:
        agent.create(regions)
        self.agent, self.on_host, self.pace = agent, on_host, Pace()
        self.busy: set[NixlWriter] = set()
        self._loaded: Counter[str] = Counter()  # two connections may lead to one receiving agent

    def connect(self, socket: SignalSocket, metadata: bytes) -> "NixlWriter":
        return NixlWriter(self, socket, msgspec.msgpack.decode(metadata, type=Card))

    def load(self, card: Card) -> None:
        # Loading a name again could revive a broken connection for the writers that already have
        # it, and their writes may have been revoked.
        if not self._loaded[card.name]:
            self.agent.load(card)
        self._loaded[card.name] += 1

    def unload(self, card: Card) -> None:
        self._loaded[card.name] -= 1
        if not self._loaded[card.name]:
            del self._loaded[card.name]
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

    def __init__(self, outlet: NixlOutlet, socket: SignalSocket, card: Card) -> None:
        self._outlet, self._agent, self._socket, self._card = outlet, outlet.agent, socket, card
        self._writes: deque[tuple[int, bool, bytes]] = deque()  # handle, done already, signal
        self._unflushed = 0  # writes that are done, and whose signals have not left
        self._probed, self._probe_due = False, time.monotonic() + _PROBE_TIMEOUT
        self._probe = b""  # its signal, while it waits for the reader's answer
        self._asking = self._agent.backend.may_need_detour_at(card.reach)
        if self._asking:
            socket.send(ASK + msgspec.msgpack.encode(self._agent.backend.reach))
        else:
            outlet.load(card)

    @property
    def stage_below(self) -> int:
        """The path is only guessed, so no release may rest on this."""
        if not self._outlet.on_host:
            return _STAGE_BELOW_GPU
        with suppress(Exception):  # not every path can give an estimate
            handle = self._agent.prepare(self._card, (), ())
            try:
                if self._agent.estimate_us(handle) < _TCP_PROBE_US:
                    return _STAGE_BELOW_RDMA
            finally:
                self._agent.release(handle)
        return _STAGE_BELOW_TCP

    def write(self, sources: Sequence[Block], destinations: Sequence[Block], signal: bytes) -> None:
        if self._asking:
            self._probe = signal
            self._outlet.busy.add(self)
            return
        if not self._writes:
            self._socket.send(BUSY)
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
        while self._writes and (self._writes[0][1] or self._agent.check(self._writes[0][0])):
            handle, _, signal = self._writes.popleft()
            self._agent.release(handle)
            self._socket.send((BUSY if self._writes else IDLE) + signal)
            self._unflushed, self._probed = self._unflushed + 1, True
            self._outlet.pace.quicken()
        if not self._probed:
            frames = self._socket.receive()  # this also shows a receiver that has closed it
            if frames and self._asking:
                self._follow(frames[0])
            if time.monotonic() > self._probe_due:
                raise TimeoutError(f"NIXL's probe had no answer in {_PROBE_TIMEOUT:g} s")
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

    def _follow(self, answer: bytes) -> None:
        """Connect to the agent that the reader has named, and probe it."""
        if answer:
            self._card = msgspec.msgpack.decode(zlib.decompress(answer), type=Card)
        self._outlet.load(self._card)
        self._asking = False
        self.write((), (), self._probe)
