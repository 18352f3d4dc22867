"""Writing: connections to receivers, and the handles of their writes."""

import asyncio
from collections import Counter, deque
from concurrent.futures import Future
from contextlib import suppress

from akv.backends import Ranges
from akv_nixl.agent import Agent, Card
from akv_nixl.worker import Worker


class Outbound:
    """The state of the sending agent. Only its worker's thread touches it."""

    agent: Agent

    def __init__(self) -> None:
        self.watched: dict[NixlConnection, deque[tuple[NixlHandle, Future[None]]]] = {}
        self.loaded: Counter[str] = Counter()  # two connections may lead to one agent
        self.worker = Worker("akv-nixl-send", self._poll)

    def _poll(self) -> int:
        """Check each connection's oldest write. Later ones seldom finish first, and can wait."""
        calls = len(self.watched)
        for connection, waiting in list(self.watched.items()):
            handle, answer = waiting[0]
            try:
                if not handle.check():
                    continue
                answer.set_result(None)
            except Exception as error:
                answer.set_exception(error)
            waiting.popleft()
            if not waiting:
                del self.watched[connection]
        return calls


class NixlConnection:
    def __init__(self, outbound: Outbound, card: Card) -> None:
        self.outbound = outbound
        self.handles: set[int] = set()
        self._card = card
        self._remote: str | None = None

    async def open(self) -> None:
        try:
            await self.outbound.worker.call(self._load)
            probe = await self.outbound.worker.call(lambda: self._post(None))
            await probe.done()
        except BaseException:
            self.close()
            raise

    async def submit(self, ranges: Ranges) -> "NixlHandle":
        return await self.outbound.worker.call(lambda: self._post(ranges))

    def close(self) -> None:
        self.outbound.worker.post(self._unload)

    def _load(self) -> None:
        self._remote = self.outbound.agent.load(self._card)
        self.outbound.loaded[self._remote] += 1

    def _post(self, ranges: Ranges | None) -> "NixlHandle":
        assert self._remote is not None
        handle = NixlHandle(self, self.outbound.agent.prepare(self._remote, self._card, ranges))
        handle.post()
        return handle

    def _unload(self) -> None:
        outbound, remote, self._remote = self.outbound, self._remote, None
        outbound.watched.pop(self, None)
        while self.handles:  # at most a probe
            with suppress(Exception):  # NIXL complains of a peer that has gone
                outbound.agent.release(self.handles.pop())
        if remote is not None:
            outbound.loaded[remote] -= 1
            if not outbound.loaded[remote]:
                del outbound.loaded[remote]
                with suppress(Exception):
                    outbound.agent.unload(remote)


class NixlHandle:
    """Retained until NIXL says that it is done: a released handle can prove nothing."""

    def __init__(self, connection: NixlConnection, number: int) -> None:
        self._connection = connection
        self._number = number
        self._done = False
        connection.handles.add(number)

    async def done(self) -> None:
        if self._done:
            return
        answer: Future[None] = Future()
        answer.set_running_or_notify_cancel()  # so that only the worker's thread resolves it
        connection = self._connection
        watched = connection.outbound.watched
        connection.outbound.worker.post(
            lambda: watched.setdefault(connection, deque()).append((self, answer))
        )
        await asyncio.wrap_future(answer)

    def post(self) -> None:
        if self._connection.outbound.agent.post(self._number):
            self._finish()

    def check(self) -> bool:
        if not self._done and self._connection.outbound.agent.check(self._number):
            self._finish()
        return self._done

    def _finish(self) -> None:
        self._done = True
        self._connection.handles.remove(self._number)
        self._connection.outbound.agent.release(self._number)
