"""Writing: a write is done only once the receiver has counted it."""

import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future

import msgspec

from akv.backends import Block, SignalSocket
from akv_nixl.polling import ASK, BUSY, IDLE, Pace
from akv_nixl.unproven.agent import NO_ROOM, Card, GuardedAgent, Places
from akv_nixl.unproven.inlet import NUMBERED
from akv_nixl.unproven.suspects import Suspects

_SILENCE = 10.0  # seconds. A receiver whose agent is stuck cannot say so.


class CheckingOutlet:
    def __init__(self, agent: GuardedAgent, suspects: Suspects) -> None:
        self.agent, self.suspects, self.pace = agent, suspects, Pace()
        self.busy: set[CheckingWriter] = set()
        self._places = Places()

    def connect(self, socket: SignalSocket, metadata: bytes) -> "CheckingWriter":
        card = msgspec.msgpack.decode(metadata, type=Card)
        self.suspects.require_turn(card.runtime)
        if self.outdated() or self._places.full:
            raise ConnectionError(f"the sender's {NO_ROOM}")
        return CheckingWriter(self, socket, card, self._places.take(socket))

    def progress(self) -> float:
        """Checking a write drives the agent."""
        return self.pace.pause(busy=bool(self.busy))

    def outdated(self) -> bool:
        return self.agent.spoilt or self.agent.guard.stuck or self._places.wasted

    def close(self) -> None:
        self.agent.destroy()


class CheckingWriter:
    """The copy thread's side of a connection. `_Posts` is the guard's."""

    depth, stage_below = 3, 0  # all is staged anyway

    def __init__(self, outlet: CheckingOutlet, socket: SignalSocket, card: Card, ours: int) -> None:
        self._outlet, self._agent, self._socket = outlet, outlet.agent, socket
        self.network, self._posts = outlet.agent.network, _Posts(outlet.agent, card, ours)
        self._signals: deque[bytes] = deque()  # of the writes that are not done
        self._step: Future[int] | None = None
        self._unflushed, self._due = 0, 0.0
        self._receiver, self._probed = card.runtime, False
        socket.send(ASK + card.name.encode())

    def write(self, sources: Sequence[Block], destinations: Sequence[Block], signal: bytes) -> None:
        if not self._signals:
            self._socket.send(BUSY)
            self._due = time.monotonic() + _SILENCE
        self._posts.waiting.append((sources, destinations))
        self._signals.append(signal)
        self._outlet.busy.add(self)
        self._outlet.pace.quicken()

    def poll(self) -> int:
        self._outlet.busy.discard(self)  # for good, if this raises
        if not self._posts.answer and (frames := self._socket.receive()):
            if not frames[0]:
                raise ConnectionError(f"the receiver's {NO_ROOM}")
            self._posts.answer = frames[0]  # which also shows that the receiver is alive
        if self._posts.answer and self._signals:
            try:
                self._advance()
            except Exception:
                if self._probed:
                    raise
                if self._posts.within:
                    self._outlet.suspects.failed(self._receiver)
                    raise
                # Another peer has spoilt the agent. This one waits for the rotation, because an
                # error would use up one of its few tries at first contact.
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
        self._step = self._step or self._agent.submit(self._posts.advance)
        if self._agent.guard.has_run(self._step):
            step, self._step = self._step, None
            self._signal(step.result())

    def _signal(self, writes: int) -> None:
        if writes and not self._probed:
            self._probed = True
            self._outlet.suspects.reached(self._receiver)
        for _ in range(writes):
            signal = self._signals.popleft()
            self._socket.send((BUSY if self._signals else IDLE) + signal)
            self._unflushed, self._due = self._unflushed + 1, time.monotonic() + _SILENCE
            self._outlet.pace.quicken()


class _Posts:
    """One connection's writes in NIXL. It reads the receiver's count into the place `ours`.

    Attributes:
        answer: The reader's, with the place of its count and the probe's number.
        waiting: The sources and destinations of the writes that have not been posted.
        within: `advance` has begun and has not returned, as when it is stuck or has raised.
    """

    def __init__(self, agent: GuardedAgent, card: Card, ours: int) -> None:
        self._agent, self._card, self._ours = agent, card, ours
        self.answer, self.within = b"", False
        self.waiting: deque[tuple[Sequence[Block], Sequence[Block]]] = deque()
        self._handles: deque[int] = deque()  # of the last writes, which NIXL has not finished
        self._read: int | None = None
        self._posted = self._done = 0

    def advance(self) -> int:
        """Return how many more writes have been counted, and are finished here too."""
        self.within = True
        agent, card, (theirs, first) = self._agent, self._card, NUMBERED.unpack(self.answer)
        while self.waiting:
            blocks, number = self.waiting.popleft(), NUMBERED.pack(theirs, first + self._posted)
            if self._posted:
                self._handles.append(agent.write(card, *blocks, number))
            else:
                agent.greet(card, number)
            self._posted += 1
        while self._handles and agent.finish(self._handles[0]):
            self._handles.popleft()
        finished, before = self._posted - len(self._handles), self._done
        if self._read is None and finished > self._done:
            self._read = agent.read_count(card, theirs, self._ours)
        if self._read is not None and agent.finish(self._read):
            self._read, counted = None, int(agent.counts[self._ours]) - first
            if not self._done <= counted <= self._posted:
                raise ConnectionError("the count that was read is not this connection's")
            self._done = min(counted, finished)
        self.within = False
        return self._done - before
