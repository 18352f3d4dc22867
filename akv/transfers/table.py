"""The runtime's record of each transfer. Every lease of a transfer starts and ends in this file.

This file does not decide when a release is safe. `Accessors`, in `akv/protocol/request.py`, decides
that for every kind of transfer.
"""

import asyncio
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from akv.cache.internals import CacheInternals
from akv.cache.layout import Tables
from akv.cache.leases import Lease
from akv.errors import AkvError, ClosedError
from akv.outcomes import Held, Result
from akv.protocol.messages import Failure
from akv.telemetry.observer import TransferObserver
from akv.telemetry.statistics import Counters
from akv.ticket import Ticket

_REMEMBERED_CALLS = 16384
_RETRY_AFTER = 0.05
_WRITING_KINDS = "receive", "fetch"


class TransferTable:
    """Lists the transfers that still lack an outcome or a release.

    Args:
        alone: The engine has only this rank, so call numbers need not match any other's.
    """

    def __init__(self, cache: CacheInternals, *, alone: bool) -> None:
        self.cache, self.counters = cache, Counters()
        self.records: dict[int, TransferRecord] = {}  # by number, the oldest first
        self.store_numbers = itertools.count(-1, -1)  # the protocol core counts up from 0
        self._all_calls = itertools.count() if alone else None
        self._calls: OrderedDict[tuple[str, str, int], int] = OrderedDict()

    def count_call(self, kind: str, ticket: Ticket) -> int:
        """Number a call, even one that is going to raise. Later calls get higher numbers.

        With several ranks, each ticket has its own count, so ranks that make the same calls agree.
        """
        if self._all_calls is not None:
            return next(self._all_calls)
        name = kind, ticket.key, ticket.attempt
        self._calls[name] = number = self._calls.pop(name, -1) + 1
        if len(self._calls) > _REMEMBERED_CALLS:
            self._calls.popitem(last=False)
        return number

    @contextmanager
    def leasing(
        self, kind: str, tables: Tables, give_way: Callable[[], None] | None = None
    ) -> Iterator[Lease]:
        """Lease pages while the body starts their transfer. Then pass the lease to `add`.

        `give_way` asks the transfer to stop, because somebody is waiting for its pages.
        """
        lease = self.cache.leases.lease(tables, writes=kind in _WRITING_KINDS, give_way=give_way)
        try:
            yield lease
        except Exception:
            self.cache.leases.release(lease)  # no peer or store has been told of these pages
            raise

    def add(
        self, number: int, kind: str, ticket: Ticket, lease: Lease, call_number: int = 0
    ) -> "TransferRecord":
        self.records[number] = record = TransferRecord(self, number, kind, ticket, call_number)
        record.keep(lease)
        return record

    def unreleased(self) -> list["TransferRecord"]:
        return [record for record in self.records.values() if not record.released]

    def fail_peer_transfers(self, reported: tuple[Held, ...]) -> tuple[Held, ...]:
        """Fail the sends and receives that are open after the core has stopped, and release none.

        A drain leaves none open, so this matters only after an internal error. It returns the
        pages that stay held and that the core has not `reported` itself.
        """
        known, stranded = {held.ticket for held in reported if held.memory == "pages"}, []
        for record in [record for record in self.records.values() if not record.uses_stores]:
            ticket, peer = record.ticket, record.observer.peer or "no peer"
            if record.outcome is None:
                record.end(ClosedError(f"{ticket}: the runtime stopped without draining"), None)
            if ticket not in known:
                missing = "a drain, which this runtime can no longer do"
                size = record.leased_bytes + record.borrowed_bytes
                stranded.append(Held(ticket, peer, "pages", size, missing))
        return tuple(stranded)


class TransferRecord:
    """One transfer's leases, outcome and release. The caller sees it through a `Transfer`.

    Attributes:
        cancel: Ends the transfer early. It is `None` once there is an outcome.
        agreed_failure: The failure that the ranks have agreed on, if they have.
        borrowed_bytes: For a fetch's receive from a peer, its part of the fetch's leased pages.
    """

    def __init__(
        self, table: TransferTable, number: int, kind: str, ticket: Ticket, call_number: int
    ) -> None:
        self.number, self.kind, self.ticket, self.call_number = number, kind, ticket, call_number
        self.observer = TransferObserver(table.counters, kind, ticket)
        self.cancel: Callable[[Failure | None], None] | None = None
        self.agreed_failure: Failure | None = None
        self.leased_bytes = self.borrowed_bytes = 0
        self.when_ended, self.when_released = asyncio.Event(), asyncio.Event()
        self.release_callbacks: list[Callable[[], object]] = []
        self._table = table
        self._leases: list[Lease] = []
        self._state: tuple[Result | AkvError | None, bool] = None, False
        self._success: tuple[Result, float | None, str] | None = None
        self._progress: asyncio.Event | None = None

    @property
    def outcome(self) -> Result | AkvError | None:
        return self._state[0]

    @property
    def released(self) -> bool:
        return self._state[1]

    @property
    def uses_stores(self) -> bool:
        return self.kind in ("fetch", "publish")

    def extend(self, tables: Tables) -> None:
        """Lease more pages for a stream that is still open."""
        self.keep(self._table.cache.leases.lease(tables, writes=False))

    def keep(self, lease: Lease) -> None:
        groups = zip(self._table.cache.layout.groups, lease.tables, strict=False)
        size = sum(group.page_bytes * len(pages) for group, pages in groups)
        self._leases.append(lease)
        self.leased_bytes += size
        self._table.counters.leased_bytes += size

    def end(self, outcome: Result | AkvError, moving: float | None, sender_trace: str = "") -> None:
        """Fix the outcome. This releases nothing.

        The success of a receive or a fetch is kept back until the release, so that a caller who
        sees it can use the pages at once.
        """
        if isinstance(outcome, Result) and self.kind in _WRITING_KINDS:
            self._success = outcome, moving, sender_trace
        else:
            self.observer.ended(outcome, moving, sender_trace)
            self._show(outcome, self.released)

    def release(self) -> None:
        """Give the pages back. This is the only place that ends a started transfer's leases."""
        try:
            while self._leases:
                self._table.cache.leases.release(self._leases[-1])
                self._leases.pop()
        except MemoryError:
            asyncio.get_running_loop().call_later(_RETRY_AFTER, self.release)
            return
        outcome = self.outcome
        if outcome is None and self._success is not None:
            outcome = self._success[0]
            self.observer.ended(*self._success)
        self._table.counters.leased_bytes -= self.leased_bytes
        self.observer.released(self.leased_bytes)
        self._show(outcome, True)

    async def next_progress(self) -> None:
        """Wait until more layers may have arrived, or until there is an outcome."""
        self._progress = self._progress or asyncio.Event()
        await self._progress.wait()

    def note_progress(self) -> None:
        if self._progress is not None:
            self._progress.set()
            self._progress = None

    def _show(self, outcome: Result | AkvError | None, released: bool) -> None:
        """Tell the caller last, so that it finds the leases, counts and spans up to date."""
        if outcome is not None and released:
            del self._table.records[self.number]
            if self.observer.trace is not None:
                self.observer.trace.end()
        self._state = outcome, released  # one assignment, because other threads poll both
        if outcome is not None:
            self.cancel = None
            self.when_ended.set()
            self.note_progress()
        if released:
            self.when_released.set()
            while self.release_callbacks:
                asyncio.get_running_loop().call_soon(self.release_callbacks.pop(0))
