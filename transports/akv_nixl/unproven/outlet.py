"""The sending side. A write is done only once the receiver has counted it."""

import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future

import msgspec

from akv.backends import Block, SignalSocket
from akv_nixl.polling import ASK, BUSY, IDLE, PollInterval
from akv_nixl.unproven.agent import NO_ROOM, ConnectionTable, UnprovenAgent, UnprovenMetadata
from akv_nixl.unproven.backoff import ProbeBackoff
from akv_nixl.unproven.inlet import NUMBERED

_SILENCE = 10.0  # seconds. A receiver whose agent is stuck cannot say so.


class CheckingOutlet:
    def __init__(self, agent: UnprovenAgent, backoff: ProbeBackoff) -> None:
        self.agent, self.backoff, self.interval = agent, backoff, PollInterval()
        self.busy: set[CheckingWriter] = set()
        self._connections = ConnectionTable()

    def connect(self, socket: SignalSocket, metadata: bytes) -> "CheckingWriter":
        peer = msgspec.msgpack.decode(metadata, type=UnprovenMetadata)
        self.backoff.require_turn(peer.runtime)
        if self.outdated() or self._connections.full:
            raise ConnectionError(f"the sender's {NO_ROOM}")
        return CheckingWriter(self, socket, peer, self._connections.take(socket))

    def progress(self) -> float:
        """Only choose the next pause, because checking a write already drives the agent."""
        return self.interval.pause(busy=bool(self.busy))

    def outdated(self) -> bool:
        return self.agent.failed or self.agent.thread.stuck or self._connections.wasted

    def close(self) -> None:
        self.agent.destroy()


class CheckingWriter:
    """The part of a connection that runs on the copy thread. `_ConnectionWrites` is the rest."""

    depth, stage_below = 3, 0  # all is staged anyway

    def __init__(
        self, outlet: CheckingOutlet, socket: SignalSocket, peer: UnprovenMetadata, ours: int
    ) -> None:
        self._outlet, self._agent, self._socket = outlet, outlet.agent, socket
        self.network = outlet.agent.network
        self._writes = _ConnectionWrites(outlet.agent, peer, ours)
        self._signals: deque[bytes] = deque()  # of the writes that are not done
        self._step: Future[int] | None = None
        self._unflushed, self._due = 0, 0.0
        self._receiver, self._probed = peer.runtime, False
        socket.send(ASK + peer.name.encode())

    def write(self, sources: Sequence[Block], destinations: Sequence[Block], signal: bytes) -> None:
        if not self._signals:
            self._socket.send(BUSY)
            self._due = time.monotonic() + _SILENCE
        self._writes.waiting.append((sources, destinations))
        self._signals.append(signal)
        self._outlet.busy.add(self)
        self._outlet.interval.reset()

    def poll(self) -> int:
        self._outlet.busy.discard(self)  # it is added again below, unless this call raises
        if not self._writes.answer and (frames := self._socket.receive()):
            if not frames[0]:
                raise ConnectionError(f"the receiver's {NO_ROOM}")
            self._writes.answer = frames[0]  # which also shows that the receiver is alive
        if self._writes.answer and self._signals:
            try:
                self._advance()
            except Exception:
                if self._probed:
                    raise
                if self._writes.in_call:
                    self._outlet.backoff.failed(self._receiver)
                    raise
                # Another peer has broken the agent. This connection waits for the rotation, because
                # an error would use up one of its few tries at first contact.
        if self._signals and time.monotonic() > self._due:
            raise TimeoutError(f"the receiver has counted no write for {_SILENCE:g} s")
        done = self._unflushed if self._socket.flush() else 0
        self._unflushed -= done
        if self._signals or self._unflushed:
            self._outlet.busy.add(self)
        return done

    def close(self) -> None:
        self._outlet.busy.discard(self)

    def _advance(self) -> None:
        self._step = self._step or self._agent.submit(self._writes.advance)
        if self._agent.thread.has_run(self._step):
            step, self._step = self._step, None
            self._signal(step.result())

    def _signal(self, writes: int) -> None:
        if writes and not self._probed:
            self._probed = True
            self._outlet.backoff.reached(self._receiver)
        for _ in range(writes):
            signal = self._signals.popleft()
            self._socket.send((BUSY if self._signals else IDLE) + signal)
            self._unflushed, self._due = self._unflushed + 1, time.monotonic() + _SILENCE
            self._outlet.interval.reset()


class _ConnectionWrites:
    """The part of a connection that calls NIXL, on the agent's `WatchedThread`.

    It reads the receiver's count into the agent's count at the index `ours`.

    Attributes:
        answer: The reader's answer, with the index of its count and the probe's number.
        waiting: The sources and destinations of the writes that have not been posted.
        in_call: `advance` has begun and has not returned, as when it is stuck or has raised.
    """

    def __init__(self, agent: UnprovenAgent, peer: UnprovenMetadata, ours: int) -> None:
        self._agent, self._peer, self._ours = agent, peer, ours
        self.answer, self.in_call = b"", False
        self.waiting: deque[tuple[Sequence[Block], Sequence[Block]]] = deque()
        self._handles: deque[int] = deque()  # of the last writes, which NIXL has not finished
        self._read: int | None = None
        self._posted = self._done = 0

    def advance(self) -> int:
        """Return how many more writes have been counted, and are finished here too."""
        self.in_call = True
        agent, peer, (theirs, first) = self._agent, self._peer, NUMBERED.unpack(self.answer)
        while self.waiting:
            blocks, number = self.waiting.popleft(), NUMBERED.pack(theirs, first + self._posted)
            if self._posted:
                self._handles.append(agent.write(peer, *blocks, number))
            else:
                agent.send_probe(peer, number)
            self._posted += 1
        while self._handles and agent.finish(self._handles[0]):
            self._handles.popleft()
        finished, before = self._posted - len(self._handles), self._done
        if self._read is None and finished > self._done:
            self._read = agent.read_count(peer, theirs, self._ours)
        if self._read is not None and agent.finish(self._read):
            self._read, counted = None, int(agent.counts[self._ours]) - first
            if not self._done <= counted <= self._posted:
                raise ConnectionError("the count that was read is not this connection's")
            self._done = min(counted, finished)
        self.in_call = False
        return self._done - before
