"""Sending queries to memory tiers, and matching their answers."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import anyio
import zmq.asyncio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from akv.errors import (
    AkvError,
    ClosedError,
    OverloadedError,
    ProtocolError,
    TransportError,
    UntrustedPeerError,
)
from akv.protocol import queries
from akv.protocol.actions import Origin
from akv.protocol.queries import MemoryAnswer, MemoryQuery
from akv.runtime.control.context import end_context, start_context
from akv.runtime.control.dialler import Dialler, Handlers
from akv.runtime.control.keyring import Keyring
from akv.runtime.control.keys import Keys
from akv.settings import Settings
from akv.ticket import Endpoint
from akv.trust import TrustedPeers

_IDLE = 60.0  # seconds that a connection is kept after an answer
_UNANSWERED = 5.0  # and after none: long enough for a slow handshake, since it is dialled meanwhile


@dataclass
class _Line:
    """The queries that one address has yet to answer."""

    waiting: dict[int, asyncio.Future[MemoryAnswer]] = field(default_factory=dict)
    timer: asyncio.TimerHandle | None = None


class QueryClient:
    """Has connections of its own, so that it needs no session and no listener.

    Args:
        most: How many addresses it may be connected to.
    """

    def __init__(
        self,
        context: zmq.asyncio.Context,
        keyring: Keyring | None,
        tasks: TaskGroup,
        trusted: TrustedPeers,
        most: int,
    ) -> None:
        handlers = Handlers(self._answered, lambda: None, self._refused, self._refused)
        self.dialler = Dialler(context, keyring, tasks, handlers)
        self._trusted, self._most, self._closed = trusted, most, False
        self._lines: dict[str, _Line] = {}
        self._numbers = itertools.count()
        self._background: set[asyncio.Task[None]] = set()

    async def ask(self, address: str, query: MemoryQuery) -> MemoryAnswer:
        """Wait for an answer until cancelled. Raises an `AkvError` or an `OSError`."""
        loop, number = asyncio.get_running_loop(), next(self._numbers)
        answer: asyncio.Future[MemoryAnswer]
        line = self._line_to(address)
        line.waiting[number] = answer = loop.create_future()
        try:
            self.dialler.send(address, queries.encode(replace(query, number=number)))
            return await answer
        finally:
            del line.waiting[number]
            if not line.waiting and not self._closed:
                answered = answer.done() and not answer.cancelled() and not answer.exception()
                line.timer = loop.call_later(
                    _IDLE if answered else _UNANSWERED, self._hang_up, address
                )

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Run `work` until it ends or this closes."""
        self._background.add(task := asyncio.create_task(work))
        task.add_done_callback(self._background.discard)
        if self._closed:
            task.cancel()

    def close(self) -> None:
        """Fail every query. Call this before the task group ends."""
        self._closed = True
        for task in self._background:
            task.cancel()
        for address, line in self._lines.items():
            if line.timer is not None:
                line.timer.cancel()
            self._fail(address, ClosedError("the runtime has closed"))
        self.dialler.close()

    def _line_to(self, address: str) -> _Line:
        if self._closed:
            raise ClosedError("the runtime has closed")
        if (line := self._lines.get(address)) is None:
            if not self._trusted.trusts(Endpoint.parse(address)):
                raise UntrustedPeerError(f"its rank at {address} is not among our peers=")
            if len(self._lines) >= self._most:
                idle = next((each for each, its in self._lines.items() if not its.waiting), None)
                if idle is None:
                    raise OverloadedError(f"{self._most} ranks are being asked (max_peers)")
                self._hang_up(idle)
            line = self._lines[address] = _Line()
        if line.timer is not None:
            line.timer.cancel()
        return line

    def _hang_up(self, address: str) -> None:
        if (timer := self._lines.pop(address).timer) is not None:
            timer.cancel()
        self.dialler.hang_up(address)

    def _answered(self, origin: Origin, data: bytes) -> None:
        try:
            answer = queries.decode(data, MemoryAnswer)
        except ProtocolError as error:
            self._fail(str(origin), error)
            return
        except MemoryError:  # the answer counts as lost
            return
        waiting = self._lines.get(str(origin), _Line()).waiting.get(answer.number)
        if waiting is not None and not waiting.done():
            waiting.set_result(answer)

    def _refused(self, address: str, cause: str) -> None:
        self._fail(address, UntrustedPeerError(cause))

    def _fail(self, address: str, error: AkvError) -> None:
        for waiting in self._lines.get(address, _Line()).waiting.values():
            if not waiting.done():
                waiting.set_exception(error)


@asynccontextmanager
async def query_client(keys: Keys | None, trusted: TrustedPeers) -> AsyncIterator[QueryClient]:
    """Open a client for a process that has no runtime."""
    settings, keyring = Settings(), None if keys is None else Keyring(keys)
    try:
        context = await anyio.to_thread.run_sync(start_context, settings)
    except (OSError, RuntimeError, MemoryError, zmq.ZMQError) as error:
        raise TransportError(f"the control sockets did not start: {error!r}") from None
    try:
        async with anyio.create_task_group() as tasks:
            client = QueryClient(context, keyring, tasks, trusted, settings.max_peers)
            if keyring is not None:
                dialler = client.dialler
                tasks.start_soon(keyring.follow, lambda: bool(dialler.connections), dialler.rekey)
            try:
                yield client
            finally:
                client.close()
                tasks.cancel_scope.cancel()
    finally:
        await end_context(context)
