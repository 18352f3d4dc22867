"""The receiver's copy engine: it follows the sender's signals, and scatters slots into pages.

It starts no thread, does no I/O of its own and reads no clock, so the simulation runs it as it is.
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
    describe,
    is_small,
)
from akv.copy.signals import Chunk, Filled, Free
from akv.planning.description import Copy


class MappingInlet(Inlet, Protocol):
    @property
    def address(self) -> int:
        """Where the slots are that its writer maps."""


class _ViolationError(Exception):
    """The sender has signalled something that it was not granted."""


@dataclass(eq=False)
class _ReadJob:
    order: StartRead
    connection: "_IncomingConnection"
    small: bool
    placed: int
    layer: int | None = None  # the lowest that was last reported as lacking, if it is followed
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
    """Serves the connections of one inlet.

    With mapped slots, the thread listens for signals only while a job is large. Small ones are
    placed on a `ReadSignals`, by whichever thread runs the round.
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
        self._looks: set[SignalSocket] = set()
        self._jobs: dict[int, _ReadJob] = {}
        self._large = 0  # jobs

    def post(self, order: Order) -> bool:
        """Queue an order, from any thread. Return whether it needs a round."""
        if not isinstance(order, Attach | StartRead):
            self._orders.append(order)
            return True
        self._arrivals.append(order)
        if isinstance(order, Attach):
            return True
        return self._mapped and not is_small(order.size - order.start, self._slot_bytes)

    @property
    def light(self) -> bool:
        """Whether all its jobs are small, so that a round is brief."""
        return not self._large

    @property
    def awaited(self) -> tuple[tuple[SignalSocket, bool], ...]:
        """The sockets to wait on, each with whether a signal counts or only its breaking."""
        listens = not (self._mapped and self.light)
        if listens not in self._awaited:
            self._awaited[listens] = tuple((socket, listens) for socket in self._by_socket)
        return self._awaited[listens]

    def obey(self) -> None:
        orders = len(self._orders)  # first, so that each comes after what it may name
        self._admit()
        for _ in range(orders):
            match order := self._orders.popleft():
                case ReadSignals() if order.connection in self._connections:
                    self._looks.add(self._connections[order.connection].socket)
                case StopJob() if order.job in self._jobs:
                    self._end(self._jobs[order.job])
                case ReportLayers() if order.job in self._jobs:
                    self._jobs[order.job].layer = -1
                    self._place(self._jobs[order.job], 0, None)
                case Detach() if order.connection in self._connections:
                    connection = self._connections.pop(order.connection)
                    self._deafen(connection)
                    connection.reader.close()
                    connection.socket.close()

    def advance(self, readable: Collection[SignalSocket], now: float) -> float:
        """Run one round, and return how long the next may wait if nothing happens."""
        sockets, self._looks = [*readable, *self._looks.difference(readable)], set()
        for socket in sockets:
            if (connection := self._by_socket.get(socket)) is None:
                continue
            try:
                self._turn(connection)
            except (_ViolationError, msgspec.DecodeError) as error:
                self._break(connection, f"a signal is wrong: {error}", violation=True)
            except Exception as error:
                self._break(connection, describe(error))
        return self._inlet.progress()

    def close(self) -> None:
        """End every job. The inlet's `close` comes next."""
        self.obey()
        for job in list(self._jobs.values()):
            self._end(job)
        for connection in self._connections.values():
            connection.socket.close()

    def _attach(self, order: Attach) -> None:
        try:
            reader = self._inlet.accept(order.socket)
        except Exception as error:
            order.socket.close()
            self._emit(Broken(order.connection, describe(error)))
            return
        connection = _IncomingConnection(order.connection, order.socket, reader)
        self._connections[order.connection] = self._by_socket[order.socket] = connection
        self._awaited.clear()

    def _admit(self) -> None:
        """This is safe at any point of a round, as it must be: a signal can come at any time."""
        while self._arrivals:
            if isinstance(order := self._arrivals[0], Attach):
                self._attach(order)
            elif (connection := self._connections.get(order.connection)) and not connection.broken:
                small = is_small(order.size - order.start, self._slot_bytes)
                job = _ReadJob(order, connection, small, order.start)
                self._jobs[order.job] = connection.jobs[order.job] = job
                self._large += not small
                connection.loan = order.loan or connection.loan
            else:
                self._emit(Broken(order.connection, "its socket is not open"))
                self._emit(JobEnded(order.job, order.start))
            self._arrivals.popleft()  # last, so that a `MemoryError` loses no job

    def _turn(self, connection: _IncomingConnection) -> None:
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
        """Return the address of a signal's slot, if its chunks lie in order there."""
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
        """Return nothing for a job that has ended. Its slots may be somebody else's by now."""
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
        """Whether it has whole jobs, which may overtake the chunks of larger ones."""
        job = connection.jobs.get(filled.chunks[0].grant) if filled.chunks else None
        return job is not None and filled.chunks[0].size == job.order.size - job.order.start

    def _place(self, job: _ReadJob, size: int, address: int | None) -> None:
        """Count the job's next bytes, after scattering them if they are at `address` in a slot."""
        try:
            if address is not None:
                self._copier.scatter(job.destination.packed(job.placed, job.placed + size, address))
            lacking = (
                None if job.layer is None else job.destination.first_lacking(job.placed + size)
            )
        except Exception as error:
            self._end(job, describe(error))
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
        self._deafen(connection)
        self._emit(Broken(connection.number, cause, violation=violation))
        for job in list(connection.jobs.values()):
            self._end(job)

    def _deafen(self, connection: _IncomingConnection) -> None:
        connection.broken = True
        self._by_socket.pop(connection.socket, None)
        self._awaited.clear()

    def _end(self, job: _ReadJob, error: str | None = None) -> None:
        self._emit(JobEnded(job.order.job, job.placed, error))
        del self._jobs[job.order.job], job.connection.jobs[job.order.job]
        self._large -= not job.small
