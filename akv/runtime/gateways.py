"""The tasks that own the transport's inlets, outlets and connections, from opening to proof."""

from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import AbstractContextManager, suppress
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskGroup

from akv.backends import Connection, Inlet, Outlet, Region, Transport
from akv.log import log
from akv.protocol.actions import OpenConnection, OpenGateway
from akv.protocol.core import Core

Step = Callable[[], AbstractContextManager[Core]]
_Gateway = TypeVar("_Gateway", Inlet, Outlet)


class Doors:
    """A transport, with its first inlet and outlet opened early so that start-up shows errors."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._inlet: Inlet | None = None
        self._outlet: Outlet | None = None

    async def prepare(self) -> None:
        if self._transport.shared:
            self._outlet = await self._transport.open_outlet()
            self._inlet = await self._transport.open_inlet()

    def remap(self, regions: list[Region]) -> list[Inlet | Outlet]:
        """Return the early ones that nobody has used. They have the old regions, and must close."""
        self._transport.remap(regions)
        unused = [each for each in (self._inlet, self._outlet) if each is not None]
        self._inlet = self._outlet = None
        return unused

    async def open_inlet(self) -> Inlet:
        inlet, self._inlet = self._inlet, None
        return inlet or await self._transport.open_inlet()

    async def open_outlet(self) -> Outlet:
        outlet, self._outlet = self._outlet, None
        return outlet or await self._transport.open_outlet()


class Gateways:
    def __init__(
        self, doors: Doors, tasks: TaskGroup, step: Step, catch_up: Callable[[], Awaitable[None]]
    ) -> None:
        self.inlets: dict[int, Inlet] = {}
        self.discarding = 0
        self._doors = doors
        self._tasks = tasks
        self._step = step
        self._catch_up = catch_up
        self._outlets: dict[int, Outlet] = {}
        self._groups: dict[int, TaskGroup] = {}  # of all that calls into a gateway
        self._connecting: dict[int, anyio.CancelScope] = {}
        self._connections: dict[int, tuple[int, Connection]] = {}

    def open(self, action: OpenGateway) -> None:
        if action.direction == "inlet":
            self._tasks.start_soon(self._own_inlet, action.gateway)
        else:
            self._tasks.start_soon(self._own_outlet, action.gateway)

    def close(self, gateway: int) -> None:
        self._groups.pop(gateway).cancel_scope.cancel()

    def remap(self, regions: list[Region]) -> None:
        for gateway in self._doors.remap(regions):
            self.discarding += 1
            self._tasks.start_soon(self._discard, gateway)

    def examine(self, gateway: int) -> None:
        self._groups[gateway].start_soon(self._examine, gateway)

    def connect(self, action: OpenConnection) -> None:
        self._connecting[action.connection] = scope = anyio.CancelScope()
        self._groups[action.outlet].start_soon(self._connect, action, scope)

    def disconnect(self, number: int) -> None:
        if scope := self._connecting.pop(number, None):
            scope.cancel()
        elif number in self._connections:
            self._connections.pop(number)[1].close()

    def use(self, number: int, job: Callable[[Connection], Coroutine[Any, Any, None]]) -> None:
        """Run `job` until it ends, or the connection's outlet starts to close."""
        outlet, connection = self._connections[number]
        self._groups[outlet].start_soon(job, connection)

    async def _own_inlet(self, number: int) -> None:
        if (inlet := await self._open(number, self._doors.open_inlet)) is not None:
            self.inlets[number] = inlet
            await self._serve(
                number, lambda c: c.gateway_opened(number, inlet.metadata, inlet.revokes)
            )
            del self.inlets[number]
            await self._revoke(number, inlet)

    async def _own_outlet(self, number: int) -> None:
        if (outlet := await self._open(number, self._doors.open_outlet)) is not None:
            self._outlets[number] = outlet
            await self._serve(number, lambda core: core.gateway_opened(number))
            del self._outlets[number]
            self._connections = {n: c for n, c in self._connections.items() if c[0] != number}
            await self._revoke(number, outlet)

    async def _open(
        self, number: int, opener: Callable[[], Awaitable[_Gateway]]
    ) -> _Gateway | None:
        try:
            return await opener()
        except Exception as error:
            with self._step() as core:
                core.gateway_failed(number, describe(error))
            return None

    async def _serve(self, number: int, announce: Callable[[Core], None]) -> None:
        """Return once the core has closed the gateway, and nothing calls into it any more."""
        async with anyio.create_task_group() as self._groups[number]:
            with self._step() as core:
                announce(core)
            await anyio.sleep_forever()

    async def _examine(self, number: int) -> None:
        outdated = False
        with suppress(Exception):  # the connection's failure has been reported, and this is a guess
            outdated = await (self.inlets.get(number) or self._outlets[number]).outdated()
        if outdated:
            with self._step() as core:
                core.gateway_outdated(number)

    async def _revoke(self, number: int, gateway: Inlet | Outlet) -> None:
        await _close(gateway)
        with self._step() as core:
            core.gateway_closed(number)

    async def _discard(self, gateway: Inlet | Outlet) -> None:
        await _close(gateway)
        with self._step():  # the core never knew of it, but a step wakes whoever waits
            self.discarding -= 1

    async def _connect(self, action: OpenConnection, scope: anyio.CancelScope) -> None:
        connection = failure = None
        with scope:
            await self._catch_up()  # after a stall, the next packet may retire this metadata
            try:
                connection = await self._outlets[action.outlet].connect(
                    action.host, action.metadata
                )
            except Exception as error:
                failure = describe(error)
        if self._connecting.pop(action.connection, None) is None:
            if connection is not None and action.outlet in self._groups:
                connection.close()
            return
        if connection is not None:
            self._connections[action.connection] = action.outlet, connection
        with self._step() as core:
            core.connected(action.connection, failure)


async def _close(gateway: Inlet | Outlet) -> None:
    for pause in pauses():
        try:
            await gateway.close()
            return
        except Exception as error:
            log("error", "revocation_failed", cause=describe(error))
            await anyio.sleep(pause)


def pauses() -> Iterator[float]:
    """Seconds to wait between attempts at getting a proof. They never run out."""
    pause = 0.1
    while True:
        yield pause
        pause = min(2 * pause, 30.0)


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
