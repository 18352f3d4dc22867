"""The tasks that move bytes: connecting, writing and scattering. Each reports back to the core."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress

import anyio
import numpy as np
from anyio.abc import TaskGroup

from akv.backends import Connection, Handle, Ranges, Transport, defer_to_loop
from akv.planning.route import DESTINATION, SOURCE
from akv.protocol.actions import InPlace, OpenConnection, Scatter, StartWrite
from akv.protocol.core import Core
from akv.runtime.copying import Copier

Step = Callable[[], AbstractContextManager[Core]]

_INLINE_FRAGMENTS = 2048  # planning these takes less time than a hop to a thread
_ASK_AGAIN_AFTER = 0.1, 30.0


class Mover:
    def __init__(self, transport: Transport, copier: Copier, tasks: TaskGroup, step: Step) -> None:
        self._transport = transport
        self._copier = copier
        self._tasks = tasks
        self._step = step
        self._connecting: dict[str, anyio.CancelScope] = {}
        self._connections: dict[str, Connection] = {}
        # Threads of our own: each starts its next copy without waiting for a turn of the loop.
        self._sending = ThreadPoolExecutor(1, "akv-gather", defer_to_loop)
        self._receiving = ThreadPoolExecutor(1, "akv-scatter", defer_to_loop)
        self._planning = anyio.Lock()
        self._in_thread = asyncio.get_running_loop().run_in_executor

    def stop(self) -> None:
        """A copy that is running goes on, and the core still counts it as an accessor."""
        for thread in self._sending, self._receiving:
            thread.shutdown(wait=False, cancel_futures=True)

    def open(self, action: OpenConnection) -> None:
        self._connecting[action.session] = scope = anyio.CancelScope()
        self._tasks.start_soon(self._connect, action, scope)

    def close(self, session: str) -> None:
        if scope := self._connecting.get(session):
            scope.cancel()
        elif connection := self._connections.pop(session, None):
            connection.close()

    async def _connect(self, action: OpenConnection, scope: anyio.CancelScope) -> None:
        failure = None
        try:
            with scope:
                self._connections[action.session] = await self._transport.connect(action.metadata)
        except Exception as error:
            failure = _describe(error)
        del self._connecting[action.session]
        if scope.cancel_called:
            self.close(action.session)
        else:
            with self._step() as core:
                core.connected(action.session, failure)

    async def write(self, job: StartWrite) -> None:
        ranges = failure = None
        try:
            ranges = await self._prepare(job)
        except Exception as error:
            failure = _describe(error)
        with self._step() as core:
            if not core.may_submit(job.write, failure):
                return
        assert ranges is not None
        try:
            handle = await self._connections[job.session].submit(ranges)
        except Exception as error:
            with self._step() as core:
                core.write_failed(job.write, _describe(error))
            return
        with self._step() as core:
            core.submitted(job.write)
        try:
            await handle.done()
        except Exception as error:
            with self._step() as core:
                core.write_failed(job.write, _describe(error))
            await _ask_until_done(handle)
        with self._step() as core:
            core.write_done(job.write)

    async def scatter(self, job: Scatter) -> None:
        def copy() -> None:
            self._copier.scatter(job.route.rows(DESTINATION, job.piece, job.pages), job.slot)

        failure = None
        try:
            await self._in_thread(self._receiving, copy)
        except Exception as error:
            failure = _describe(error)
        with self._step() as core:
            core.scattered(job.grant, failure)

    async def _prepare(self, job: StartWrite) -> Ranges:
        route, piece, target = job.route, job.piece, job.target

        def prepare() -> Ranges:
            if isinstance(target, InPlace):
                return route.plan(piece, job.pages, target.pages)
            if target.slot is None:
                return route.pack(piece, job.pages, target.address)
            slot = self._copier.gather(route.rows(SOURCE, piece, job.pages), target.slot)
            return Ranges(*np.array([[slot], [target.address], [route.size(piece)]], np.int64))

        if isinstance(target, InPlace) and route.estimate_fragments(piece) <= _INLINE_FRAGMENTS:
            async with self._planning:  # one plan for each turn of the loop, however many wait
                return prepare()
        return await self._in_thread(self._sending, prepare)


async def _ask_until_done(handle: Handle) -> None:
    """Only the handle that failed can still prove that its write is over."""
    pause, longest = _ASK_AGAIN_AFTER
    while True:
        await anyio.sleep(pause)
        with suppress(Exception):  # the first error has been reported, and proves as little
            return await handle.done()
        pause = min(2 * pause, longest)


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
