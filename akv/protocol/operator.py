"""The messages of `akv status`, `akv store` and `akv confirm-dead`, on the control address."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from akv.errors import ProtocolError
from akv.outcomes import StoreContents

HEADER = b"ops\x01"
MOST_ROWS = 200  # a status lists only the oldest transfers, and the oldest held memory


class PromptFields(Struct):
    """The arguments of a `Prompt`."""

    tokens: list[int]
    salt: str = ""
    adapter: str | None = None
    media: dict[int, str] = {}


class StoreRequest(Struct):
    """A call of `Runtime.stores`. Without `shared`, it is only for the rank's memory tier."""

    action: Literal["show", "verify", "remove", "clear"]
    shared: bool = True
    repair: bool = False
    prompt: PromptFields | None = None
    have: int = 0


class OperatorRequest(Struct):
    """Asks for the status. If it names an incarnation, that is first taken to have exited.

    With `store`, it asks for that call in place of the status.
    """

    confirm_dead: Annotated[str, Meta(max_length=512)] | None = None
    store: StoreRequest | None = None


class PeerRow(Struct):
    endpoint: str
    role: str  # "sender" or "receiver"
    state: str
    pid: int | None  # in the peer's own PID namespace
    where: str
    silent_seconds: float
    path: str | None = None  # of the last connection whose probe landed
    network: str | None = None  # these three are that connection's `Network`
    lanes: tuple[str, ...] = ()
    fallback: str | None = None


class TransferRow(Struct):
    kind: str
    request: str
    attempt: int
    tokens: int
    peer: str | None
    state: str
    leased_bytes: int
    seconds: float


class HeldRow(Struct):
    request: str
    attempt: int
    peer: str
    memory: str
    bytes: int
    missing: str
    seconds: float


class RuntimeStatus(Struct):
    endpoint: str
    transport: str
    open_transfers: int
    leased_bytes: int
    quarantined_bytes: int
    rotations: int
    outcomes: dict[str, int]
    held_by_peer: dict[str, int]
    peers: list[PeerRow]
    transfers: list[TransferRow]
    held: list[HeldRow]
    lookups: int = 0
    lookup_asked_tokens: int = 0
    lookup_found_tokens: int = 0
    other_ranks: list[str] = []  # the addresses of those that serve the same requests


class OperatorReply(Struct):
    status: RuntimeStatus | None = None
    refusal: str | None = None
    stores: dict[str, StoreContents | int] | None = None


def encode(message: OperatorRequest | OperatorReply) -> bytes:
    return HEADER + msgspec.msgpack.encode(message)


def decode_request(data: bytes) -> OperatorRequest:
    try:
        return msgspec.msgpack.decode(data[len(HEADER) :], type=OperatorRequest)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ProtocolError(f"malformed request: {error}") from None


def decode_reply(data: bytes) -> OperatorReply:
    if not data.startswith(HEADER):
        raise ProtocolError("it does not answer as an akv runtime of this version does")
    try:
        return msgspec.msgpack.decode(data[len(HEADER) :], type=OperatorReply)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ProtocolError(f"malformed answer: {error}") from None
