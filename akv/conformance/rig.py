"""Drives transports as a runtime would, with a time limit on every wait."""

import asyncio
import itertools
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Self, TypeVar

from akv.backends import (
    TRANSPORT_ENTRY_POINTS,
    Connection,
    Handle,
    Inlet,
    Outlet,
    Transport,
    TransportSpec,
)
from akv.conformance.arena import SMALL, Arena, Write

T = TypeVar("T")

_in_doubt: list[object] = []  # memory that a transport may still touch is never freed


@dataclass(frozen=True)
class Subject:
    """The transport under test. See `TransportSuite` for the fields."""

    transport: str
    options: dict[str, str]
    host: str
    patience: float
    quiet: float

    def create(self, host: str | None = None) -> Transport:
        installed = entry_points(group=TRANSPORT_ENTRY_POINTS)
        if ":" in self.transport:
            entry = EntryPoint("", self.transport, TRANSPORT_ENTRY_POINTS)
        elif self.transport in installed.names:
            entry = installed[self.transport]
        else:
            raise LookupError(f"{self.transport!r} is not among {sorted(installed.names)}")
        loopback = self.host in ("localhost", "::1") or self.host.startswith("127.")
        name = secrets.token_hex(8)
        spec = TransportSpec(name, "cpu", 0, host or self.host, loopback, self.options)
        transport: Transport = entry.load()(spec)
        return transport


@dataclass
class Side:
    transport: Transport
    arena: Arena
    earlier: list[Arena] = field(default_factory=list)  # what is open may still have them

    def replace(self, arena: Arena) -> None:
        self.earlier.append(self.arena)
        self.arena = arena
        self.transport.remap(list(arena.regions))


@dataclass
class Door:
    """An inlet, and how much it has been told to expect."""

    inlet: Inlet
    arena: Arena
    expected: int = 0
    open: bool = True

    def expect(self, more: int) -> None:
        self.expected += more
        if self.open:
            self.inlet.expect(self.expected)

    @contextmanager
    def expecting(self) -> Iterator[None]:
        self.expect(1)
        try:
            yield
        finally:
            self.expect(-1)


@dataclass
class Link:
    """A connection and what is at its ends."""

    source: Arena
    outlet: Outlet
    connection: Connection
    door: Door

    def allow(self, grant: int, write: Write) -> None:
        self.door.inlet.allow(grant, lambda: write.spans(self.door.arena.base))

    async def submit(self, grant: int, write: Write) -> Handle:
        ranges = write.ranges(self.source.base, self.door.arena.base)
        return await self.connection.submit(grant, ranges)

    async def send(self, grant: int, write: Write) -> None:
        await (await self.submit(grant, write)).done()


class Rig:
    """Closes all that a test has left open, and fails it if the loop reported an error."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.grants = itertools.count(1)
        self._sides: list[Side] = []
        self._doors: list[Door] = []
        self._outlets: list[Outlet] = []
        self._tasks: list[asyncio.Task[Any]] = []
        self._noise: list[dict[str, Any]] = []

    async def __aenter__(self) -> Self:
        loop = asyncio.get_running_loop()
        self._handler = loop.get_exception_handler()
        loop.set_exception_handler(lambda _, context: self._noise.append(context))
        return self

    async def __aexit__(self, kind: object, *_: object) -> None:
        try:
            await self.cancel_tasks()
            for outlet in list(self._outlets):
                await self.close_outlet(outlet)
            for door in self._doors:
                if door.open:
                    await self.close_inlet(door)
            await self.close_transports()
        finally:
            asyncio.get_running_loop().set_exception_handler(self._handler)
            _in_doubt.extend(self._sides)
            for side in self._sides:
                side.transport.abandon()
        if self._noise and kind is None:
            raise AssertionError(f"the transport left errors to the loop: {self._noise}")

    @asynccontextmanager
    async def limit(self, what: str) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self.subject.patience) as timeout:
                yield
        except TimeoutError:
            if not timeout.expired():
                raise
            raise AssertionError(f"waited {self.subject.patience} s for {what}") from None

    async def within(self, what: str, awaitable: Awaitable[T]) -> T:
        async with self.limit(what):
            return await awaitable

    async def until(self, what: str, condition: Callable[[], object]) -> None:
        async with self.limit(what):
            while not condition():  # noqa: ASYNC110 (nothing signals it)
                await asyncio.sleep(0.001)

    async def settle(self) -> None:
        """Give what must not happen its chance. A slow machine can only miss a fault here."""
        await asyncio.sleep(self.subject.quiet)

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run a call that may fail or hang, until `cancel_tasks`."""
        self._tasks.append(task := asyncio.create_task(coroutine))
        return task

    async def cancel_tasks(self) -> None:
        tasks, self._tasks = self._tasks, []
        for task in tasks:
            task.cancel()
        if tasks and (await asyncio.wait(tasks, timeout=self.subject.patience))[1]:
            raise AssertionError(f"a call ignored its cancellation for {self.subject.patience} s")
        await asyncio.gather(*tasks, return_exceptions=True)

    async def side(self, size: int = SMALL, *, source: bool) -> Side:
        self._sides.append(side := Side(self.subject.create(), Arena(size, source=source)))
        await self.within("Transport.start", side.transport.start(list(side.arena.regions)))
        return side

    async def pair(self, size: int = SMALL) -> tuple[Side, Side]:
        return await self.side(size, source=True), await self.side(size, source=False)

    async def inlet(self, side: Side) -> Door:
        inlet = await self.within("open_inlet", side.transport.open_inlet())
        self._doors.append(door := Door(inlet, side.arena))
        return door

    async def outlet(self, side: Side) -> Outlet:
        self._outlets.append(
            outlet := await self.within("open_outlet", side.transport.open_outlet())
        )
        return outlet

    async def connect(self, outlet: Outlet, metadata: bytes) -> Connection:
        return await self.within("Outlet.connect", outlet.connect(self.subject.host, metadata))

    async def join(self, sender: Side, outlet: Outlet, door: Door) -> Link:
        with door.expecting():
            return Link(sender.arena, outlet, await self.connect(outlet, door.inlet.metadata), door)

    async def link(self, sender: Side, receiver: Side) -> Link:
        return await self.join(sender, await self.outlet(sender), await self.inlet(receiver))

    async def write(self, link: Link, write: Write) -> None:
        """Return in the same turn of the loop as `done` does."""
        link.allow(grant := next(self.grants), write)
        with link.door.expecting():
            await self.within("a write to be done", link.send(grant, write))
        link.door.inlet.withdraw(grant)

    async def close_inlet(self, door: Door) -> None:
        door.open = False
        await self.within("Inlet.close", door.inlet.close())

    async def close_outlet(self, outlet: Outlet) -> None:
        self._outlets.remove(outlet)
        await self.within("Outlet.close", outlet.close())

    async def close_transports(self) -> None:
        self._doors.clear()
        self._outlets.clear()
        while self._sides:
            await self.within("Transport.close", self._sides[-1].transport.close())
            self._sides.pop()


def succeeded(task: asyncio.Task[Any]) -> bool:
    return task.done() and not task.cancelled() and task.exception() is None
