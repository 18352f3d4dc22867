"""The sending side of NIXL over UCX. Only destroying the agent stops a write that is under way."""

import time
import zlib
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from akv.backends import Block, Network, Region, SignalSocket
from akv_nixl.agent import Agent, AgentMetadata
from akv_nixl.lanes import is_one_sided
from akv_nixl.polling import ASK, BUSY, IDLE, PollInterval, ReaderPolling

# When a send fails for want of buffers, UCX can drop a message of its handshake and wait for ever.
_PROBE_TIMEOUT = 10.0
# A range costs a system call over TCP and a descriptor over RDMA. Staging costs two copies, which a
# GPU makes far faster than a link carries them.
_STAGE_BELOW_TCP, _STAGE_BELOW_RDMA, _STAGE_BELOW_GPU = 64 << 10, 8 << 10, 32 << 10


class NixlOutlet:
    """One sending agent, and the receivers whose metadata it has loaded."""

    def __init__(self, agent: Agent, regions: list[Region], *, on_host: bool) -> None:
        agent.create(regions)
        self.agent, self.on_host, self.interval = agent, on_host, PollInterval()
        self.busy: set[NixlWriter] = set()
        self._loaded: Counter[str] = Counter()  # two connections may lead to one receiving agent
        self._networks: dict[str, Network] = {}

    def connect(self, socket: SignalSocket, metadata: bytes) -> "NixlWriter":
        return NixlWriter(self, socket, msgspec.msgpack.decode(metadata, type=AgentMetadata))

    def load(self, peer: AgentMetadata) -> Network:
        # An agent's metadata is not loaded a second time while it is in use. That could revive a
        # broken connection for the writers that already have it, whose writes may have been
        # revoked.
        if not self._loaded[peer.name]:
            self._networks[peer.name] = self.agent.load(peer)
        self._loaded[peer.name] += 1
        return self._networks[peer.name]

    def unload(self, peer: AgentMetadata) -> None:
        self._loaded[peer.name] -= 1
        if not self._loaded[peer.name]:
            del self._loaded[peer.name], self._networks[peer.name]
            with suppress(Exception):  # NIXL complains of a peer that has gone
                self.agent.unload(peer)

    def progress(self) -> float:
        """Only choose the next pause, because checking a write already drives the agent."""
        return self.interval.pause(busy=bool(self.busy))

    def outdated(self) -> bool:
        return self.agent.outdated()

    def close(self) -> None:
        self.agent.destroy()


class NixlWriter:
    """One connection. It keeps each handle until NIXL says that the write is done.

    A handle that has been released can no longer prove that its write has ended.
    """

    depth = 3
    network = Network("unknown")

    def __init__(self, outlet: NixlOutlet, socket: SignalSocket, peer: AgentMetadata) -> None:
        self._outlet, self._agent, self._socket, self._peer = outlet, outlet.agent, socket, peer
        self._writes: deque[tuple[int, bool, bytes]] = deque()  # handle, done already, signal
        self._unflushed = 0  # writes that are done, and whose signals have not left
        self._probed, self._probe_due = False, time.monotonic() + _PROBE_TIMEOUT
        self._probe = b""  # the probe's signal, kept until the reader has answered `ASK`
        self._polling = ReaderPolling(one_sided=False)
        self._reader_polls = False  # what the reader was last told
        self._asking = self._agent.backend.may_need_extra_agent_at(peer.addresses)
        if self._asking:
            socket.send(ASK + msgspec.msgpack.encode(self._agent.backend.addresses))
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
            self._agent.backend.note_write(self._peer.addresses)
            self._polling.moved()
            self._ask_reader_to_poll()
        try:
            handle = self._agent.prepare(self._peer, sources, destinations)
            self._writes.append((handle, False, signal))
            if self._agent.post(handle):
                self._writes[-1] = handle, True, signal
        except Exception:
            self._outlet.busy.discard(self)
            raise
        self._outlet.busy.add(self)
        self._outlet.interval.reset()

    def poll(self) -> int:
        """Check only the oldest write. Later ones seldom finish first, and signals keep order."""
        self._outlet.busy.discard(self)  # it is added again below, unless this call raises
        try:
            self._signal_done()
            if not self._probed:
                self._await_probe()
        except Exception:
            if not self._probed and self._socket.error is None:  # or the receiver has just left
                self._agent.backend.missed(self._peer.addresses)
            raise
        if self._writes:
            self._ask_reader_to_poll()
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
            self._outlet.unload(self._peer)

    def _load(self) -> None:
        try:
            self.network = self._outlet.load(self._peer)
        except ConnectionError:
            self._agent.backend.missed(self._peer.addresses)
            raise
        if self.network.kind == "tcp" and self._agent.backend.missed(self._peer.addresses):
            self._outlet.unload(self._peer)
            raise ConnectionError("the nearest RDMA ports have no way to the receiver's")

    def _signal_done(self) -> None:
        while self._writes and (self._writes[0][1] or self._agent.check(self._writes[0][0])):
            handle, _, signal = self._writes.popleft()
            self._agent.release(handle)
            if not self._probed:
                self._probed = True
                self._polling = ReaderPolling(one_sided=is_one_sided(self.network))
            self._polling.moved()
            self._reader_polls = bool(self._writes) and self._polling.needed()
            self._socket.send((BUSY if self._reader_polls else IDLE) + signal)
            self._unflushed += 1
            self._outlet.interval.reset()

    def _ask_reader_to_poll(self) -> None:
        if not self._reader_polls and self._polling.needed():
            self._reader_polls = True
            self._socket.send(BUSY)
            self._outlet.interval.reset()

    def _await_probe(self) -> None:
        frames = self._socket.receive()  # this also notices if the receiver has closed the socket
        if frames and self._asking:
            self._connect_as_answered(frames[0])
        if time.monotonic() > self._probe_due:
            raise TimeoutError(f"NIXL's probe had no answer in {_PROBE_TIMEOUT:g} s")

    def _connect_as_answered(self, answer: bytes) -> None:
        """Connect to the agent that the reader has named, and probe it."""
        if answer:
            self._peer = msgspec.msgpack.decode(zlib.decompress(answer), type=AgentMetadata)
        self._load()
        self._asking = False
        self.write((), (), self._probe)
