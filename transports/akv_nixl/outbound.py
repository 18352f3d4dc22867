"""Writing: the sending agents, their connections to receivers, and the handles of their writes."""

from collections import Counter, deque
from contextlib import suppress

from akv.backends import Ranges
from akv_nixl.agent import Agent, Card
from akv_nixl.worker import Answer, Worker

_TCP_PROBE_US = 5  # UCX expects a probe to take 16 us over TCP, and under 1 within a host


class Writer:
    """One sending agent. Only its worker's thread touches the agent and the tables."""

    agent: Agent

    def __init__(self) -> None:
        self.watched: dict[_Lane, deque[tuple[NixlHandle, Answer[None]]]] = {}
        self.loaded: Counter[str] = Counter()  # two connections may lead to one receiving agent
        self.backlog = 0  # bytes waiting to be posted; the loop keeps this count
        self.worker = Worker("akv-nixl-send", self._poll)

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

    async def submit(self, ranges: Ranges) -> "NixlHandle":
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
        self.handles: set[int] = set()
        self._card = card
        self._remote: str | None = None

    def probe(self) -> "NixlHandle":
        self._remote = self.writer.agent.load(self._card)
        self.writer.loaded[self._remote] += 1
        return self.post(None)

    def post(self, ranges: Ranges | None) -> "NixlHandle":
        assert self._remote is not None
        handle = NixlHandle(self, self.writer.agent.prepare(self._remote, self._card, ranges))
        handle.post()
        return handle

    def seems_slow(self) -> bool:
        """Guess whether the path is TCP. It is only a guess, so no release may rest on it."""
        assert self._remote is not None
        agent = self.writer.agent
        handle = agent.prepare(self._remote, self._card, None)
        try:
            return agent.estimate_us(handle) >= _TCP_PROBE_US
        finally:
            agent.release(handle)

    def close(self) -> None:
        writer, remote, self._remote = self.writer, self._remote, None
        writer.watched.pop(self, None)
        while self.handles:  # at most a probe
            with suppress(Exception):  # NIXL complains of a peer that has gone
                writer.agent.release(self.handles.pop())
        if remote is not None:
            writer.loaded[remote] -= 1
            if not writer.loaded[remote]:
                del writer.loaded[remote]
                with suppress(Exception):
                    writer.agent.unload(remote)


class NixlHandle:
    """Retained until NIXL says that it is done: a released handle can prove nothing."""

    def __init__(self, lane: _Lane, number: int) -> None:
        self._done = False
        self._lane = lane
        self._number = number
        lane.handles.add(number)

    async def done(self) -> None:
        if self._done:
            return
        answer, lane, writer = Answer[None](), self._lane, self._lane.writer
        writer.worker.post(lambda: writer.watched.setdefault(lane, deque()).append((self, answer)))
        await answer.future

    def post(self) -> None:
        if self._lane.writer.agent.post(self._number):
            self._finish()

    def check(self) -> bool:
        if not self._done and self._lane.writer.agent.check(self._number):
            self._finish()
        return self._done

    def _finish(self) -> None:
        self._done = True
        self._lane.handles.remove(self._number)
        self._lane.writer.agent.release(self._number)
