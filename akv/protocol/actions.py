"""What the core asks the runtime to do."""

from dataclasses import dataclass
from typing import Literal

from akv.cache.layout import Ints
from akv.errors import AkvError
from akv.planning.route import Piece, Route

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
class OpenConnection:
    """Connect and probe, then call `Core.connected`."""

    session: str
    metadata: bytes


@dataclass(slots=True)
class CloseConnection:
    session: str


@dataclass(slots=True)
class Expect:
    """This many writes and probes may now arrive."""

    writes: int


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
    session: str
    route: Route
    piece: Piece
    pages: Ints
    target: InPlace | Staged


@dataclass(slots=True)
class Scatter:
    """Copy a receive slot into pages, then call `Core.scattered`."""

    grant: int
    route: Route
    piece: Piece
    pages: Ints
    slot: int


@dataclass(slots=True)
class End:
    """A transfer's outcome."""

    transfer: int
    peer: str | None
    error: AkvError | None
    moved: int
    aux: bytes | None
    receivers: int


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
    | OpenConnection
    | CloseConnection
    | Expect
    | StartWrite
    | Scatter
    | End
    | Release
    | Log
)
