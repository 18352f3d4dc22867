"""Receiving: counting the writes that have arrived whole, where each writer can read that."""

import secrets
import struct
import time
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

import msgspec

from akv.backends import SignalSocket
from akv_nixl.inlet import NixlReader
from akv_nixl.polling import Pace
from akv_nixl.unproven.agent import GuardedAgent, Places

NUMBERED = struct.Struct("<Hq")
"""The place of a connection's count, and a number. The reader answers the writer's first frame with
the number of its probe, or refuses it with nothing. Each write's notification has the next."""

_LINGER = 1.0  # seconds


class CountingInlet:
    """A connection's count is the number of its first write that has not arrived."""

    def __init__(self, agent: GuardedAgent) -> None:
        self.metadata, self._agent = msgspec.msgpack.encode(agent.card), agent
        self._places = Places()
        self._early: list[set[int]] = []  # for each connection, numbers that came out of turn
        self._greetings: dict[int, float] = {}  # when to stop waiting for each probe
        self._busy: set[NixlReader] = set()
        self._pace = Pace()
        self._step: Future[None] | None = None

    def accept(self, socket: SignalSocket) -> NixlReader:
        return NixlReader(socket, self._busy, self._pace, partial(self._answer, socket))

    def progress(self) -> float:
        if self._busy:
            self._advance()
        return self._pace.pause(busy=bool(self._busy))

    def outdated(self) -> bool:
        return self._agent.guard.stuck or self._places.wasted

    def close(self) -> None:
        """A writer that is greeting this agent would spin for ever, so it may finish first."""
        while time.monotonic() < max(self._greetings.copy().values(), default=0):
            self._advance()
            time.sleep(0.001)
        self._agent.destroy()

    def _advance(self) -> None:
        guard = self._agent.guard
        with suppress(TimeoutError):  # its writers then give up, which brings a rotation
            self._step = self._step or guard.submit(self._collect)
            if guard.has_run(self._step):  # a broken connection is its writer's to report
                self._step = None

    def _answer(self, socket: SignalSocket, name: bytes) -> bytes:
        if self._agent.guard.stuck or self._places.full or name != self._agent.card.name.encode():
            return b""
        place, first = self._places.take(socket), secrets.randbits(62)  # no stranger's count fits
        self._early.append(set())
        self._agent.counts[place], self._greetings[place] = first, time.monotonic() + _LINGER
        return NUMBERED.pack(place, first)

    def _collect(self) -> None:
        for notification in self._agent.notifications():
            self._count(*NUMBERED.unpack(notification))

    def _count(self, place: int, number: int) -> None:
        early, count = self._early[place], int(self._agent.counts[place])
        self._greetings.pop(place, None)
        early.add(number)
        while count in early:
            early.remove(count)
            count += 1
        self._agent.counts[place] = count
        self._pace.quicken()
