"""What the core asks the runtime to do."""

from dataclasses import dataclass
from typing import Literal

from akv.cache.layout import Ints
from akv.errors import AkvError
from akv.planning.leg import Leg, Piece
from akv.protocol.messages import Process

Direction = Literal["inlet", "outlet"]
Origin = str | bytes
"""The other end of a socket: an address that we dialled, or the routing id of a caller."""


@dataclass(slots=True)
class Transmit:
    to: Origin
    data: bytes


@dataclass(slots=True)
class HangUp:
    address: str


@dataclass(slots=True)
class Watch:
    """If this process can be seen, call `Core.exited` when it exits."""

    incarnation: str
    process: Process


@dataclass(slots=True)
class Unwatch:
    incarnation: str


@dataclass(slots=True)
class OpenGateway:
    """Open an inlet or an outlet, then call `Core.gateway_opened` or `Core.gateway_failed`."""

    gateway: int
    direction: Direction


@dataclass(slots=True)
class CloseGateway:
    """Stop reporting on its connections and submitted writes. With proof, `Core.gateway_closed`."""

    gateway: int


@dataclass(slots=True)
class ExamineGateway:
    """If the transport finds it outdated, call `Core.gateway_outdated`."""

    gateway: int


@dataclass(slots=True)
class OpenConnection:
    """Connect and probe, then call `Core.connected`."""

    connection: int
    outlet: int
    host: str
    metadata: bytes


@dataclass(slots=True)
class CloseConnection:
    """It may be open, opening, or never have been asked for."""

    connection: int


@dataclass(slots=True)
class Expect:
    """This many writes and probes may now arrive."""

    inlet: int
    writes: int


@dataclass(slots=True)
class Allow:
    """One write may now fill this receive slot or, with none, these pages."""

    inlet: int
    grant: int
    leg: Leg
    piece: Piece
    pages: Ints
    slot: int | None


@dataclass(slots=True)
class Withdraw:
    inlet: int
    grant: int


@dataclass(slots=True)
class InPlace:
    """Write straight into these pages of the receiver's."""

    pages: Ints


@dataclass(slots=True)
class Staged:
    """Fill the receiver's slot at `address`: through this send slot, or straight from the pages."""

    slot: int | None
    address: int


@dataclass(slots=True)
class StartWrite:
    """Plan or gather, then ask `Core.may_submit`. Every step is reported back under `write`."""

    write: int
    connection: int
    grant: int
    leg: Leg
    piece: Piece
    pages: Ints
    target: InPlace | Staged
    checked: bool  # take the checksum of the piece in its pages, for `Core.may_submit`


@dataclass(slots=True)
class Scatter:
    """Copy a receive slot into pages and check them, as far as asked. Then `Core.scattered`."""

    grant: int
    leg: Leg
    piece: Piece
    pages: Ints
    slot: int | None
    checksum: bytes | None


@dataclass(slots=True)
class Progress:
    """More of a receive has arrived since `Core.has_layer` last said no."""

    transfer: int


@dataclass(slots=True)
class End:
    """A transfer's outcome."""

    transfer: int
    peer: str | None
    error: AkvError | None
    moved: int
    aux: bytes | None
    receivers: int
    moving: float | None  # seconds since its first grant
    trace: str  # its sender's


@dataclass(slots=True)
class Release:
    """Nothing can touch this transfer's pages any more. It always follows the `End`."""

    transfer: int


@dataclass(slots=True)
class Log:
    level: Literal["debug", "info", "warning"]
    event: str
    fields: dict[str, object]


Action = (
    Transmit
    | HangUp
    | Watch
    | Unwatch
    | OpenGateway
    | CloseGateway
    | ExamineGateway
    | OpenConnection
    | CloseConnection
    | Expect
    | Allow
    | Withdraw
    | StartWrite
    | Scatter
    | Progress
    | End
    | Release
    | Log
)
