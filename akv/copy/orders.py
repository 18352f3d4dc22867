"""The orders that the protocol gives a copy engine, and the events that the engine reports.

A *job* is an engine's work on one grant. Its number is unique within the runtime. A *position*
counts bytes from the start of the grant's `Copy`.
"""

from collections.abc import Callable
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from akv.backends.transport import Network, SignalSocket
from akv.copy.signals import WireInt
from akv.planning.description import Copy

SMALL_JOB = 1 << 20
"""Both sides keep room for jobs of up to this size, so that they overtake larger ones."""
MOST_SLOTS = 4
"""The most slots of one connection: one filling, one travelling, one emptying and one spare."""


class Slots(NamedTuple):
    """Where slots lie, end to end. Shared slots have no `address`: each connection maps them."""

    address: int | None
    slot_bytes: int


class Loan(Struct, frozen=True, array_like=True):
    """The slots that one connection's jobs share. A loan may grow, and ends with its last job.

    A grant carries this to the sender, so its fields are part of the wire protocol.
    """

    number: WireInt
    slots: Annotated[tuple[WireInt, ...], Meta(min_length=1, max_length=MOST_SLOTS)]


class Attach(Struct):
    """Serve a connection on this socket. A sender also gets the inlet's metadata and slots."""

    connection: int
    socket: SignalSocket
    metadata: bytes = b""
    slots: Slots = Slots(None, 0)


class Detach(Struct):
    """Close a connection, all of whose jobs have ended."""

    connection: int


class StartWrite(Struct):
    """Start a job that writes a grant from the position `start` up to `size`.

    Attributes:
        claim: The claim that the grant belongs to. Claims take turns, and each keeps its jobs in
            order.
        source: Describes the sender's pages.
        destination: Describes the receiver's pages, or is the loan of the receiver's slots.
        own: The sender's slots to gather into. Without them, bytes go straight from the pages.
        address: Where the receiver's first buffer is. A chunk in a slot gets the same alignment.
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


class StartRead(Struct):
    """Start a job that takes in a grant from the position `start` up to `size`.

    The chunks arrive in the slots of `loan`. Without a loan, they are written in place.
    """

    connection: int
    job: int  # the grant's number
    start: int
    size: int
    destination: Callable[[], Copy]
    loan: Loan | None


def is_small(order: StartWrite | StartRead, slot_bytes: int) -> bool:
    """Whether an order starts a small job, which travels as one chunk and may share a slot."""
    return order.size - order.start <= min(SMALL_JOB, slot_bytes // 2)


class StopJob(Struct):
    """Start no more of a job's chunks. It may have ended already."""

    job: int


class ReportLayers(Struct):
    """Report each layer of a `StartRead` as it is completed."""

    job: int


class ReadSignals(Struct):
    """Read a connection's signals now, even though its thread is not listening for them."""

    connection: int


Order = Attach | Detach | StartWrite | StartRead | StopJob | ReportLayers | ReadSignals


class Opened(Struct):
    """The gateway is open. With `slots_at`, it uses its own slots there, and not its path's."""

    metadata: bytes
    slots_at: int | None = None


class NotOpened(Struct):
    error: str


class Outdated(Struct):
    """The gateway should be replaced.

    Either a new gateway might reach a peer that this one cannot, or this one's engine has `failed`.
    """

    failed: bool = False


class Closed(Struct):
    """The gateway has closed, which revoked every write. A receiver's jobs ended before this."""


class Probed(Struct):
    """A connection's probe is done, so its path works."""

    connection: int
    stage_below: int
    network: Network


class Broken(Struct):
    """A connection carries nothing more, and its jobs have been stopped.

    Attributes:
        in_doubt: Some writes were under way, and the transport will never say that they are done.
        violation: The peer broke the protocol.
    """

    connection: int
    cause: str
    in_doubt: bool = False
    violation: bool = False


class JobEnded(Struct):
    """The engine starts no more of this job's chunks, and all that it started have ended.

    Attributes:
        position: Every byte before this was written by a sender, or placed by a receiver.
        error: Why a local copy failed.
    """

    job: int
    position: int
    error: str | None = None


class Gathered(Struct):
    """A stopped job no longer reads its pages, though writes from its slots are still under way."""

    job: int


class LayersPlaced(Struct):
    """A job that was sent `ReportLayers` has completed all its layers below `layer`."""

    job: int
    layer: int


Event = (
    Opened | NotOpened | Outdated | Closed | Probed | Broken | JobEnded | Gathered | LayersPlaced
)
Emit = Callable[[Event], None]
