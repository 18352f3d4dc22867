"""The receiver's records: a receive, its claim on each source, and the grants that fill it."""

from dataclasses import dataclass, field

import numpy as np

from akv.backends.transport import Revokes
from akv.cache.layout import Ints, Tables
from akv.planning.leg import Leg, Piece
from akv.planning.route import Route
from akv.planning.shares import Deal, Share
from akv.protocol.context import Context
from akv.protocol.gateways import Gateway
from akv.protocol.messages import Intent, Offer
from akv.protocol.peers import Peer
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
        tables: Tables,
        have: tuple[int, ...],
        intent: Intent,
    ) -> None:
        super().__init__(context, registry, ticket, tables)
        layout = context.profile.layout
        self.size = layout.size(tables)
        self.have = have  # tokens, in each group
        self.intent = intent
        self.turn = self.id
        self.ready = True  # the device has finished with its pages
        self.checked = False
        self.begun = False
        self.lacking = np.zeros(len(layout.buffers) if tables else 0, np.int64)  # once it has begun
        self.watched = False  # someone awaits a layer
        self.in_place = 0  # claims that have unsettled grants of its pages
        self.claims: list[Claim] = []


Inlet = Gateway["Grant"]


def revokes(inlet: Inlet, writer: Peer) -> bool:
    """Whether closing `inlet` stops `writer`, with no help from it."""
    return inlet.revokes is Revokes.ANY_WRITER or (
        inlet.revokes is Revokes.OTHER_HOSTS and writer.elsewhere
    )


def copies(inlet: Inlet, writer: Peer) -> bool:
    """Whether a write is probably a copy between host memories, which no release may rest on."""
    return inlet.revokes is Revokes.OTHER_HOSTS and not writer.elsewhere


@dataclass(eq=False)
class Connection:
    number: int
    inlet: Inlet


@dataclass(eq=False)
class Feed:
    """What one session has open on this side."""

    session: Session
    route: Route
    connection: Connection | None = None  # the one that grants name, once its probe has landed
    revocable: bool = False
    copies: bool = False
    grants: dict[int, "Grant"] = field(default_factory=dict)  # those whose bytes may arrive
    granted: int = 0  # bytes in those
    unreported: set[int] = field(default_factory=set)  # a revoked grant may still be reported
    deals: dict[tuple[Route, ...], Deal] = field(default_factory=dict)  # where it is listed first


@dataclass(eq=False)
class Claim:
    id: int
    receive: Receive
    source: Endpoint
    machine: Machine[ClaimState] = field(default_factory=lambda: Machine(CLAIM))
    feed: Feed | None = None  # none while it is queued
    shares: list[Share] = field(default_factory=list)
    offer: Offer | None = None  # the latest
    asked: list[int] | None = None  # how much of each layer has been queued
    complete: bool = False
    in_place: int = 0  # unsettled grants of its pages
    lacking: int = 0  # bytes not yet in the pages

    @property
    def closed(self) -> bool:
        return self.machine.state is ClaimState.CLOSED

    @property
    def peer(self) -> str:
        return self.feed.session.peer if self.feed else str(self.source)


@dataclass(eq=False)
class Grant:
    id: int
    claim: Claim
    feed: Feed
    connection: Connection
    leg: Leg
    piece: Piece
    pages: Ints
    size: int
    slot: int | None = None
    machine: Machine[GrantState] = field(default_factory=lambda: Machine(GRANT))
    timer: int | None = None
    overdue: bool = False
    writer_stopped: bool = False  # it stores no more, but the network may still have its bytes

    @property
    def inlet(self) -> Inlet:
        return self.connection.inlet

    @property
    def revocable(self) -> bool:
        """Whether the end of its inlet settles it."""
        return self.writer_stopped or revokes(self.inlet, self.feed.session.counterpart)

    @property
    def peer(self) -> str:
        return self.feed.session.peer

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
        if self.writer_stopped:
            return f"the closing of the connection that carried grant {self.id}"
        other = "the closing of its connection" if self.revocable else "its exit (confirm_dead)"
        return f"the writer's report on grant {self.id}, or {other}"
