"""The two ends that sends and receives share: the outcome and the release."""

from dataclasses import dataclass, field
from typing import Literal, Protocol

from akv.cache.layout import Tables
from akv.protocol.actions import End, Release
from akv.protocol.context import CoreContext
from akv.protocol.messages import Failure
from akv.protocol.states import TRANSFER, Machine, TransferState
from akv.ticket import Ticket

_WARN_AFTER = 1.0  # a healthy peer answers a fence well within this


@dataclass(frozen=True)
class Held:
    """Memory that an ended request has not released, and why.

    Attributes:
        ticket: The request that owns it.
        peer: The endpoint of the peer that it is charged to, or the name of a store.
        memory: The engine's pages, or one of akv's staging slots.
        bytes: Its size.
        missing: The proof that would release it.
        seconds: How long ago its request ended, or its slot was lent.
    """

    ticket: Ticket
    peer: str
    memory: Literal["pages", "slot"]
    bytes: int
    missing: str
    seconds: float = field(default=0.0, compare=False)

    def __str__(self) -> str:
        return (
            f"{self.ticket} holds {self.bytes} bytes ({self.memory}) for {self.peer}, "
            f"awaiting {self.missing}"
        )


def held_fields(held: Held) -> dict[str, object]:
    """The fields of a log event about `held`."""
    bound = {"request": held.ticket.key, "attempt": held.ticket.attempt, "peer": held.peer}
    return bound | {"memory": held.memory, "bytes": held.bytes, "missing": held.missing}


class Accessor(Protocol):
    """A grant, a write or a copy that may still touch memory."""

    @property
    def peer(self) -> str: ...

    @property
    def missing(self) -> str: ...


@dataclass
class Requests:
    """Those that have not been released."""

    by_id: dict[int, "Request"] = field(default_factory=dict)
    ended: dict["Request", None] = field(default_factory=dict)


class Request:
    """One transfer. It is released when it has ended and has no accessor, and at no other time."""

    def __init__(
        self,
        context: CoreContext,
        registry: Requests,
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
        self._registry = registry
        self._machine = Machine(TRANSFER)
        self._accessors: dict[Accessor, None] = {}
        self._warning: int | None = None
        registry.by_id[self.id] = self

    @property
    def open(self) -> bool:
        return self._machine.state is TransferState.OPEN

    def granted(self) -> None:
        if self._first_grant is None:
            self._first_grant = self._context.now

    def add_accessor(self, accessor: Accessor) -> None:
        if not self.open:
            raise RuntimeError(f"{self.ticket} has ended, and nothing new may touch its pages")
        self._accessors[accessor] = None

    def drop_accessor(self, accessor: Accessor) -> None:
        del self._accessors[accessor]
        self._release_if_unused()

    def fix_outcome(
        self,
        failure: Failure | None,
        peer: str | None,
        aux: bytes | None = None,
        receivers: int = 0,
    ) -> None:
        self._machine.move(TransferState.ENDED)
        error = None
        if failure is not None:
            error = failure.error(f"{self.ticket} with {peer}" if peer else str(self.ticket))
        self._ended = now = self._context.now
        moving = None if self._first_grant is None else now - self._first_grant
        self._context.actions.append(
            End(self.id, peer, error, self.moved, aux, receivers, moving, self.trace, self.tokens)
        )
        if self._accessors:
            self._registry.ended[self] = None
            self._warning = self._context.after(_WARN_AFTER, self._warn)
        self._release_if_unused()

    def held(self) -> Held | None:
        """Describe the pages, if the request has ended and they are not released."""
        if self.open or not self._accessors:
            return None
        oldest, size = next(iter(self._accessors)), self._context.profile.layout.size(self.tables)
        return Held(
            self.ticket, oldest.peer, "pages", size, oldest.missing, self._context.now - self._ended
        )

    def _release_if_unused(self) -> None:
        if not self.open and not self._accessors:
            self._machine.move(TransferState.RELEASED)
            self._context.timers.cancel(self._warning)
            del self._registry.by_id[self.id]
            self._registry.ended.pop(self, None)
            self._context.actions.append(Release(self.id))

    def _warn(self) -> None:
        if held := self.held():
            self._context.log("warning", "memory_held", **held_fields(held))
