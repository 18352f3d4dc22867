"""The sender's records: a send, the claims on it, and the writes that serve them."""

import math
from collections import OrderedDict
from dataclasses import dataclass, field

from akv.cache.layout import Ints
from akv.copy.orders import Loan
from akv.planning.group_plan import Tile
from akv.planning.peer_plan import PeerPlan
from akv.protocol import messages
from akv.protocol.context import CoreContext
from akv.protocol.gateways import GatewayRecord
from akv.protocol.messages import Failure, PathProfile
from akv.protocol.request import Request
from akv.protocol.sender.receivers import ReceiverGroup, ReceiverQuota
from akv.protocol.session import Session
from akv.protocol.states import (
    CLAIM,
    WRITE,
    ClaimEvent,
    ClaimState,
    Machine,
    WriteEvent,
    WriteState,
)
from akv.ticket import Ticket, TicketId


class SendRequest(Request):
    """One send. It starts with no pages, and gets them as the caller offers them."""

    def __init__(
        self,
        context: CoreContext,
        ticket: Ticket,
        quota: int,
        claim_timeout: float,
    ) -> None:
        super().__init__(context, ticket, tables=())
        self.ready: dict[int, int] = {}  # how many tokens of each layer, from the first offer on
        self.runs: list[int] | None = None  # counted when an offer first needs them
        self.aux: bytes | None = None  # none until the send is complete
        # Each rank that fetches from a memory tier asks for a send of its own.
        self.quota = ReceiverQuota(quota, for_one_rank=context.serves_memory)
        self.claimed = False  # whether a receive has asked for its pages
        self.claim_timeout = claim_timeout
        self.claims: dict[IncomingClaim, None] = {}
        self.expiry: int | None = None
        self.fed_at = 0.0
        self.idle_timer: int | None = None
        self.failure: Failure | None = None
        self.peer: str | None = None


@dataclass(eq=False)
class RemoteReceiver:
    """What the sender keeps about the receiver in one session."""

    session: Session
    plan: PeerPlan | None  # none if the peer is refused
    claims: dict[int, "IncomingClaim"] = field(default_factory=dict)
    unoffered: OrderedDict["IncomingClaim", None] = field(default_factory=OrderedDict)
    writes: int = 0  # unsettled
    early: int = 0  # of those, the ones that came with their claims
    connection: "OutletConnection | None" = None  # the last that the receiver asked for
    admitted: int = 0  # every grant numbered below this has been admitted


@dataclass(eq=False)
class OutletConnection:
    """The sender's record of one connection."""

    id: int
    request: messages.ConnectMessage
    outlet: GatewayRecord["Write"]
    ours: PathProfile
    theirs: PathProfile
    landed: bool = False
    retired: bool = False
    writes: dict["Write", None] = field(default_factory=dict)  # unsettled

    @property
    def number(self) -> int:
        """The receiver's name for it."""
        return self.request.connection


@dataclass(eq=False)
class IncomingClaim:
    """What one rank of a receiver asks of one send. `states.CLAIM` is its table."""

    receiver: RemoteReceiver
    message: messages.ClaimMessage
    machine: Machine[ClaimState, ClaimEvent] = field(default_factory=lambda: Machine(CLAIM))
    send: SendRequest | None = None
    group: ReceiverGroup | None = None
    writes: dict["Write", None] = field(default_factory=dict)
    early: messages.GrantMessage | None = None  # until the first offer
    breaks: int = 0  # of its connection, since any of its bytes were written
    placed: dict[Tile, int] = field(default_factory=dict)  # of broken grants, by their first tile

    @property
    def ticket_id(self) -> TicketId:
        return self.message.key, self.message.attempt

    @property
    def replica(self) -> messages.Replica:
        return self.receiver.session.profile.replica

    @property
    def takes(self) -> bool:
        return self.message.intent is messages.Intent.TAKE

    @property
    def closed(self) -> bool:
        return self.machine.state is ClaimState.CLOSED


@dataclass(eq=False)
class Write:
    """The sender's work on one grant. `states.WRITE` is its table."""

    id: int
    grant: int
    claim: IncomingClaim
    connection: OutletConnection
    send: SendRequest
    plan: PeerPlan
    tiles: list[Tile]
    start: int
    size: int
    target: list[Ints] | Loan  # the receiver's pages for each tile, or its slots
    early: bool
    checksum: bytes = b""
    borrows: bool = False  # whether it uses the connection's loan of send slots
    timer: int | None = None
    due: float = math.inf  # when it is revoked, once it has been stopped
    overdue: bool = False
    machine: Machine[WriteState, WriteEvent] = field(default_factory=lambda: Machine(WRITE))

    @property
    def peer(self) -> str:
        return self.claim.receiver.session.peer

    @property
    def ticket(self) -> Ticket:
        return self.send.ticket

    @property
    def orphaned(self) -> bool:
        return self.claim.closed

    @property
    def missing(self) -> str:
        if self.machine.state is WriteState.CHECKING:
            return "the end of a local copy"
        return f"the end of the write for grant {self.grant}, or of its connection"
