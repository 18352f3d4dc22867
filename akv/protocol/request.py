"""The rule that releases a transfer's pages, and the core's record of a send or a receive."""

from collections.abc import Iterator
from typing import Generic, Protocol, TypeVar

from akv.cache.layout import Tables
from akv.outcomes import Held, held_fields
from akv.protocol.actions import End, Release
from akv.protocol.context import CoreContext
from akv.protocol.messages import Failure
from akv.protocol.states import PAGES, Machine, PagesEvent, PagesState
from akv.ticket import Ticket

A = TypeVar("A")
_WARN_AFTER = 1.0  # a healthy peer answers a fence well within this
_OPEN = PagesState.IDLE, PagesState.IN_USE


class Accessors(Generic[A]):
    """All that may touch one transfer's pages: its grants, its writes or its local copies.

    Every kind of transfer uses this. The pages are released when it has been closed and is empty,
    and at no other time. An accessor is added before it can touch them, and is dropped only on
    evidence that it no longer can. `states.PAGES` is its table.
    """

    def __init__(self) -> None:
        self._machine = Machine(PAGES)
        self._accessors: dict[A, None] = {}

    def __iter__(self) -> Iterator[A]:
        """Yield the oldest first."""
        return iter(self._accessors)

    @property
    def open(self) -> bool:
        """Whether an accessor may still be added."""
        return self._machine.state in _OPEN

    @property
    def released(self) -> bool:
        return self._machine.state is PagesState.RELEASED

    def add(self, accessor: A) -> None:
        self._accessors[accessor] = None  # first, so that a `MemoryError` changes nothing
        self._machine.fire(PagesEvent.ACCESSOR_ADDED)

    def drop(self, accessor: A) -> bool:
        """Forget an accessor that has ended, and return whether that releases the pages."""
        del self._accessors[accessor]
        if not self._accessors:
            self._machine.fire(PagesEvent.LAST_ACCESSOR_ENDED)
        return self.released

    def close(self) -> bool:
        """Allow no new accessor, and return whether that releases the pages."""
        self._machine.fire(PagesEvent.CLOSED)
        return self.released


class Accessor(Protocol):
    """A grant or a write, which may touch pages, slots and the gateway that carries it."""

    overdue: bool  # we have stopped waiting for it, and want its gateway closed instead

    @property
    def ticket(self) -> Ticket: ...

    @property
    def peer(self) -> str: ...

    @property
    def missing(self) -> str:
        """The evidence that it is still waiting for."""

    @property
    def orphaned(self) -> bool:
        """Whether its claim has ended, so that it will not be granted again."""


class Request:
    """One send or receive. It emits `Release` when it has ended and has no accessor left."""

    def __init__(
        self,
        context: CoreContext,
        ticket: Ticket,
        tables: Tables,
    ) -> None:
        self.id = next(context.ids)
        self.ticket = ticket
        self.tokens = ticket.tokens  # a receive may take fewer
        self.tables = tables
        self.moved = 0
        self.trace = ""
        self._first_grant: float | None = None
        self._ended = 0.0
        self.deadline: int | None = None
        self._context = context
        self._accessors: Accessors[Accessor] = Accessors()
        self._warning: int | None = None
        context.requests[self.id] = self

    @property
    def open(self) -> bool:
        return self._accessors.open

    def granted(self) -> None:
        """Note the time of the first grant, for the statistics."""
        if self._first_grant is None:
            self._first_grant = self._context.now

    def add_accessor(self, accessor: Accessor) -> None:
        self._accessors.add(accessor)

    def drop_accessor(self, accessor: Accessor) -> None:
        if self._accessors.drop(accessor):
            self._release()

    def fix_outcome(
        self,
        failure: Failure | None,
        peer: str | None,
        aux: bytes | None = None,
        receivers: int = 0,
    ) -> None:
        """End the request. Its pages are released now only if they have no accessor."""
        released = self._accessors.close()
        error = None
        if failure is not None:
            error = failure.error(f"{self.ticket} with {peer}" if peer else str(self.ticket))
        self._ended = now = self._context.now
        moving = None if self._first_grant is None else now - self._first_grant
        self._context.actions.append(
            End(self.id, peer, error, self.moved, aux, receivers, moving, self.trace, self.tokens)
        )
        if released:
            self._release()
        else:
            self._context.quarantined[self] = None
            self._warning = self._context.after(_WARN_AFTER, self._warn)

    def held(self) -> Held | None:
        """Describe the pages, if the request has ended and they are not released."""
        if self.open or self._accessors.released:
            return None
        oldest, size = next(iter(self._accessors)), self._context.profile.layout.size(self.tables)
        return Held(
            self.ticket, oldest.peer, "pages", size, oldest.missing, self._context.now - self._ended
        )

    def _release(self) -> None:
        self._context.timers.cancel(self._warning)
        del self._context.requests[self.id]
        self._context.quarantined.pop(self, None)
        self._context.actions.append(Release(self.id))

    def _warn(self) -> None:
        if held := self.held():
            self._context.log("warning", "memory_held", **held_fields(held))
