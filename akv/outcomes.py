"""The plain records that describe a transfer's success, held memory, and a store's contents."""

from dataclasses import dataclass, field
from typing import Any, Literal

from akv.ticket import Ticket

Shortfall = Literal[
    "store_failed",  # a store or a peer is down, full, late or closed
    "damaged",  # an entry could not be read
    "timeout",  # the fetch's own
    "pages_needed",  # the publish gave way to an allocation or a shrink
    "overloaded",  # the runtime is at `max_sends` or `max_receives`, or a store at `lease_bytes`
    "too_long",  # the rest of the prompt would only evict its head
    "not_computed",  # the cache of the last token is all zeros
    "shortage",  # the process lacked a thread, a descriptor or memory
    "drain",
    "no_store",  # none takes publishes, or the prompt has no name
]
"""Why a fetch or a publish succeeded with fewer tokens than it could have."""


@dataclass(frozen=True)
class Result:
    """A successful outcome.

    Attributes:
        ticket: The transfer's ticket.
        bytes: How many bytes of cache moved. For a send, that is the sum over its receivers.
        aux: For a receive, the sender's auxiliary payload as plain data, or `None`.
        receivers: For a send, how many receivers got all that they asked for.
        tokens: How many leading tokens are now in the pages, or after a publish in a store. Only
            for a fetch, a publish or a receive of a prefix can that be fewer than the ticket's.
        shortfall: Why a publish was dropped or a fetch was cut short, such as "store_failed". It is
            `None` for one that did all that it could: an entry that no store has is only a miss.
    """

    ticket: Ticket
    bytes: int
    aux: Any
    receivers: int
    tokens: int
    shortfall: Shortfall | None = None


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


@dataclass(frozen=True)
class StoreContents:
    """What one store holds. An entry of a memory tier is one page of one group.

    Attributes:
        entries: How many it has. A store that changes while it is listed may count some twice.
        bytes: Their size.
        damaged: How many `verify` found to be truncated or altered.
        blank: How many `verify` found to be all zeros, and so never computed.
    """

    entries: int
    bytes: int
    damaged: int = 0
    blank: int = 0


def held_fields(held: Held) -> dict[str, object]:
    """The fields of a log event about `held`."""
    bound = {"request": held.ticket.key, "attempt": held.ticket.attempt, "peer": held.peer}
    return bound | {"memory": held.memory, "bytes": held.bytes, "missing": held.missing}
