"""The receiving side of NIXL over UCX. Destroying its agents revokes every write to them."""

import time
import zlib
from collections.abc import Callable
from contextlib import suppress

import msgspec

from akv.backends import Locate, Region, SignalSocket
from akv_nixl.agent import Agent
from akv_nixl.devices import AgentAddresses, TcpDevice
from akv_nixl.polling import ASK, BUSY, PollInterval

# While signals arrive, an agent is called at least this often even if no write needs that, so that
# UCX can attend to its connections.
_UPKEEP = 0.1  # seconds


class NixlInlet:
    """Has one main agent, and an extra one for each other interface that leads to a sender."""

    def __init__(self, agent: Agent, regions: list[Region]) -> None:
        self.metadata = msgspec.msgpack.encode(agent.create(regions))
        self._agent, self._regions = agent, regions
        self._agents = [agent]
        self._extra_agents: dict[TcpDevice | None, bytes] = {}  # their compressed metadata
        self._busy: set[NixlReader] = set()  # readers whose writes move only if the agent is called
        self._interval, self._upkeep_due = PollInterval(), 0.0

    def accept(self, socket: SignalSocket) -> "NixlReader":
        return NixlReader(socket, self._busy, self._interval, self._answer)

    def progress(self) -> float:
        if self._busy or time.monotonic() > self._upkeep_due:
            self._upkeep_due = time.monotonic() + _UPKEEP
            for agent in self._agents:
                with suppress(Exception):  # a broken connection is its writer's to report
                    agent.progress()
        return self._interval.pause(busy=bool(self._busy))

    def outdated(self) -> bool:
        return any(agent.outdated() for agent in self._agents)

    def close(self) -> None:
        for agent in self._agents:
            agent.destroy()

    def _answer(self, question: bytes) -> bytes:
        """Reply to `ASK` with the metadata of an extra agent, or with nothing for the main one."""
        theirs = msgspec.msgpack.decode(question, type=AgentAddresses)
        if (backend := self._agent.backend.extra_for(theirs)) is None:
            return b""
        if backend.tcp_device not in self._extra_agents:
            agent = self._agent.sibling(backend)
            metadata = agent.create(self._regions)
            self._agents.append(agent)
            self._extra_agents[backend.tcp_device] = zlib.compress(msgspec.msgpack.encode(metadata))
        return self._extra_agents[backend.tcp_device]


class NixlReader:
    """Passes on the writer's signals. NIXL itself tells a receiver nothing about a write."""

    def __init__(
        self,
        socket: SignalSocket,
        busy: set["NixlReader"],
        interval: PollInterval,
        answer: Callable[[bytes], bytes],
    ) -> None:
        self._socket, self._busy, self._interval, self._answer = socket, busy, interval, answer

    def poll(self, locate: Locate) -> list[bytes]:
        frames = self._socket.receive()
        if frames and frames[0].startswith(ASK):
            self._socket.send(self._answer(frames.pop(0)[1:]))
        if frames:
            self._interval.reset()
            (self._busy.add if frames[-1].startswith(BUSY) else self._busy.discard)(self)
        if self._socket.error is not None:  # its writer can no longer say what is under way
            self._interval.reset()
            self._busy.add(self)
        return [frame[1:] for frame in frames if frame[1:]]

    def close(self) -> None:
        self._busy.discard(self)
