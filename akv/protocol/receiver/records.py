"""The receiver's records: a receive, its claim on each source, and the grants that fill it."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from akv.backends.transport import Revocation
from akv.cache.layout import Tables
from akv.planning.assignment import Assignment, Share
from akv.planning.description import Copy
from akv.planning.group_plan import DESTINATION, Tile
from akv.planning.peer_plan import PeerPlan
from akv.protocol.context import CoreContext
from akv.protocol.gateways import GatewayRecord
from akv.protocol.messages import Intent, OfferMessage, PathProfile, WriteResult
from akv.protocol.request import Request
from akv.protocol.session import Session
from akv.protocol.states import (
    CLAIM,
    GRANT,
    ClaimEvent,
    ClaimState,
    GrantEvent,
    GrantState,
    Machine,
)
from akv.ticket import Endpoint, Ticket

_WRITABLE = GrantState.OPEN, GrantState.AWAITING_WRITER, GrantState.SLOTS_ONLY


class ReceiveRequest(Request):
    """One receive. An expect, a decline and a first contact are receives with no pages."""

    def __init__(
        self,
        context: CoreContext,
        ticket: Ticket,
        tables: Tables,
        have: tuple[int, ...],
        intent: Intent,
    ) -> None:
        self.size = context.profile.layout.size(tables)  # first, since it may run out of memory
        super().__init__(context, ticket, tables)
        self.have = have  # tokens, in each group
        self.intent = intent
        self.call_number = self.id
        self.ready = True  # the device has finished with its pages
        self.checked = False
        self.begun = False  # its shares are fixed, and some may have been granted
        self.layer_awaited = False
        self.in_place = 0  # claims that have unsettled grants of its pages
        self.claims: list[OutgoingClaim] = []


Inlet = GatewayRecord["Grant"]


@dataclass(eq=False)
class InletConnection:
    """The receiver's record of one connection."""

    number: int
    inlet: Inlet
    ours: PathProfile
    theirs: PathProfile
    grants: dict[int, "Grant"] = field(default_factory=dict)  # those whose bytes may arrive
    broke: bool = False  # before its probe had landed
    dropped: bool = False

    @property
    def mapped(self) -> bool:
        """Whether it has slots of its own, which the sender maps."""
        return self.ours.address is None


@dataclass(eq=False)
class RemoteSender:
    """What the receiver keeps about the sender in one session."""

    session: Session
    plan: PeerPlan
    reconnect: Callable[[], None]
    connection: InletConnection | None = None  # set once its probe has landed
    stage_below: int = 0
    grants: dict[int, "Grant"] = field(default_factory=dict)  # those whose bytes may arrive
    unreported: set[int] = field(default_factory=set)  # a revoked grant may still be reported
    early: set[int] = field(default_factory=set)  # unreported grants sent with their claims
    large: set[int] = field(default_factory=set)  # the other unreported grants that are large
    assignments: dict[tuple[PeerPlan, ...], Assignment] = field(default_factory=dict)  # a cache
    # What a receive from this source alone wants, if that is one portion. The key is the ticket's
    # tokens, the receive's and its `have`.
    whole_portions: dict[tuple[int, int, tuple[int, ...]], "Portion | None"] = field(
        default_factory=dict
    )


@dataclass(eq=False)
class Portion:
    """The tiles that one grant covers, which are usually a whole offer.

    If the grant is revoked, the next grant covers the rest of the same portion.

    Attributes:
        layers: The lowest that it has not completed, and its highest.
        staged: It would move faster through slots than in place.
        start: How many of its bytes are in the pages from earlier grants.
    """

    tiles: list[Tile]
    size: int
    layers: tuple[int, int]
    staged: bool
    start: int = 0
    grant: "Grant | None" = None


@dataclass(eq=False)
class OutgoingClaim:
    """What one receive asks of one source. `states.CLAIM` is its table."""

    id: int
    receive: ReceiveRequest
    source: Endpoint
    address: str  # the source's
    machine: Machine[ClaimState, ClaimEvent] = field(default_factory=lambda: Machine(CLAIM))
    sender: RemoteSender | None = None  # none while it is queued
    shares: list[Share] = field(default_factory=list)
    offer: OfferMessage | None = None  # the latest
    asked: list[int] | None = None  # how much of each layer has been queued
    complete: bool = False
    in_place: int = 0  # unsettled grants of its pages
    portions: dict[Portion, None] = field(default_factory=dict)  # those that are not complete
    early: Portion | None = None  # granted with the claim, until the first offer or its settling
    moved: int = 0

    def tiles(self, layers: list[int], before: list[int], ready: list[int]) -> list[Tile]:
        """Return the tiles that this claim wants among the tokens between two offers.

        `before` and `ready` are the two offers' token counts for each of the source's `layers`.
        """
        receive, tiles, first = self.receive, [], 0
        for (start, stop), count in _runs(before, ready):
            last = first + count - 1
            for group_plan, share in self.shares if start < stop else ():
                pairs = group_plan.of_layers(share, layers[first], layers[last])
                have = receive.have[group_plan.group_numbers[DESTINATION]]
                if pairs[0] < pairs[1] and have < receive.tokens:
                    end = min(stop, group_plan.round_up(receive.tokens))
                    tiles += group_plan.wanted(pairs, max(start, have), end, receive.ticket.tokens)
            first = last + 1
        return tiles

    def lacks(self, layer: int) -> bool:
        """Whether some of what this claim wants of `layer` is missing. The receive has begun."""
        if any(portion.layers[0] <= layer <= portion.layers[1] for portion in self.portions):
            return True
        if self.sender is None or layer not in (layers := self.sender.plan.source.layers):
            return False
        asked = self.asked[layers.index(layer)] if self.asked else 0
        return bool(self.tiles([layer], [asked], [self.receive.ticket.tokens]))

    @property
    def closed(self) -> bool:
        return self.machine.state is ClaimState.CLOSED

    @property
    def peer(self) -> str:
        return self.sender.session.peer if self.sender else str(self.source)


@dataclass(eq=False)
class Grant:
    """Memory that a sender has been allowed to write. `states.GRANT` is its table."""

    id: int
    claim: OutgoingClaim
    sender: RemoteSender
    connection: InletConnection
    portion: Portion
    describe: Callable[[], Copy]
    staged: bool
    machine: Machine[GrantState, GrantEvent] = field(default_factory=lambda: Machine(GRANT))
    placed: int | None = None  # bytes of its portion, once the copy engine has ended its job
    result: WriteResult | None = None  # once the writer has reported it
    abandoned: bool = False  # nothing more of it is wanted
    revoked: bool = False  # the receiver has stopped the writer, and needs no report
    holds_pages: bool = True  # whether it is still an accessor of its receive
    checksum: bytes = b""  # the writer's
    followed: bool = False  # the copy engine reports its layers
    timer: int | None = None
    overdue: bool = False

    @property
    def inlet(self) -> Inlet:
        return self.connection.inlet

    @property
    def writable(self) -> bool:
        """Whether there is no proof yet that its writer can store no more of its bytes."""
        return self.machine.state in _WRITABLE

    @property
    def complete(self) -> bool:
        """Whether every byte has been placed, and the writer has reported that it is done."""
        return self.result is WriteResult.DONE and self.placed == self.portion.size

    @property
    def revocable(self) -> bool:
        """Whether closing its inlet proves that its writer can store no more."""
        return self.result is not None or self.inlet.path.revocation is not Revocation.WITH_WRITER

    @property
    def peer(self) -> str:
        return self.sender.session.peer

    @property
    def ticket(self) -> Ticket:
        return self.claim.receive.ticket

    @property
    def orphaned(self) -> bool:
        return self.claim.closed

    @property
    def missing(self) -> str:
        if not self.writable or (self.staged and self.placed is None):  # no writer has the pages
            return "the end of a local copy"
        if self.result is WriteResult.REVOKED:
            return f"the closing of the connection that carried grant {self.id}"
        other = "the closing of its connection" if self.revocable else "its exit (confirm_dead)"
        return f"the writer's report on grant {self.id}, or {other}"


def _runs(before: list[int], ready: list[int]) -> Iterator[tuple[tuple[int, int], int]]:
    """Count the neighbouring layers that have gained the same tokens."""
    if before.count(before[0]) == ready.count(ready[0]) == len(ready):  # as in any whole send
        yield (before[0], ready[0]), len(ready)
    else:
        for gained, run in itertools.groupby(zip(before, ready, strict=True)):
            yield gained, len(list(run))
