"""The core's record of each inlet and outlet, and the rotation that revokes their writes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from akv.backends.transport import Path
from akv.copy.orders import Opened, Order
from akv.protocol.actions import (
    CloseConnection,
    CloseGateway,
    Direction,
    ExamineGateway,
    GiveOrder,
    OpenGateway,
)
from akv.protocol.context import CoreContext
from akv.protocol.request import Accessor
from akv.protocol.states import GATEWAY, GatewayEvent, GatewayState, Machine

_LONGEST_GRACE = 8  # times `rotation_timeout`
_CALM = 4  # the grace period is reset after this many times its length with no cut-off chunk
_LONGEST_OPENING = 15  # times `rotation_timeout`, for a successor to register its memory


class GatewayUser(Protocol):
    """A session that has a connection through a gateway, or waits for one."""

    def gateway_opened(self) -> None: ...

    def gateway_failed(self, error: str) -> None: ...

    def gateway_retired(self) -> None: ...


A = TypeVar("A", bound=Accessor)


@dataclass(eq=False)
class GatewayRecord(Generic[A]):
    """An inlet or an outlet. Closing one is the smallest revocation that a transport offers."""

    id: int
    path: Path
    machine: Machine[GatewayState, GatewayEvent] = field(default_factory=lambda: Machine(GATEWAY))
    metadata: bytes = b""
    slots_at: int | None = None
    users: dict[GatewayUser, None] = field(default_factory=dict)
    accessors: dict[A, None] = field(default_factory=dict)
    deadline: int | None = None  # the timer of its rotation
    predecessor: "GatewayRecord[A] | None" = None  # it serves until this one has opened
    stalled: bool = False
    obsolete: bool = False  # it is to retire as soon as it has opened

    @property
    def usable(self) -> bool:
        """Whether its copy engine takes orders."""
        return self.machine.state in (GatewayState.OPEN, GatewayState.RETIRING)

    @property
    def gone(self) -> bool:
        return self.machine.state is GatewayState.GONE


class Gateways(Generic[A]):
    """All the inlets of a runtime, or all its outlets. `states.GATEWAY` is their table.

    A shared path has one gateway for all sessions, and any other path has one for each session.

    A rotation first opens a successor, which may have tens of GB to register. The old gateway
    serves its connections meanwhile, and then retires. It closes once everything on it is overdue,
    or once nothing on it has finished within `grace_period`. All who need it closed share that one
    rotation.
    """

    def __init__(
        self, context: CoreContext, direction: Direction, on_gone: Callable[[A], None]
    ) -> None:
        self._context = context
        self._direction = direction
        self._on_gone = on_gone
        self._all: dict[int, GatewayRecord[A]] = {}
        self._retiring: dict[GatewayRecord[A], None] = {}
        self._current: dict[str, GatewayRecord[A]] = {}  # of each shared path
        self._grace = self._grace_until = 0.0
        self._serving = True

    def __contains__(self, gateway: int) -> bool:
        return gateway in self._all

    @property
    def renewed(self) -> bool:
        return not any(gateway.obsolete for gateway in self._all.values())

    @property
    def grace_period(self) -> float:
        """How many seconds a retiring gateway waits for chunks that are still wanted.

        Cutting a chunk off makes its peer rotate too, which may cut off other chunks. On a link
        that is too slow for `rotation_timeout` this could go on for ever, so each such rotation
        doubles the wait.
        """
        recent = self._context.now < self._grace_until
        return self._grace if recent else self._context.settings.rotation_timeout

    def join(self, user: GatewayUser, path: Path) -> GatewayRecord[A]:
        """Return the gateway for a new connection. If it is still opening, `user` is told later."""
        gateway = self._current.get(path.name) or self._open(path)
        gateway.users[user] = None
        return gateway

    def leave(self, user: GatewayUser, gateway: GatewayRecord[A], *, connected: bool) -> None:
        gateway.users.pop(user, None)
        if not gateway.path.shared:
            self.rotate(gateway)
        elif not connected and gateway.machine.state is GatewayState.OPEN:
            self._context.actions.append(ExamineGateway(gateway.id))  # our gateway may be why

    def order(self, gateway: GatewayRecord[A], order: Order) -> None:
        """Give an order to a gateway's copy engine, unless it is closing, which ends every job."""
        if gateway.usable:
            self._context.actions.append(GiveOrder(gateway.id, order))

    def disconnect(self, gateway: GatewayRecord[A], connection: int) -> None:
        if gateway.usable:
            self._context.actions.append(CloseConnection(gateway.id, connection))

    def rotate(self, gateway: GatewayRecord[A]) -> None:
        """Start to rotate `gateway` out, unless that has begun."""
        if gateway.machine.state is not GatewayState.OPEN:
            return
        if not gateway.path.shared:
            self._retire(gateway)
        elif gateway is self._current.get(gateway.path.name):
            self._context.rotations += 1
            self._context.log("info", "rotation_started", gateway=self._direction)
            if self._serving:
                self._open(gateway.path).predecessor = gateway
                longest = _LONGEST_OPENING * self._context.settings.rotation_timeout
                gateway.deadline = self._context.after(longest, lambda: self._retire(gateway))
            else:
                del self._current[gateway.path.name]
                self._retire(gateway)

    def stop_serving(self) -> None:
        """No request is left to serve, so no rotation needs a successor or waits for one."""
        self._serving = False
        for gateway in list(self._all.values()):
            self._retire_predecessor(gateway)

    def rotate_all(self) -> None:
        """Rotate every gateway that has the pages registered."""
        for gateway in list(self._all.values()):
            if (profile := self._context.profile.path(gateway.path.name)) and profile.pages:
                gateway.obsolete = True
                self.rotate(gateway)

    def finished(self, gateway: GatewayRecord[A], accessor: A) -> None:
        del gateway.accessors[accessor]
        if gateway in self._retiring and not accessor.overdue:
            self._extend(gateway)  # it is making progress, and its queue is bounded

    def close_retired(self) -> None:
        for gateway in list(self._retiring):
            # We wait for the successor, so that memory in doubt stays registered. A stalled gateway
            # closes anyway, since its successor may need the port or the memory that it has.
            successor = self._current.get(gateway.path.name)
            replaced = successor is None or successor.usable or not self._serving
            if gateway.stalled or (replaced and all(each.overdue for each in gateway.accessors)):
                gateway.machine.fire(
                    GatewayEvent.STALLED if gateway.stalled else GatewayEvent.DRAINED
                )
                del self._retiring[gateway]
                self._context.timers.cancel(gateway.deadline)
                self._context.actions.append(CloseGateway(gateway.id))
                if gateway.path.shared and not all(each.orphaned for each in gateway.accessors):
                    self._back_off()

    def opened(self, number: int, event: Opened) -> None:
        gateway = self._all[number]
        gateway.machine.fire(GatewayEvent.OPENED)
        gateway.metadata, gateway.slots_at = event.metadata, event.slots_at
        if gateway.obsolete or not (gateway.path.shared or gateway.users):
            self.rotate(gateway)
            self._retire(gateway)
        else:
            for user in list(gateway.users):
                user.gateway_opened()
        self._retire_predecessor(gateway)

    def failed(self, number: int, error: str) -> None:
        """A gateway did not open. The next connection will try to open another."""
        gateway = self._all.pop(number)
        gateway.machine.fire(GatewayEvent.NOT_OPENED)
        self._current.pop(gateway.path.name, None)
        for user in list(gateway.users):
            user.gateway_failed(error)
        self._retire_predecessor(gateway)

    def outdated(self, number: int, *, failed: bool) -> None:
        """Replace a gateway. If its copy engine has `failed`, it stops serving at once."""
        self.rotate(gateway := self._all[number])
        if failed:
            self._retire(gateway)

    def closed(self, number: int) -> None:
        gateway = self._all.pop(number)
        gateway.machine.fire(GatewayEvent.CLOSED)
        for accessor in list(gateway.accessors):
            if accessor in gateway.accessors:  # settling one can settle another
                self._on_gone(accessor)

    def _open(self, path: Path) -> GatewayRecord[A]:
        gateway = GatewayRecord[A](next(self._context.ids), path)
        self._all[gateway.id] = gateway
        if path.shared:
            self._current[path.name] = gateway
        self._context.actions.append(OpenGateway(gateway.id, self._direction, path.name))
        return gateway

    def _retire_predecessor(self, gateway: GatewayRecord[A]) -> None:
        predecessor, gateway.predecessor = gateway.predecessor, None
        if predecessor is not None:
            self._retire(predecessor)

    def _retire(self, gateway: GatewayRecord[A]) -> None:
        if gateway.machine.state is GatewayState.OPEN:
            gateway.machine.fire(GatewayEvent.RETIRED)
            self._retiring[gateway] = None
            self._extend(gateway)
            for user in list(gateway.users):
                user.gateway_retired()

    def _back_off(self) -> None:
        most = _LONGEST_GRACE * self._context.settings.rotation_timeout
        self._grace = min(2 * self.grace_period, most)
        self._grace_until = self._context.now + _CALM * self._grace

    def _extend(self, gateway: GatewayRecord[A]) -> None:
        def stall() -> None:
            gateway.stalled = True

        self._context.timers.cancel(gateway.deadline)
        gateway.stalled = False
        gateway.deadline = self._context.after(self.grace_period, stall)
