"""The sender's copy engine: it cuts grants into chunks, gathers them and writes them.

It starts no thread, does no I/O of its own and reads no clock, so the simulation runs it unchanged.
"""

import math
from collections import deque
from collections.abc import Collection
from typing import Protocol, cast

import msgspec

from akv.backends import Block, Outlet, SignalSocket, Writer
from akv.copy import signals
from akv.copy.copier import Copier
from akv.copy.orders import (
    SMALL_JOB,
    Attach,
    Broken,
    Detach,
    Emit,
    Gathered,
    JobEnded,
    Loan,
    Order,
    Probed,
    Slots,
    StartWrite,
    StopJob,
    is_small,
)
from akv.copy.outgoing import JobQueue, OutgoingConnection, PostedWrite, WriteJob, waiting_jobs
from akv.copy.signals import MOST_CHUNKS, Chunk, Filled
from akv.copy.slots import ALIGNMENT
from akv.errors import error_text
from akv.planning.description import range_sizes

_MOST_RANGES = 1024  # in one write: a transport may take microseconds for each
_SMALL_WRITES = 32  # the most small writes in place that one connection may have under way
_OVERTAKES = 2  # slots that small jobs may take while a large one waits, before it gets the next
_SHORT_CHUNKS_FOR = 0.5  # seconds after a small job has arrived beside a large one
# On a slow link, a fence or a small job would wait long behind a large chunk. So a write that takes
# over `_SLOW` seconds halves a connection's chunks, and one under `_QUICK` doubles them.
_SLOW, _QUICK, _LEAST_CHUNK = 0.25, 0.1, 64 << 10


class Gatherer(Copier, Protocol):
    """A copier that also chooses the size of chunks."""

    @property
    def chunk_bytes(self) -> int:
        """The best size for a chunk at present."""


class MappingWriter(Writer, Protocol):
    """A writer that has the receiver's slots mapped in this process."""

    @property
    def address(self) -> int:
        """Where this process has mapped the receiver's slots."""

    @property
    def size(self) -> int:
        """How many bytes it has mapped."""


class SendEngine:
    """The `CopyEngine` that serves the connections of one outlet.

    Each round gives one turn to every connection that has work.

    Args:
        own: The slots that this runtime gathers into.
    """

    def __init__(self, outlet: Outlet, gatherer: Gatherer, own: Slots, emit: Emit) -> None:
        self._outlet, self._gatherer, self._own, self._emit = outlet, gatherer, own, emit
        self._orders: deque[Order] = deque()
        self._connections: dict[int, OutgoingConnection] = {}
        self._busy: dict[OutgoingConnection, None] = {}
        self._jobs: dict[int, WriteJob] = {}
        self._large_jobs = 0
        self._now = 0.0
        self._overtaken_at = -math.inf  # when a small job last came beside a large one

    def post(self, order: Order) -> bool:
        self._orders.append(order)
        return True

    @property
    def only_small_jobs(self) -> bool:
        return not self._large_jobs

    @property
    def sockets_to_poll(self) -> tuple[tuple[SignalSocket, bool], ...]:
        return tuple((each.socket, True) for each in self._busy if not each.broken)

    def run_orders(self) -> None:
        while self._orders:
            match order := self._orders.popleft():
                case StartWrite():
                    self._admit(order)
                case StopJob() if order.job in self._jobs:
                    self._stop(self._jobs[order.job])
                case Attach():
                    self._attach(order)
                case Detach() if order.connection in self._connections:
                    connection = self._connections.pop(order.connection)
                    self._busy.pop(connection, None)
                    if not connection.in_doubt:
                        connection.writer.close()
                    connection.socket.close()

    def advance(self, readable: Collection[SignalSocket], now: float) -> float:
        self._now, moved = now, False
        for connection in list(self._busy):
            try:
                moved |= self._serve(connection, readable=connection.socket in readable)
            except Exception as error:
                connection.raised = True
                self._break(connection, error_text(error))
            if connection.raised or not (connection.jobs or connection.writes):
                del self._busy[connection]
        timeout = self._outlet.progress()
        return 0 if moved and self._busy else timeout

    def close(self) -> None:
        """End the jobs that have no write under way. The outlet's `close` revokes the rest."""
        self.run_orders()
        for job in list(self._jobs.values()):
            self._stop(job)
        for connection in self._connections.values():
            connection.socket.close()

    def _attach(self, order: Attach) -> None:
        """Connect a writer, and send the probe, which is a write with no chunks."""
        try:
            writer = self._outlet.connect(order.socket, order.metadata)
        except Exception as error:
            order.socket.close()
            self._emit(Broken(order.connection, error_text(error)))
            return
        connection = OutgoingConnection(order.connection, order.socket, writer, order.slots)
        self._connections[order.connection] = connection
        try:
            self._write(connection, [], [], Filled([]), PostedWrite([], None, self._now))
            self._busy[connection] = None
        except Exception as error:
            self._break(connection, error_text(error))

    def _admit(self, order: StartWrite) -> None:
        connection = self._connections[order.connection]
        if connection.broken or order.start == order.size:
            self._emit(JobEnded(order.job, order.start))
            return
        small = is_small(order, self._slot_room(connection, order))
        queue = connection.queues[not small, isinstance(order.destination, Loan)]
        job = self._jobs[order.job] = WriteJob(
            order, connection, queue, small, order.start, order.start
        )
        queue.setdefault(order.claim, deque()).append(job)
        if small and self._large_jobs:
            self._overtaken_at = self._now
        self._large_jobs += not small
        connection.jobs[job] = self._busy[connection] = None
        if isinstance(order.destination, Loan):
            connection.theirs.join(order.destination)
        if order.own is not None:
            connection.ours.join(order.own)

    def _serve(self, connection: OutgoingConnection, *, readable: bool) -> bool:
        """Give a connection its turn. Return whether it wrote, and so may write again at once."""
        wrote = False
        if connection.writes:
            self._collect_writes(connection)
        listens = connection.probed and not connection.broken
        if listens and (readable or connection.theirs.slots):  # drain an ended loan's signals too
            self._read_free_signals(connection)
        for (_, staged), queue in connection.queues.items():
            if queue and (self._fill_slot if staged else self._write_in_place)(connection, queue):
                wrote = True
                self._collect_writes(connection)
        if connection.socket.error is not None:
            self._break(connection, connection.socket.error)
        return wrote

    def _read_free_signals(self, connection: OutgoingConnection) -> None:
        """Read the receiver's `Free` signals. Those of an earlier loan are dropped."""
        theirs = connection.theirs
        for frame in connection.socket.receive():
            try:
                free = signals.decode_free(frame)
            except msgspec.DecodeError as error:
                self._break(connection, f"a signal is malformed: {error}", violation=True)
                return
            if free.loan == theirs.number:
                if free.slot not in theirs.slots or free.slot in theirs.free:
                    self._break(connection, "it freed a slot that was not filled", violation=True)
                    return
                theirs.free.append(free.slot)

    def _collect_writes(self, connection: OutgoingConnection) -> None:
        """Account for the writes that the transport has finished, and end finished jobs."""
        for _ in range(connection.writer.poll()):
            chunks, own_slot, since = connection.writes.popleft()
            if not chunks:
                connection.probed, writer = True, connection.writer
                self._emit(Probed(connection.number, writer.stage_below, writer.network))
            elif self._now - since > _SLOW:
                limit = min(connection.limit, self._gatherer.chunk_bytes)
                connection.limit = max(limit // 2, _LEAST_CHUNK)
            elif self._now - since < _QUICK:
                connection.limit *= 2.0
            if own_slot is not None:
                connection.ours.free.append(own_slot)
            for job, stop in chunks:
                job.written = stop
                self._end_if_over(job)

    def _write_in_place(self, connection: OutgoingConnection, queue: JobQueue) -> bool:
        """Write straight into the pages: one chunk of a large job, or several small jobs."""
        wrote = False
        for job in waiting_jobs(queue):
            alike = sum(write.chunks[0][0].small == job.small for write in connection.writes)
            if alike >= (_SMALL_WRITES if job.small else connection.writer.depth):
                break
            if self._describe_once(job):
                assert job.source is not None and job.destination is not None  # noqa: PT018
                start, stop = self._cut(job, job.source.size)
                self._write(
                    connection,
                    job.source.between(start, stop),
                    job.destination.between(start, stop),
                    Filled([Chunk(job.order.grant, start, stop - start, 0)]),
                    PostedWrite([(job, stop)], None, self._now),
                )
                wrote = True
                if not job.small:
                    break
        return wrote

    def _fill_slot(self, connection: OutgoingConnection, queue: JobQueue) -> bool:
        """Write one chunk of a large job into a slot, or as many small jobs as fit."""
        theirs, ours = connection.theirs, connection.ours
        if (first := next(waiting_jobs(queue), None)) is None:
            return False
        small, own = first.small, first.order.own is not None
        waits = next(waiting_jobs(connection.queues[True, True]), None) is not None
        # Small jobs are the urgent ones, until they have overtaken a waiting large job too often.
        urgent = small != (waits and connection.overtaken >= _OVERTAKES)
        if (
            (small and not urgent)
            or not theirs.has_room(urgent)
            or (own and not ours.has_room(urgent))
        ):
            return False
        connection.overtaken = connection.overtaken + waits if small else 0
        room, used = self._slot_room(connection, first.order), 0
        chunks: list[Chunk] = []
        jobs: list[tuple[WriteJob, int]] = []
        blocks: list[tuple[Block, int]] = []
        for job in waiting_jobs(queue):
            # Some CPUs copy four times slower between addresses that are not aligned alike.
            offset = used + (job.order.address + job.started - used) % ALIGNMENT
            end = offset + job.order.size - job.started
            if chunks and (end > min(room, SMALL_JOB) or (job.order.own is not None) != own):
                break
            if not self._describe_once(job):
                continue
            assert job.source is not None
            start, stop = self._cut(job, room - offset)
            chunks.append(Chunk(job.order.grant, start, stop - start, offset))
            jobs.append((job, stop))
            blocks += job.source.packed(start, stop, offset)
            used = offset + stop - start
            if not small or job.range_sizes or len(chunks) == MOST_CHUNKS:
                break
        if chunks:
            own_slot = ours.free.pop() if own else None
            filled = Filled(chunks, theirs.number, theirs.free.pop())
            self._write_slot(connection, blocks, filled, PostedWrite(jobs, own_slot, self._now))
        return True

    def _write_slot(
        self,
        connection: OutgoingConnection,
        blocks: list[tuple[Block, int]],
        filled: Filled,
        write: PostedWrite,
    ) -> None:
        """Move `blocks`, which come with their offsets in the slot, into the receiver's slot.

        Shared slots are gathered into directly. Otherwise the blocks are gathered into one of the
        sender's slots and written as one range or, without such a slot, written straight from the
        pages.
        """
        assert filled.slot is not None
        base, slot_bytes = connection.slots
        mapped = base is None
        if base is None:
            base = cast("MappingWriter", connection.writer).address
        there = here = base + filled.slot * slot_bytes
        if write.own_slot is not None:
            here = cast("int", self._own.address) + write.own_slot * self._own.slot_bytes
        elif not mapped:
            packed = [block.packed_at(there + offset) for block, offset in blocks]
            self._write(connection, [block for block, _ in blocks], packed, filled, write)
            return
        try:
            if (
                mapped
                and (filled.slot + 1) * slot_bytes > cast("MappingWriter", connection.writer).size
            ):
                raise ValueError(f"the receiver lent slot {filled.slot}, and shares too few bytes")
            self._gatherer.gather([(block, here + offset) for block, offset in blocks])
        except Exception as error:
            connection.theirs.free.append(filled.slot)
            if write.own_slot is not None:
                connection.ours.free.append(write.own_slot)
            for (job, _), chunk in zip(write.chunks, filled.chunks, strict=True):
                job.started = chunk.start
                self._fail(job, error)
            return
        if mapped:
            self._write(connection, [], [], filled, write)
        else:
            first, last = filled.chunks[0].offset, filled.chunks[-1]
            size = last.offset + last.size - first
            source, destination = Block.at(here + first, size), Block.at(there + first, size)
            self._write(connection, [source], [destination], filled, write)

    def _write(
        self,
        connection: OutgoingConnection,
        sources: list[Block],
        destinations: list[Block],
        filled: Filled,
        write: PostedWrite,
    ) -> None:
        # Record the write first, because some of it may be under way even if the call raises.
        connection.writes.append(write)
        connection.writer.write(sources, destinations, signals.encode(filled))

    def _describe_once(self, job: WriteJob) -> bool:
        """Work out the job's blocks at its first turn. Return false if that fails the job."""
        if job.source is not None:
            return True
        order = job.order
        try:
            source = order.source()
            if not isinstance(order.destination, Loan):
                job.destination = order.destination()
                job.range_sizes = range_sizes(source, job.destination)
            elif order.own is None and job.connection.slots.address is not None:
                job.range_sizes = [block.width for block in source.blocks]
        except Exception as error:
            self._fail(job, error)
            return False
        job.source = source
        return True

    def _cut(self, job: WriteJob, room: int) -> tuple[int, int]:
        """Take the job's next chunk, of at most `room` bytes. Return its start and its stop."""
        assert job.source is not None
        start = job.started
        if not job.small:
            room = int(min(room, self._chunk_bytes(job), job.connection.limit))
        if job.range_sizes:
            room = min(room, job.source.reach(start, _MOST_RANGES, job.range_sizes))
        job.started = job.source.cut(start, room)
        job.queue.move_to_end(job.order.claim)
        return start, job.started

    def _chunk_bytes(self, job: WriteJob) -> int:
        """Choose a large job's chunk size. It is halved while small jobs queue behind chunks."""
        usual = self._gatherer.chunk_bytes
        if self._now < self._overtaken_at + _SHORT_CHUNKS_FOR:
            return usual // 2
        if job.destination is not None:  # a write in place need not fit in a CPU's cache
            return max(usual, min(4 * usual, self._own.slot_bytes))
        return usual

    def _slot_room(self, connection: OutgoingConnection, order: StartWrite) -> int:
        theirs = connection.slots.slot_bytes
        return theirs if order.own is None else min(theirs, self._own.slot_bytes)

    def _break(
        self, connection: OutgoingConnection, cause: str, *, violation: bool = False
    ) -> None:
        if connection.in_doubt or not connection.broken:
            connection.broken = True
            self._emit(Broken(connection.number, cause, connection.in_doubt, violation))
            for job in list(connection.jobs):
                self._stop(job)

    def _fail(self, job: WriteJob, error: Exception) -> None:
        job.error = error_text(error)
        self._stop(job)

    def _stop(self, job: WriteJob) -> None:
        if not job.stopped:
            job.stopped = True
            if job.written < job.started and job.order.own is not None:
                self._emit(Gathered(job.order.job))
            self._end_if_over(job)

    def _end_if_over(self, job: WriteJob) -> None:
        """Report `JobEnded` if the job has no more to start and no write under way."""
        if job.written == (job.started if job.stopped else job.order.size):
            del self._jobs[job.order.job], job.connection.jobs[job]
            self._large_jobs -= not job.small
            if not job.connection.jobs:
                for queue in job.connection.queues.values():
                    queue.clear()
            self._emit(JobEnded(job.order.job, job.written, job.error))
