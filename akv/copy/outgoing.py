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
    """The sender's work on one grant."""

    order: StartWrite
    connection: "OutgoingConnection"
    queue: "JobQueue"
    small: bool
    started: int  # bytes before this position have been given to the writer
    written: int
    source: Copy | None = None  # described when the job first gets a turn
    destination: Copy | None = None
    range_sizes: list[int] = field(default_factory=list)
    stopped: bool = False
    error: str | None = None


class PostedWrite(NamedTuple):
    """A write that has been given to the transport."""

    # Each chunk's job, and the position at which the chunk stops.
    chunks: list[tuple[WriteJob, int]]
    own_slot: int | None
    since: float


class BorrowedSlots:
    """The slots of a connection's latest loan, and which of them are free."""

    def __init__(self) -> None:
        self.number = -1
        self.slots: set[int] = set()
        self.free: list[int] = []  # the last is the most recently used, and is taken first

    def join(self, loan: Loan) -> None:
        """Add a loan's slots. A loan with a new number replaces the old loan."""
        if loan.number != self.number:
            self.number, self.slots, self.free = loan.number, set(), []
        self.free[:0] = (slot for slot in reversed(loan.slots) if slot not in self.slots)
        self.slots.update(loan.slots)

    def has_room(self, urgent: bool) -> bool:
        """Whether a slot may be taken. With more than two, the last is kept for an urgent job."""
        return len(self.free) > (not urgent and len(self.slots) > 2)


JobQueue = OrderedDict[int, deque[WriteJob]]  # by claim


def _queues() -> dict[tuple[bool, bool], JobQueue]:
    """Make a queue for each pair (large, staged), since each waits for a different resource.

    The queues of small jobs come first, and so are served first.
    """
    return {(large, staged): OrderedDict() for large in (False, True) for staged in (False, True)}


@dataclass(eq=False)
class OutgoingConnection:
    """The sender's record of one connection.

    Attributes:
        slots: Where the receiver's slots are.
        theirs: The receiver's slots that this connection may fill.
        ours: The sender's slots that this connection may gather into.
        writes: The writes that are under way, oldest first.
        overtaken: How many slots small jobs have taken since a waiting large job last got one.
        limit: The largest chunk, in bytes. It shrinks on a slow link.
        probed: The probe is done. Until then, only the writer may read the socket.
        raised: The writer has raised an exception, and is not polled again.
    """

    number: int
    socket: SignalSocket
    writer: Writer
    slots: Slots
    theirs: BorrowedSlots = field(default_factory=BorrowedSlots)
    ours: BorrowedSlots = field(default_factory=BorrowedSlots)
    queues: dict[tuple[bool, bool], JobQueue] = field(default_factory=_queues)
    writes: deque[PostedWrite] = field(default_factory=deque)
    jobs: dict[WriteJob, None] = field(default_factory=dict)
    overtaken: int = 0
    limit: float = math.inf
    probed: bool = False
    broken: bool = False
    raised: bool = False

    @property
    def in_doubt(self) -> bool:
        """Whether writes of real bytes are under way that will never be reported as done."""
        return self.raised and any(write.chunks for write in self.writes)


def waiting_jobs(queue: JobQueue) -> Iterator[WriteJob]:
    """Yield the job at the head of the queue, again and again, and drop those with no chunks left.

    The caller moves a claim to the back of the queue when it takes a chunk, so claims take turns.
    """
    while queue:
        claim, jobs = next(iter(queue.items()))
        job = jobs[0]
        if job.stopped or job.started == job.order.size:
            jobs.popleft()
            if not jobs:
                del queue[claim]
        else:
            yield job
