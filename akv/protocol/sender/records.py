"""The sender's records: a send, the claims on it, and the writes that serve them."""

from dataclasses import dataclass, field

from akv.planning.leg import Leg, Piece
from akv.planning.route import Route
from akv.protocol import messages
from akv.protocol.actions import InPlace
from akv.protocol.context import Context
from akv.protocol.gateways import Gateway
from akv.protocol.messages import Failure
from akv.protocol.request import Request
from akv.protocol.sender.parties import Party, Seats
from akv.protocol.session import Session
from akv.protocol.states import CLAIM, WRITE, ClaimState, Machine, WriteState
from akv.ticket import Ticket, TicketId


class Send(Request):
    """It starts with no pages. They come with its offers."""

    def __init__(
        self,
        context: Context,
        registry: dict[int, Request],
        ticket: Ticket,
        seats: int,
        claim_timeout: float,
    ) -> None:
        super().__init__(context, registry, ticket, tables=())
        self.ready: dict[int, int] = {}  # how many tokens of each layer, from the first offer on
        self.runs: list[int] = []
        self.aux: bytes | None = None  # until it is finished
        self.seats = Seats(seats)
        self.claim_timeout = claim_timeout
        self.claims: dict[Claim, None] = {}
        self.expiry: int | None = None
        self.failure: Failure | None = None
        self.peer: str | None = None


@dataclass(eq=False)
class Inbox:
    """What one session has open on this side."""

    session: Session
    route: Route | None  # none if the peer is refused
    claims: dict[int, "Claim"] = field(default_factory=dict)
    writes: int = 0  # unsettled
    started: int = 0  # of those, the ones that have left the queue
    started_large: int = 0
    admitted: int = 0  # every grant numbered below this has been


@dataclass(eq=False)
class Connection:
    id: int
    number: int  # the receiver's name for it
    metadata: bytes
    outlet: Gateway["Write"]
    landed: bool = False
    retired: bool = False
    writes: int = 0  # that the transport has


@dataclass(eq=False)
class Claim:
    inbox: Inbox
    wish: messages.Claim
    machine: Machine[ClaimState] = field(default_factory=lambda: Machine(CLAIM))
    send: Send | None = None
    party: Party | None = None
    writes: dict["Write", None] = field(default_factory=dict)

    @property
    def ticket_id(self) -> TicketId:
        return self.wish.key, self.wish.attempt

    @property
    def team(self) -> messages.Team:
        return self.inbox.session.profile.team

    @property
    def takes(self) -> bool:
        return self.wish.intent is messages.Intent.TAKE

    @property
    def closed(self) -> bool:
        return self.machine.state is ClaimState.CLOSED


@dataclass(eq=False)
class Write:
    id: int
    grant: int
    claim: Claim
    connection: Connection
    send: Send
    leg: Leg
    piece: Piece
    target: InPlace | int  # the receiver's pages, or the address of its slot
    checked: bool
    checksum: bytes = b""
    slot: int | None = None
    started: bool = False
    reads_pages: bool = True
    timer: int | None = None
    overdue: bool = False
    machine: Machine[WriteState] = field(default_factory=lambda: Machine(WRITE))

    @property
    def size(self) -> int:
        return self.leg.size(self.piece)

    @property
    def peer(self) -> str:
        return self.claim.inbox.session.peer

    @property
    def ticket(self) -> Ticket:
        return self.send.ticket

    @property
    def orphaned(self) -> bool:
        return self.claim.closed

    @property
    def missing(self) -> str:
        if self.machine.state is WriteState.ADMITTED:
            return "the end of a local copy"
        after = " after an error" if self.machine.state is WriteState.IN_DOUBT else ""
        return f"the end of the write for grant {self.grant}{after}, or of its connection"
