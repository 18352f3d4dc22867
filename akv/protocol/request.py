"""What the core keeps for every send and receive: its outcome, and what may touch its pages."""

from dataclasses import dataclass, field
from typing import Protocol

from akv.cache.layout import Tables
from akv.outcomes import Held, held_fields
from akv.protocol.accessors import Accessors
from akv.protocol.actions import End, Release
from akv.protocol.context import CoreContext
from akv.protocol.messages import Failure
from akv.ticket import Ticket

_WARN_AFTER = 1.0  # a healthy peer answers a fence well within this


class Accessor(Protocol):
    """A grant or a write. It names its peer, and the proof that it is still `missing`."""

    @property
    def peer(self) -> str: ...

    @property
    def missing(self) -> str: ...


@dataclass
class Requests:
    """The requests that have not been released. Those in `ended` are in quarantine."""

    by_id: dict[int, "Request"] = field(default_factory=dict)
    ended: dict["Request", None] = field(default_factory=dict)


class Request:
    """One send or receive. It emits `Release` when it has ended and has no accessor left."""

    def __init__(
        self,
        context: CoreContext,
        requests: Requests,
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
        self._requests = requests
        self._accessors: Accessors[Accessor] = Accessors()
        self._warning: int | None = None
        requests.by_id[self.id] = self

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
            self._requests.ended[self] = None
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
        del self._requests.by_id[self.id]
        self._requests.ended.pop(self, None)
        self._context.actions.append(Release(self.id))

    def _warn(self) -> None:
        if held := self.held():
            self._context.log("warning", "memory_held", **held_fields(held))
