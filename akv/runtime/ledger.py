"""The transfers that are not yet released, with their leases."""

import itertools
from collections import OrderedDict
from dataclasses import dataclass

from akv.cache.cache import Cache
from akv.cache.lender import Lease
from akv.errors import AkvError, ClosedError
from akv.log import log
from akv.protocol.actions import End
from akv.protocol.request import Held
from akv.runtime import payload
from akv.runtime.transfer import Result, Transfer
from akv.ticket import Ticket

_REMEMBERED_TURNS = 16384


@dataclass
class _Entry:
    transfer: Transfer
    leases: list[Lease]
    peer: str | None

    def log(self, event: str, *, failed: bool = False, **fields: object) -> None:
        ticket = self.transfer.ticket
        bound = {"request": ticket.key, "attempt": ticket.attempt, "peer": self.peer}
        log("info" if failed else "debug", event, kind=self.transfer._kind, **bound, **fields)


class Ledger:
    def __init__(self, cache: Cache, *, alone: bool) -> None:
        self._calls = itertools.count() if alone else None
        self._cache = cache
        self._entries: dict[int, _Entry] = {}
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

    def open(self, number: int, transfer: Transfer, lease: Lease) -> None:
        peer = (
            None if transfer._kind in ("send", "fetch", "publish") else str(transfer.ticket.source)
        )
        self._entries[number] = entry = _Entry(transfer, [lease], peer)
        entry.log("transfer_started", tokens=transfer.ticket.tokens)

    def add(self, number: int, lease: Lease) -> None:
        """Keep more pages for a transfer that is open."""
        self._entries[number].leases.append(lease)

    def unreleased(self) -> list[Transfer]:
        return [e.transfer for e in self._entries.values() if not e.transfer.is_released()]

    def progress(self, number: int) -> None:
        self._entries[number].transfer._progress()

    def end(self, end: End) -> None:
        entry = self._entries[end.transfer]
        entry.peer = end.peer
        try:
            ticket, aux = entry.transfer.ticket, payload.decode(end.aux)
            outcome = end.error or Result(ticket, end.moved, aux, end.receivers, ticket.tokens)
        except AkvError as error:
            outcome = error
        self.conclude(end.transfer, outcome)

    def conclude(self, number: int, outcome: Result | AkvError) -> None:
        entry = self._entries[number]
        entry.transfer._end(outcome)
        if entry.transfer.is_released():
            del self._entries[number]
        if isinstance(outcome, AkvError):
            fields = {
                "error": type(outcome).__name__,
                "cause": str(outcome),
                "retry": outcome.retry,
            }
            entry.log("transfer_failed", failed=True, **fields)
        else:
            entry.log("transfer_succeeded", bytes=outcome.bytes)

    def release(self, number: int) -> None:
        """The one place where a transfer's leases end."""
        entry = self._entries[number]
        if entry.transfer.done():  # only a publish is released before its outcome
            del self._entries[number]
        for lease in entry.leases:
            self._cache._lender.release(lease)
        entry.transfer._release()
        entry.log("transfer_released")

    def strand(self, reported: tuple[Held, ...]) -> tuple[Held, ...]:
        """After a stop, fail what is open, release nothing, and describe what is not `reported`.

        That is nothing after a drain. After an internal error, the core is not to be trusted.
        """
        known, stranded = {held.ticket for held in reported if held.memory == "pages"}, []
        for entry in self._entries.values():
            ticket = entry.transfer.ticket
            size = sum(self._cache._layout.size(lease.tables) for lease in entry.leases)
            if not entry.transfer.done():
                entry.transfer._end(ClosedError(f"{ticket}: the runtime stopped without draining"))
            if ticket not in known:
                missing = "a drain, which this runtime can no longer do"
                stranded.append(Held(ticket, entry.peer or "no peer", "pages", size, missing))
        return tuple(stranded)
