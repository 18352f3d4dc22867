"""Receiving: one agent, whose destruction revokes every connection to it."""

from contextlib import suppress

import msgspec

from akv.backends import Locate, Region, SignalSocket
from akv_nixl.agent import Agent
from akv_nixl.polling import BUSY, Pace


class NixlInlet:
    def __init__(self, agent: Agent, regions: list[Region]) -> None:
        self.metadata = msgspec.msgpack.encode(agent.create(regions))
        self._agent = agent
        self._busy: set[NixlReader] = set()  # those whose writers have a write under way
        self._pace = Pace()

    def accept(self, socket: SignalSocket) -> "NixlReader":
        return NixlReader(socket, self._busy, self._pace)

    def progress(self) -> float:
        if self._busy:
            with suppress(Exception):  # a broken connection is its writer's to report
                self._agent.progress()
        return self._pace.pause(busy=bool(self._busy))

    def outdated(self) -> bool:
        return self._agent.outdated()

    def close(self) -> None:
        self._agent.destroy()


class NixlReader:
    """NIXL does not show its target a write, so all that this knows is what the writer says."""

    def __init__(self, socket: SignalSocket, busy: set["NixlReader"], pace: Pace) -> None:
        self._socket, self._busy, self._pace = socket, busy, pace

    def poll(self, locate: Locate) -> list[bytes]:
        if frames := self._socket.receive():
            self._pace.quicken()
            (self._busy.add if frames[-1].startswith(BUSY) else self._busy.discard)(self)
        if self._socket.error is not None:  # its writer can no longer say what is under way
            self._pace.quicken()
            self._busy.add(self)
        return [frame[1:] for frame in frames if frame[1:]]

    def close(self) -> None:
        self._busy.discard(self)
