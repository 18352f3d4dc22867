"""The receiver's records: a receive, its claim on each source, and the grants that fill it."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from akv.cache.layout import Ints
from akv.planning.route import Piece, Route
from akv.protocol.context import Context
from akv.protocol.messages import Intent, Offer
from akv.protocol.request import Request
from akv.protocol.session import Session
from akv.protocol.states import CLAIM, GRANT, ClaimState, GrantState, Machine
from akv.ticket import Endpoint, Ticket


class Receive(Request):
    """Also the record of an expect, a decline or a first contact, which have no pages."""

    def __init__(
        self,
        context: Context,
        registry: dict[int, Request],
        ticket: Ticket,
        table: Ints,
        have: int,
        intent: Intent,
    ) -> None:
        super().__init__(context, registry, ticket, table, have)
        self.intent = intent
        self.claims: list[Claim] = []


@dataclass(eq=False)
class Outlet:
    """What one session has open on this side."""

    session: Session
    route: Route
    grants: dict[int, "Grant"] = field(default_factory=dict)  # those that await a report
    granted_bytes: int = 0  # in those
    published: int = 0  # grants ever


@dataclass(eq=False)
class Claim:
    id: int
    receive: Receive
    source: Endpoint
    machine: Machine[ClaimState] = field(default_factory=lambda: Machine(CLAIM))
    outlet: Outlet | None = None  # none while it is queued
    offer: Offer | None = None
    complete: bool = False
    staged: bool = False
    pieces: Iterator[Piece] | None = None  # those not yet granted
    lacking: int = 0  # bytes not yet in the pages

    @property
    def closed(self) -> bool:
        return self.machine.state is ClaimState.CLOSED

    @property
    def peer(self) -> str:
        return self.outlet.session.peer if self.outlet else str(self.source)


@dataclass(eq=False)
class Grant:
    id: int
    number: int
    claim: Claim
    outlet: Outlet
    piece: Piece
    size: int
    pages: Ints
    slot: int | None = None
    machine: Machine[GrantState] = field(default_factory=lambda: Machine(GRANT))

    @property
    def peer(self) -> str:
        return self.outlet.session.peer

    @property
    def ticket(self) -> Ticket:
        return self.claim.receive.ticket

    @property
    def orphaned(self) -> bool:
        return self.claim.closed

    @property
    def missing(self) -> str:
        if self.machine.state is GrantState.SCATTERING:
            return "the end of a local copy"
        return f"the writer's report on grant {self.number}"
