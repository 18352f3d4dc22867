"""What the sender's copy engine keeps for each connection: its jobs, writes and slots."""

import math
from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from akv.backends import SignalSocket, Writer
from akv.copy.orders import Loan, Slots, StartWrite
from akv.planning.description import Copy


@dataclass(eq=False)
class WriteJob:
    """The engine's work on one grant."""

    order: StartWrite
    connection: "OutgoingConnection"
    queue: "JobQueue"
    small: bool
    started: int  # bytes before this position have been given to the writer
    written: int
    source: Copy | None = None  # described when its turn first comes
    destination: Copy | None = None
    range_sizes: list[int] = field(default_factory=list)
    stopped: bool = False
    error: str | None = None


class PostedWrite(NamedTuple):
    """A write that the transport has been given."""

    chunks: list[tuple[WriteJob, int]]  # with the position at which each stops
    own_slot: int | None
    since: float


class BorrowedSlots:
    """The slots of a connection's latest loan, and which of them are free."""

    def __init__(self) -> None:
        self.number = -1
        self.slots: set[int] = set()
        self.free: list[int] = []  # the warmest last

    def join(self, loan: Loan) -> None:
        if loan.number != self.number:
            self.number, self.slots, self.free = loan.number, set(), []
        self.free[:0] = (slot for slot in reversed(loan.slots) if slot not in self.slots)
        self.slots.update(loan.slots)

    def has_room(self, urgent: bool) -> bool:
        """One slot is kept for what is urgent, if it can be spared."""
        return len(self.free) > (not urgent and len(self.slots) > 2)


JobQueue = OrderedDict[int, deque[WriteJob]]  # by claim


def _queues() -> dict[tuple[bool, bool], JobQueue]:
    """One for each of (large, staged), since each waits for something else. Small ones go first."""
    return {(large, staged): OrderedDict() for large in (False, True) for staged in (False, True)}


@dataclass(eq=False)
class OutgoingConnection:
    """One connection."""

    number: int
    socket: SignalSocket
    writer: Writer
    slots: Slots  # the receiver's
    theirs: BorrowedSlots = field(default_factory=BorrowedSlots)
    ours: BorrowedSlots = field(default_factory=BorrowedSlots)
    queues: dict[tuple[bool, bool], JobQueue] = field(default_factory=_queues)
    writes: deque[PostedWrite] = field(default_factory=deque)  # under way
    jobs: dict[WriteJob, None] = field(default_factory=dict)
    overtaken: int = 0  # slots that small jobs have taken since a large one had one
    limit: float = math.inf  # of a chunk
    probed: bool = False  # until then, only the writer reads the socket
    broken: bool = False
    raised: bool = False  # its writer has, and is not polled again

    @property
    def in_doubt(self) -> bool:
        return self.raised and any(write.chunks for write in self.writes)


def in_turn(queue: JobQueue) -> Iterator[WriteJob]:
    """Yield the job whose turn it is, for as long as there is one."""
    while queue:
        claim, jobs = next(iter(queue.items()))
        job = jobs[0]
        if job.stopped or job.started == job.order.size:
            jobs.popleft()
            if not jobs:
                del queue[claim]
        else:
            yield job
