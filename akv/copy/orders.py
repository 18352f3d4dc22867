"""What the protocol tells a copy engine, and what the engine reports back.

A *job* is an engine's work on one grant. It has a number that no other job of the runtime has.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from akv.backends.transport import Network, SignalSocket
from akv.planning.description import Copy

SMALL_JOB = 1 << 20
"""Both sides keep room for jobs of up to this size, so that they overtake larger ones."""
MOST_SLOTS = 4
"""One connection's slots: one is being filled, one travels, one is being emptied, one is spare."""


def is_small(size: int, slot_bytes: int) -> bool:
    """A small job travels whole, perhaps in one slot with others."""
    return size <= min(SMALL_JOB, slot_bytes // 2)


class Slots(NamedTuple):
    """Slots that lie end to end. With no `address`, the connection has mapped its own."""

    address: int | None
    slot_bytes: int


_Count = Annotated[int, Meta(ge=0, le=2**62)]


class Loan(Struct, frozen=True, array_like=True):
    """Slots that one connection's jobs share. It may grow, and ends with the last of those jobs.

    A grant carries this to the sender, so its fields are part of the wire protocol.
    """

    number: _Count
    slots: Annotated[tuple[_Count, ...], Meta(min_length=1, max_length=MOST_SLOTS)]


@dataclass(slots=True)
class Attach:
    """Serve a connection over this socket. A writer gets the inlet's metadata and slots too."""

    connection: int
    socket: SignalSocket
    metadata: bytes = b""
    slots: Slots = Slots(None, 0)  # noqa: RUF009 - it is immutable


@dataclass(slots=True)
class Detach:
    """Close a connection, all of whose jobs have ended."""

    connection: int


@dataclass(slots=True)
class StartWrite:
    """Write a grant from the position `start` on.

    Attributes:
        claim: Claims take turns, and the jobs of one keep their order.
        source: Describes the sender's pages.
        destination: Describes the receiver's pages, or is the loan of its slots.
        own: The slots to gather into. With none, bytes go straight from the pages.
        address: Where the receiver's first buffer is. Chunks are aligned like it in a slot.
    """

    connection: int
    job: int
    grant: int
    claim: int
    start: int
    size: int
    source: Callable[[], Copy]
    destination: Callable[[], Copy] | Loan
    own: Loan | None
    address: int


@dataclass(slots=True)
class StartRead:
    """Place a grant's chunks from the position `start` on. With no `loan`, they come in place."""

    connection: int
    job: int  # the grant's number
    start: int
    size: int
    destination: Callable[[], Copy]
    loan: Loan | None


@dataclass(slots=True)
class StopJob:
    """Start no more of a job's chunks. It may have ended already."""

    job: int


@dataclass(slots=True)
class ReportLayers:
    """Report each layer of a `StartRead` as it is completed."""

    job: int


@dataclass(slots=True)
class ReadSignals:
    """Signals may be waiting on a connection whose thread does not listen for them."""

    connection: int


Order = Attach | Detach | StartWrite | StartRead | StopJob | ReportLayers | ReadSignals


@dataclass(slots=True)
class Opened:
    """With `slots_at`, the gateway has slots of its own there, in place of its path's."""

    metadata: bytes
    slots_at: int | None = None


@dataclass(slots=True)
class NotOpened:
    error: str


@dataclass(slots=True)
class Outdated:
    """A new gateway might reach a peer that this one cannot, or this one's engine has `failed`."""

    failed: bool = False


@dataclass(slots=True)
class Closed:
    """The transport has revoked every write. A receiver's jobs have all ended before this."""


@dataclass(slots=True)
class Probed:
    connection: int
    stage_below: int
    network: Network


@dataclass(slots=True)
class Broken:
    """A connection carries nothing more, and its jobs have been stopped.

    Attributes:
        in_doubt: Writes that were under way will never be known to be done.
        violation: The peer broke the protocol.
    """

    connection: int
    cause: str
    in_doubt: bool = False
    violation: bool = False


@dataclass(slots=True)
class JobEnded:
    """The engine starts no more of this job's chunks, and all that it started have ended.

    Attributes:
        position: All bytes before this were written, or placed.
        error: Why a local copy failed.
    """

    job: int
    position: int
    error: str | None = None


@dataclass(slots=True)
class Gathered:
    """A stopped write reads its pages no more, though its slots are still being written."""

    job: int


@dataclass(slots=True)
class LayersPlaced:
    """A followed `StartRead` has completed all its layers below `layer`."""

    job: int
    layer: int


Event = (
    Opened | NotOpened | Outdated | Closed | Probed | Broken | JobEnded | Gathered | LayersPlaced
)
Emit = Callable[[Event], None]


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
