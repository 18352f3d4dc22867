"""Writing: the sending agents, their connections to receivers, and the handles of their writes."""

from collections import Counter, deque
from contextlib import suppress
from functools import partial

import msgspec

from akv.backends import Ranges, Region, TransportSpec
from akv_nixl.agent import Agent, Card
from akv_nixl.worker import Answer, Worker

_TCP_PROBE_US = 5  # UCX expects a probe to take 10 us over TCP, and under 1 within a host
_WRITERS = {"cpu": 2, "cuda": 1}  # a device copies without the posting thread


class NixlOutlet:
    """Sending agents, whose destruction is the only way to stop a write that is under way."""

    def __init__(self, name: str, spec: TransportSpec) -> None:
        agents = (Agent(f"{name}-{index}", spec) for index in range(_WRITERS[spec.memory]))
        self._writers = [Writer(agent) for agent in agents]

    @property
    def stopped(self) -> bool:
        return all(writer.worker.stopped for writer in self._writers)

    async def open(self, regions: list[Region]) -> None:
        for writer in self._writers:
            await writer.worker.call(partial(writer.agent.create, regions))

    async def connect(self, host: str, metadata: bytes) -> "NixlConnection":
        connection = NixlConnection(self._writers, msgspec.msgpack.decode(metadata, type=Card))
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
    """One sending agent. Only its worker's thread touches the agent and the tables."""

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

    Within a host, posting a write is the whole copy, and so a second thread adds bandwidth. Over
    TCP it only contends with the first.
    """

    def __init__(self, writers: list[Writer], card: Card) -> None:
        self._lanes = [_Lane(writer, card) for writer in writers]
        self._useful = self._lanes

    async def open(self) -> None:
        try:
            for lane in self._lanes:
                await (await lane.writer.worker.call(lane.probe)).done()
            with suppress(Exception):  # not every path can give an estimate
                if await self._lanes[0].writer.worker.call(self._lanes[0].seems_slow):
                    self._useful = self._lanes[:1]
        except BaseException:
            self.close()
            raise

    async def submit(self, grant: int, ranges: Ranges) -> "NixlHandle":
        lane = min(self._useful, key=lambda lane: lane.writer.backlog)
        size = int(ranges.lengths.sum())
        lane.writer.backlog += size
        try:
            return await lane.writer.worker.call(lambda: lane.post(ranges))
        finally:
            lane.writer.backlog -= size

    def close(self) -> None:
        for lane in self._lanes:
            lane.writer.worker.post(lane.close)


class _Lane:
    """One writer's way to one receiver. Its methods run on that writer's thread."""

    def __init__(self, writer: Writer, card: Card) -> None:
        self.writer = writer
        self._card = card
        self._probe: int | None = None
        self._loaded = False

    def probe(self) -> "NixlHandle":
        self.writer.load(self._card)
        self._loaded = True
        self._probe = self.writer.agent.prepare(self._card, None)
        return NixlHandle(self, self._probe, done=self.writer.agent.post(self._probe))

    def post(self, ranges: Ranges) -> "NixlHandle":
        number = self.writer.agent.prepare(self._card, ranges)
        return NixlHandle(self, number, done=self.writer.agent.post(number))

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


class NixlHandle:
    """Retained until NIXL says that it is done: a released handle can prove nothing."""

    def __init__(self, lane: _Lane, number: int, *, done: bool) -> None:
        self._done = done
        self._lane = lane
        self._number = number
        if done:
            lane.finished(number)

    async def done(self) -> None:
        if self._done:
            return
        answer, lane, writer = Answer[None](), self._lane, self._lane.writer
        writer.worker.post(lambda: writer.watched.setdefault(lane, deque()).append((self, answer)))
        await answer.future

    def check(self) -> bool:
        if not self._done and self._lane.writer.agent.check(self._number):
            self._done = True
            self._lane.finished(self._number)
        return self._done
