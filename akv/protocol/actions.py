"""What the core asks the runtime to do."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from akv.copy.orders import Order, Slots
from akv.errors import AkvError
from akv.planning.description import Copy
from akv.protocol.messages import ProcessId

Direction = Literal["inlet", "outlet"]
Origin = str | bytes
"""The other end of a socket: an address that we dialled, or the routing id of a caller."""


class Transmit(Struct):
    to: Origin
    data: bytes


class HangUp(Struct):
    address: str


class Watch(Struct):
    """Call `Core.exited` when this process exits, and `Core.set_watched` if that cannot be seen."""

    incarnation: str
    process: ProcessId


class Unwatch(Struct):
    incarnation: str


class OpenGateway(Struct):
    """Open an inlet or an outlet, and pass its thread's events to `Core.copy_event`."""

    gateway: int
    direction: Direction
    path: str


class CloseGateway(Struct):
    """Close an inlet or an outlet. The core gives it no more orders after this."""

    gateway: int


class ExamineGateway(Struct):
    """Ask the transport whether a new gateway might reach a peer that this one cannot."""

    gateway: int


class Invite(Struct):
    """Wait for a sender to dial this inlet, and give `Core.invited` the invitation to pass on."""

    inlet: int
    connection: int


class Dial(Struct):
    """Open a connection's socket, and have this outlet write a probe to the peer's inlet."""

    outlet: int
    connection: int
    host: str
    invitation: bytes
    metadata: bytes
    slots: Slots


class CloseConnection(Struct):
    """Close a connection that has no job. It may be open, still opening, or never opened."""

    gateway: int
    connection: int


class GiveOrder(Struct):
    """Give an order to a gateway's copy engine."""

    gateway: int
    order: Order


class TakeChecksum(Struct):
    """Take the checksum of some pages, and then call `Core.checksum_taken`."""

    job: int
    describe: Callable[[], Copy]


class LayersArrived(Struct):
    """More of a receive has arrived since `Core.has_layer` last returned false."""

    transfer: int


class End(Struct):
    """A transfer has its outcome. This alone says nothing about its pages."""

    transfer: int
    peer: str | None
    error: AkvError | None
    moved: int
    aux: bytes | None
    receivers: int
    moving: float | None  # seconds since its first grant
    trace: str  # the sender's trace context
    tokens: int  # how many the transfer asked for


class Release(Struct):
    """Nothing can touch this transfer's pages any more. This always comes after its `End`."""

    transfer: int


class Log(Struct):
    level: Literal["debug", "info", "warning"]
    event: str
    fields: dict[str, object]


GatewayAction = GiveOrder | OpenGateway | CloseGateway | ExamineGateway | Dial | CloseConnection
_TransferAction = End | Release | LayersArrived | TakeChecksum
Action = GatewayAction | _TransferAction | Invite | Transmit | HangUp | Watch | Unwatch | Log
