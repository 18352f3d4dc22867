"""The packets and messages that peers exchange. `docs/protocol.md` shows a conversation.

A packet crosses the socket, and may be lost, repeated or reordered. Messages travel numbered inside
`Batch` packets, so each takes effect once and in order. Each docstring names the side that sends
it, and then speaks for that side.

A record is encoded as an array of its fields, and its tag is its name without `Message`. A later
release may add a field at the end, with a default, if a peer that skips it still does right. Any
other change needs a new version: see `wire.py`.
"""

from enum import IntEnum
from typing import Annotated

from msgspec import Meta, Struct

from akv.backends.transport import Network
from akv.cache.layout import MAX_BUFFERS, MAX_GROUPS, Layout, Name, Offset
from akv.cache.scope import Meaning
from akv.copy.orders import Loan
from akv.errors import AkvError, Retry
from akv.planning.group_plan import Tile
from akv.settings import MAX_SLOT_BYTES, MAX_SLOTS, MIN_SLOT_BYTES
from akv.ticket import MAX_TEXT, Endpoint

Count = Annotated[int, Meta(ge=0, le=2**62)]
Text = Annotated[str, Meta(max_length=MAX_TEXT)]

MAX_AUX_BYTES = 1 << 20
MAX_OPEN_GRANTS = 256
"""How many unreported grants one session may have. It may have as many early ones besides."""
MAX_GRANT_TILES = 256
MAX_BATCH_MESSAGES = 32
"""The peer handles a whole batch without yielding its loop, so a batch must be short."""
_MAX_CAUSE = 8192
_MAX_LANES, _MAX_WORD = 64, 128
_Word = Annotated[str, Meta(max_length=_MAX_WORD)]


class _WireRecord(Struct, frozen=True, array_like=True):
    pass


class Failure(_WireRecord, frozen=True):
    """Why a transfer ended, in words that are true on both sides.

    It carries the error's `retry` advice, since a later release may name an error class that this
    one lacks.
    """

    kind: Text
    cause: Annotated[str, Meta(max_length=_MAX_CAUSE)]
    retry: Text

    @classmethod
    def of(cls, kind: type[AkvError], cause: str, retry: Retry | None = None) -> "Failure":
        return cls(kind.__name__, cause[:_MAX_CAUSE], retry or kind.retry)

    def again(self, why: str) -> "Failure":
        """Return the same failure for a send that is over, and so has to be prefilled again."""
        return Failure(self.kind, f"{why}: {self.cause}"[:_MAX_CAUSE], "prefill_again")

    def error(self, subject: str) -> AkvError:
        message = f"{subject}: {self.cause}"
        return AkvError.from_dict({"error": self.kind, "message": message, "retry": self.retry})


class PathProfile(_WireRecord, frozen=True):
    """What a runtime offers on one path. With receive slots there, it can also gather to send."""

    name: Text
    pages: bool  # whether the path may touch its pages, in either direction
    slots: Annotated[int, Meta(ge=0, le=MAX_SLOTS)]
    address: Offset | None  # of the first slot, unless each connection maps its own


class ProcessId(_WireRecord, frozen=True):
    """A process id, with all that another process needs to tell whether it means the same."""

    boot: Text
    namespace: Text
    pid: Annotated[int, Meta(ge=1, lt=2**31)]
    started: Count


class Replica(_WireRecord, frozen=True):
    """The ranks that serve the same requests: which of them this one is, and their buffers."""

    name: Text
    rank: Count
    size: Count
    buffers: Annotated[list[tuple[Count, Name]], Meta(max_length=4 * MAX_BUFFERS)]

    def __post_init__(self) -> None:
        if self.rank >= self.size:
            raise ValueError(f"a team of {self.size} has no rank {self.rank}")


class Profile(_WireRecord, frozen=True):
    """What a runtime says of itself at first contact."""

    incarnation: Text
    endpoint: Text
    transport: Text
    meaning: Annotated[Meaning, Meta(max_length=1024)]
    layout: Layout
    paths: Annotated[list[PathProfile], Meta(max_length=16)]  # the best first
    slot_bytes: Annotated[int, Meta(ge=MIN_SLOT_BYTES, le=MAX_SLOT_BYTES)]
    peer_timeout: Annotated[float, Meta(ge=0.1)]
    process: ProcessId | None
    replica: Replica

    def __post_init__(self) -> None:
        if Endpoint.parse(self.endpoint).incarnation != self.incarnation:
            raise ValueError("the endpoint names another incarnation")

    def path(self, name: str) -> PathProfile | None:
        return next((path for path in self.paths if path.name == name), None)


class Intent(IntEnum):
    """What a claim asks for."""

    TAKE = 0
    EXPECT = 1
    DECLINE = 2
    CONTACT = 3


class WriteResult(IntEnum):
    """What became of a write."""

    DONE = 0
    STOPPED = 1
    """Some chunks or none were written. None is under way, and no more will be."""
    REVOKED = 2
    """The writer has stopped, but bytes may still be in the network. This settles nothing."""


class _Tagged(_WireRecord, frozen=True, tag=lambda name: name.removesuffix("Message")):
    pass


class ConnectMessage(_Tagged, frozen=True):
    """Receiver: connect to me like this. It goes only to a sender with an equal meaning.

    The new connection replaces the session's earlier one, which no later grant names.
    """

    connection: Count
    path: Text
    invitation: Annotated[bytes, Meta(max_length=1024)]  # to open the connection's socket
    metadata: bytes
    slots_at: Count | None = None  # on a path whose every inlet has slots of its own


class ConnectedMessage(_Tagged, frozen=True):
    """Sender: my probe has landed, or has failed with `error`. The last fields are a `Network`."""

    connection: Count
    error: Annotated[str, Meta(max_length=_MAX_CAUSE)] | None = None
    stage_below: Count = 0  # ranges smaller than this move faster through slots
    network: _Word = "unknown"
    lanes: Annotated[tuple[_Word, ...], Meta(max_length=_MAX_LANES)] = ()
    fallback: Annotated[str, Meta(max_length=_MAX_CAUSE)] | None = None

    @classmethod
    def landed(cls, connection: int, stage_below: int, network: Network) -> "ConnectedMessage":
        """Build the message for a probe that has landed, cutting long texts to their limits."""
        kind, *lanes = (word[:_MAX_WORD] for word in (network.kind, *network.lanes[:_MAX_LANES]))
        fallback = network.fallback and network.fallback[:_MAX_CAUSE]
        return cls(connection, None, stage_below, kind, tuple(lanes), fallback)


class ReconnectMessage(_Tagged, frozen=True):
    """Sender: I will start no more chunks on this connection. Give me another."""

    connection: Count


class GrantMessage(_Tagged, frozen=True):
    """Receiver: write these tiles once, from the byte `start` on, over the connection `via`.

    `target` is either a loan of slots, or the page numbers of each tile in turn as little-endian
    uint32. Each grant of a session has a higher number than the last.
    """

    grant: Count
    claim: Count
    via: Count
    tiles: Annotated[list[Tile], Meta(min_length=1, max_length=MAX_GRANT_TILES)]
    start: Count
    target: Loan | bytes
    checked: bool = False  # report the checksum of all the tiles too


class ClaimMessage(_Tagged, frozen=True):
    """Receiver: I want this send now, I will want it later, or I decline it for `failure`.

    All ranks of one replica count as a single receiver. The sender groups their claims by
    `call_number`, which each rank increments in the same way. An `early` grant saves a round trip.
    The sender serves it if the claim's first offer is complete, and otherwise reports it as
    stopped.
    """

    claim: Count
    intent: Intent
    key: Text
    attempt: Count
    tokens: Count
    content: Text
    incarnation: Text | None
    call_number: Count
    failure: Failure | None = None
    early: GrantMessage | None = None


class NotedMessage(_Tagged, frozen=True):
    """Sender: your claim, which takes no pages, has had its effect."""

    claim: Count


class OfferMessage(_Tagged, frozen=True):
    """Sender: so many tokens of each of my layers are ready. The last offer has `aux`.

    `runs` counts the runs of consecutive page numbers in each of the sender's groups.
    """

    claim: Count
    ready: Annotated[list[Count], Meta(max_length=MAX_BUFFERS)]
    runs: Annotated[list[Count], Meta(max_length=MAX_GROUPS)]
    aux: Annotated[bytes, Meta(max_length=MAX_AUX_BYTES)] | None
    trace: Text = ""  # a W3C `traceparent`


class RefuseMessage(_Tagged, frozen=True):
    """Sender: this claim has failed. Its grants are still reported one by one."""

    claim: Count
    failure: Failure


class ReportMessage(_Tagged, frozen=True):
    """Sender: this is my last word on the grant."""

    grant: Count
    result: WriteResult
    checksum: Annotated[bytes, Meta(max_length=16)] = b""


class FinishMessage(_Tagged, frozen=True):
    """Receiver: I have all that I wanted from this claim, which is so many bytes."""

    claim: Count
    moved: Count = 0


class FenceMessage(_Tagged, frozen=True):
    """Receiver: this claim has failed. Start no more chunks of its grants, and report each."""

    claim: Count
    failure: Failure


class ByeMessage(_Tagged, frozen=True):
    """Either: every claim of this session has failed, and there will be no more.

    A sender also says that it never started the grants numbered `admitted` and above.
    """

    failure: Failure
    admitted: Count = 0


Message = (
    ConnectMessage
    | ConnectedMessage
    | ReconnectMessage
    | ClaimMessage
    | NotedMessage
    | OfferMessage
    | RefuseMessage
    | GrantMessage
    | ReportMessage
    | FinishMessage
    | FenceMessage
    | ByeMessage
)


class Hello(_Tagged, frozen=True):
    """Receiver: open a session. `nonce` is the same in every repeat."""

    nonce: Text
    profile: Profile


class Welcome(_Tagged, frozen=True):
    """Sender: this is the session's name. It holds my incarnation, and is never used again."""

    nonce: Text
    session: Text
    profile: Profile


class Reject(_Tagged, frozen=True):
    """Sender: there will be no session."""

    nonce: Text
    failure: Failure


class Batch(_Tagged, frozen=True):
    """Either: here are my messages from number `first` on. I have all of yours below `ack`.

    A batch with no messages is a heartbeat.
    """

    session: Text
    first: Count
    ack: Count
    messages: Annotated[list[Message], Meta(max_length=MAX_BATCH_MESSAGES)]


class Reset(_Tagged, frozen=True):
    """Either: I am this incarnation, and I do not know that session."""

    session: Text
    incarnation: Text


Packet = Hello | Welcome | Reject | Batch | Reset
