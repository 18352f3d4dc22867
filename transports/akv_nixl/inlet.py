"""Receiving: an agent for each way to the senders, whose destruction revokes every connection."""

import time
import zlib
from collections.abc import Callable
from contextlib import suppress

import msgspec

from akv.backends import Locate, Region, SignalSocket
from akv_nixl.agent import Agent
from akv_nixl.devices import Reach, Way
from akv_nixl.polling import ASK, BUSY, Pace

# Even if no write needs it, an agent is called this often while signals come, so that UCX can
# attend to its connections.
_UPKEEP = 0.1  # seconds


class NixlInlet:
    """It offers one agent, and opens another when its route to a sender leaves by another way."""

    def __init__(self, agent: Agent, regions: list[Region]) -> None:
        self.metadata = msgspec.msgpack.encode(agent.create(regions))
        self._agent, self._regions = agent, regions
        self._agents = [agent]
        self._detours: dict[Way | None, bytes] = {}  # the answers that name the others
        self._busy: set[NixlReader] = set()  # those whose writers need its calls
        self._pace, self._upkeep_due = Pace(), 0.0

    def accept(self, socket: SignalSocket) -> "NixlReader":
        return NixlReader(socket, self._busy, self._pace, self._answer)

    def progress(self) -> float:
        if self._busy or time.monotonic() > self._upkeep_due:
            self._upkeep_due = time.monotonic() + _UPKEEP
            for agent in self._agents:
                with suppress(Exception):  # a broken connection is its writer's to report
                    agent.progress()
        return self._pace.pause(busy=bool(self._busy))

    def outdated(self) -> bool:
        return any(agent.outdated() for agent in self._agents)

    def close(self) -> None:
        for agent in self._agents:
            agent.destroy()

    def _answer(self, question: bytes) -> bytes:
        theirs = msgspec.msgpack.decode(question, type=Reach)
        if (backend := self._agent.backend.detour(theirs)) is None:
            return b""
        if backend.way not in self._detours:
            agent = self._agent.sibling(backend)
            card = agent.create(self._regions)
            self._agents.append(agent)
            self._detours[backend.way] = zlib.compress(msgspec.msgpack.encode(card))
        return self._detours[backend.way]


class NixlReader:
    """NIXL does not show its target a write, so all that this knows is what the writer says."""

    def __init__(
        self,
        socket: SignalSocket,
        busy: set["NixlReader"],
        pace: Pace,
        answer: Callable[[bytes], bytes],
    ) -> None:
        self._socket, self._busy, self._pace, self._answer = socket, busy, pace, answer

    def poll(self, locate: Locate) -> list[bytes]:
        frames = self._socket.receive()
        if frames and frames[0].startswith(ASK):
            self._socket.send(self._answer(frames.pop(0)[1:]))
        if frames:
            self._pace.quicken()
            (self._busy.add if frames[-1].startswith(BUSY) else self._busy.discard)(self)
        if self._socket.error is not None:  # its writer can no longer say what is under way
            self._pace.quicken()
            self._busy.add(self)
        return [frame[1:] for frame in frames if frame[1:]]

    def close(self) -> None:
        self._busy.discard(self)
