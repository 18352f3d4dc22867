"""The receiver's copy engine: it follows the sender's signals, and scatters slots into pages.

It starts no thread, does no I/O of its own and reads no clock, so the simulation runs it unchanged.
"""

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol, cast

import msgspec

from akv.backends import Block, Inlet, Reader, SignalSocket
from akv.copy import signals
from akv.copy.copier import Copier
from akv.copy.orders import (
    Attach,
    Broken,
    Detach,
    Emit,
    JobEnded,
    LayersPlaced,
    Loan,
    Order,
    ReadSignals,
    ReportLayers,
    Slots,
    StartRead,
    StopJob,
    is_small,
)
from akv.copy.signals import Chunk, Filled, Free
from akv.errors import error_text
from akv.planning.description import Copy


class MappingInlet(Inlet, Protocol):
    """An inlet whose slots the sender maps into its own process."""

    @property
    def address(self) -> int:
        """Where those slots are in this process."""


class _ViolationError(Exception):
    """The sender has signalled something that it was not granted."""


@dataclass(eq=False)
class _ReadJob:
    """The receiver's work on one grant. Every byte before the position `placed` is in the pages."""

    order: StartRead
    connection: "_IncomingConnection"
    small: bool
    placed: int
    layer: int | None = None  # after `ReportLayers`, the layer in the last `LayersPlaced`
    described: Copy | None = None

    @property
    def destination(self) -> Copy:
        self.described = self.described or self.order.destination()
        return self.described


@dataclass(eq=False)
class _IncomingConnection:
    number: int
    socket: SignalSocket
    reader: Reader
    loan: Loan | None = None  # the latest
    jobs: dict[int, _ReadJob] = field(default_factory=dict)
    broken: bool = False


class ReceiveEngine:
    """The `CopyEngine` that serves the connections of one inlet.

    With shared slots, the thread listens for signals only while there is a large job. Small jobs
    are placed after a `ReadSignals` order, by whichever thread runs that round, which may be the
    loop's.
    """

    def __init__(self, inlet: Inlet, copier: Copier, slots: Slots, emit: Emit) -> None:
        self._inlet, self._copier, self._emit = inlet, copier, emit
        self._mapped, self._slot_bytes = slots.address is None, slots.slot_bytes
        self._address = slots.address or 0
        if self._mapped:
            self._address = cast("MappingInlet", inlet).address
        self._orders: deque[Order] = deque()
        self._arrivals: deque[Attach | StartRead] = deque()
        self._connections: dict[int, _IncomingConnection] = {}
        self._by_socket: dict[SignalSocket, _IncomingConnection] = {}  # those that are not broken
        self._awaited: dict[bool, tuple[tuple[SignalSocket, bool], ...]] = {}
        self._to_read: set[SignalSocket] = set()
        self._jobs: dict[int, _ReadJob] = {}
        self._large_jobs = 0

    def post(self, order: Order) -> bool:
        if not isinstance(order, Attach | StartRead):
            self._orders.append(order)
            return True
        self._arrivals.append(order)
        if isinstance(order, Attach):
            return True
        return self._mapped and not is_small(order, self._slot_bytes)

    @property
    def only_small_jobs(self) -> bool:
        return not self._large_jobs

    @property
    def sockets_to_poll(self) -> tuple[tuple[SignalSocket, bool], ...]:
        listens = not (self._mapped and self.only_small_jobs)
        if listens not in self._awaited:
            self._awaited[listens] = tuple((socket, listens) for socket in self._by_socket)
        return self._awaited[listens]

    def run_orders(self) -> None:
        # Count the orders before admitting arrivals, so that every job or connection which these
        # orders name has been admitted.
        orders = len(self._orders)
        self._admit()
        for _ in range(orders):
            match order := self._orders.popleft():
                case ReadSignals() if order.connection in self._connections:
                    self._to_read.add(self._connections[order.connection].socket)
                case StopJob() if order.job in self._jobs:
                    self._end(self._jobs[order.job])
                case ReportLayers() if order.job in self._jobs:
                    self._jobs[order.job].layer = -1
                    self._place(self._jobs[order.job], 0, None)
                case Detach() if order.connection in self._connections:
                    connection = self._connections.pop(order.connection)
                    self._stop_listening(connection)
                    connection.reader.close()
                    connection.socket.close()

    def advance(self, readable: Collection[SignalSocket], now: float) -> float:
        sockets, self._to_read = [*readable, *self._to_read.difference(readable)], set()
        for socket in sockets:
            if (connection := self._by_socket.get(socket)) is None:
                continue
            try:
                self._serve(connection)
            except (_ViolationError, msgspec.DecodeError) as error:
                self._break(connection, f"a signal is wrong: {error}", violation=True)
            except Exception as error:
                self._break(connection, error_text(error))
        return self._inlet.progress()

    def close(self) -> None:
        """End every job. The inlet's `close` comes next."""
        self.run_orders()
        for job in list(self._jobs.values()):
            self._end(job)
        for connection in self._connections.values():
            connection.socket.close()

    def _attach(self, order: Attach) -> None:
        try:
            reader = self._inlet.accept(order.socket)
        except Exception as error:
            order.socket.close()
            self._emit(Broken(order.connection, error_text(error)))
            return
        connection = _IncomingConnection(order.connection, order.socket, reader)
        self._connections[order.connection] = self._by_socket[order.socket] = connection
        self._awaited.clear()

    def _admit(self) -> None:
        """Take in new connections and jobs.

        This is safe at any point of a round. It has to be, since a job's first signal can arrive in
        the middle of one.
        """
        while self._arrivals:
            if isinstance(order := self._arrivals[0], Attach):
                self._attach(order)
            elif (connection := self._connections.get(order.connection)) and not connection.broken:
                small = is_small(order, self._slot_bytes)
                job = _ReadJob(order, connection, small, order.start)
                self._jobs[order.job] = connection.jobs[order.job] = job
                self._large_jobs += not small
                connection.loan = order.loan or connection.loan
            else:
                self._emit(Broken(order.connection, "its socket is not open"))
                self._emit(JobEnded(order.job, order.start))
            self._arrivals.popleft()  # last, so that a `MemoryError` loses no job

    def _serve(self, connection: _IncomingConnection) -> None:
        """Place the chunks that have landed, and tell the sender which slots are free again."""
        frames = connection.reader.poll(partial(self._locate, connection))
        self._admit()
        landed = [signals.decode_filled(frame) for frame in frames]
        if len(landed) > 1:
            landed.sort(key=lambda filled: not self._is_whole(connection, filled))
        for filled in landed:
            slot = self._slot_of(filled)
            for chunk in filled.chunks:
                if job := self._job_of(connection, filled, chunk):
                    self._place(job, chunk.size, None if slot is None else slot + chunk.offset)
            if filled.slot is not None:
                connection.socket.send(signals.encode(Free(filled.loan, filled.slot)))
        if connection.socket.error is not None:
            self._break(connection, connection.socket.error)
        elif not connection.socket.flush():
            raise _ViolationError("the sender fills slots, and does not hear that they are free")

    def _locate(self, connection: _IncomingConnection, frame: bytes) -> Sequence[Block] | None:
        """Return where the transport must store a signal's bytes, or `None` to discard them."""
        filled = signals.decode_filled(frame)
        self._admit()
        jobs = [self._job_of(connection, filled, chunk) for chunk in filled.chunks]
        if not any(jobs):
            return None
        first, last = filled.chunks[0], filled.chunks[-1]
        if (slot := self._slot_of(filled)) is not None:
            return [Block.at(slot + first.offset, last.offset + last.size - first.offset)]
        return cast("_ReadJob", jobs[0]).destination.between(first.start, first.start + first.size)

    def _slot_of(self, filled: Filled) -> int | None:
        """Check that a signal's chunks fit its slot. Return its address, or `None` if in place."""
        if filled.slot is None:
            if len(filled.chunks) > 1:
                raise _ViolationError("a write in place has several chunks")
            return None
        end = 0
        for chunk in filled.chunks:
            if chunk.offset < end or (end := chunk.offset + chunk.size) > self._slot_bytes:
                raise _ViolationError(f"a chunk of grant {chunk.grant} does not fit its slot")
        return self._address + filled.slot * self._slot_bytes

    def _job_of(
        self, connection: _IncomingConnection, filled: Filled, chunk: Chunk
    ) -> _ReadJob | None:
        """Check a chunk against its grant, and return its job.

        Return `None` if the job has ended. Its slots may belong to another connection by now, so
        the chunk must be dropped.
        """
        if (job := connection.jobs.get(chunk.grant)) is None:
            return None
        if chunk.start != job.placed or not 0 < chunk.size <= job.order.size - job.placed:
            raise _ViolationError(f"a chunk of grant {chunk.grant} is not its next")
        if job.order.loan is None:
            granted = filled.slot is None
        else:
            loan = cast("Loan", connection.loan)
            granted = filled.loan == loan.number and filled.slot in loan.slots
        if not granted:
            raise _ViolationError(f"a chunk of grant {chunk.grant} is not where it was granted")
        return job

    def _is_whole(self, connection: _IncomingConnection, filled: Filled) -> bool:
        """Whether a signal carries whole jobs, which may overtake the chunks of larger jobs."""
        job = connection.jobs.get(filled.chunks[0].grant) if filled.chunks else None
        return job is not None and filled.chunks[0].size == job.order.size - job.order.start

    def _place(self, job: _ReadJob, size: int, address: int | None) -> None:
        """Count a job's next bytes as placed. With a slot's `address`, scatter them first."""
        try:
            if address is not None:
                self._copier.scatter(job.destination.packed(job.placed, job.placed + size, address))
            lacking = (
                None if job.layer is None else job.destination.first_lacking(job.placed + size)
            )
        except Exception as error:
            self._end(job, error_text(error))
            return
        job.placed += size
        if job.placed == job.order.size:
            self._end(job)
        elif lacking is not None and lacking != job.layer:
            job.layer = lacking
            self._emit(LayersPlaced(job.order.job, lacking))

    def _break(
        self, connection: _IncomingConnection, cause: str, *, violation: bool = False
    ) -> None:
        self._stop_listening(connection)
        self._emit(Broken(connection.number, cause, violation=violation))
        for job in list(connection.jobs.values()):
            self._end(job)

    def _stop_listening(self, connection: _IncomingConnection) -> None:
        connection.broken = True
        self._by_socket.pop(connection.socket, None)
        self._awaited.clear()

    def _end(self, job: _ReadJob, error: str | None = None) -> None:
        self._emit(JobEnded(job.order.job, job.placed, error))
        del self._jobs[job.order.job], job.connection.jobs[job.order.job]
        self._large_jobs -= not job.small
