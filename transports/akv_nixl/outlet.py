"""Writing: the sending agents, their connections to receivers, and the handles of their writes."""

from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np

from akv.backends import Ranges, Region, TransportSpec
from akv_nixl.agent import Agent, Card
from akv_nixl.worker import Answer, Worker

_TCP_PROBE_US = 5  # UCX expects a probe to take 10 us over TCP, and under 1 within a host
_WRITERS = 2


class _Size(NamedTuple):
    bytes: int
    ranges: int

    def within(self, limit: "_Size") -> bool:
        return self.bytes <= limit.bytes and self.ranges <= limit.ranges


_TINY = _Size(256 << 10, 16)  # posting it takes the loop less time than two hops between threads
_SMALL = _Size(1 << 20, 256)  # it overtakes larger writes
_SLICE = _Size(8 << 20, 1024)  # where posting is copying, the most that it waits for


class NixlOutlet:
    """Sending agents, whose destruction is the only way to stop a write that is under way."""

    def __init__(self, name: str, spec: TransportSpec) -> None:
        agents = (Agent(f"{name}-{index}", spec) for index in range(_WRITERS))
        self._on_host = spec.memory == "cpu"
        self._writers = [Writer(agent) for agent in agents]

    @property
    def stopped(self) -> bool:
        return all(writer.worker.stopped for writer in self._writers)

    async def open(self, regions: list[Region]) -> None:
        for writer in self._writers:
            await writer.worker.call(partial(writer.agent.create, regions))

    async def connect(self, host: str, metadata: bytes) -> "NixlConnection":
        card = msgspec.msgpack.decode(metadata, type=Card)
        connection = NixlConnection(self._writers, card, on_host=self._on_host)
        await connection.open()
        return connection

    async def outdated(self) -> bool:
        oldest = self._writers[0]
        return await oldest.worker.call(oldest.agent.outdated)

    async def close(self) -> None:
        if not self.stopped:
            for writer in self._writers:
                await writer.worker.call(writer.destroy)
            self.stop()

    def stop(self) -> None:
        for writer in self._writers:
            writer.worker.stop()


class Writer:
    """One sending agent. Only calls through its worker touch the agent and the tables."""

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self.watched: dict[_Lane, deque[tuple[NixlHandle, Answer[None]]]] = {}
        self.backlog = 0  # bytes waiting to be posted; the loop keeps this count
        self._loaded: Counter[str] = Counter()  # two connections may lead to one receiving agent
        self.worker = Worker("akv-nixl-send", self._poll)

    def load(self, card: Card) -> None:
        # Loading a name again could revive a broken connection for the lanes that already have it,
        # and their writes may have been revoked.
        if not self._loaded[card.name]:
            self.agent.load(card)
        self._loaded[card.name] += 1

    def unload(self, card: Card) -> None:
        self._loaded[card.name] -= 1
        if not self._loaded[card.name]:
            del self._loaded[card.name]
            with suppress(Exception):  # NIXL complains of a peer that has gone
                self.agent.unload(card)

    def destroy(self) -> None:
        self.watched.clear()
        self.agent.destroy()

    def _poll(self) -> int:
        """Check each lane's oldest write. Later ones seldom finish first, and can wait."""
        calls = len(self.watched)
        for lane, waiting in list(self.watched.items()):
            handle, answer = waiting[0]
            try:
                if not handle.check():
                    continue
                answer.give(None)
            except Exception as error:
                answer.fail(error)
            waiting.popleft()
            if not waiting:
                del self.watched[lane]
        return calls


class NixlConnection:
    """A lane from each writer to one receiver.

    Between the memories of one host, posting a write is the whole copy, and so both lanes carry
    large writes. Elsewhere a second thread adds nothing, and its lane is kept for small ones.
    """

    def __init__(self, writers: list[Writer], card: Card, *, on_host: bool) -> None:
        self._lanes = [_Lane(writer, card) for writer in writers]
        self._on_host = on_host
        self._copies = on_host and card.place.memory == "cpu"

    async def open(self) -> None:
        try:
            for lane in self._lanes:
                await (await lane.writer.worker.call(lane.probe)).done()
            with suppress(Exception):  # not every path can give an estimate
                if await self._lanes[0].writer.worker.call(self._lanes[0].seems_slow):
                    self._copies = False
        except BaseException:
            self.close()
            raise

    async def submit(self, grant: int, ranges: Ranges) -> "NixlHandle":
        size = _Size(int(np.add.reduce(ranges.lengths)), len(ranges.lengths))
        small = size.within(_SMALL)
        if self._copies:
            lane = min(self._lanes, key=lambda lane: lane.writer.backlog)
        else:
            lane = self._lanes[small]
        writer = lane.writer
        on_loop = self._on_host and size.within(_TINY)  # a device's context is on the thread
        if on_loop and (handle := writer.worker.call_here(partial(lane.post_if_idle, ranges))):
            return handle
        post = lane.post_in_slices if self._copies and not size.within(_SLICE) else lane.post
        writer.backlog += size.bytes
        try:
            return await writer.worker.call(partial(post, ranges), urgent=small)
        finally:
            writer.backlog -= size.bytes

    def close(self) -> None:
        for lane in self._lanes:
            lane.writer.worker.post(lane.close)


class _Lane:
    """One writer's way to one receiver. Its methods are called through that writer's worker."""

    def __init__(self, writer: Writer, card: Card) -> None:
        self.writer = writer
        self._card = card
        self._probe: int | None = None
        self._loaded = False

    def probe(self) -> "NixlHandle":
        self.writer.load(self._card)
        self._loaded = True
        self._probe = self.writer.agent.prepare(self._card, None)
        return NixlHandle(self, self._start(self._probe))

    def post(self, ranges: Ranges) -> "NixlHandle":
        return NixlHandle(self, self._start(self.writer.agent.prepare(self._card, ranges)))

    def post_if_idle(self, ranges: Ranges) -> "NixlHandle | None":
        return self.post(ranges) if self.writer.agent.idle else None

    def post_in_slices(self, ranges: Ranges) -> "NixlHandle":
        pending = []
        for part in _slices(ranges):
            pending += self._start(self.writer.agent.prepare(self._card, part))
            self.writer.worker.give_way()
        return NixlHandle(self, pending)

    def finished(self, number: int) -> None:
        if number == self._probe:
            self._probe = None
        self.writer.agent.release(number)

    def seems_slow(self) -> bool:
        """Guess whether the path is TCP. It is only a guess, so no release may rest on it."""
        agent = self.writer.agent
        handle = agent.prepare(self._card, None)
        try:
            return agent.estimate_us(handle) >= _TCP_PROBE_US
        finally:
            agent.release(handle)

    def close(self) -> None:
        self.writer.watched.pop(self, None)
        if self._probe is not None:
            self.finished(self._probe)
        if self._loaded:
            self._loaded = False
            self.writer.unload(self._card)

    def _start(self, number: int) -> list[int]:
        """Post a NIXL handle, and return it unless it is done already."""
        if not self.writer.agent.post(number):
            return [number]
        self.finished(number)
        return []


class NixlHandle:
    """Retained until NIXL says that it is done: a released handle can prove nothing."""

    def __init__(self, lane: _Lane, pending: list[int]) -> None:
        self._lane = lane
        self._pending = pending

    async def done(self) -> None:
        if not self._pending:
            return
        answer, lane, writer = Answer[None](), self._lane, self._lane.writer
        writer.worker.post(lambda: writer.watched.setdefault(lane, deque()).append((self, answer)))
        await answer.future

    def check(self) -> bool:
        while self._pending and self._lane.writer.agent.check(self._pending[-1]):
            self._lane.finished(self._pending.pop())
        return not self._pending


def _slices(ranges: Ranges) -> Iterator[Ranges]:
    """Cut `ranges` into parts of at most `_SLICE`."""
    sources, destinations, lengths = ranges
    ends = lengths.cumsum()
    starts, start = ends - lengths, 0
    while start < ends[-1]:
        first = ends.searchsorted(start, side="right")
        stop = min(start + _SLICE.bytes, ends[first : first + _SLICE.ranges][-1])
        part = slice(first, starts.searchsorted(stop))
        skipped = np.maximum(start - starts[part], 0)
        kept = np.minimum(ends[part], stop) - starts[part] - skipped
        yield Ranges(sources[part] + skipped, destinations[part] + skipped, kept)
        start = stop
