"""The state tables. A row lists where a state may go, and an empty row is final."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Generic, TypeVar


class _State(Enum):
    __hash__ = object.__hash__  # an enum's own runs Python code, twice for each move


class TransferState(_State):
    """A send or a receive. The outcome is fixed on leaving `OPEN`."""

    OPEN = auto()
    ENDED = auto()
    RELEASED = auto()


TRANSFER: Mapping[TransferState, set[TransferState]] = {
    TransferState.OPEN: {TransferState.ENDED},
    TransferState.ENDED: {TransferState.RELEASED},
    TransferState.RELEASED: set(),
}


class SessionState(_State):
    """One receiver's conversation with one sender, from the moment they have greeted."""

    PROBING = auto()
    OPEN = auto()
    CLOSING = auto()
    CLOSED = auto()


SESSION: Mapping[SessionState, set[SessionState]] = {
    SessionState.PROBING: {SessionState.OPEN, SessionState.CLOSING},
    SessionState.OPEN: {SessionState.CLOSING},
    SessionState.CLOSING: {SessionState.CLOSED},
    SessionState.CLOSED: set(),
}


class ClaimState(_State):
    """What one receive asks of one sender. A claim that was never offered outlives its session."""

    QUEUED = auto()
    WAITING = auto()
    OFFERED = auto()
    CLOSED = auto()


CLAIM: Mapping[ClaimState, set[ClaimState]] = {
    ClaimState.QUEUED: {ClaimState.WAITING, ClaimState.CLOSED},
    ClaimState.WAITING: {ClaimState.QUEUED, ClaimState.OFFERED, ClaimState.CLOSED},
    ClaimState.OFFERED: {ClaimState.CLOSED},
    ClaimState.CLOSED: set(),
}


class GatewayState(_State):
    """An inlet or an outlet of the transport. Only `GONE` proves anything."""

    OPENING = auto()
    OPEN = auto()
    RETIRING = auto()
    CLOSING = auto()
    GONE = auto()


GATEWAY: Mapping[GatewayState, set[GatewayState]] = {
    GatewayState.OPENING: {GatewayState.OPEN, GatewayState.GONE},
    GatewayState.OPEN: {GatewayState.RETIRING},
    GatewayState.RETIRING: {GatewayState.CLOSING},
    GatewayState.CLOSING: {GatewayState.GONE},
    GatewayState.GONE: set(),
}


class GrantState(_State):
    """The receiver's record of memory that a writer may write.

    It is `SETTLED` only on two proofs: no more of its bytes can arrive, and the copy engine has
    ended its job.
    """

    PUBLISHED = auto()
    QUARANTINED = auto()
    CHECKING = auto()
    SETTLED = auto()


GRANT: Mapping[GrantState, set[GrantState]] = {
    GrantState.PUBLISHED: {GrantState.QUARANTINED, GrantState.CHECKING, GrantState.SETTLED},
    GrantState.QUARANTINED: {GrantState.CHECKING, GrantState.SETTLED},
    GrantState.CHECKING: {GrantState.SETTLED},
    GrantState.SETTLED: set(),
}


class WriteState(_State):
    """The writer's work on one grant. Only the final states free its source."""

    QUEUED = auto()
    HASHING = auto()
    STARTED = auto()
    STOPPING = auto()
    DONE = auto()
    STOPPED = auto()
    REVOKED = auto()


WRITE: Mapping[WriteState, set[WriteState]] = {
    WriteState.QUEUED: {WriteState.HASHING, WriteState.STARTED, WriteState.STOPPED},
    WriteState.HASHING: {WriteState.QUEUED},
    WriteState.STARTED: {WriteState.DONE, WriteState.STOPPING},
    WriteState.STOPPING: {WriteState.DONE, WriteState.STOPPED, WriteState.REVOKED},
    WriteState.DONE: set(),
    WriteState.STOPPED: set(),
    WriteState.REVOKED: set(),
}


class IllegalMoveError(RuntimeError):
    """A bug in akv: something tried a move that its table does not have."""


State = TypeVar("State", bound=Enum)


class Machine(Generic[State]):
    """A state that starts in its table's first row, and moves only as the table allows."""

    def __init__(self, table: Mapping[State, set[State]]) -> None:
        self._table = table
        self.state = next(iter(table))

    def move(self, state: State) -> None:
        if state not in self._table[self.state]:
            raise IllegalMoveError(f"{self.state} cannot become {state}")
        self.state = state
