"""What peers say to each other. `docs/protocol.md` shows the conversations.

*Packets* cross the socket, and may be lost, repeated or reordered. *Messages* ride in `Batch`
packets, numbered, and so take effect once and in order.
"""

from enum import IntEnum
from typing import Annotated

from msgspec import Meta, Struct

from akv.cache.layout import Layout, Offset
from akv.cache.scope import Meaning
from akv.errors import AkvError
from akv.planning.route import Piece
from akv.ticket import MAX_TEXT

Count = Annotated[int, Meta(ge=0)]
Text = Annotated[str, Meta(max_length=MAX_TEXT)]

MAX_AUX_BYTES = 1 << 20
MAX_OPEN_GRANTS = 64
"""How many unsettled grants one session may have."""


class Failure(Struct, frozen=True, array_like=True):
    """Why something ended: the name of an error class, and a cause that holds on both sides."""

    kind: Text
    cause: str

    @classmethod
    def of(cls, kind: type[AkvError], cause: str) -> "Failure":
        return cls(kind.__name__, cause)

    def error(self, subject: str) -> AkvError:
        return AkvError.from_dict({"error": self.kind, "message": f"{subject}: {self.cause}"})


class Staging(Struct, frozen=True, array_like=True):
    """Where a runtime's receive slots are. It has as many slots of this size for sending."""

    address: Offset
    slot_bytes: Offset
    slots: Count


class Profile(Struct, frozen=True):
    """What a runtime says of itself at first contact."""

    incarnation: Text
    endpoint: Text
    transport: Text
    meaning: Meaning
    layout: Layout
    staging: Staging
    peer_timeout: Annotated[float, Meta(ge=0.1)]


class Intent(IntEnum):
    """What a claim asks for."""

    TAKE = 0
    EXPECT = 1
    DECLINE = 2
    CONTACT = 3


class _Tagged(Struct, frozen=True, array_like=True, tag=True):
    pass


class Connect(_Tagged, frozen=True):
    """Receiver: here is the way into my memory. Sent only to a sender of equal meaning."""

    metadata: bytes


class Connected(_Tagged, frozen=True):
    """Sender: my probe has landed."""


class Claim(_Tagged, frozen=True):
    """Receiver: I want this send, will want it, or decline it for `failure`."""

    claim: Count
    intent: Intent
    key: Text
    attempt: Count
    tokens: Count
    content: Text
    incarnation: Text | None
    failure: Failure | None = None


class Noted(_Tagged, frozen=True):
    """Sender: your claim, which takes no pages, has had its effect."""

    claim: Count


class Offer(_Tagged, frozen=True):
    """Sender: the pages are ready, in this many runs of consecutive numbers."""

    claim: Count
    runs: Count
    aux: Annotated[bytes, Meta(max_length=MAX_AUX_BYTES)]


class Refuse(_Tagged, frozen=True):
    """Sender: this claim has failed. Its grants are still reported one by one."""

    claim: Count
    failure: Failure


class Grant(_Tagged, frozen=True):
    """Receiver: write this piece, once, into this slot or these pages (little-endian uint32)."""

    grant: Count
    claim: Count
    piece: Piece
    target: Count | bytes


class Report(_Tagged, frozen=True):
    """Sender: this grant is done, or was not submitted and never will be. Either is final."""

    grant: Count
    done: bool


class Finish(_Tagged, frozen=True):
    """Receiver: I have all that I wanted from this claim."""

    claim: Count


class Fence(_Tagged, frozen=True):
    """Receiver: this claim has failed. Submit no more of its grants, and report each."""

    claim: Count
    failure: Failure


class Bye(_Tagged, frozen=True):
    """Either: every claim of this session has failed, and there will be no more.

    From a sender, it also settles the grants numbered `admitted` and up as not submitted.
    """

    failure: Failure
    admitted: Count = 0


Message = (
    Connect | Connected | Claim | Noted | Offer | Refuse | Grant | Report | Finish | Fence | Bye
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


class Batch(_Tagged, frozen=True):
    """Messages numbered from `first`. All of yours below `ack` have arrived. Empty: a heartbeat."""

    session: Text
    first: Count
    ack: Count
    messages: list[Message]


class Reset(_Tagged, frozen=True):
    """This incarnation does not know that session."""

    session: Text
    incarnation: Text


Packet = Hello | Welcome | Batch | Reset
