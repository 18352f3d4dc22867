"""The receiving side. It counts the writes that have arrived whole, for each writer to read."""

import secrets
import struct
import time
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

import msgspec

from akv.backends import SignalSocket
from akv_nixl.inlet import NixlReader
from akv_nixl.polling import PollInterval
from akv_nixl.unproven.agent import ConnectionTable, UnprovenAgent

NUMBERED = struct.Struct("<Hq")
"""The index of a connection's count, and a number. The reader answers the writer's first frame with
the number of its probe, or refuses it with nothing. Each write's notification has the next."""

_LINGER = 1.0  # seconds


class CountingInlet:
    """Keeps a count for each connection: the number of its first write that has not arrived."""

    def __init__(self, agent: UnprovenAgent) -> None:
        self.metadata, self._agent = msgspec.msgpack.encode(agent.metadata), agent
        self._connections = ConnectionTable()
        self._early: list[set[int]] = []  # for each connection, numbers that came out of turn
        self._probes_due: dict[int, float] = {}  # when to stop waiting for each probe
        self._busy: set[NixlReader] = set()
        self._interval = PollInterval()
        self._step: Future[None] | None = None

    def accept(self, socket: SignalSocket) -> NixlReader:
        return NixlReader(socket, self._busy, self._interval, partial(self._answer, socket))

    def progress(self) -> float:
        if self._busy:
            self._advance()
        return self._interval.pause(busy=bool(self._busy))

    def outdated(self) -> bool:
        return self._agent.thread.stuck or self._connections.wasted

    def close(self) -> None:
        """Let the probes that are due arrive first, or their writers would spin for ever."""
        while time.monotonic() < max(self._probes_due.copy().values(), default=0):
            self._advance()
            time.sleep(0.001)
        self._agent.destroy()

    def _advance(self) -> None:
        thread = self._agent.thread
        with suppress(TimeoutError):  # its writers then give up, which brings a rotation
            self._step = self._step or thread.submit(self._collect)
            if thread.has_run(self._step):  # a broken connection is its writer's to report
                self._step = None

    def _answer(self, socket: SignalSocket, name: bytes) -> bytes:
        if (
            self._agent.thread.stuck
            or self._connections.full
            or name != self._agent.metadata.name.encode()
        ):
            return b""
        # The count starts at random, so that a count from another connection cannot pass for it.
        index, first = self._connections.take(socket), secrets.randbits(62)
        self._early.append(set())
        self._agent.counts[index], self._probes_due[index] = first, time.monotonic() + _LINGER
        return NUMBERED.pack(index, first)

    def _collect(self) -> None:
        for notification in self._agent.notifications():
            self._count(*NUMBERED.unpack(notification))

    def _count(self, index: int, number: int) -> None:
        early, count = self._early[index], int(self._agent.counts[index])
        self._probes_due.pop(index, None)
        early.add(number)
        while count in early:
            early.remove(count)
            count += 1
        self._agent.counts[index] = count
        self._interval.reset()
