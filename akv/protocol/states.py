"""The state tables. Each maps a state and an event to the next state.

A record starts in its table's first state, and an event that its state does not list raises. Read
`PAGES`, `GRANT` and `WRITE` to see why memory is released: in none of them does a timeout or an
error release memory that something may still touch.

The text of each state and event appears in the docs. Run `make docs` after changing this file.
"""

from collections.abc import Mapping
from enum import Enum
from typing import Generic, TypeVar


class _Label(Enum):
    __hash__ = object.__hash__  # an enum's own hash runs Python code, which slows every event


State = TypeVar("State", bound=_Label)
Event = TypeVar("Event", bound=_Label)
Table = Mapping[State, Mapping[Event, State]]


class PagesState(_Label):
    """One transfer's pages. An *accessor* is a grant, a write or a copy that may touch them."""

    IDLE = "The pages are leased, and have no accessor."
    IN_USE = "The pages have at least one accessor."
    QUARANTINED = "No new accessor is allowed, but an earlier one may still touch the pages."
    RELEASED = "Nothing can touch the pages, so their lease ends."


class PagesEvent(_Label):
    ACCESSOR_ADDED = "an accessor is added"
    LAST_ACCESSOR_ENDED = "the last accessor ends"
    CLOSED = "the transfer succeeds, fails, times out or is cancelled"


PAGES: Table[PagesState, PagesEvent] = {
    PagesState.IDLE: {
        PagesEvent.ACCESSOR_ADDED: PagesState.IN_USE,
        PagesEvent.CLOSED: PagesState.RELEASED,
    },
    PagesState.IN_USE: {
        PagesEvent.ACCESSOR_ADDED: PagesState.IN_USE,
        PagesEvent.LAST_ACCESSOR_ENDED: PagesState.IDLE,
        PagesEvent.CLOSED: PagesState.QUARANTINED,
    },
    PagesState.QUARANTINED: {PagesEvent.LAST_ACCESSOR_ENDED: PagesState.RELEASED},
    PagesState.RELEASED: {},
}


class GrantState(_Label):
    """The receiver's record of memory that a sender may write.

    It takes two proofs to get that memory back, in either order. The remote writer must be unable
    to write any more, and the receiver's own copy engine must have ended its job.
    """

    OPEN = "The writer and the local copy may both touch the memory. It holds pages and slots."
    AWAITING_COPY = "The writer can do no more harm. It holds pages and slots for the local copy."
    AWAITING_WRITER = "The local copy has ended. It holds pages and slots for the writer."
    SLOTS_ONLY = "It holds only slots, because the writer was never given the pages."
    QUIET = "Both proofs are in, so its slots go back."
    CHECKING = "It holds the pages while their checksum is taken."
    SETTLED = "It holds nothing."


class GrantEvent(_Label):
    WRITER_REPORTED = "the writer reports that none of its chunks is under way"
    INLET_CLOSED = "the inlet closes (on cuda-ipc, once the writer has stopped too)"
    CUT_OFF = "the receiver abandons it, on shared-slots or tcp"
    COPY_ENDED = "the copy engine ends its job"
    STAGED_RECEIVE_ENDED = "its receive has ended, and it is staged"
    CHECKSUM_STARTED = "a checksum starts"
    CHECKSUM_ENDED = "the checksum ends"
    NO_CHECKSUM = "no checksum is needed"


GRANT: Table[GrantState, GrantEvent] = {
    GrantState.OPEN: {
        GrantEvent.WRITER_REPORTED: GrantState.AWAITING_COPY,
        GrantEvent.CUT_OFF: GrantState.AWAITING_COPY,
        GrantEvent.COPY_ENDED: GrantState.AWAITING_WRITER,
    },
    GrantState.AWAITING_COPY: {GrantEvent.COPY_ENDED: GrantState.QUIET},
    GrantState.AWAITING_WRITER: {
        GrantEvent.WRITER_REPORTED: GrantState.QUIET,
        GrantEvent.CUT_OFF: GrantState.QUIET,
        GrantEvent.INLET_CLOSED: GrantState.QUIET,  # an inlet ends its jobs before it closes
        GrantEvent.STAGED_RECEIVE_ENDED: GrantState.SLOTS_ONLY,
    },
    GrantState.SLOTS_ONLY: {
        GrantEvent.WRITER_REPORTED: GrantState.QUIET,
        GrantEvent.INLET_CLOSED: GrantState.QUIET,
    },
    GrantState.QUIET: {
        GrantEvent.CHECKSUM_STARTED: GrantState.CHECKING,
        GrantEvent.NO_CHECKSUM: GrantState.SETTLED,
    },
    GrantState.CHECKING: {GrantEvent.CHECKSUM_ENDED: GrantState.SETTLED},
    GrantState.SETTLED: {},
}


class WriteState(_Label):
    """The sender's work on one grant. It holds the pages that it reads, and its send slots."""

    QUEUED = "It holds the pages, and has not been given to the copy engine."
    CHECKING = "It holds the pages while their checksum is taken."
    STARTED = "It holds pages and slots, and its chunks are under way."
    STOPPING = "It starts no more chunks, and holds pages and slots for those under way."
    SLOTS_ONLY = "It holds only slots, because it reads the pages no more."
    DONE = "Every chunk was written. It holds nothing."
    STOPPED = "Some chunks or none were written, and none is under way. It holds nothing."
    REVOKED = "The transport reads its memory no more. It holds nothing."


class WriteEvent(_Label):
    CHECKSUM_STARTED = "a checksum starts"
    CHECKSUM_ENDED = "the checksum ends"
    STARTED = "it is given to the copy engine"
    UNWANTED = "its claim ends, or its connection is retired"
    GATHERS_ENDED = "the copy engine ends its last gather"
    ALL_WRITTEN = "the copy engine has written every chunk"
    COPY_STOPPED = "the copy engine has no chunk under way"
    OUTLET_CLOSED = "the outlet closes"


_WRITE_ENDS = {
    WriteEvent.ALL_WRITTEN: WriteState.DONE,
    WriteEvent.COPY_STOPPED: WriteState.STOPPED,
    WriteEvent.OUTLET_CLOSED: WriteState.REVOKED,
}

WRITE: Table[WriteState, WriteEvent] = {
    WriteState.QUEUED: {
        WriteEvent.CHECKSUM_STARTED: WriteState.CHECKING,
        WriteEvent.STARTED: WriteState.STARTED,
        WriteEvent.UNWANTED: WriteState.STOPPED,
    },
    WriteState.CHECKING: {WriteEvent.CHECKSUM_ENDED: WriteState.QUEUED},
    WriteState.STARTED: {
        WriteEvent.ALL_WRITTEN: WriteState.DONE,
        WriteEvent.UNWANTED: WriteState.STOPPING,
        WriteEvent.GATHERS_ENDED: WriteState.SLOTS_ONLY,
    },
    WriteState.STOPPING: {**_WRITE_ENDS, WriteEvent.GATHERS_ENDED: WriteState.SLOTS_ONLY},
    WriteState.SLOTS_ONLY: _WRITE_ENDS,
    WriteState.DONE: {},
    WriteState.STOPPED: {},
    WriteState.REVOKED: {},
}


class GatewayState(_Label):
    """An inlet or an outlet of the transport. Only `GONE` proves anything about memory."""

    OPENING = "The transport is registering its memory."
    OPEN = "It serves connections."
    RETIRING = "It takes no new work, and the chunks that are still wanted may finish."
    CLOSING = "Its thread is ending its jobs, and then closing it in the transport."
    GONE = "The transport has closed it, which revokes the writes that used it."


class GatewayEvent(_Label):
    OPENED = "the transport opens it"
    NOT_OPENED = "the transport fails to open it"
    RETIRED = "a rotation replaces it, or its one connection ends"
    DRAINED = "none of its chunks is still wanted"
    STALLED = "its chunks make no progress in time"
    CLOSED = "the transport closes it"


GATEWAY: Table[GatewayState, GatewayEvent] = {
    GatewayState.OPENING: {
        GatewayEvent.OPENED: GatewayState.OPEN,
        GatewayEvent.NOT_OPENED: GatewayState.GONE,
    },
    GatewayState.OPEN: {GatewayEvent.RETIRED: GatewayState.RETIRING},
    GatewayState.RETIRING: {
        GatewayEvent.DRAINED: GatewayState.CLOSING,
        GatewayEvent.STALLED: GatewayState.CLOSING,
    },
    GatewayState.CLOSING: {GatewayEvent.CLOSED: GatewayState.GONE},
    GatewayState.GONE: {},
}


class SessionState(_Label):
    """One receiver's conversation with one sender, from the moment that they have greeted."""

    PROBING = "The two are looking for a path that works."
    OPEN = "It carries claims and grants."
    CLOSING = "Its claims have failed, and it waits for its grants to be settled."
    CLOSED = "It has been forgotten."


class SessionEvent(_Label):
    PROBE_LANDED = "a probe lands"
    ENDED = "either side leaves, fails or falls silent"
    SETTLED = "every grant is settled, and the peer has been told or is gone"


SESSION: Table[SessionState, SessionEvent] = {
    SessionState.PROBING: {
        SessionEvent.PROBE_LANDED: SessionState.OPEN,
        SessionEvent.ENDED: SessionState.CLOSING,
    },
    SessionState.OPEN: {SessionEvent.ENDED: SessionState.CLOSING},
    SessionState.CLOSING: {SessionEvent.SETTLED: SessionState.CLOSED},
    SessionState.CLOSED: {},
}


class ClaimState(_Label):
    """What one receive asks of one sender. Both sides keep a record of it."""

    QUEUED = "It has not been announced in any session."
    WAITING = "The sender knows of it, and has offered nothing yet."
    OFFERED = "The sender has offered pages, so the receiver may grant memory for them."
    CLOSED = "It gets no more grants."


class ClaimEvent(_Label):
    ANNOUNCED = "it is announced"
    OFFERED = "the first offer is made"
    SESSION_LOST = "its session ends, and another is worth a try"
    ENDED = "it succeeds or fails"


CLAIM: Table[ClaimState, ClaimEvent] = {
    ClaimState.QUEUED: {
        ClaimEvent.ANNOUNCED: ClaimState.WAITING,
        ClaimEvent.ENDED: ClaimState.CLOSED,
    },
    ClaimState.WAITING: {
        ClaimEvent.OFFERED: ClaimState.OFFERED,
        ClaimEvent.SESSION_LOST: ClaimState.QUEUED,
        ClaimEvent.ENDED: ClaimState.CLOSED,
    },
    ClaimState.OFFERED: {ClaimEvent.ENDED: ClaimState.CLOSED},
    ClaimState.CLOSED: {},
}


class IllegalEventError(RuntimeError):
    """An event came in a state whose table does not list it. That is a bug in akv."""


class Machine(Generic[State, Event]):
    """A state that starts in its table's first row, and changes only as the table says."""

    def __init__(self, table: Table[State, Event]) -> None:
        self._table = table
        self.state = next(iter(table))

    def fire(self, event: Event) -> None:
        if (state := self._table[self.state].get(event)) is None:
            raise IllegalEventError(f"{event} cannot happen in {self.state}")
        self.state = state
