"""The transfers that lack an outcome or a release, with their leases, and the record of each."""

import asyncio
import itertools
import logging
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Literal

from akv.cache.internals import CacheInternals
from akv.cache.leases import Lease
from akv.errors import AkvError, ClosedError, TransportError
from akv.log import log, wanted
from akv.protocol.actions import End
from akv.protocol.request import Held
from akv.telemetry.statistics import Counters
from akv.telemetry.tracing import Trace
from akv.ticket import Ticket
from akv.transfers import payload
from akv.transfers.transfer import Result, Transfer

_REMEMBERED_TURNS = 16384
_RETRY_AFTER = 0.05
_Level = Literal["debug", "info", "warning"]


@dataclass
class Entry:
    transfer: Transfer
    peer: str | None
    trace: Trace | None
    leases: list[Lease] = field(default_factory=list)
    size: int = 0  # of those
    started: float = field(default_factory=time.monotonic)
    ended: float | None = None
    success: tuple[Result, float | None, str] | None = None  # it is shown with the release

    def log(self, level: _Level, event: str, **fields: object) -> None:
        if level != "debug" or wanted(logging.DEBUG):
            ticket = self.transfer.ticket
            bound = {"request": ticket.key, "attempt": ticket.attempt, "peer": self.peer}
            log(level, event, kind=self.transfer._kind, **bound, **fields)


class TransferTable:
    """The protocol core numbers its transfers from 0 up. Fetches and publishes go from -1 down."""

    def __init__(self, cache: CacheInternals, counters: Counters, *, alone: bool) -> None:
        self.entries: dict[int, Entry] = {}  # the oldest first
        self._cache, self._counters = cache, counters
        self._store_numbers = itertools.count(-1, -1)
        self._calls = itertools.count() if alone else None
        self._turns: OrderedDict[tuple[str, str, int], int] = OrderedDict()

    def turn(self, kind: str, ticket: Ticket) -> int:
        """Count a call, even one that is going to raise. Ranks that make the same calls agree."""
        if self._calls is not None:
            return next(self._calls)
        name = kind, ticket.key, ticket.attempt
        self._turns[name] = turn = self._turns.pop(name, -1) + 1
        if len(self._turns) > _REMEMBERED_TURNS:
            self._turns.popitem(last=False)
        return turn

    def number_for_store(self) -> int:
        """Return the number of a new fetch or publish."""
        return next(self._store_numbers)

    def open(self, number: int, transfer: Transfer, lease: Lease) -> None:
        kind, ticket = transfer._kind, transfer.ticket
        peer = None if kind in ("send", "fetch", "publish") else str(ticket.source)
        self.entries[number] = entry = Entry(transfer, peer, Trace.start(kind, ticket))
        self.add(number, lease)
        entry.log("debug", "transfer_started", tokens=ticket.tokens)

    def add(self, number: int, lease: Lease) -> None:
        """Keep more pages for a transfer that is open."""
        entry = self.entries[number]
        size = 0
        for group, pages in zip(self._cache.layout.groups, lease.tables, strict=False):
            size += group.page_bytes * len(pages)
        entry.leases.append(lease)
        entry.size += size
        self._counters.leased_bytes += size

    def trace_of(self, number: int) -> str:
        """What lets a receiver's span follow this send's."""
        trace = self.entries[number].trace if number in self.entries else None
        return trace.header if trace else ""

    def unreleased(self, *, stores_only: bool = False) -> list[Transfer]:
        return [
            entry.transfer
            for number, entry in self.entries.items()
            if not entry.transfer.is_released() and (number < 0 or not stores_only)
        ]

    def oldest_seconds(self) -> float:
        """The age of the oldest entry, or 0."""
        oldest = next(iter(self.entries.values()), None)
        return 0.0 if oldest is None else time.monotonic() - oldest.started

    def progress(self, number: int) -> None:
        self.entries[number].transfer._progress()

    def end(self, end: End) -> None:
        entry = self.entries[end.transfer]
        entry.peer = end.peer
        try:
            ticket, aux = entry.transfer.ticket, payload.decode(end.aux)
            outcome = end.error or Result(ticket, end.moved, aux, end.receivers, end.tokens)
        except AkvError as error:
            outcome = error
        except MemoryError:
            outcome = TransportError(f"{entry.transfer.ticket}: there was no memory for its aux")
        self.conclude(end.transfer, outcome, end.moving, end.trace)

    def conclude(
        self, number: int, outcome: Result | AkvError, moving: float | None, follows: str = ""
    ) -> None:
        """`moving` is how long ago its first grant was made, if it had one."""
        entry = self.entries[number]
        if isinstance(outcome, Result) and entry.transfer._kind in ("receive", "fetch"):
            entry.success = outcome, moving, follows
        else:
            self._record(entry, outcome, moving, follows)
            self._show(number, outcome, entry.transfer.is_released())

    def release(self, number: int) -> None:
        """The one place where a transfer's leases end. Only a publish's do before its outcome."""
        entry = self.entries[number]
        try:
            while entry.leases:
                self._cache.leases.release(entry.leases[-1])
                entry.leases.pop()
        except MemoryError:
            asyncio.get_running_loop().call_later(_RETRY_AFTER, self.release, number)
            return
        outcome = entry.transfer._outcome
        if outcome is None and entry.success is not None:
            outcome = entry.success[0]
            self._record(entry, *entry.success)
        self._counters.leased_bytes -= entry.size
        if entry.ended is not None and entry.size:
            self._counters.time(entry.transfer._kind, "release", time.monotonic() - entry.ended)
        entry.log("debug", "transfer_released")
        self._show(number, outcome, True)

    def strand(self, reported: tuple[Held, ...]) -> tuple[Held, ...]:
        """After a stop, fail what is open, release nothing, and describe what is not `reported`.

        That is nothing after a drain. After an internal error, the core is not to be trusted.
        Fetches and publishes do not depend on the core, so they carry on.
        """
        known, stranded = {held.ticket for held in reported if held.memory == "pages"}, []
        for number, entry in list(self.entries.items()):
            if number < 0:
                continue
            ticket = entry.transfer.ticket
            if not entry.transfer.done():
                error = ClosedError(f"{ticket}: the runtime stopped without draining")
                self.conclude(number, error, None)
            if ticket not in known:
                missing = "a drain, which this runtime can no longer do"
                stranded.append(Held(ticket, entry.peer or "no peer", "pages", entry.size, missing))
        return tuple(stranded)

    def _record(
        self, entry: Entry, outcome: Result | AkvError, moving: float | None, follows: str
    ) -> None:
        entry.ended, kind, counters = time.monotonic(), entry.transfer._kind, self._counters
        if kind in ("send", "receive"):
            counters.time(kind, "wait", max(0.0, entry.ended - entry.started - (moving or 0)))
        if moving is not None:
            counters.time(kind, "move", moving)
        if isinstance(outcome, AkvError):
            counters.transfers[kind][name := type(outcome).__name__] += 1
            fields = {"error": name, "cause": str(outcome), "retry": outcome.retry}
            entry.log("info", "transfer_failed", **fields)
        else:
            counters.bytes[kind] += outcome.bytes
            if (cause := outcome.shortfall) is None:
                counters.transfers[kind]["ok"] += 1
                entry.log("debug", "transfer_succeeded", bytes=outcome.bytes)
            else:
                counters.transfers[kind][
                    name := "dropped" if kind == "publish" else "cut_short"
                ] += 1
                counters.shortfalls[kind][cause] += 1
                level: _Level = "warning" if counters.shortfalls[kind][cause] == 1 else "info"
                entry.log(level, f"{kind}_{name}", cause=cause, tokens=outcome.tokens)
        if entry.trace is not None:
            entry.trace.conclude(outcome, entry.peer, follows)

    def _show(self, number: int, outcome: Result | AkvError | None, released: bool) -> None:
        """This comes last, so that whoever sees an end finds leases, counts and spans agreeing."""
        entry = self.entries[number]
        if outcome is not None and released:
            del self.entries[number]
            if entry.trace is not None:
                entry.trace.end()
        entry.transfer._show(outcome, released)
